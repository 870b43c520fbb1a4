/* What a format's importer provides, and the tables that list the formats. */
#ifndef PM_FORMATS_IMPORTER_H
#define PM_FORMATS_IMPORTER_H

#include "core/numbers.h"
#include "formats/format.h"

typedef struct pm_block pm_block;
typedef struct pm_rounder pm_rounder;

typedef struct pm_sizes {
    size_t data, scales, offsets;
} pm_sizes;

/* How a family of formats lays out its arrays. */
typedef struct pm_source_layout {
    pm_sizes (*measure)(const pm_shape *shape, uint64_t rows);
    /* The sizes with the padding that the format's serializer may add. NULL if there is none. */
    pm_sizes (*measure_padded)(const pm_shape *shape, uint64_t rows);
    /* Any bytes are valid. It need not write past the row's end. */
    void (*read)(const pm_shape *shape, const pm_source *source, pm_place place, pm_strip *strip);
    void (*write)(const pm_shape *shape, const pm_strip *strip, pm_place place,
                  const pm_target *target);
} pm_source_layout;

struct pm_importer {
    const pm_source_layout *layout;
    const pm_block *block;     /* for pm_block_layout */
    const pm_rounder *rounder; /* for pm_quantize(), if it follows the format's own library */
    bool is_searched;          /* pm_quantize() uses search.h instead */
    int inner_limit;           /* for that search: the inner scale of the largest magnitude */
    float global_scale_unit;   /* the global scale that changes nothing; 0 if there is none */
    bool avoids_lowest_code;   /* its own library never writes it, and may mishandle it */
};

/* Each list ends with an empty name. */
extern const pm_format pm_dense_formats[], pm_ggml_formats[], pm_ggml_k_formats[],
    pm_ggml_grid_formats[], pm_mlx_formats[], pm_scaled_formats[];

/* The columns of the row that the strip holds. */
static inline uint32_t pm_strip_columns(const pm_shape *shape, pm_place place) {
    return (uint32_t)pm_min(shape->k - place.column, PM_TILE_COLUMNS);
}

/* As pm_format_info.group. Outside blocks, the scheme may repeat a scale over smaller groups. */
static inline uint32_t pm_format_group(const pm_format *format) {
    return format->importer->block || !format->scheme.group ? format->scheme.group
                                                            : format->k_multiple;
}

/* The columns that share a scale in the source. */
static inline uint64_t pm_source_group(const pm_shape *shape) {
    return shape->format.scheme.group ? pm_format_group(&shape->format) : shape->k;
}

/* For the dense kinds. */
static inline pm_dtype pm_code_dtype(pm_code_kind code) {
    return code == PM_CODE_F32 ? PM_F32 : code == PM_CODE_F16 ? PM_F16 : PM_BF16;
}

/* These two are for the three float kinds of scale. */
static inline uint32_t pm_encode_scale(pm_scale_kind kind, float scale) {
    if (kind == PM_SCALE_F32) return pm_f32_bits(scale);
    return kind == PM_SCALE_F16 ? pm_f32_to_f16(scale) : pm_f32_to_bf16(scale);
}

static inline float pm_round_scale(pm_scale_kind kind, float scale) {
    if (kind == PM_SCALE_F32) return scale;
    uint16_t half = (uint16_t)pm_encode_scale(kind, scale);
    return kind == PM_SCALE_F16 ? pm_f16_to_f32(half) : pm_bf16_to_f32(half);
}

#define PM_TABLE_SCHEME(scale_, bits_, group_, factor_, ...)                                       \
    {                                                                                              \
        .code = PM_CODE_TABLE, .scale = (scale_), .bits = (bits_), .group = (group_),              \
        .table = __VA_ARGS__, .factor = (factor_)                                                  \
    }

/* Twice the values of E2M1, the 4-bit float. */
#define PM_FP4_TABLE                                                                               \
    { 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12 }
#define PM_MXFP4_SCHEME PM_TABLE_SCHEME(PM_SCALE_E8M0, 4, 32, 1, PM_FP4_TABLE)
#define PM_NVFP4_SCHEME PM_TABLE_SCHEME(PM_SCALE_E4M3, 4, 16, 0.5f, PM_FP4_TABLE)

#endif
