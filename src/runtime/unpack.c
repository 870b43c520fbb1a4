/* From a weight's bands back to values, or to its source format. */
#include "runtime/weight.h"

#include "core/numbers.h"

#include <inttypes.h>

/* Either destination holds the wanted rows alone. */
typedef struct unpacking {
    float *values;
    const pm_target *target;
    const pm_stretch *stretch;
} unpacking;

static void deliver(const unpacking *work, const pm_strip *strip, pm_place place) {
    const pm_shape *shape = &work->stretch->weight->shape;
    if (work->target) {
        pm_export_strip(shape, strip, place, work->target);
        return;
    }
    pm_place_values(shape, (work->stretch->wanted.first + place.row) / shape->m, strip,
                    place.column, work->values + place.row * shape->k);
}

static void unpack_band(void *argument, size_t index) {
    const unpacking *work = argument;
    const pm_stretch *stretch = work->stretch;
    const pm_weight *weight = stretch->weight;
    const pm_shape *shape = &weight->shape;
    const pm_layout *layout = weight->context->device->backend->layout;
    pm_rows held = pm_band_rows(stretch, index), rows = pm_band_wanted(stretch, index);
    const unsigned char *band = stretch->host + index * weight->band_bytes;

    pm_tile tile = {0};
    pm_place place = {.rows = stretch->wanted.end - stretch->wanted.first};
    for (; place.column < shape->k; place.column += PM_TILE_COLUMNS) {
        layout->unpack(&shape->format.scheme, shape->k, place.column, band, &tile);
        for (uint64_t row = rows.first; row < rows.end; row++) {
            place.row = row - stretch->wanted.first;
            deliver(work, &tile.rows[row - held.first], place);
        }
    }
}

static pm_status unpack_stretch(const pm_stretch *stretch, void *user, pm_error *error) {
    unpacking *work = user;
    pm_context *context = stretch->weight->context;
    if (stretch->staged)
        PM_TRY(pm_memory_read(context, stretch->part->memory, stretch->offset, stretch->host,
                              stretch->size, error));
    work->stretch = stretch;
    pm_parallel_for(&context->settings, stretch->bands, unpack_band, work);
    return PM_OK;
}

static pm_status unpack_rows(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                             unpacking work, pm_error *error) {
    return pm_weight_walk(weight, (pm_rows){first_row, first_row + row_count}, unpack_stretch,
                          &work, error);
}

pm_status pm_weight_export(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                           const pm_target *target, pm_error *error) {
    PM_TRY(pm_weight_check_rows(weight, first_row, row_count, error));
    if (row_count == 0) return PM_OK;
    pm_target ours;
    PM_TRY(pm_target_read(&weight->shape, row_count, target, &ours, error));
    return unpack_rows(weight, first_row, row_count, (unpacking){.target = &ours}, error);
}

pm_status pm_weight_unpack(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                           float *values, pm_error *error) {
    PM_TRY(pm_weight_check_rows(weight, first_row, row_count, error));
    if (row_count == 0) return PM_OK;
    PM_REQUIRE(values, error);
    return unpack_rows(weight, first_row, row_count, (unpacking){.values = values}, error);
}

pm_status pm_weight_gather(const pm_weight *weight, const uint64_t *rows, size_t row_count,
                           float *values, pm_error *error) {
    PM_REQUIRE(weight, error);
    if (row_count == 0) return PM_OK;
    PM_REQUIRE(rows, error);
    PM_REQUIRE(values, error);
    uint64_t total = weight->shape.count * weight->shape.m;
    for (size_t i = 0; i < row_count; i++) {
        if (rows[i] >= total)
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "rows[%zu] is %" PRIu64 ", but the weight has %" PRIu64 " rows", i,
                           rows[i], total);
    }
    for (size_t i = 0, run; i < row_count; i += run) {
        for (run = 1; i + run < row_count && rows[i + run] == rows[i] + run;) run++;
        PM_TRY(pm_weight_unpack(weight, rows[i], run, values + i * weight->shape.k, error));
    }
    return PM_OK;
}
