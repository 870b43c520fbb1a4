#include "storage.h"

struct packed_tensor {
    range allocation; /* which the plain bytes start at, too */
    size_t row_bytes;
    int type;
    pm_weight_desc desc;
    packed_parts packed;
    range scales; /* of its SCALED_PART; or empty */
};

storage *storage_of(device *own, const ggml_tensor *tensor) {
    if (own->kind->find_storage) return own->kind->find_storage(own, tensor);
    return is_on(own, tensor) ? fields_of(owner_of(tensor)->buffer)->context : NULL;
}

static pm_status find_base(storage *self, pm_error *error) {
    uint64_t address = PM_WEIGHT_ALIGNMENT; /* ggml takes any aligned address but NULL */
    if (!self->device->kind->reads_host_memory)
        TRY(pm_vulkan_get_buffer(self->buffer, NULL, NULL, &address, error));
    memcpy((void *)&self->base, &address, sizeof self->base);
    return PM_OK;
}

static const device_queue *queue_of(const storage *self) { return self->device->kind->queue; }

/* It comes before the library reads or writes the memory. */
static pm_status flush(device *own, pm_error *error) {
    return own->kind->queue ? own->kind->queue->flush(own, error) : PM_OK;
}

static pm_status drain(const storage *self, pm_error *error) {
    return queue_of(self) ? queue_of(self)->drain(self->device, error) : PM_OK;
}

static void drop_recordings(const storage *self) {
    if (self->device->kind->drop_recordings) self->device->kind->drop_recordings(self->device);
}

/* Without a `base`, it allocates. */
static pm_status create(device *own, char *base, uint64_t size, storage **created,
                        pm_error *error) {
    storage *self = calloc(1, sizeof *self);
    if (!self) return NO_MEMORY(error, "a buffer");
    self->device = own;
    self->base = base;
    pm_status status =
        base ? pm_cuda_wrap_buffer(own->context, (uintptr_t)base, size, &self->buffer, error)
             : pm_buffer_create(own->context, size, &self->buffer, error);
    if (status == PM_OK && !base) status = find_base(self, error);
    own->allocated_bytes += pm_buffer_size(self->buffer);
    if (status == PM_OK) *created = self;
    if (status != PM_OK) storage_destroy(self);
    return status;
}

pm_status storage_create(device *own, uint64_t size, storage **created, pm_error *error) {
    return create(own, NULL, size, created, error);
}

pm_status storage_wrap(device *own, char *base, uint64_t size, storage **created, pm_error *error) {
    return create(own, base, size, created, error);
}

static void release_parts(const packed_parts *packed) {
    for (size_t i = 0; i < packed->count; i++) pm_weight_release(packed->parts[i].weight);
    pm_weight_release(packed->parts[SCALED_PART].weight);
}

void storage_destroy(storage *self) {
    pm_error error;
    device_note(self->device, drain(self, &error), &error);
    drop_recordings(self);
    for (size_t i = 0; i < self->packed_count; i++) release_parts(&self->packed[i].packed);
    self->device->packed_count -= self->packed_count;
    self->device->allocated_bytes -= pm_buffer_size(self->buffer);
    pm_buffer_release(self->buffer);
    free(self->packed);
    free(self);
}

/* ---- Sizes ---- */

pm_weight_desc weight_desc_of(const ggml_tensor *tensor) {
    return (pm_weight_desc){.struct_size = sizeof(pm_weight_desc),
                            .format = ggml.formats[tensor->type],
                            .k = (uint64_t)tensor->ne[0],
                            .m = (uint64_t)tensor->ne[1],
                            .count = (uint64_t)(tensor->ne[2] * tensor->ne[3])};
}

bool is_whole_weight(const ggml_tensor *tensor) {
    const ggml_tensor *owner = owner_of(tensor);
    return tensor->type < MAX_GGML_TYPES && ggml.formats[tensor->type] && op_of(owner) == OP_NONE &&
           is_empty_op(tensor) && nelements(tensor) > 0 && same_shape(tensor, owner) &&
           is_contiguous(tensor) && is_contiguous(owner);
}

/* 0 for a shape that the library refuses. */
static uint64_t packed_bytes(const device *own, const ggml_tensor *tensor, int64_t rows) {
    pm_weight_desc desc = weight_desc_of(tensor);
    desc.m = (uint64_t)rows;
    uint64_t bytes;
    return pm_weight_size(own->context, &desc, &bytes, NULL) == PM_OK ? bytes : 0;
}

