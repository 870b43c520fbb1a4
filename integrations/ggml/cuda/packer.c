#include "packer.h"

/* Enough bands to fill the largest cards, and little enough for a card that is nearly full. */
enum { SCRATCH_BYTES = 16 << 20 };

/* A weight's plain rows, and the scratch that they pass through. */
typedef struct rows {
    uint64_t address, size; /* of the first, and of each */
    uint64_t in_matrix, matrices;
    uint64_t scratch;
    CUstream stream;
} rows;

static pm_status copy(const rows *plain, uint64_t to, uint64_t from, uint64_t size,
                      pm_error *error) {
    return driver_status(cu.MemcpyDtoDAsync(to, from, size, plain->stream), "copy a weight", error);
}

static pm_status pack_elsewhere(const rows *plain, const packed_part *part, pm_error *error) {
    for (uint64_t matrix = 0; matrix < plain->matrices; matrix++) {
        uint64_t first = matrix * plain->in_matrix + part->first_row;
        TRY(pm_cuda_enqueue_write(part->weight, matrix * part->rows, part->rows,
                                  plain->address + first * plain->size, plain->stream, error));
    }
    return PM_OK;
}

/* Moves the first `kept` rows of all matrices together. */
static pm_status close_gaps(const rows *plain, uint64_t kept, pm_error *error) {
    uint64_t size = kept * plain->size;
    for (uint64_t matrix = 1; matrix < plain->matrices && kept < plain->in_matrix; matrix++) {
        uint64_t from = plain->address + matrix * plain->in_matrix * plain->size;
        for (uint64_t at = 0, length; at < size; at += length) {
            length = min_u64(size - at, SCRATCH_BYTES);
            TRY(copy(plain, plain->scratch, from + at, length, error));
            TRY(copy(plain, plain->address + matrix * size + at, plain->scratch, length, error));
        }
    }
    return PM_OK;
}

static uint64_t first_row_of_band(const packed_part *part, uint64_t band) {
    uint64_t bands = divide_up(part->rows, BAND_ROWS);
    return band / bands * part->rows + band % bands * BAND_ROWS;
}

/* Each run of bands is copied aside and then packed. No band shrinks, so starting with the last
 * ones overwrites no row that is still plain. */
static pm_status pack_in_place(const rows *plain, const packed_part *part, pm_error *error) {
    uint64_t most = SCRATCH_BYTES / (BAND_ROWS * plain->size);
    TRY(close_gaps(plain, part->rows, error));
    for (uint64_t end = plain->matrices * divide_up(part->rows, BAND_ROWS), first; end > 0;
         end = first) {
        first = end - min_u64(end, most);
        uint64_t row = first_row_of_band(part, first), count = first_row_of_band(part, end) - row;
        TRY(copy(plain, plain->scratch, plain->address + row * plain->size, count * plain->size,
                 error));
        TRY(pm_cuda_enqueue_write(part->weight, row, count, plain->scratch, plain->stream, error));
    }
    return PM_OK;
}

/* The part that lies in place comes last, since it overwrites the other's rows. */
static pm_status pack_parts(const packer *self, const ggml_tensor *weight,
                            const packed_parts *packed, pm_error *error) {
    pm_weight_desc desc = weight_desc_of(weight);
    rows plain = {(uintptr_t)weight->data, row_bytes(weight), desc.m, desc.count,
                  .stream = self->stream};
    TRY(pm_cuda_get_buffer(self->scratch, &plain.scratch, error));
    for (size_t i = packed->count; i-- > 0;) {
        const packed_part *part = &packed->parts[i];
        TRY(part->is_in_place ? pack_in_place(&plain, part, error)
                              : pack_elsewhere(&plain, part, error));
    }
    return PM_OK;
}

static bool has_scratch_for(packer *self, const storage *home, const ggml_tensor *weight) {
    return BAND_ROWS * row_bytes(weight) <= SCRATCH_BYTES &&
           (self->scratch ||
            pm_buffer_create(home->device->context, SCRATCH_BYTES, &self->scratch, NULL) == PM_OK);
}

static bool card_packs(const packed_parts *packed, const ggml_tensor *weight) {
    for (const packed_part *part = packed->parts; part < packed->parts + packed->count; part++) {
        if (pm_weight_band_bytes(part->weight) < BAND_ROWS * row_bytes(weight) ||
            pm_cuda_enqueue_write(part->weight, 0, 0, 0, NULL, NULL) != PM_OK)
            return false;
    }
    return true;
}

void packer_compile(card *own, const ggml_tensor *weight) {
    pm_weight_desc desc = weight_desc_of(weight);
    desc.m = desc.count = 1;
    pm_weight *one_row;
    if (pm_weight_create(own->base.context, &desc, NULL, NULL, &one_row, NULL) != PM_OK) return;
    pm_cuda_enqueue_write(one_row, 0, 0, 0, NULL, NULL);
    pm_weight_release(one_row);
}

pm_status packer_add(packer *self, storage *home, const ggml_tensor *weight, pm_error *error) {
    /* Bytes that another tensor has had packed in another shape must first be turned back. */
    if (!storage_overlaps_packed(home, range_of(weight)) && has_scratch_for(self, home, weight)) {
        TRY(storage_write_packed(home, weight, NULL, error));
        const packed_parts *packed = storage_find(home, weight);
        if (card_packs(packed, weight)) {
            pm_status status = pack_parts(self, weight, packed, error);
            /* The weight may be half packed, and so must not be used again. */
            device_note(home->device, status, error);
            return status;
        }
        storage_abandon(home, weight);
    }
    CU_TRY(StreamSynchronize(self->stream), "pack weights");
    return storage_pack(home, weight, error);
}

pm_status packer_finish(packer *self, pm_error *error) {
    int result = self->scratch ? cu.StreamSynchronize(self->stream) : 0;
    pm_buffer_release(self->scratch);
    return driver_status(result, "pack weights", error);
}
