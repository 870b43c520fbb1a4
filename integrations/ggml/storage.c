#include "storage.h"

struct packed_tensor {
    range room; /* which the plain bytes start at, too */
    size_t row_bytes;
    int type;
    pm_weight_desc desc;
    pm_weight *weight;
};

storage *storage_of(device *own, const gg_tensor *tensor) {
    return is_on(own, tensor) ? fields_of(owner_of(tensor)->buffer)->context : NULL;
}

static pm_status find_base(storage *self, pm_error *error) {
    uint64_t address = PM_WEIGHT_ALIGNMENT; /* ggml takes any aligned address but NULL */
    if (!self->device->kind->reads_host_memory)
        TRY(pm_vulkan_get_buffer(self->buffer, NULL, NULL, &address, error));
    memcpy((void *)&self->base, &address, sizeof self->base);
    return PM_OK;
}

static pm_status finish_writes(const storage *self, pm_error *error) {
    const device_kind *kind = self->device->kind;
    return kind->finish_writes ? kind->finish_writes(self->device, error) : PM_OK;
}

static void forget_work(const storage *self) {
    if (self->device->kind->forget) self->device->kind->forget(self->device);
}

pm_status storage_create(device *own, uint64_t size, storage **created, pm_error *error) {
    storage *self = calloc(1, sizeof *self);
    if (!self) return NO_MEMORY(error, "a buffer");
    self->device = own;
    pm_status status = pm_buffer_create(own->context, size, &self->buffer, error);
    if (status == PM_OK) status = find_base(self, error);
    own->allocated_bytes += pm_buffer_size(self->buffer);
    if (status == PM_OK) *created = self;
    if (status != PM_OK) storage_destroy(self);
    return status;
}

void storage_destroy(storage *self) {
    pm_error error;
    device_note(self->device, finish_writes(self, &error), &error);
    forget_work(self);
    for (size_t i = 0; i < self->packed_count; i++) pm_weight_release(self->packed[i].weight);
    self->device->allocated_bytes -= pm_buffer_size(self->buffer);
    pm_buffer_release(self->buffer);
    free(self->packed);
    free(self);
}

/* ---- Sizes ---- */

static pm_weight_desc describe(const gg_tensor *tensor) {
    return (pm_weight_desc){.struct_size = sizeof(pm_weight_desc),
                            .format = ggml.formats[tensor->type],
                            .k = (uint64_t)tensor->ne[0],
                            .m = (uint64_t)tensor->ne[1],
                            .count = (uint64_t)(tensor->ne[2] * tensor->ne[3])};
}

bool is_whole_weight(const gg_tensor *tensor) {
    const gg_tensor *owner = owner_of(tensor);
    return tensor->type < MOST_GGML_TYPES && ggml.formats[tensor->type] &&
           op_of(owner) == OP_NONE && is_passive(tensor) && element_count(tensor) > 0 &&
           have_same_shape(tensor, owner) && is_contiguous(tensor) && is_contiguous(owner);
}

/* 0 for a shape that the library refuses. */
static uint64_t packed_bytes(const device *own, const gg_tensor *tensor) {
    pm_weight_desc desc = describe(tensor);
    uint64_t bytes;
    return pm_weight_size(own->context, &desc, &bytes, NULL) == PM_OK ? bytes : 0;
}

/* Matrix units take f32 and bf16 only once they are packed. But most float tensors are no weights,
 * so they get only a little extra room, and none where they have few or short rows. */
bool can_pack_in_place(device *own, const gg_tensor *tensor) {
    uint64_t bytes = packed_bytes(own, tensor), plain = ggml.tensor_bytes(tensor);
    return bytes > 0 && (is_quantized(tensor) || bytes <= plain + plain / 64);
}

uint64_t storage_room_for(device *own, const gg_tensor *tensor) {
    bool may_grow = is_whole_weight(tensor) && can_pack_in_place(own, tensor);
    return larger(ggml.tensor_bytes(tensor), may_grow ? packed_bytes(own, tensor) : 0);
}

/* ---- The list of packed tensors ---- */

static uint64_t offset_of(const storage *self, const char *address) {
    return (uint64_t)(address - self->base);
}

