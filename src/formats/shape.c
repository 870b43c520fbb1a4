/* Checking a caller's description of a weight, and of its arrays. */
#include "core/error.h"
#include "formats/importer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const double SMALLEST_SCALE = 1e-30, LARGEST_SCALE = 1e30;

static pm_status check_extent(const char *name, uint64_t extent, pm_error *error) {
    if (extent >= 1 && extent <= INT32_MAX) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT, "the weight's %s is %" PRIu64 ": it must be 1 to %d",
                   name, extent, INT32_MAX);
}

static pm_status check_extents(const pm_shape *shape, pm_error *error) {
    PM_TRY(check_extent("m", shape->m, error));
    PM_TRY(check_extent("k", shape->k, error));
    PM_TRY(check_extent("count", shape->count, error));
    if (shape->k % shape->format.k_multiple)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "k is %" PRIu64 ", but %s needs a multiple of %" PRIu32, shape->k,
                       shape->format.name, shape->format.k_multiple);
    /* Whole tiles at 8 bytes a weight are more than any source or packed form takes. */
    uint64_t rows = shape->count * pm_round_up(shape->m, PM_TILE_ROWS);
    if (rows > SIZE_MAX / 8 / pm_round_up(shape->k, PM_TILE_COLUMNS))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%" PRIu64 " matrices of %" PRIu64 " x %" PRIu64
                       " weights are too large to address",
                       shape->count, shape->m, shape->k);
    return PM_OK;
}

static pm_status apply_global_scale(pm_shape *shape, pm_error *error) {
    if (shape->global_scale == 0) return PM_OK;
    float unit = shape->format.importer->global_scale_unit;
    if (unit == 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "global_scale is %g, but %s has none: leave it at 0", shape->global_scale,
                       shape->format.name);
    if (!(shape->global_scale >= SMALLEST_SCALE && shape->global_scale <= LARGEST_SCALE))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "global_scale is %g: it must be from 1e-30 to 1e30, or 0 for none",
                       shape->global_scale);
    shape->format.scheme.factor *= (float)shape->global_scale / unit;
    return PM_OK;
}

/* The range keeps each factor, and the kernels' multiples of it, among the normal floats. */
static pm_status check_matrix_scales(const pm_shape *shape, pm_error *error) {
    for (uint64_t i = 0; shape->matrix_scales && i < shape->count; i++) {
        double scale = shape->matrix_scales[i];
        double size = fabs(scale) * (shape->global_scale ? shape->global_scale : 1);
        bool may_be_zero = !shape->format.scheme.divides;
        if ((size == 0 && may_be_zero) || (size >= SMALLEST_SCALE && size <= LARGEST_SCALE))
            continue;
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the scale of matrix %" PRIu64
                       " is %g: its magnitude%s must be from 1e-30 to 1e30%s",
                       i, scale, shape->global_scale ? " times global_scale" : "",
                       may_be_zero ? ", or 0" : "");
    }
    return PM_OK;
}

pm_status pm_shape_read(const pm_weight_desc *desc, pm_shape *shape, pm_error *error) {
    pm_weight_desc ours;
    PM_TRY(PM_READ_STRUCT(pm_weight_desc, &ours, desc, error));
    pm_shape read = {.m = ours.m,
                     .k = ours.k,
                     .count = ours.count ? ours.count : 1,
                     .global_scale = ours.global_scale,
                     .matrix_scales = ours.matrix_scales,
                     .column_order = ours.column_order};
    PM_TRY(pm_format_parse(ours.format, &read.format, error));
    PM_TRY(check_extents(&read, error));
    PM_TRY(apply_global_scale(&read, error));
    PM_TRY(check_matrix_scales(&read, error));
    *shape = read;
    return PM_OK;
}

pm_status pm_check_column_order(const pm_shape *shape, uint64_t matrix, pm_error *error) {
    if (!shape->column_order) return PM_OK;
    const uint32_t *order = shape->column_order + matrix * shape->k;
    bool *is_listed = calloc(shape->k, sizeof *is_listed);
    if (!is_listed)
        return PM_FAIL(error, PM_ERROR_HOST_MEMORY, "out of host memory for a column_order");
    uint64_t j = 0;
    while (j < shape->k && order[j] < shape->k && !is_listed[order[j]])
        is_listed[order[j++]] = true;
    free(is_listed);
    if (j == shape->k) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "column_order[%" PRIu64 "][%" PRIu64 "] is %" PRIu32
                   ", but a matrix must list each of its %" PRIu64 " columns once",
                   matrix, j, order[j], shape->k);
}

