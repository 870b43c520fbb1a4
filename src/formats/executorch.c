/* ExecuTorch's symmetric linears: rows of codes, and scales [groups][rows]. Its serializer may pad
 * the rows of the scales to a multiple of 4, which their size then shows. */
#include "formats/arrays.h"
#include "formats/family.h"
#include "formats/rounders.h"

enum { PADDED_ROWS = 4 };

static size_t row_bytes(const pm_shape *shape) {
    return pm_divide_up(shape->k * shape->format.scheme.bits, 8);
}

static size_t scale_bytes(const pm_shape *shape, uint64_t rows) {
    return rows * (shape->k / pm_source_group(shape)) * pm_scale_size(shape->format.scheme.scale);
}

static pm_sizes measure(const pm_shape *shape, uint64_t rows) {
    return (pm_sizes){.data = rows * row_bytes(shape), .scales = scale_bytes(shape, rows)};
}

static pm_sizes measure_padded(const pm_shape *shape, uint64_t rows) {
    return (pm_sizes){.data = rows * row_bytes(shape),
                      .scales = scale_bytes(shape, pm_round_up(rows, PADDED_ROWS))};
}

static size_t strip_offset(const pm_shape *shape, pm_place place) {
    return place.row * row_bytes(shape) + place.column / 8 * shape->format.scheme.bits;
}

/* Walks through a strip's groups, several of which may share one scale of the source. */
typedef struct scale_walk {
    size_t index, pitch; /* of the source's scale, and from one to the next */
    uint32_t into, span; /* columns into the source's group, and in all of it */
    uint32_t step, groups;
} scale_walk;

static inline scale_walk start_walk(const pm_shape *shape, pm_place place, size_t scales_size) {
    uint32_t span = (uint32_t)pm_source_group(shape), column = (uint32_t)place.column;
    uint32_t step = pm_scheme_strip_group(&shape->format.scheme);
    bool padded = place.rows % PADDED_ROWS && scales_size != scale_bytes(shape, place.rows);
    size_t pitch = padded ? pm_round_up(place.rows, PADDED_ROWS) : place.rows;
    return (scale_walk){.index = column / span * pitch + place.row,
                        .pitch = pitch,
                        .into = column % span,
                        .span = span,
                        .step = step,
                        .groups = (pm_strip_columns(shape, place) + step - 1) / step};
}

static void advance(scale_walk *walk) {
    walk->into += walk->step;
    if (walk->into < walk->span) return;
    walk->into = 0;
    walk->index += walk->pitch;
}

static void read_scales(const pm_shape *shape, const pm_source *source, pm_place place,
                        pm_strip *strip) {
    size_t size = pm_scale_size(shape->format.scheme.scale);
    scale_walk walk = start_walk(shape, place, source->scales_size);
    for (size_t g = 0; g < walk.groups; g++, advance(&walk))
        strip->scales[g] = pm_load_scale(source->scales, size, walk.index);
}

static void write_scales(const pm_shape *shape, const pm_strip *strip, pm_place place,
                         const pm_target *target) {
    size_t size = pm_scale_size(shape->format.scheme.scale);
    scale_walk walk = start_walk(shape, place, target->scales_size);
    /* The padding follows the last row, whose thread clears it. */
    size_t padding = place.row + 1 == place.rows ? walk.pitch - place.rows : 0;
    for (size_t g = 0; g < walk.groups; g++, advance(&walk)) {
        pm_store_scale(target->scales, size, walk.index, strip->scales[g]);
        for (size_t i = 1; i <= padding; i++)
            pm_store_scale(target->scales, size, walk.index + i, 0);
    }
}

/* linear_qcs4w has the even column in the high nibble, and pads an odd k with a zero weight. */
static void read_high_first(const uint8_t *restrict bytes, size_t columns,
                            uint8_t *restrict codes) {
    for (size_t i = 0; i < columns / 2; i++) {
        codes[2 * i] = bytes[i] >> 4;
        codes[2 * i + 1] = bytes[i] & 15;
    }
    if (columns % 2) codes[columns - 1] = bytes[columns / 2] >> 4;
}

static void write_high_first(const uint8_t *restrict codes, size_t columns,
                             uint8_t *restrict bytes) {
    for (size_t i = 0; i < columns / 2; i++)
        bytes[i] = (uint8_t)(codes[2 * i] << 4 | codes[2 * i + 1]);
    if (columns % 2) bytes[columns / 2] = (uint8_t)(codes[columns - 1] << 4 | 8);
}

static void read_strip(const pm_shape *shape, const pm_source *source, pm_place place,
                       pm_strip *strip) {
    const uint8_t *bytes = (const uint8_t *)source->data + strip_offset(shape, place);
    uint32_t columns = pm_strip_columns(shape, place);
    if (shape->format.scheme.bits == 8)
        pm_flip_signs(bytes, columns, strip->codes);
    else if (shape->format.scheme.group)
        pm_read_stream(bytes, 4, columns, strip->codes);
    else
        read_high_first(bytes, columns, strip->codes);
    read_scales(shape, source, place, strip);
}

static void write_strip(const pm_shape *shape, const pm_strip *strip, pm_place place,
                        const pm_target *target) {
    uint8_t *bytes = (uint8_t *)target->data + strip_offset(shape, place);
    uint32_t columns = pm_strip_columns(shape, place);
    if (shape->format.scheme.bits == 8)
        pm_flip_signs(strip->codes, columns, bytes);
    else if (shape->format.scheme.group)
        pm_write_stream(strip->codes, 4, 0, columns, bytes);
    else
        write_high_first(strip->codes, columns, bytes);
    write_scales(shape, strip, place, target);
}

static const pm_source_layout layout = {measure, measure_padded, read_strip, write_strip};
static const pm_importer importer = {.layout = &layout, .rounder = &pm_torch_symmetric_rounder};

static bool parse(const char *rest, pm_format *format) {
    format->scheme = (pm_scheme){.bits = 4, .factor = 1};
    format->k_multiple = 1;
    if (pm_take_word(&rest, "int8")) {
        format->scheme.bits = 8;
    } else if (pm_take_word(&rest, "q4gsw")) {
        if (!pm_take_group(&rest, format)) return false;
    } else if (!pm_take_word(&rest, "qcs4w")) {
        return false;
    }
    pm_scale_kind scale = pm_take_scale_type(&rest);
    if (*rest) return false;
    /* The default type is left out of the usual spelling. */
    if (scale == PM_SCALE_F32) *strrchr(format->name, '_') = '\0';
    format->scheme.scale = scale == PM_SCALE_NONE ? PM_SCALE_F32 : scale;
    format->scheme.zero = 1u << (format->scheme.bits - 1);
    format->importer = &importer;
    return true;
}

static const char *const examples[] = {
    "et_int8",      "et_int8_bf16",     "et_qcs4w",           "et_qcs4w_f16",  "et_q4gsw_g16_f16",
    "et_q4gsw_g32", "et_q4gsw_g64_f16", "et_q4gsw_g128_bf16", "et_q4gsw_g256", NULL};

const pm_family pm_executorch_family = {
    .prefix = "et_",
    .pattern = "et_int8[_<type>], et_qcs4w[_<type>], et_q4gsw_g<group>[_<type>]",
    .parameters = "group is a multiple of 16 up to 1048576, and type is f16, bf16 or f32",
    .examples = examples,
    .parse = parse};
