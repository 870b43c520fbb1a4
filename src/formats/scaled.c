/* The formats of PyTorch's checkpoints, with their rows one after another: a stream of codes,
 * scales [rows][groups], and for "uint" a byte [rows][groups] with each group's zero point. */
#include "formats/arrays.h"
#include "formats/family.h"

static size_t row_bytes(const pm_shape *shape) { return shape->k * shape->format.scheme.bits / 8; }

static pm_sizes measure(const pm_shape *shape, uint64_t rows) {
    size_t groups = rows * (shape->k / pm_source_group(shape));
    return (pm_sizes){rows * row_bytes(shape), groups * pm_scale_size(shape->format.scheme.scale),
                      shape->format.scheme.has_offset ? groups : 0};
}

static size_t strip_offset(const pm_shape *shape, pm_place place) {
    return place.row * row_bytes(shape) + place.column / 8 * shape->format.scheme.bits;
}

/* Several groups of a strip may share one scale of the source. */
static size_t scale_index(const pm_shape *shape, pm_place place, uint32_t first_column) {
    return (place.row * shape->k + place.column + first_column) / pm_source_group(shape);
}

static void read_strip(const pm_shape *shape, const pm_source *source, pm_place place,
                       pm_strip *strip) {
    const pm_scheme *scheme = &shape->format.scheme;
    const uint8_t *bytes = (const uint8_t *)source->data + strip_offset(shape, place);
    uint32_t columns = pm_strip_columns(shape, place), width = pm_scheme_strip_group(scheme);
    pm_read_stream(bytes, scheme->bits, columns, strip->codes);
    const uint8_t *zeros = source->offsets;
    for (uint32_t g = 0; g * width < columns; g++) {
        size_t index = scale_index(shape, place, g * width);
        strip->scales[g] = pm_load_scale(source->scales, pm_scale_size(scheme->scale), index);
        if (scheme->has_offset) strip->offsets[g] = zeros[index] & ((1u << scheme->bits) - 1);
    }
}

static void write_strip(const pm_shape *shape, const pm_strip *strip, pm_place place,
                        const pm_target *target) {
    const pm_scheme *scheme = &shape->format.scheme;
    uint8_t *bytes = (uint8_t *)target->data + strip_offset(shape, place);
    uint32_t columns = pm_strip_columns(shape, place), width = pm_scheme_strip_group(scheme);
    if (scheme->bits == 8)
        memcpy(bytes, strip->codes, columns);
    else
        pm_write_stream(strip->codes, scheme->bits, 0, columns, bytes);
    for (uint32_t g = 0; g * width < columns; g++) {
        size_t index = scale_index(shape, place, g * width);
        pm_store_scale(target->scales, pm_scale_size(scheme->scale), index, strip->scales[g]);
        if (scheme->has_offset) ((uint8_t *)target->offsets)[index] = (uint8_t)strip->offsets[g];
    }
}

static const pm_source_layout layout = {
    .measure = measure, .read = read_strip, .write = write_strip};
static const pm_importer importer = {.layout = &layout};

/* Takes "_row" or "_g<group>", and then the scales' type. The scheme has its bits. */
static bool parse_scales(const char *rest, pm_format *format) {
    /* Streams are read eight codes at a time, unless each is a byte. */
    format->k_multiple = format->scheme.bits == 8 ? 1 : 8;
    if (!pm_take_word(&rest, "_row") && !pm_take_group(&rest, format)) return false;
    format->scheme.scale = pm_take_scale_type(&rest);
    format->importer = &importer;
    return format->scheme.scale != PM_SCALE_NONE && !*rest;
}

static bool parse_int(const char *rest, pm_format *format) {
    uint32_t bits = pm_take_number(&rest);
    if (bits != 2 && bits != 4 && bits != 8) return false;
    format->scheme = (pm_scheme){.bits = bits, .zero = 1u << (bits - 1), .factor = 1};
    return parse_scales(rest, format);
}

static bool parse_uint(const char *rest, pm_format *format) {
    if (!parse_int(rest, format) || format->scheme.scale == PM_SCALE_F32) return false;
    format->scheme.zero_bits = format->scheme.bits == 8 ? 8 : 4;
    format->scheme.zero = 0;
    format->scheme.has_offset = true;
    return true;
}

static bool parse_fp8(const char *rest, pm_format *format) {
    format->scheme = (pm_scheme){.code = PM_CODE_E4M3, .bits = 8, .factor = 1};
    return parse_scales(rest, format);
}

/* compressed-tensors divides NVFP4's scales by the global one. A product with the inverse would be
 * rounded differently. */
const pm_format pm_scaled_formats[] = {
    {"fp4_g16_e4m3",
     {.code = PM_CODE_TABLE,
      .scale = PM_SCALE_E4M3,
      .bits = 4,
      .group = 16,
      .divides = true,
      .table = PM_FP4_TABLE,
      .factor = 2},
     16,
     -1,
     &importer},
    {.name = ""},
};

#define GROUPS "groups is row, or g and a multiple of 16 up to 1048576"

const pm_family pm_int_family = {.prefix = "int",
                                 .pattern = "int<bits>_<groups>_<type>",
                                 .parameters =
                                     "bits is 2, 4 or 8, " GROUPS ", and type is f16, bf16 or f32",
                                 .examples = (const char *const[]){"int4_g128_f16", NULL},
                                 .parse = parse_int};

const pm_family pm_uint_family = {
    .prefix = "uint",
    .pattern = "uint<bits>_<groups>_<type>",
    .parameters = "bits is 2, 4 or 8, " GROUPS ", and type is f16 or bf16",
    .examples = (const char *const[]){"uint2_g16_bf16", "uint4_g128_f16", "uint8_g32_f16",
                                      "uint8_row_f16", NULL},
    .parse = parse_uint};

const pm_family pm_fp8_family = {.prefix = "fp8",
                                 .pattern = "fp8_<groups>_<type>",
                                 .parameters = GROUPS ", and type is f16, bf16 or f32",
                                 .examples =
                                     (const char *const[]){"fp8_row_bf16", "fp8_g128_f32", NULL},
                                 .parse = parse_fp8};
