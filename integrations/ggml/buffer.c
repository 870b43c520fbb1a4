#include "buffer.h"

#include "common/sent.h"

static storage *context_of(ggml_backend_buffer *buffer) { return fields_of(buffer)->context; }

static range part_of(const ggml_tensor *tensor, size_t offset, size_t size) {
    return (range){tensor->data + offset, tensor->data + offset + size};
}

static void free_buffer(ggml_backend_buffer *buffer) {
    device *own = context_of(buffer)->device;
    if (!device_enter(own)) return;
    storage_destroy(context_of(buffer));
    device_leave_for_good(own);
}

static void *get_base(ggml_backend_buffer *buffer) { return context_of(buffer)->base; }

/* Packing a model's matrix as it arrives saves reading it back at its first product. */
static bool is_packed_on_arrival(ggml_backend_buffer *buffer, const ggml_tensor *tensor,
                                 size_t size) {
    return fields_of(buffer)->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           size == ggml.nbytes(tensor) && is_whole_weight(tensor) &&
           can_pack_in_place(context_of(buffer)->device, tensor);
}

void buffer_set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    storage *self = context_of(buffer);
    if (!device_enter(self->device)) return;
    pm_error error;
    range place = part_of(tensor, offset, size);
    pm_status status = is_sent(tensor) ? sent_write(self->device, tensor, place, data, &error)
                       : is_packed_on_arrival(buffer, tensor, size)
                           ? storage_write_packed(self, tensor, data, &error)
                           : storage_write(self, place, data, 0, &error);
    device_note(self->device, status, &error);
    device_leave(self->device);
}

static void fill_range(storage *self, range place, uint8_t value) {
    if (!device_enter(self->device)) return;
    pm_error error;
    device_note(self->device, storage_write(self, place, NULL, value, &error), &error);
    device_leave(self->device);
}

static void memset_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    fill_range(context_of(buffer), part_of(tensor, offset, size), value);
}

static void clear_buffer(ggml_backend_buffer *buffer, uint8_t value) {
    storage *self = context_of(buffer);
    fill_range(self, (range){self->base, self->base + fields_of(buffer)->size}, value);
}

static void get_tensor(ggml_backend_buffer *buffer, const ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    storage *self = context_of(buffer);
    if (!device_enter(self->device)) return;
    pm_error error;
    if (is_sent(tensor))
        device_note(self->device,
                    sent_read(self->device, tensor, part_of(tensor, offset, size), data, &error),
                    &error);
    else
        storage_get_tensor(self, tensor, data, offset, size);
    device_leave(self->device);
}

/* Where a tensor's bytes are in its buffer, in the form that they have there. */
typedef struct extent {
    enum { MIXED, PLAIN, PACKED } form;
    uint64_t offset, size;
} extent;

/* Whole matrices of a packed weight are consecutive bands. */
static extent packed_extent(const storage *home, const ggml_tensor *view, const pm_weight *weight) {
    const ggml_tensor *whole = owner_of(view);
    if (view->ne[0] != whole->ne[0] || view->ne[1] != whole->ne[1] || !is_contiguous(view) ||
        view->view_offs % whole->nb[2] != 0)
        return (extent){.form = MIXED};
    uint64_t matrix = divide_up((uint64_t)whole->ne[1], BAND_ROWS) * pm_weight_band_bytes(weight);
    return (extent){PACKED,
                    (uint64_t)(whole->data - home->base) + view->view_offs / whole->nb[2] * matrix,
                    (uint64_t)(view->ne[2] * view->ne[3]) * matrix};
}

static extent extent_of(const storage *home, const ggml_tensor *tensor) {
    if (is_sent(tensor)) {
        pm_error unused;
        pm_weight *weight = NULL;
        if (sent_weight(home->device, tensor, &weight, &unused) != PM_OK)
            return (extent){.form = MIXED};
        extent found = packed_extent(home, tensor, weight);
        pm_weight_release(weight);
        return found;
    }
    if (!storage_overlaps_packed(home, range_of(tensor)))
        return (extent){PLAIN, (uint64_t)(tensor->data - home->base), ggml.nbytes(tensor)};
    const packed_parts *packed = storage_find(home, owner_of(tensor));
    if (!packed || packed->count > 1 || !packed->parts->is_in_place) return (extent){.form = MIXED};
    return packed_extent(home, tensor, packed->parts->weight);
}

/* The two have the same type and shape. llama.cpp's cache of experts copies packed matrices so,
 * for long prompts. ggml sends what we decline through the host. */
