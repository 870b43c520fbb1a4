#include "sent.h"

/* Their addresses go into a tensor's `extra`, which belongs to its back end. */
static char is_packed, is_plain;

bool is_sent(const ggml_tensor *tensor) { return owner_of(tensor)->extra == &is_packed; }

/* The scheduler names its copies after their back end, and nobody else writes to them. */
static bool is_schedulers_copy(const device *own, const ggml_tensor *tensor) {
    size_t length = strlen(own->name);
    return tensor && !tensor->data && !tensor->view_src && op_of(tensor) == OP_NONE &&
           strncmp(tensor->name, own->name, length) == 0 && tensor->name[length] == '#';
}

void mark_sent_weights(device *own, const ggml_cgraph *split) {
    for (int n = 0; n < split->n_nodes; n++) {
        const ggml_tensor *node = split->nodes[n];
        for (int i = 0; i < GGML_MAX_SRC; i++) {
            ggml_tensor *source = node->src[i];
            if (!is_schedulers_copy(own, source) || source->extra == &is_plain) continue;
            bool packs = i == 0 && is_product(node) &&
                         (is_quantized(source) || op_of(node) == OP_MUL_MAT_ID) &&
                         is_whole_weight(source) && can_pack_in_place(own, source);
            source->extra = packs ? &is_packed : &is_plain;
        }
    }
}

pm_status sent_weight(device *own, const ggml_tensor *tensor, pm_weight **weight, pm_error *error) {
    const ggml_tensor *whole = owner_of(tensor);
    const storage *home = storage_of(own, whole);
    pm_weight_desc desc = weight_desc_of(whole);
    pm_weight_options options = {.struct_size = sizeof options,
                                 .storage = home->buffer,
                                 .storage_offset = (uint64_t)(whole->data - home->base),
                                 .flags = PM_WEIGHT_KEEP_STORAGE};
    return pm_weight_create(own->context, &desc, NULL, &options, weight, error);
}

typedef struct rows {
    uint64_t first, count;
} rows;

static pm_status find_rows(const ggml_tensor *whole, range place, rows *found, pm_error *error) {
    uint64_t offset = (uint64_t)(place.first - whole->data), row = row_bytes(whole);
    uint64_t size = (uint64_t)(place.end - place.first);
    *found = (rows){offset / row, size / row};
    if (offset % row == 0 && size % row == 0) return PM_OK;
    return FAIL(error, PM_ERROR_UNSUPPORTED, "\"%s\" can be read and written only in whole rows",
                whole->name);
}

/* llama.cpp sends only the experts that a batch uses. For the sake of its CUDA kernels it adds the
 * first few bytes of the next one, which nothing here reads. */
static range without_padding(const ggml_tensor *whole, range place) {
    enum { PADDING_BYTES = 512 };
    size_t extra = (size_t)(place.end - place.first) % whole->nb[2];
    if (whole->ne[2] > 1 && extra == PADDING_BYTES &&
        (size_t)(place.first - whole->data) % whole->nb[2] == 0)
        place.end -= extra;
    return place;
}

pm_status sent_write(device *own, const ggml_tensor *tensor, range place, const void *data,
                     pm_error *error) {
    const ggml_tensor *whole = owner_of(tensor);
    rows written;
    pm_weight *weight;
    TRY(find_rows(whole, without_padding(whole, place), &written, error));
    TRY(sent_weight(own, whole, &weight, error));
    pm_status status =
        write_packed_rows(own, weight, written.first, written.count, data, row_bytes(whole), error);
    pm_weight_release(weight);
    return status;
}

pm_status sent_read(device *own, const ggml_tensor *tensor, range place, void *data,
                    pm_error *error) {
    rows read;
    pm_weight *weight;
    TRY(find_rows(owner_of(tensor), place, &read, error));
    TRY(own->kind->queue->flush(own, error));
    TRY(sent_weight(own, tensor, &weight, error));
    pm_target to = {
        .struct_size = sizeof to, .data = data, .data_size = (size_t)(place.end - place.first)};
    pm_status status = pm_weight_export(weight, read.first, read.count, &to, error);
    pm_weight_release(weight);
    return status;
}
