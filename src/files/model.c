#include "files/model.h"

#include "files/shown.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `items` with room for one more, or NULL. Counts have limits, so the size cannot overflow. */
static void *with_room(void *items, size_t count, size_t *capacity, size_t item_size) {
    if (count < *capacity) return items;
    size_t larger = count ? count * 2 : 8;
    items = realloc(items, larger * item_size);
    if (items) *capacity = larger;
    return items;
}

const pm_mapping *pm_file_mapping(const pm_file *file, const void *start) {
    for (size_t i = 0; i < file->mapping_count; i++) {
        const pm_mapping *mapping = &file->mappings[i];
        if ((uintptr_t)start - (uintptr_t)mapping->bytes < mapping->size) return mapping;
    }
    return NULL;
}

pm_status pm_model_map(pm_file *file, const char *path, pm_mapping *mapping, pm_error *error) {
    if (file->mapping_count == PM_MOST_SHARDS)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "'%s' is past the limit of %d files in a model",
                       pm_show(path).text, PM_MOST_SHARDS);
    pm_mapping *mappings =
        with_room(file->mappings, file->mapping_count, &file->mapping_capacity, sizeof *mappings);
    if (!mappings) return PM_FAIL_MEMORY(error);
    file->mappings = mappings;
    PM_TRY(pm_mapping_open(path, mapping, error));
    mappings[file->mapping_count++] = *mapping;
    return PM_OK;
}

pm_status pm_as_shard(pm_status status, uint64_t number, uint64_t count, pm_error *error) {
    if (status != PM_ERROR_NOT_FOUND || !error) return status;
    return PM_FAIL(error, status, "shard %" PRIu64 " of %" PRIu64 " is missing: %s", number, count,
                   error->message);
}

pm_status pm_model_add(pm_file *file, const char *path, const char *name, size_t length,
                       pm_tensor **tensor, pm_error *error) {
    if (file->tensor_count == PM_MOST_TENSORS)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "'%s' takes the model past the limit of %d tensors", pm_show(path).text,
                       PM_MOST_TENSORS);
    if (length > PM_LONGEST_TENSOR_NAME)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "'%s' has a tensor name of %zu bytes; the limit is %d", pm_show(path).text,
                       length, PM_LONGEST_TENSOR_NAME);
    pm_tensor *tensors =
        with_room(file->tensors, file->tensor_count, &file->tensor_capacity, sizeof *tensors);
    if (!tensors) return PM_FAIL_MEMORY(error);
    file->tensors = tensors;
    char *copy = strndup(name, length);
    if (!copy) return PM_FAIL_MEMORY(error);
    *tensor = &tensors[file->tensor_count++];
    **tensor = (pm_tensor){.name = copy, .path = path};
    return PM_OK;
}

pm_status pm_model_add_metadata(pm_file *file, const char *key, const char *value,
                                pm_error *error) {
    pm_metadata *pairs =
        with_room(file->metadata, file->metadata_count, &file->metadata_capacity, sizeof *pairs);
    if (!pairs) return PM_FAIL_MEMORY(error);
    file->metadata = pairs;
    pm_metadata *pair = &pairs[file->metadata_count++];
    *pair = (pm_metadata){strdup(key), strdup(strlen(value) > PM_LONGEST_TENSOR_NAME ? "" : value)};
    return pair->key && pair->value ? PM_OK : PM_FAIL_MEMORY(error);
}

static void drop_folded(pm_file *file) {
    size_t kept = 0;
    for (size_t i = 0; i < file->tensor_count; i++) {
        if (file->tensors[i].folded)
            pm_tensor_release(&file->tensors[i]);
        else
            file->tensors[kept++] = file->tensors[i];
    }
    file->tensor_count = kept;
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp((*(pm_tensor *const *)a)->name, (*(pm_tensor *const *)b)->name);
}

static int compare_name(const void *name, const void *entry) {
    return strcmp(name, (*(pm_tensor *const *)entry)->name);
}