/* Matrix units take f32 and bf16 only once they are packed. But most float tensors are no weights,
 * so they get only a few extra bytes, and none where they have few or short rows. */
bool can_pack_in_place(device *own, const ggml_tensor *tensor) {
    uint64_t bytes = packed_bytes(own, tensor, tensor->ne[1]), plain = ggml.nbytes(tensor);
    return bytes > 0 && (is_quantized(tensor) || bytes <= plain + plain / 64);
}

/* Models have side scales for NVFP4, which the library keeps behind the packed bytes. */
static uint64_t scaled_bytes(const device *own, const ggml_tensor *tensor) {
    pm_weight_desc desc = weight_desc_of(tensor);
    float *scales = tensor->type == GGML_TYPE_NVFP4 ? malloc(desc.count * sizeof *scales) : NULL;
    for (uint64_t i = 0; scales && i < desc.count; i++) scales[i] = 1;
    desc.matrix_scales = scales;
    uint64_t bytes = 0;
    pm_weight_size(own->context, &desc, &bytes, NULL);
    free(scales);
    return bytes;
}

uint64_t storage_alloc_size(device *own, const ggml_tensor *tensor) {
    bool may_grow = is_whole_weight(tensor) && can_pack_in_place(own, tensor);
    return max_u64(ggml.nbytes(tensor), may_grow ? scaled_bytes(own, tensor) : 0);
}

/* Whoever marks a buffer as one of weights has laid it out by our sizes. In any other, the next
 * tensor may follow the plain bytes at once: the client of ggml-rpc-server asks for few sizes, and
 * the server marks no buffer. */
static uint64_t allocation_size(device *own, const ggml_tensor *tensor) {
    bool was_asked =
        fields_of(owner_of(tensor)->buffer)->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    return was_asked ? storage_alloc_size(own, tensor) : ggml.nbytes(tensor);
}

/* How many rows of each matrix fit there once packed. Unless all do, it is a round number, so that
 * the results of the others stay aligned. */
static uint64_t rows_that_fit(const device *own, const ggml_tensor *tensor, uint64_t allocation) {
    enum { ROUND_ROWS = 64 };
    int64_t rows = tensor->ne[1];
    while (rows > 0 && packed_bytes(own, tensor, rows) > allocation)
        rows = (rows - 1) / ROUND_ROWS * ROUND_ROWS;
    return (uint64_t)rows;
}

/* ---- The list of packed tensors ---- */

static uint64_t offset_of(const storage *self, const char *address) {
    return (uint64_t)(address - self->base);
}

static size_t length_of(range place) { return (size_t)(place.end - place.first); }

static range plain_range(const packed_tensor *entry) {
    const char *first = entry->allocation.first;
    return (range){first, first + entry->desc.count * entry->desc.m * entry->row_bytes};
}

