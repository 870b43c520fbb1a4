#include "packer.h"

/* Enough bands to fill the largest cards, and little enough for a card that is nearly full. */
enum { SCRATCH_BYTES = 16 << 20 };

static uint64_t first_row_of_band(const ggml_tensor *weight, uint64_t band) {
    uint64_t rows = (uint64_t)weight->ne[1], bands = divide_up(rows, BAND_ROWS);
    return band / bands * rows + band % bands * BAND_ROWS;
}

/* Each run of bands is copied aside and then packed. No band shrinks, so starting with the last
 * ones overwrites no row that is still plain. */
static pm_status enqueue_bands(const packer *self, const ggml_tensor *weight, pm_weight *packed,
                               pm_error *error) {
    uint64_t scratch, size = row_bytes(weight), rows = (uint64_t)weight->ne[1];
    uint64_t most = SCRATCH_BYTES / (BAND_ROWS * size);
    uint64_t end = (uint64_t)nrows(weight) / rows * divide_up(rows, BAND_ROWS);
    TRY(pm_cuda_get_buffer(self->scratch, &scratch, error));
    for (uint64_t first; end > 0; end = first) {
        first = end - min_u64(end, most);
        uint64_t row = first_row_of_band(weight, first);
        uint64_t count = first_row_of_band(weight, end) - row;
        CU_TRY(MemcpyDtoDAsync(scratch, (uintptr_t)weight->data + row * size, count * size,
                               self->stream),
               "copy a weight");
        TRY(pm_cuda_enqueue_write(packed, row, count, scratch, self->stream, error));
    }
    return PM_OK;
}

/* Another tensor may have had the same bytes packed in another shape. */
static bool has_room(packer *self, const storage *home, const ggml_tensor *weight) {
    if (!storage_packs_whole(home, weight) || storage_overlaps_packed(home, range_of(weight)) ||
        BAND_ROWS * row_bytes(weight) > SCRATCH_BYTES)
        return false;
    return self->scratch ||
           pm_buffer_create(home->device->context, SCRATCH_BYTES, &self->scratch, NULL) == PM_OK;
}

static bool card_packs(const packer *self, const ggml_tensor *weight, pm_weight *packed) {
    return pm_weight_band_bytes(packed) >= BAND_ROWS * row_bytes(weight) &&
           pm_cuda_enqueue_write(packed, 0, 0, 0, self->stream, NULL) == PM_OK;
}

pm_status packer_add(packer *self, storage *home, const ggml_tensor *weight, pm_error *error) {
    if (has_room(self, home, weight)) {
        TRY(storage_write_packed(home, weight, NULL, error));
        pm_weight *packed = storage_find(home, weight)->parts->weight;
        if (card_packs(self, weight, packed)) {
            pm_status status = enqueue_bands(self, weight, packed, error);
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
