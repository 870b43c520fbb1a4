/* From floats to a source format. */
#include "core/error.h"
#include "formats/rounders.h"
#include "formats/search.h"

#include <inttypes.h>
#include <math.h>

static pm_status too_large(const pm_shape *shape, uint64_t at, pm_error *error) {
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "the values from row %" PRIu64 ", column %" PRIu64
                   " are too large for %s: it would store infinity",
                   at / shape->k, at % shape->k, shape->format.name);
}

static pm_status check_finite(const pm_shape *shape, const float *values, uint64_t count,
                              pm_error *error) {
    for (uint64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "the value in row %" PRIu64 ", column %" PRIu64
                           " is %s: only finite values can be quantized",
                           i / shape->k, i % shape->k, isnan(values[i]) ? "NaN" : "infinite");
    }
    return PM_OK;
}

static pm_status narrow_floats(const pm_shape *shape, const float *values, uint64_t count,
                               void *data, pm_error *error) {
    pm_dtype type = pm_code_dtype(shape->format.scheme.code);
    for (uint64_t i = 0; i < count; i++) {
        float narrowed;
        pm_store_float(type, &narrowed, 0, values[i]);
        if (isinf(pm_load_float(type, &narrowed, 0))) return too_large(shape, i, error);
    }
    for (uint64_t i = 0; i < count; i++) pm_store_float(type, data, i, values[i]);
    return PM_OK;
}

/* A pass of its own, so that a failure leaves the target as it was. */
static pm_status check_scales(const pm_shape *shape, const float *values, uint64_t count,
                              pm_error *error) {
    const pm_scheme *scheme = &shape->format.scheme;
    uint64_t group = pm_source_group(shape);
    for (uint64_t at = 0; at < count; at += group) {
        pm_fit fit = shape->format.importer->rounder->fit(scheme, values + at, group);
        if (!isfinite(pm_round_scale(scheme->scale, fit.scale)) ||
            !isfinite(pm_round_scale(scheme->scale, fit.offset)))
            return too_large(shape, at, error);
    }
    return PM_OK;
}

static void quantize_row(const pm_shape *shape, const float *row, pm_place place,
                         const pm_target *target) {
    const pm_scheme *scheme = &shape->format.scheme;
    const pm_rounder *rounder = shape->format.importer->rounder;
    uint64_t group = pm_source_group(shape);
    uint32_t width = pm_scheme_strip_group(scheme);
    pm_fit fit = {0};
    for (place.column = 0; place.column < shape->k; place.column += PM_TILE_COLUMNS) {
        pm_strip strip = {0};
        uint32_t columns = pm_strip_columns(shape, place);
        for (uint32_t first = 0; first < columns; first += width) {
            const float *values = row + place.column + first;
            if ((place.column + first) % group == 0) fit = rounder->fit(scheme, values, group);
            rounder->encode(scheme, fit, values, pm_min(width, columns - first),
                            strip.codes + first);
            strip.scales[first / width] = pm_encode_scale(scheme->scale, fit.scale);
            strip.offsets[first / width] = pm_encode_scale(scheme->scale, fit.offset);
        }
        pm_export_strip(shape, &strip, place, target);
    }
}

static pm_status search_rows(const pm_shape *shape, const float *values, const pm_target *target,
                             pm_error *error) {
    pm_search search;
    pm_search_init(&search, &shape->format);
    pm_place place = {.rows = shape->count * shape->m};
    for (uint64_t i = 0; i < place.rows * shape->k; i++) {
        if (fabsf(values[i]) > search.largest_weight)
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "the value in row %" PRIu64 ", column %" PRIu64
                           " is too large for %s, whose scales reach %g",
                           i / shape->k, i % shape->k, shape->format.name, search.largest_weight);
    }
    for (place.row = 0; place.row < place.rows; place.row++) {
        for (place.column = 0; place.column < shape->k; place.column += PM_TILE_COLUMNS) {
            pm_strip strip = {0};
            pm_search_strip(&search, values + place.row * shape->k + place.column,
                            pm_strip_columns(shape, place), &strip);
            pm_export_strip(shape, &strip, place, target);
        }
    }
    return PM_OK;
}

pm_status pm_quantize(const pm_weight_desc *desc, const float *values, const pm_target *target,
                      pm_error *error) {
    pm_shape shape;
    PM_TRY(pm_shape_read(desc, &shape, error));
    if (shape.matrix_scales)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "pm_quantize() takes no matrix_scales: divide the values by them, and leave "
                       "them out here");
    if (shape.column_order)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "pm_quantize() takes no column_order: put the values in that order, and "
                       "leave it out here");
    bool dense = pm_scheme_is_dense(&shape.format.scheme);
    const pm_importer *importer = shape.format.importer;
    if (!dense && !importer->rounder && !importer->is_searched)
        return PM_FAIL(
            error, PM_ERROR_UNSUPPORTED,
            "packmul cannot quantize to %s: use the format's own library, or one of f32, "
            "f16, bf16, q4_0, q4_1, q5_0, q5_1, q8_0, q4_K, q5_K, q6_K, iq4_nl, iq4_xs, mxfp4, "
            "nvfp4, mlx_mxfp4, mlx_nvfp4, mlx_affine* and et_*",
            shape.format.name);
    uint64_t rows = shape.count * shape.m, count = rows * shape.k;
    pm_target arrays;
    PM_TRY(pm_target_read(&shape, rows, target, &arrays, error));
    if (!values) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the values to quantize are NULL");
    PM_TRY(check_finite(&shape, values, count, error));
    if (dense) return narrow_floats(&shape, values, count, arrays.data, error);
    if (importer->is_searched) return search_rows(&shape, values, &arrays, error);
    PM_TRY(check_scales(&shape, values, count, error));
    for (uint64_t row = 0; row < rows; row++)
        quantize_row(&shape, values + row * shape.k, (pm_place){rows, row, 0}, &arrays);
    return PM_OK;
}
