/* MLX: one stream of codes, and arrays [rows][k / group] of scales and of offsets, its "biases". */
#include "formats/arrays.h"
#include "formats/family.h"
#include "formats/rounders.h"

static pm_sizes measure(const pm_shape *shape, uint64_t rows) {
    const pm_scheme *scheme = &shape->format.scheme;
    size_t scales = rows * (shape->k / scheme->group) * pm_scale_size(scheme->scale);
    return (pm_sizes){rows * (shape->k / 8) * scheme->bits, scales,
                      scheme->has_offset ? scales : 0};
}

/* A strip's part of the arrays. */
typedef struct span {
    size_t first_byte, first_group, groups, scale_size;
    uint32_t columns;
} span;

static inline span find_span(const pm_shape *shape, pm_place place) {
    const pm_scheme *scheme = &shape->format.scheme;
    uint64_t first = place.row * shape->k + place.column;
    uint32_t columns = pm_strip_columns(shape, place);
    int shift = __builtin_ctz(scheme->group);
    return (span){first / 8 * scheme->bits, first >> shift, columns >> shift,
                  pm_scale_size(scheme->scale), columns};
}

static inline void read_scales(span part, const void *array, uint32_t *scales) {
    for (size_t g = 0; g < part.groups; g++)
        scales[g] = pm_load_scale(array, part.scale_size, part.first_group + g);
}

static void write_scales(span part, const uint32_t *scales, void *array) {
    for (size_t g = 0; g < part.groups; g++)
        pm_store_scale(array, part.scale_size, part.first_group + g, scales[g]);
}

static void read_strip(const pm_shape *shape, const pm_source *source, pm_place place,
                       pm_strip *strip) {
    const pm_scheme *scheme = &shape->format.scheme;
    span part = find_span(shape, place);
    pm_read_stream((const uint8_t *)source->data + part.first_byte, scheme->bits, part.columns,
                   strip->codes);
    read_scales(part, source->scales, strip->scales);
    if (scheme->has_offset) read_scales(part, source->offsets, strip->offsets);
}

static void write_strip(const pm_shape *shape, const pm_strip *strip, pm_place place,
                        const pm_target *target) {
    const pm_scheme *scheme = &shape->format.scheme;
    span part = find_span(shape, place);
    pm_write_stream(strip->codes, scheme->bits, 0, part.columns,
                    (uint8_t *)target->data + part.first_byte);
    write_scales(part, strip->scales, target->scales);
    if (scheme->has_offset) write_scales(part, strip->offsets, target->offsets);
}

static const pm_source_layout layout = {
    .measure = measure, .read = read_strip, .write = write_strip};
static const pm_importer affine = {.layout = &layout, .rounder = &pm_mlx_affine_rounder};
static const pm_importer mxfp4 = {.layout = &layout, .is_searched = true};
static const pm_importer mxfp8 = {.layout = &layout};
/* MLX's global scale is the tensor's largest magnitude: the largest scale times the largest code.
 */
static const pm_importer nvfp4 = {
    .layout = &layout, .is_searched = true, .global_scale_unit = 448 * 6};

const pm_format pm_mlx_formats[] = {
    {"mlx_mxfp4", PM_MXFP4_SCHEME, 32, -1, &mxfp4},
    {"mlx_nvfp4", PM_NVFP4_SCHEME, 16, -1, &nvfp4},
    {"mlx_mxfp8",
     {.code = PM_CODE_E4M3, .scale = PM_SCALE_E8M0, .bits = 8, .group = 32, .factor = 2},
     32,
     -1,
     &mxfp8},
    {.name = ""},
};

static bool parse_affine(const char *rest, pm_format *format) {
    uint32_t bits = pm_take_number(&rest);
    uint32_t group = pm_take_word(&rest, "_g") ? pm_take_number(&rest) : 0;
    pm_scale_kind scale = pm_take_scale_type(&rest);
    if (bits < 2 || bits == 7 || bits > 8) return false;
    if (group != 32 && group != 64 && group != 128) return false;
    if (scale == PM_SCALE_NONE || *rest) return false;
    format->scheme =
        (pm_scheme){.scale = scale, .bits = bits, .group = group, .has_offset = true, .factor = 1};
    format->k_multiple = group;
    format->importer = &affine;
    return true;
}

static const char *const examples[] = {
    "mlx_affine2_g32_bf16", "mlx_affine3_g128_f16",  "mlx_affine4_g64_f16", "mlx_affine4_g64_bf16",
    "mlx_affine5_g32_f32",  "mlx_affine6_g128_bf16", "mlx_affine8_g64_f32", NULL};

const pm_family pm_mlx_affine_family = {
    .prefix = "mlx_affine",
    .pattern = "mlx_affine<bits>_g<group>_<type>",
    .parameters =
        "bits is 2, 3, 4, 5, 6 or 8, group is 32, 64 or 128, and type is f16, bf16 or f32",
    .examples = examples,
    .parse = parse_affine};
