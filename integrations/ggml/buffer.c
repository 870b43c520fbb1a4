/* ggml's tables for a device's buffers and their type. */
#include "storage.h"

static storage *ours(gg_buffer *buffer) { return fields_of(buffer)->context; }

static range part_of(const gg_tensor *tensor, size_t offset, size_t size) {
    return (range){tensor->data + offset, tensor->data + offset + size};
}

static void free_buffer(gg_buffer *buffer) {
    device *own = ours(buffer)->device;
    if (!device_enter(own)) return;
    storage_destroy(ours(buffer));
    device_leave_for_good(own);
}

static void *get_base(gg_buffer *buffer) { return ours(buffer)->base; }

/* Packing a model's matrix as it arrives saves reading it back at its first product. */
static bool is_packed_on_arrival(gg_buffer *buffer, const gg_tensor *tensor, size_t size) {
    return fields_of(buffer)->usage == GG_USAGE_WEIGHTS && size == ggml.nbytes(tensor) &&
           is_whole_weight(tensor) && can_pack_in_place(ours(buffer)->device, tensor);
}

static void set_tensor(gg_buffer *buffer, gg_tensor *tensor, const void *data, size_t offset,
                       size_t size) {
    storage *self = ours(buffer);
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

static void memset_tensor(gg_buffer *buffer, gg_tensor *tensor, uint8_t value, size_t offset,
                          size_t size) {
    fill_range(ours(buffer), part_of(tensor, offset, size), value);
}

static void clear_buffer(gg_buffer *buffer, uint8_t value) {
    storage *self = ours(buffer);
    fill_range(self, (range){self->base, self->base + fields_of(buffer)->size}, value);
}

static void get_tensor(gg_buffer *buffer, const gg_tensor *tensor, void *data, size_t offset,
                       size_t size) {
    storage *self = ours(buffer);
    if (!device_enter(self->device)) return;
    pm_error error;
    pm_status status = storage_read(self, part_of(tensor, offset, size), data, &error);
    /* NaNs, which nobody takes for a result. */
    if (status != PM_OK) memset(data, 0xff, size);
    device_note(self->device, status, &error);
    device_leave(self->device);
}

static gg_buffer *wrap_storage(gg_buffer_type *type, storage *self, size_t size) {
    typedef gg_buffer *version_2(gg_buffer_type *, gg_buffer_i_2, void *, size_t);
    typedef gg_buffer *version_3(gg_buffer_type *, gg_buffer_i_3, void *, size_t);
    gg_buffer_i_3 calls = {.older = {.free_buffer = free_buffer,
                                     .get_base = get_base,
                                     .memset_tensor = memset_tensor,
                                     .set_tensor = set_tensor,
                                     .get_tensor = get_tensor,
                                     .clear = clear_buffer}};
    if (!ggml.has_set_tensor_n)
        return ((version_2 *)ggml.buffer_init)(type, calls.older, self, size);
    return ((version_3 *)ggml.buffer_init)(type, calls, self, size);
}

static device *device_of(gg_buffer_type *type) {
    return (device *)((char *)type - offsetof(device, buffer_type));
}

static gg_buffer *alloc_buffer(gg_buffer_type *type, size_t size) {
    device *own = device_of(type);
    if (!device_enter(own)) return NULL;
    storage *created = NULL;
    pm_error error;
    if (storage_create(own, size, &created, &error) == PM_OK)
        own->users++;
    else
        device_log_error(own, &error);
    device_leave(own);
    return created ? wrap_storage(type, created, size) : NULL;
}

static const char *get_name(gg_buffer_type *type) { return device_of(type)->name; }

static size_t get_alignment(gg_buffer_type *type) {
    (void)type;
    return PM_WEIGHT_ALIGNMENT;
}

/* Kernels take a tensor's address, so a buffer must be one allocation. */
static size_t get_max_size(gg_buffer_type *type) {
    device *own = device_of(type);
    if (!device_enter(own)) return SIZE_MAX;
    size_t largest = own->limits.allocation;
    device_leave(own);
    return largest;
}

static size_t get_alloc_size(gg_buffer_type *type, const gg_tensor *tensor) {
    device *own = device_of(type);
    if (!is_whole_weight(tensor) || !device_enter(own)) return ggml.nbytes(tensor);
    size_t room = storage_alloc_size(own, tensor);
    device_leave(own);
    return room;
}

#define BUFFER_TYPE_OF(self)                                                                       \
    {                                                                                              \
        .get_name = get_name, .alloc_buffer = alloc_buffer, .get_alignment = get_alignment,        \
        .get_max_size = get_max_size, .get_alloc_size = get_alloc_size, .device = &(self)->theirs  \
    }

void buffer_type_describe(device *self) {
    if (!ggml.has_alloc_buffer_n)
        self->buffer_type.version_2 = (gg_buffer_type_2)BUFFER_TYPE_OF(self);
    else
        self->buffer_type.version_3 = (gg_buffer_type_3)BUFFER_TYPE_OF(self);
}
