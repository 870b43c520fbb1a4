/* Strips in and out of any format, and their values. */
#include "core/error.h"
#include "formats/importer.h"

#include <inttypes.h>

void pm_import_strip(const pm_shape *shape, const pm_source *source, pm_place place,
                     pm_strip *strip) {
    if (pm_strip_columns(shape, place) < PM_TILE_COLUMNS) memset(strip, 0, sizeof *strip);
    strip->outer_scale = strip->outer_offset = 0;
    shape->format.importer->layout->read(shape, source, place, strip);
}

void pm_export_strip(const pm_shape *shape, const pm_strip *strip, pm_place place,
                     const pm_target *target) {
    shape->format.importer->layout->write(shape, strip, place, target);
}

void pm_place_values(const pm_shape *shape, uint64_t matrix, const pm_strip *strip, uint64_t column,
                     float *row) {
    pm_scheme scheme = pm_shape_scheme(shape, matrix);
    uint32_t columns = pm_strip_columns(shape, (pm_place){.column = column});
    float stored[PM_TILE_COLUMNS];
    pm_strip_values(&scheme, strip, columns, shape->column_order ? stored : row + column);
    if (!shape->column_order) return;
    const uint32_t *order = shape->column_order + matrix * shape->k + column;
    for (uint32_t i = 0; i < columns; i++) row[order[i]] = stored[i];
}

pm_status pm_dequantize(const pm_weight_desc *desc, const pm_source *source, uint64_t first_row,
                        uint64_t row_count, float *values, pm_error *error) {
    pm_shape shape;
    pm_source arrays;
    PM_TRY(pm_shape_read(desc, &shape, error));
    pm_place place = {.rows = shape.count * shape.m};
    PM_TRY(pm_source_read(&shape, place.rows, source, &arrays, error));
    if (first_row > place.rows || row_count > place.rows - first_row)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%" PRIu64 " rows from row %" PRIu64 " go past the weight's %" PRIu64
                       " rows",
                       row_count, first_row, place.rows);
    if (row_count && !values)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "the array for the values is NULL");
    uint64_t end = first_row + row_count;
    for (uint64_t matrix = first_row / shape.m; row_count && matrix * shape.m < end; matrix++)
        PM_TRY(pm_check_column_order(&shape, matrix, error));
    for (place.row = first_row; place.row < end; place.row++, values += shape.k) {
        for (place.column = 0; place.column < shape.k; place.column += PM_TILE_COLUMNS) {
            pm_strip strip;
            pm_import_strip(&shape, &arrays, place, &strip);
            pm_place_values(&shape, place.row / shape.m, &strip, place.column, values);
        }
    }
    return PM_OK;
}