static bool ends_before(const pm_weight_desc *theirs, size_t pointer_offset) {
    return theirs && theirs->struct_size > sizeof theirs->struct_size &&
           theirs->struct_size < pointer_offset + sizeof(void *);
}

pm_status pm_desc_write(pm_weight_desc *theirs, const pm_weight_desc *ours, pm_error *error) {
    const char *lost = NULL;
    if (ours->matrix_scales && ends_before(theirs, offsetof(pm_weight_desc, matrix_scales)))
        lost = "matrix_scales";
    if (ours->column_order && ends_before(theirs, offsetof(pm_weight_desc, column_order)))
        lost = "its columns in a column_order";
    if (lost)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "the weight has %s, and this program's pm_weight_desc has no place for "
                       "them: rebuild it with the packmul.h of version %s",
                       lost, pm_version());
    return PM_WRITE_STRUCT(pm_weight_desc, theirs, ours, error);
}

/* One of a caller's three arrays, and the sizes that it may have. */
typedef struct array_check {
    const char *name;
    const void *pointer;
    size_t size, tight, padded;
} array_check;

static pm_status check_array(const pm_shape *shape, uint64_t rows, const char *type,
                             array_check array, pm_error *error) {
    if (array.size != array.tight && array.size != array.padded) {
        char or_padded[48] = "";
        if (array.padded != array.tight)
            snprintf(or_padded, sizeof or_padded, ", or %zu with padding", array.padded);
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%s.%s_size is %zu bytes, but %" PRIu64 " rows of %" PRIu64
                       " %s weights need %zu%s",
                       type, array.name, array.size, rows, shape->k, shape->format.name,
                       array.tight, or_padded);
    }
    if (array.size && !array.pointer)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.%s is NULL, but %s needs %zu bytes there",
                       type, array.name, shape->format.name, array.size);
    return PM_OK;
}

static pm_status check_arrays(const pm_shape *shape, uint64_t rows, const char *type,
                              const pm_source *arrays, pm_error *error) {
    const pm_source_layout *layout = shape->format.importer->layout;
    pm_sizes tight = layout->measure(shape, rows);
    pm_sizes padded = layout->measure_padded ? layout->measure_padded(shape, rows) : tight;
    const array_check checks[] = {
        {"data", arrays->data, arrays->data_size, tight.data, padded.data},
        {"scales", arrays->scales, arrays->scales_size, tight.scales, padded.scales},
        {"offsets", arrays->offsets, arrays->offsets_size, tight.offsets, padded.offsets}};
    for (size_t i = 0; i < PM_COUNT(checks); i++)
        PM_TRY(check_array(shape, rows, type, checks[i], error));
    return PM_OK;
}

pm_status pm_source_read(const pm_shape *shape, uint64_t rows, const pm_source *theirs,
                         pm_source *source, pm_error *error) {
    PM_TRY(PM_READ_STRUCT(pm_source, source, theirs, error));
    return check_arrays(shape, rows, "pm_source", source, error);
}

pm_status pm_target_read(const pm_shape *shape, uint64_t rows, const pm_target *theirs,
                         pm_target *target, pm_error *error) {
    PM_TRY(PM_READ_STRUCT(pm_target, target, theirs, error));
    pm_source arrays = pm_target_as_source(target);
    return check_arrays(shape, rows, "pm_target", &arrays, error);
}

pm_status pm_source_sizes(const pm_weight_desc *desc, pm_target *sizes, pm_error *error) {
    pm_shape shape;
    pm_target ours;
    PM_TRY(pm_shape_read(desc, &shape, error));
    PM_TRY(PM_READ_STRUCT(pm_target, &ours, sizes, error));
    pm_sizes tight = shape.format.importer->layout->measure(&shape, shape.count * shape.m);
    ours.data_size = tight.data;
    ours.scales_size = tight.scales;
    ours.offsets_size = tight.offsets;
    return PM_WRITE_STRUCT(pm_target, sizes, &ours, error);
}