bool buffer_cpy_tensor(ggml_backend_buffer *buffer, const ggml_tensor *source,
                       ggml_tensor *target) {
    storage *self = context_of(buffer);
    device *own = self->device;
    storage *home = storage_of(own, source);
    if (!own->kind->queue || !home || !device_enter(own)) return false;
    extent from = extent_of(home, source), to = extent_of(self, target);
    bool overlap =
        home == self && from.offset < to.offset + to.size && to.offset < from.offset + from.size;
    bool copies = from.form != MIXED && from.form == to.form && !overlap;
    pm_error error;
    if (copies && to.size > 0)
        device_note(own,
                    own->kind->queue->copy(self, to.offset, home, from.offset, to.size, &error),
                    &error);
    device_leave(own);
    return copies;
}

ggml_backend_buffer *buffer_init(ggml_backend_buffer_type *buft, ggml_backend_buffer_i_v2 calls,
                                 void *context, size_t size) {
    typedef ggml_backend_buffer *version_2(ggml_backend_buffer_type *, ggml_backend_buffer_i_v2,
                                           void *, size_t);
    typedef ggml_backend_buffer *version_3(ggml_backend_buffer_type *, ggml_backend_buffer_i_v3,
                                           void *, size_t);
    if (!ggml.has_set_tensor_n) return ((version_2 *)ggml.buffer_init)(buft, calls, context, size);
    return ((version_3 *)ggml.buffer_init)(buft, (ggml_backend_buffer_i_v3){.older = calls},
                                           context, size);
}

static const ggml_backend_buffer_i_v2 buffer_calls = {.free_buffer = free_buffer,
                                                      .get_base = get_base,
                                                      .memset_tensor = memset_tensor,
                                                      .set_tensor = buffer_set_tensor,
                                                      .get_tensor = get_tensor,
                                                      .cpy_tensor = buffer_cpy_tensor,
                                                      .clear = clear_buffer};

static device *device_of(ggml_backend_buffer_type *buft) {
    return (device *)((char *)buft - offsetof(device, buffer_type));
}

static ggml_backend_buffer *alloc_buffer(ggml_backend_buffer_type *buft, size_t size) {
    device *own = device_of(buft);
    if (!device_enter(own)) return NULL;
    storage *created = NULL;
    pm_error error;
    if (storage_create(own, size, &created, &error) == PM_OK)
        own->users++;
    else
        device_log_error(own, &error);
    device_leave(own);
    return created ? buffer_init(buft, buffer_calls, created, size) : NULL;
}

static const char *get_name(ggml_backend_buffer_type *buft) { return device_of(buft)->name; }

static size_t get_alignment(ggml_backend_buffer_type *buft) {
    (void)buft;
    return PM_WEIGHT_ALIGNMENT;
}

/* Kernels take a tensor's address, so a buffer must be one allocation. */
static size_t get_max_size(ggml_backend_buffer_type *buft) {
    device *own = device_of(buft);
    if (!device_enter(own)) return SIZE_MAX;
    size_t largest = own->limits.allocation;
    device_leave(own);
    return largest;
}

static size_t get_alloc_size(ggml_backend_buffer_type *buft, const ggml_tensor *tensor) {
    device *own = device_of(buft);
    if (!is_whole_weight(tensor) || !device_enter(own)) return ggml.nbytes(tensor);
    size_t size = storage_alloc_size(own, tensor);
    device_leave(own);
    return size;
}

void buffer_type_init(any_buffer_type *self, ggml_backend_buffer_type_v2 entries) {
    if (!ggml.has_alloc_buffer_n)
        self->version_2 = entries;
    else
        self->version_3 = (ggml_backend_buffer_type_v3){.get_name = entries.get_name,
                                                        .alloc_buffer = entries.alloc_buffer,
                                                        .get_alignment = entries.get_alignment,
                                                        .get_max_size = entries.get_max_size,
                                                        .get_alloc_size = entries.get_alloc_size,
                                                        .is_host = entries.is_host,
                                                        .device = entries.device};
}

void buffer_type_describe(device *self) {
    buffer_type_init(&self->buffer_type,
                     (ggml_backend_buffer_type_v2){.get_name = get_name,
                                                   .alloc_buffer = alloc_buffer,
                                                   .get_alignment = get_alignment,
                                                   .get_max_size = get_max_size,
                                                   .get_alloc_size = get_alloc_size,
                                                   .device = &self->dev});
}
