/* Source formats: how each family's bytes become canonical strips, and back. */
#ifndef PM_FORMATS_FORMAT_H
#define PM_FORMATS_FORMAT_H

#include "core/tile.h"

typedef struct pm_importer pm_importer;

typedef struct pm_format {
    char name[48];
    pm_scheme scheme;
    uint32_t k_multiple;
    int32_t ggml_type; /* or -1 */
    const pm_importer *importer;
} pm_format;

/* A checked pm_weight_desc: no size is 0, m, k and count are below 2^31, k suits the format, and no
 * byte count overflows. The global scale is part of format.scheme.factor. */
typedef struct pm_shape {
    pm_format format;
    uint64_t m, k, count;
    double global_scale;
    const float *matrix_scales;   /* borrowed; NULL if there are none */
    const uint32_t *column_order; /* likewise; see pm_check_column_order() */
} pm_shape;

/* The format's scheme, with the matrix's own scale in its factor. */
static inline pm_scheme pm_shape_scheme(const pm_shape *shape, uint64_t matrix) {
    pm_scheme scheme = shape->format.scheme;
    if (shape->matrix_scales) scheme.factor *= shape->matrix_scales[matrix];
    return scheme;
}

pm_status pm_format_parse(const char *name, pm_format *format, pm_error *error);
/* False for a type that we cannot import. */
bool pm_format_from_ggml(uint32_t ggml_type, pm_format *format);

/* Fills a caller's description. One from an older header is refused if it would lose a field. */
pm_status pm_desc_write(pm_weight_desc *theirs, const pm_weight_desc *ours, pm_error *error);

/* These take the caller's structs as they came, and check them. */
pm_status pm_shape_read(const pm_weight_desc *desc, pm_shape *shape, pm_error *error);
/* It takes time in proportion to k, so only those who use a matrix's order check it. */
pm_status pm_check_column_order(const pm_shape *shape, uint64_t matrix, pm_error *error);
pm_status pm_source_read(const pm_shape *shape, uint64_t rows, const pm_source *theirs,
                         pm_source *source, pm_error *error);
pm_status pm_target_read(const pm_shape *shape, uint64_t rows, const pm_target *theirs,
                         pm_target *target, pm_error *error);

static inline pm_source pm_target_as_source(const pm_target *target) {
    return (pm_source){sizeof(pm_source), target->data,        target->scales,      target->offsets,
                       target->data_size, target->scales_size, target->offsets_size};
}

/* Where a strip lies in arrays of `rows` rows. `column` is a multiple of PM_TILE_COLUMNS. */
typedef struct pm_place {
    uint64_t rows, row, column;
} pm_place;

/* Writes every field that the scheme uses, with zeros past the row's end. */
void pm_import_strip(const pm_shape *shape, const pm_source *source, pm_place place,
                     pm_strip *strip);
/* Puts the strip's exact values in their places among the k of its row. */
void pm_place_values(const pm_shape *shape, uint64_t matrix, const pm_strip *strip, uint64_t column,
                     float *row);
/* Takes a strip that an import gave, or one of all zero bits. Threads may export different rows. */
void pm_export_strip(const pm_shape *shape, const pm_strip *strip, pm_place place,
                     const pm_target *target);

#endif
