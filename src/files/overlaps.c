#include "files/overlaps.h"

#include "files/shown.h"

#include <inttypes.h>
#include <stdlib.h>

static int compare_places(const void *a, const void *b) {
    const pm_tensor *left = *(const pm_tensor *const *)a, *right = *(const pm_tensor *const *)b;
    if (left->offset != right->offset) return left->offset < right->offset ? -1 : 1;
    if (left->data.size != right->data.size) return left->data.size < right->data.size ? -1 : 1;
    return (left > right) - (left < right);
}

/* Up to the first overlap, each tensor ends no earlier than those before it. */
static pm_status check_neighbours(const pm_tensor *a, const pm_tensor *b, pm_error *error) {
    bool are_tied = a->offset == b->offset && a->data.size == b->data.size;
    if (are_tied || a->offset + a->data.size <= b->offset) return PM_OK;
    return PM_FAIL(error, PM_ERROR_BAD_FILE,
                   "'%s' is damaged, or its writer has another layout for %s: tensor '%s' takes "
                   "%zu bytes from offset %" PRIu64 ", so it overlaps '%s' at offset %" PRIu64,
                   pm_show(a->path).text, a->format, pm_show(a->name).text, a->data.size, a->offset,
                   pm_show(b->name).text, b->offset);
}

pm_status pm_order_by_offset(const pm_file *file, size_t first, const pm_tensor ***order,
                             pm_error *error) {
    const pm_tensor **list = calloc(file->tensor_count - first + 1, sizeof(pm_tensor *));
    if (!list) return PM_FAIL_MEMORY(error);
    size_t count = 0;
    for (size_t i = first; i < file->tensor_count; i++) {
        /* The shape is asked, since a tensor of an unknown type has no size but does have bytes. */
        const pm_tensor *tensor = &file->tensors[i];
        uint64_t volume;
        if (!pm_tensor_volume(tensor, tensor->rank, 1, &volume) || volume) list[count++] = tensor;
    }
    qsort(list, count, sizeof(pm_tensor *), compare_places);
    pm_status status = PM_OK;
    for (size_t i = 1; i < count && status == PM_OK; i++)
        status = check_neighbours(list[i - 1], list[i], error);
    if (status == PM_OK)
        *order = list;
    else
        free(list);
    return status;
}
