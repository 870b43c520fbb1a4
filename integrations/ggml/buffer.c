#include "buffer.h"

#include "common/storage.h"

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

static void set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    storage *self = context_of(buffer);
    if (!device_enter(self->device)) return;
    pm_error error;
    pm_status status = is_packed_on_arrival(buffer, tensor, size)
                           ? storage_write_packed(self, tensor, data, &error)
                           : storage_write(self, part_of(tensor, offset, size), data, 0, &error);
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
    storage_get_tensor(self, tensor, data, offset, size);
    device_leave(self->device);
}

static ggml_backend_buffer *wrap_storage(ggml_backend_buffer_type *buft, storage *self,
                                         size_t size) {
    typedef ggml_backend_buffer *version_2(ggml_backend_buffer_type *, ggml_backend_buffer_i_v2,
                                           void *, size_t);
    typedef ggml_backend_buffer *version_3(ggml_backend_buffer_type *, ggml_backend_buffer_i_v3,
                                           void *, size_t);
    ggml_backend_buffer_i_v3 calls = {.older = {.free_buffer = free_buffer,
                                                .get_base = get_base,
                                                .memset_tensor = memset_tensor,
                                                .set_tensor = set_tensor,
                                                .get_tensor = get_tensor,
                                                .clear = clear_buffer}};
    if (!ggml.has_set_tensor_n)
        return ((version_2 *)ggml.buffer_init)(buft, calls.older, self, size);
    return ((version_3 *)ggml.buffer_init)(buft, calls, self, size);
}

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
    return created ? wrap_storage(buft, created, size) : NULL;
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

#define BUFFER_TYPE_OF(self)                                                                       \
    {                                                                                              \
        .get_name = get_name, .alloc_buffer = alloc_buffer, .get_alignment = get_alignment,        \
        .get_max_size = get_max_size, .get_alloc_size = get_alloc_size, .device = &(self)->dev     \
    }

void buffer_type_describe(device *self) {
    if (!ggml.has_alloc_buffer_n)
        self->buffer_type.version_2 = (ggml_backend_buffer_type_v2)BUFFER_TYPE_OF(self);
    else
        self->buffer_type.version_3 = (ggml_backend_buffer_type_v3)BUFFER_TYPE_OF(self);
}