static size_t length_of(range place) { return (size_t)(place.end - place.first); }

static range plain_range(const packed_tensor *entry) {
    const char *first = entry->room.first;
    return (range){first, first + entry->desc.count * entry->desc.m * entry->row_bytes};
}

/* The index of the first that ends after this address. */
static size_t search(const storage *self, const char *address) {
    size_t low = 0, high = self->packed_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (self->packed[middle].room.end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static packed_tensor *first_overlapping(const storage *self, range place) {
    size_t index = search(self, place.first);
    bool found = index < self->packed_count && ranges_overlap(self->packed[index].room, place);
    return found ? &self->packed[index] : NULL;
}

static void drop(storage *self, packed_tensor *entry) {
    forget_work(self);
    pm_weight_release(entry->weight);
    memmove(entry, entry + 1,
            (size_t)(self->packed + --self->packed_count - entry) * sizeof *entry);
}

const pm_weight *storage_find(const storage *self, const gg_tensor *tensor) {
    const packed_tensor *entry = first_overlapping(self, range_of(tensor));
    if (!entry || entry->room.first != tensor->data || entry->type != tensor->type) return NULL;
    pm_weight_desc desc = describe(tensor);
    bool same =
        desc.m == entry->desc.m && desc.k == entry->desc.k && desc.count == entry->desc.count;
    return same ? entry->weight : NULL;
}

/* ---- Reading and writing ---- */

/* `place` lies within the entry's plain bytes. */
static pm_status export_bytes(const packed_tensor *entry, range place, void *data,
                              pm_error *error) {
    size_t from = (size_t)(place.first - entry->room.first), size = length_of(place);
    uint64_t first_row = from / entry->row_bytes;
    uint64_t rows = divide_up(from + size, entry->row_bytes) - first_row;
    pm_target target = {.struct_size = sizeof target, .data_size = rows * entry->row_bytes};
    target.data = target.data_size == size ? data : malloc(target.data_size);
    if (!target.data) return NO_MEMORY(error, "a weight's rows");
    pm_status status = pm_weight_export(entry->weight, first_row, rows, &target, error);
    if (target.data == data) return status;
    if (status == PM_OK) memcpy(data, (char *)target.data + from % entry->row_bytes, size);
    free(target.data);
    return status;
}

pm_status storage_read(storage *self, range place, void *data, pm_error *error) {
    TRY(finish_writes(self, error));
    for (range part = {.end = place.first}; part.end < place.end;) {
        part = (range){part.end, place.end};
        char *target = (char *)data + (part.first - place.first);
        const packed_tensor *entry = first_overlapping(self, part);
        range plain = entry ? plain_range(entry) : (range){place.end, place.end};
        bool is_packed = part.first >= plain.first && part.first < plain.end;
        const char *border = is_packed                  ? plain.end
                             : part.first < plain.first ? plain.first
                                                        : entry->room.end;
        if (border < part.end) part.end = border;
        TRY(is_packed ? export_bytes(entry, part, target, error)
                      : pm_buffer_read(self->buffer, offset_of(self, part.first), target,
                                       length_of(part), error));
    }
    return PM_OK;
}

static pm_status fill(storage *self, uint64_t offset, uint8_t value, uint64_t size,
                      pm_error *error) {
    enum { PIECE_BYTES = 1 << 20 };
    void *piece = malloc(smaller(size, PIECE_BYTES));
    if (!piece) return NO_MEMORY(error, "filling a buffer");
    memset(piece, value, smaller(size, PIECE_BYTES));
    pm_status status = PM_OK;
    for (uint64_t at = 0; at < size && status == PM_OK; at += PIECE_BYTES)
        status = pm_buffer_write(self->buffer, offset + at, piece, smaller(size - at, PIECE_BYTES),
                                 error);
    free(piece);
    return status;
}

static pm_status write_plain(storage *self, range place, const void *data, uint8_t value,
                             pm_error *error) {
    const device_kind *kind = self->device->kind;
    uint64_t offset = offset_of(self, place.first), size = length_of(place);
    if (size == 0 || (kind->defer_write && kind->defer_write(self, offset, data, value, size)))
        return PM_OK;
    TRY(finish_writes(self, error));
    return data ? pm_buffer_write(self->buffer, offset, data, size, error)
                : fill(self, offset, value, size, error);
}

/* The bytes go to `*bytes`, which the caller frees, also after a failure. */
static pm_status read_new(storage *self, range place, void **bytes, pm_error *error) {
    *bytes = malloc(length_of(place));
    return *bytes ? storage_read(self, place, *bytes, error) : NO_MEMORY(error, "a tensor's copy");
}

static pm_status unpack_one(storage *self, packed_tensor *entry, pm_error *error) {
    range plain = plain_range(entry);
    void *bytes;
    pm_status status = read_new(self, plain, &bytes, error);
    if (status == PM_OK) drop(self, entry);
    if (status == PM_OK) status = write_plain(self, plain, bytes, 0, error);
    free(bytes);
    return status;
}

/* With `overwritten`, those that lie wholly in `place` are not worth turning back. */
static pm_status vacate(storage *self, range place, bool overwritten, pm_error *error) {
    for (packed_tensor *entry; (entry = first_overlapping(self, place));) {
        range plain = plain_range(entry);
        if (overwritten && plain.first >= place.first && plain.end <= place.end)
            drop(self, entry);
        else
            TRY(unpack_one(self, entry, error));
    }
    return PM_OK;
}

pm_status storage_unpack(storage *self, range place, pm_error *error) {
    return vacate(self, place, false, error);
}

/* A piece of a weight may end within a block, so the weight stays plain until it is next used. */
pm_status storage_write(storage *self, range place, const void *data, uint8_t value,
                        pm_error *error) {
    TRY(vacate(self, place, true, error));
    return write_plain(self, place, data, value, error);
}

/* ---- Packing ---- */

static pm_status create_weight(device *own, const gg_tensor *tensor, const void *data,
                               const pm_weight_options *options, pm_weight **weight,
                               pm_error *error) {
    pm_weight_desc desc = describe(tensor);
    pm_source source = {
        .struct_size = sizeof source, .data = data, .data_size = ggml.tensor_bytes(tensor)};
    return pm_weight_create(own->context, &desc, &source, options, weight, error);
}

pm_status storage_write_packed(storage *self, const gg_tensor *tensor, const void *data,
                               pm_error *error) {
    packed_tensor entry = {{tensor->data, tensor->data + storage_room_for(self->device, tensor)},
                           row_bytes(tensor),
                           tensor->type,
                           describe(tensor),
                           NULL};
    TRY(vacate(self, entry.room, true, error));
    TRY(finish_writes(self, error));
    packed_tensor *list = realloc(self->packed, (self->packed_count + 1) * sizeof *list);
    if (!list) return NO_MEMORY(error, "a list of weights");
    self->packed = list;
    pm_weight_options options = {.struct_size = sizeof options,
                                 .storage = self->buffer,
                                 .storage_offset = offset_of(self, tensor->data)};
    forget_work(self);
    TRY(create_weight(self->device, tensor, data, &options, &entry.weight, error));
    size_t index = search(self, tensor->data);
    memmove(list + index + 1, list + index, (self->packed_count++ - index) * sizeof *list);
    list[index] = entry;
    return PM_OK;
}

pm_status storage_pack(storage *self, const gg_tensor *tensor, pm_error *error) {
    void *bytes;
    pm_status status = read_new(self, range_of(tensor), &bytes, error);
    if (status == PM_OK) {
        status = storage_write_packed(self, tensor, bytes, error);
        /* The tensor may be half packed, and so must not be used again. */
        device_note(self->device, status, error);
    }
    free(bytes);
    return status;
}

pm_status storage_pack_copy(device *own, const gg_tensor *tensor, pm_weight **copy,
                            pm_error *error) {
    storage *self = storage_of(own, tensor);
    if (!self) return create_weight(own, tensor, tensor->data, NULL, copy, error);
    void *bytes;
    pm_status status = read_new(self, range_of(tensor), &bytes, error);
    if (status == PM_OK) status = create_weight(own, tensor, bytes, NULL, copy, error);
    free(bytes);
    return status;
}