/* The index of the first that ends after this address. */
static size_t search(const storage *self, const char *address) {
    size_t low = 0, high = self->packed_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (self->packed[middle].allocation.end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static packed_tensor *first_overlapping(const storage *self, range place) {
    size_t index = search(self, place.first);
    bool found =
        index < self->packed_count && ranges_overlap(self->packed[index].allocation, place);
    return found ? &self->packed[index] : NULL;
}

bool storage_overlaps_packed(const storage *self, range place) {
    return first_overlapping(self, place);
}

static void drop(storage *self, packed_tensor *entry) {
    drop_recordings(self);
    release_parts(&entry->packed);
    self->device->packed_count--;
    memmove(entry, entry + 1,
            (size_t)(self->packed + --self->packed_count - entry) * sizeof *entry);
}

const packed_parts *storage_find(const storage *self, const ggml_tensor *tensor) {
    const packed_tensor *entry = first_overlapping(self, range_of(tensor));
    if (!entry || entry->allocation.first != tensor->data || entry->type != tensor->type)
        return NULL;
    pm_weight_desc desc = weight_desc_of(tensor);
    bool same =
        desc.m == entry->desc.m && desc.k == entry->desc.k && desc.count == entry->desc.count;
    return same ? &entry->packed : NULL;
}

/* ---- Reading and writing ---- */

/* Moves rows, numbered through all matrices, out to `target` or else in from `source`. */
static pm_status move_rows(const packed_tensor *entry, uint64_t first, uint64_t count, void *target,
                           const void *source, pm_error *error) {
    const packed_parts *packed = &entry->packed;
    for (uint64_t done = 0, rows; done < count; done += rows) {
        uint64_t matrix = (first + done) / entry->desc.m, row = (first + done) % entry->desc.m;
        const packed_part *part = &packed->parts[row >= packed->parts->rows];
        row -= part->first_row;
        rows = packed->count == 1 ? count : min_u64(count - done, part->rows - row);
        uint64_t at = done * entry->row_bytes, size = rows * entry->row_bytes;
        row += matrix * part->rows;
        if (target) {
            pm_target to = {
                .struct_size = sizeof to, .data = (char *)target + at, .data_size = size};
            TRY(pm_weight_export(part->weight, row, rows, &to, error));
        } else {
            pm_source from = {
                .struct_size = sizeof from, .data = (const char *)source + at, .data_size = size};
            TRY(pm_weight_write(part->weight, row, rows, &from, error));
        }
    }
    return PM_OK;
}

/* `place` lies within the entry's plain bytes. */
static pm_status export_bytes(const packed_tensor *entry, range place, void *data,
                              pm_error *error) {
    size_t from = (size_t)(place.first - entry->allocation.first), size = length_of(place);
    uint64_t first_row = from / entry->row_bytes;
    uint64_t rows = divide_up(from + size, entry->row_bytes) - first_row;
    char *whole_rows = rows * entry->row_bytes == size ? data : malloc(rows * entry->row_bytes);
    if (!whole_rows) return NO_MEMORY(error, "a weight's rows");
    pm_status status = move_rows(entry, first_row, rows, whole_rows, NULL, error);
    if (whole_rows == data) return status;
    if (status == PM_OK) memcpy(data, whole_rows + from % entry->row_bytes, size);
    free(whole_rows);
    return status;
}

static pm_status read_plain(storage *self, range place, void *data, pm_error *error) {
    uint64_t offset = offset_of(self, place.first);
    return queue_of(self) ? queue_of(self)->read(self, offset, data, length_of(place), error)
                          : pm_buffer_read(self->buffer, offset, data, length_of(place), error);
}

pm_status storage_start_read(storage *self, range place, void *data, pm_error *error) {
    for (range part = {.end = place.first}; part.end < place.end;) {
        part = (range){part.end, place.end};
        char *target = (char *)data + (part.first - place.first);
        const packed_tensor *entry = first_overlapping(self, part);
        bool is_packed = false;
        const char *border = place.end;
        if (entry) {
            range plain = plain_range(entry);
            is_packed = part.first >= plain.first && part.first < plain.end;
            border = is_packed                  ? plain.end
                     : part.first < plain.first ? plain.first
                                                : entry->allocation.end;
        }
        if (border < part.end) part.end = border;
        if (is_packed) TRY(flush(self->device, error));
        TRY(is_packed ? export_bytes(entry, part, target, error)
                      : read_plain(self, part, target, error));
    }
    return PM_OK;
}

pm_status storage_read(storage *self, range place, void *data, pm_error *error) {
    pm_error later;
    pm_status status = storage_start_read(self, place, data, error);
    pm_status arrived = drain(self, status == PM_OK ? error : &later);
    return status == PM_OK ? arrived : status;
}

void storage_get_tensor(storage *self, const ggml_tensor *tensor, void *data, size_t offset,
                        size_t size) {
    pm_error error;
    range place = {tensor->data + offset, tensor->data + offset + size};
    pm_status status = storage_read(self, place, data, &error);
    /* NaNs, which nobody takes for a result. */
    if (status != PM_OK) memset(data, 0xff, size);
    device_note(self->device, status, &error);
}

static pm_status fill(storage *self, uint64_t offset, uint8_t value, uint64_t size,
                      pm_error *error) {
    enum { PIECE_BYTES = 1 << 20 };
    void *piece = malloc(min_u64(size, PIECE_BYTES));
    if (!piece) return NO_MEMORY(error, "filling a buffer");
    memset(piece, value, min_u64(size, PIECE_BYTES));
    pm_status status = PM_OK;
    for (uint64_t at = 0; at < size && status == PM_OK; at += PIECE_BYTES)
        status = pm_buffer_write(self->buffer, offset + at, piece, min_u64(size - at, PIECE_BYTES),
                                 error);
    free(piece);
    return status;
}

static pm_status write_plain(storage *self, range place, const void *data, uint8_t value,
                             pm_error *error) {
    const device_queue *queue = queue_of(self);
    uint64_t offset = offset_of(self, place.first), size = length_of(place);
    if (size == 0) return PM_OK;
    if (queue)
        return data ? queue->write(self, offset, data, size, error)
                    : queue->fill(self, offset, value, size, error);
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
static pm_status unpack_or_drop(storage *self, range place, bool overwritten, pm_error *error) {
    for (packed_tensor *entry; (entry = first_overlapping(self, place));) {
        range plain = plain_range(entry), padding = {plain.end, entry->allocation.end};
        if (overwritten && plain.first >= place.first && plain.end <= place.end)
            drop(self, entry);
        else
            TRY(unpack_one(self, entry, error));
        /* The kernels of llama.cpp's CUDA back end read past the last row, and expect zeros. */
        TRY(write_plain(self, padding, NULL, 0, error));
    }
    return PM_OK;
}

pm_status storage_unpack(storage *self, range place, pm_error *error) {
    return unpack_or_drop(self, place, false, error);
}

static bool is_some_rows_of(const packed_tensor *entry, range place) {
    range plain = plain_range(entry);
    return place.first >= plain.first && place.end <= plain.end &&
           length_of(place) < length_of(plain) && length_of(place) % entry->row_bytes == 0 &&
           (size_t)(place.first - plain.first) % entry->row_bytes == 0;
}

pm_status write_packed_rows(device *own, pm_weight *weight, uint64_t first_row, uint64_t rows,
                            const void *data, uint64_t row_bytes, pm_error *error) {
    const device_queue *queue = own->kind->queue;
    pm_status status = queue ? queue->pack(own, weight, first_row, rows, data, row_bytes, error)
                             : PM_ERROR_UNSUPPORTED;
    if (status != PM_ERROR_UNSUPPORTED) return status;
    TRY(flush(own, error));
    pm_source source = {.struct_size = sizeof source, .data = data, .data_size = rows * row_bytes};
    return pm_weight_write(weight, first_row, rows, &source, error);
}

static pm_status write_rows(storage *self, const packed_tensor *entry, range place,
                            const void *data, pm_error *error) {
    uint64_t first = (size_t)(place.first - entry->allocation.first) / entry->row_bytes;
    uint64_t count = length_of(place) / entry->row_bytes;
    if (entry->packed.count == 1 && entry->packed.parts->is_in_place)
        return write_packed_rows(self->device, entry->packed.parts->weight, first, count, data,
                                 entry->row_bytes, error);
    TRY(flush(self->device, error));
    return move_rows(entry, first, count, NULL, data, error);
}

/* Whole rows, such as an expert for llama.cpp's cache of them, go straight into the packed weight.
 * Any other piece may end within a block, so the weight stays plain until it is next used. */
pm_status storage_write(storage *self, range place, const void *data, uint8_t value,
                        pm_error *error) {
    storage_forget_scales(self, place);
    const packed_tensor *entry = first_overlapping(self, place);
    if (entry && data && is_some_rows_of(entry, place))
        return write_rows(self, entry, place, data, error);
    TRY(unpack_or_drop(self, place, true, error));
    return write_plain(self, place, data, value, error);
}

/* ---- Packing ---- */

static pm_status create_weight(device *own, const ggml_tensor *tensor, const void *data,
                               const pm_weight_options *options, pm_weight **weight,
                               pm_error *error) {
    pm_weight_desc desc = weight_desc_of(tensor);
    pm_source source = {
        .struct_size = sizeof source, .data = data, .data_size = ggml.nbytes(tensor)};
    return pm_weight_create(own->context, &desc, data ? &source : NULL, options, weight, error);
}

static pm_status add_part(device *own, packed_tensor *entry, uint64_t first_row, uint64_t rows,
                          const pm_weight_options *options, pm_error *error) {
    pm_weight_desc desc = entry->desc;
    desc.m = rows;
    packed_part *part = &entry->packed.parts[entry->packed.count];
    *part = (packed_part){NULL, first_row, rows, .is_in_place = options != NULL};
    TRY(pm_weight_create(own->context, &desc, NULL, options, &part->weight, error));
    entry->packed.count++;
    return PM_OK;
}

static pm_status create_parts(storage *self, const ggml_tensor *tensor, const void *data,
                              packed_tensor *entry, pm_error *error) {
    device *own = self->device;
    pm_weight_options in_place = {.struct_size = sizeof in_place,
                                  .storage = self->buffer,
                                  .storage_offset = offset_of(self, tensor->data),
                                  .flags = data ? 0 : PM_WEIGHT_KEEP_STORAGE};
    uint64_t rows = entry->desc.m,
             fitting = rows_that_fit(own, tensor, length_of(entry->allocation));
    if (fitting == 0 || fitting == rows) {
        entry->packed = (packed_parts){{{.rows = rows, .is_in_place = fitting > 0}}, 1};
        return create_weight(own, tensor, data, fitting ? &in_place : NULL,
                             &entry->packed.parts->weight, error);
    }
    TRY(add_part(own, entry, 0, fitting, &in_place, error));
    TRY(add_part(own, entry, fitting, rows - fitting, NULL, error));
    return data ? move_rows(entry, 0, entry->desc.count * rows, NULL, data, error) : PM_OK;
}

pm_status storage_write_packed(storage *self, const ggml_tensor *tensor, const void *data,
                               pm_error *error) {
    packed_tensor entry = {
        .allocation = {tensor->data, tensor->data + allocation_size(self->device, tensor)},
        .row_bytes = row_bytes(tensor),
        .type = tensor->type,
        .desc = weight_desc_of(tensor)};
    TRY(unpack_or_drop(self, entry.allocation, true, error));
    TRY(flush(self->device, error));
    packed_tensor *list = realloc(self->packed, (self->packed_count + 1) * sizeof *list);
    if (!list) return NO_MEMORY(error, "a list of weights");
    self->packed = list;
    drop_recordings(self);
    pm_status status = create_parts(self, tensor, data, &entry, error);
    if (status != PM_OK) {
        release_parts(&entry.packed);
        return status;
    }
    size_t index = search(self, tensor->data);
    memmove(list + index + 1, list + index, (self->packed_count++ - index) * sizeof *list);
    list[index] = entry;
    self->device->packed_count++;
    return PM_OK;
}

void storage_abandon(storage *self, const ggml_tensor *tensor) {
    drop(self, first_overlapping(self, range_of(tensor)));
}

pm_status storage_pack(storage *self, const ggml_tensor *tensor, pm_error *error) {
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

pm_status storage_pack_copy(device *own, const ggml_tensor *tensor, pm_weight **copy,
                            pm_error *error) {
    storage *self = storage_of(own, tensor);
    if (!self) return create_weight(own, tensor, tensor->data, NULL, copy, error);
    void *bytes;
    pm_status status = read_new(self, range_of(tensor), &bytes, error);
    if (status == PM_OK) status = create_weight(own, tensor, bytes, NULL, copy, error);
    free(bytes);
    return status;
}

/* ---- Side scales ---- */

static pm_status add_scaled_part(storage *self, packed_tensor *entry, range scales,
                                 pm_error *error) {
    pm_weight_desc desc = entry->desc;
    pm_weight_options options = {.struct_size = sizeof options,
                                 .storage = self->buffer,
                                 .storage_offset = offset_of(self, entry->allocation.first),
                                 .flags = PM_WEIGHT_KEEP_STORAGE};
    packed_part *part = &entry->packed.parts[SCALED_PART];
    *part = (packed_part){NULL, 0, desc.m, .is_in_place = true};
    void *values;
    pm_status status = read_new(self, scales, &values, error);
    desc.matrix_scales = values;
    if (status == PM_OK)
        status =
            pm_weight_create(self->device->context, &desc, NULL, &options, &part->weight, error);
    if (status == PM_OK) entry->scales = scales;
    free(values);
    return status;
}

bool storage_scale(storage *self, const ggml_tensor *weight, const ggml_tensor *scales) {
    const packed_parts *packed = storage_find(self, weight);
    if (!packed || weight->type != GGML_TYPE_NVFP4 || storage_of(self->device, scales) != self)
        return false;
    packed_tensor *entry = first_overlapping(self, range_of(weight));
    if (entry->scales.first) return entry->scales.first == scales->data;
    pm_error error;
    return packed->count == 1 && packed->parts->is_in_place &&
           scaled_bytes(self->device, weight) <= length_of(entry->allocation) &&
           fields_of(scales->buffer)->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
           add_scaled_part(self, entry, range_of(scales), &error) == PM_OK;
}

void storage_forget_scales(storage *self, range written) {
    for (packed_tensor *entry = self->packed; entry < self->packed + self->packed_count; entry++) {
        if (!ranges_overlap(entry->scales, written)) continue;
        drop_recordings(self);
        pm_weight_release(entry->packed.parts[SCALED_PART].weight);
        entry->packed.parts[SCALED_PART].weight = NULL;
        entry->scales = (range){0};
    }
}
