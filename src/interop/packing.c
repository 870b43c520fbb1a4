#include "interop/packing.h"

#include "backends/gpu/pack.h"
#include "formats/importer.h"
#include "runtime/weight.h"

static void import_strip(const pm_device_packing *work, const void *bytes, pm_strip *strip) {
    pm_source source = {.data = bytes, .data_size = work->strip_bytes};
    pm_import_strip(work->user, &source, (pm_place){.rows = 1}, strip);
}

/* Of the band that starts at this row. */
static uint64_t index_of_band(const pm_weight *weight, uint64_t row) {
    return row / weight->shape.m * weight->parts->bands + row % weight->shape.m / PM_TILE_ROWS;
}

pm_status pm_weight_enqueue_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                  uint64_t source, void *queue, pm_error *error) {
    const pm_shape *shape = &weight->shape;
    uint64_t in_matrix = first_row % shape->m, end = first_row + row_count;
    if (shape->format.ggml_type < 0 || pm_scheme_is_dense(&shape->format.scheme))
        return PM_CANNOT_PACK(error, shape->format.name);
    if ((in_matrix | end % shape->m) % PM_TILE_ROWS != 0 || weight->part_count > 1)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "the device packs only whole bands of %d rows, in one allocation",
                       PM_TILE_ROWS);
    if (shape->k > PM_GPU_LONGEST_K || (shape->m | row_count) > INT32_MAX)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "the device packs only fewer than 2^31 rows, with a k of up to 2^25");
    pm_shape one_strip = {.format = shape->format, .m = 1, .k = PM_TILE_COLUMNS, .count = 1};
    const pm_source_layout *layout = shape->format.importer->layout;
    pm_device_packing work = {
        .format = shape->format.name,
        .scheme = shape->format.scheme,
        .m = shape->m,
        .k = shape->k,
        .first_row = in_matrix,
        .bands = index_of_band(weight, end) - index_of_band(weight, first_row),
        .row_bytes = layout->measure(shape, 1).data,
        .strip_bytes = layout->measure(&one_strip, 1).data,
        .source = source,
        .target = weight->parts->memory->address + weight->parts->offset +
                  index_of_band(weight, first_row - in_matrix) * weight->band_bytes,
        .import = import_strip,
        .user = &one_strip};
    pm_device *device = weight->context->device;
    return device->backend->enqueue_packing(device, &work, queue, error);
}