static pm_status check_distinct(const pm_tensor *a, const pm_tensor *b, pm_error *error) {
    if (strcmp(a->name, b->name) != 0 || a->elsewhere || b->elsewhere) return PM_OK;
    if (a->path == b->path)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has two tensors named '%s'",
                       pm_show(a->path).text, pm_show(a->name).text);
    return PM_FAIL(error, PM_ERROR_BAD_FILE,
                   "'%s' and '%s' hold two tensors named '%s'; if they are versions of one model, "
                   "name the file that you want, or move the other version away",
                   pm_show(a->path).text, pm_show(b->path).text, pm_show(a->name).text);
}

pm_status pm_model_index(pm_file *file, pm_error *error) {
    drop_folded(file);
    free(file->by_name);
    file->by_name = calloc(file->tensor_count + 1, sizeof(pm_tensor *));
    if (!file->by_name) return PM_FAIL_MEMORY(error);
    for (size_t i = 0; i < file->tensor_count; i++) file->by_name[i] = &file->tensors[i];
    qsort(file->by_name, file->tensor_count, sizeof(pm_tensor *), compare_tensors);
    for (size_t i = 1; i < file->tensor_count; i++)
        PM_TRY(check_distinct(file->by_name[i - 1], file->by_name[i], error));
    return PM_OK;
}

pm_tensor *pm_model_lookup(const pm_file *file, const char *name) {
    pm_tensor **found =
        bsearch(name, file->by_name, file->tensor_count, sizeof(pm_tensor *), compare_name);
    return found ? *found : NULL;
}

pm_tensor *pm_model_lookup_joined(const pm_file *file, const void *start, size_t length,
                                  const char *end) {
    char name[PM_LONGEST_TENSOR_NAME + 1];
    if (length + strlen(end) >= sizeof name || memchr(start, 0, length)) return NULL;
    memcpy(name, start, length);
    memcpy(name + length, end, strlen(end) + 1);
    return pm_model_lookup(file, name);
}

pm_status pm_tensor_refuse(pm_tensor *tensor, pm_error *error, const char *format, ...) {
    if (tensor->problem) return PM_OK;
    char reason[640];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    tensor->problem = strdup(reason);
    return tensor->problem ? PM_OK : PM_FAIL_MEMORY(error);
}

void pm_tensor_forgive(pm_tensor *tensor) {
    free(tensor->problem);
    tensor->problem = NULL;
}

void pm_tensor_release(pm_tensor *tensor) {
    free(tensor->name);
    free(tensor->problem);
    free(tensor->matrix_scales);
    free(tensor->column_order);
    free(tensor->converted);
}

bool pm_tensor_is(const pm_tensor *tensor, const char *type) {
    return strcmp(tensor->format, type) == 0;
}

bool pm_tensor_axes_match(const pm_tensor *a, const pm_tensor *b, uint32_t axes) {
    return a->rank == b->rank && memcmp(a->shape, b->shape, axes * sizeof a->shape[0]) == 0;
}

bool pm_tensor_volume(const pm_tensor *tensor, uint32_t axes, uint64_t unit, uint64_t *volume) {
    *volume = unit;
    for (uint32_t axis = 0; axis < axes; axis++)
        if (__builtin_mul_overflow(*volume, tensor->shape[axis], volume)) return false;
    return true;
}

pm_weight_desc pm_tensor_desc(const pm_tensor *tensor) {
    uint32_t rank = tensor->rank;
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    desc.format = tensor->format;
    desc.k = rank > 0 ? tensor->shape[rank - 1] : 1;
    desc.m = rank > 1 ? tensor->shape[rank - 2] : 1;
    if (!pm_tensor_volume(tensor, rank > 2 ? rank - 2 : 0, 1, &desc.count)) desc.count = UINT64_MAX;
    desc.global_scale = tensor->global_scale;
    desc.matrix_scales = tensor->matrix_scales;
    desc.column_order = tensor->column_order;
    return desc;
}
