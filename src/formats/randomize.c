/* Random weights of any format. Random bytes reach every code and inner scale that a format can
 * hold, so they are imported, given sane outer scales, and exported again. */
#include "core/error.h"
#include "formats/bits.h"
#include "formats/importer.h"

#include <float.h>
#include <math.h>

/* Enough weights to measure a format's root mean square to about 2%. */
enum { SAMPLE_STRIPS = 256 };

typedef struct generator {
    const pm_shape *shape;
    uint64_t state;
    float scale;             /* the typical one */
    float smallest, largest; /* of a scale's magnitude */
} generator;

/* SplitMix64. */
static uint64_t next_word(uint64_t *state) {
    uint64_t word = *state += 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

/* From 0 to 1, by the low 24 bits. */
static float fraction(uint64_t word) { return (float)(int32_t)(word & 0xffffff) * 0x1p-24f; }

static float clamp(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}

static void fill_bytes(uint64_t *state, uint8_t *bytes, size_t size) {
    uint64_t local = *state; /* which the stores below cannot alias */
    size_t at = 0;
    for (; at + 8 <= size; at += 8) pm_store(bytes + at, 8, next_word(&local));
    if (at < size) pm_store(bytes + at, size - at, next_word(&local));
    *state = local;
}

/* A uniform distribution, whose variance is 1/3 before scaling. */
static void fill_floats(uint64_t state, pm_dtype type, double rms, void *data, uint64_t count) {
    double smallest = type == PM_F16 ? 0x1p-23 : FLT_MIN,
           largest = type == PM_F16 ? 65504 : 0x1p127;
    float scale = (float)fmax(fmin(rms * sqrt(3), largest), smallest);
    for (uint64_t first = 0; first < count; first += PM_TILE_COLUMNS) {
        int32_t numbers[PM_TILE_COLUMNS];
        fill_bytes(&state, (uint8_t *)numbers, sizeof numbers);
        size_t some = pm_min(count - first, PM_TILE_COLUMNS);
        for (size_t i = 0; i < some; i++)
            pm_store_float(type, data, first + i, (float)numbers[i] * 0x1p-31f * scale);
    }
}

/* Rounds up or down by `chance`, so that the mean square stays as it was. */
static uint32_t encode_e8m0(float scale, float chance) {
    uint32_t bits = pm_f32_bits(scale) & 0x7fffffff;
    float mantissa = pm_f32_from_bits((bits & 0x7fffff) | 0x3f800000);
    return (bits >> 23) + 1 + (3 * chance < mantissa * mantissa - 1);
}

static uint32_t encode_e4m3(float scale) {
    uint32_t half = pm_f32_to_f16(scale / 256);
    return (half >> 8 & 0x80) | ((half & 0x7fff) + 64) >> 7;
}

/* Draws a scale of either sign, and an offset that about centres the codes. */
static void draw_scale(generator *random, pm_scale_kind kind, uint32_t *scale, uint32_t *offset) {
    const pm_scheme *scheme = &random->shape->format.scheme;
    uint64_t word = next_word(&random->state);
    float size = clamp(random->scale * (0.5f + fraction(word)), random->smallest, random->largest);
    float value = pm_f32_from_bits(pm_f32_bits(size) | (uint32_t)(word >> 63 << 31));
    float chance = fraction(word >> 24);
    *scale = kind == PM_SCALE_E8M0   ? encode_e8m0(value, chance)
             : kind == PM_SCALE_E4M3 ? encode_e4m3(value)
                                     : pm_encode_scale(kind, value);
    if (!scheme->has_offset) return;
    /* An outer offset is subtracted. */
    float middle = (float)((1u << scheme->bits) - 1) * (0.45f + 0.1f * chance);
    float product = value * (pm_scheme_has_two_levels(scheme) ? middle : -middle);
    *offset = scheme->zero_bits ? (uint32_t)lrintf(middle) : pm_encode_scale(kind, product);
}

static void draw_scales(generator *random, pm_strip *strip) {
    const pm_scheme *scheme = &random->shape->format.scheme;
    if (pm_scheme_has_two_levels(scheme)) {
        uint32_t scale, offset = 0;
        draw_scale(random, PM_SCALE_F16, &scale, &offset);
        strip->outer_scale = (uint16_t)scale;
        strip->outer_offset = (uint16_t)offset;
        return;
    }
    uint32_t groups = PM_TILE_COLUMNS / pm_scheme_strip_group(scheme);
    for (uint32_t g = 0; g < groups; g++)
        draw_scale(random, scheme->scale, &strip->scales[g], &strip->offsets[g]);
}

static void replace_invalid_codes(const pm_format *format, uint8_t *codes) {
    if (format->importer->avoids_lowest_code) {
        uint8_t zero = (uint8_t)format->scheme.zero;
        for (size_t i = 0; i < PM_TILE_COLUMNS; i++) codes[i] = codes[i] ? codes[i] : zero;
    } else if (format->scheme.code == PM_CODE_E4M3) { /* 0x7f and 0xff are NaN to others */
        for (size_t i = 0; i < PM_TILE_COLUMNS; i++)
            codes[i] = (codes[i] & 0x7f) == 0x7f ? 0 : codes[i];
    }
}

static void draw_strip(generator *random, const pm_source *noise, pm_place place, pm_strip *strip) {
    pm_import_strip(random->shape, noise, place, strip);
    replace_invalid_codes(&random->shape->format, strip->codes);
    draw_scales(random, strip);
}

static generator make_generator(const pm_shape *shape, uint64_t state, double scale) {
    const pm_scheme *scheme = &shape->format.scheme;
    /* With room for the largest code, and for the factor, in an f32. */
    float smallest = FLT_MIN, largest = 0x1p116f / fmaxf(scheme->factor, 1);
    if (scheme->scale == PM_SCALE_E4M3) {
        smallest = 0x1p-9f;
        largest = 448;
    } else if (scheme->scale == PM_SCALE_F16 || pm_scheme_has_two_levels(scheme)) {
        smallest = 0x1p-24f;
        largest = 65504 / (scheme->has_offset ? 0.55f * (float)(1u << scheme->bits) : 1);
    }
    return (generator){shape, state, (float)fmin(scale, 2.0 * largest), smallest, largest};
}

/* The root mean square of the weights whose typical scale is 1. */
static double measure_unit_rms(const pm_shape *shape) {
    pm_shape sample = *shape;
    sample.k = pm_round_up(PM_TILE_COLUMNS, shape->format.k_multiple);
    sample.format.scheme.factor = 1;
    /* Room for the one strip that is read, of 8-bit codes with their scales. */
    uint8_t bytes[2 * PM_TILE_COLUMNS];
    pm_sizes sizes = sample.format.importer->layout->measure(&sample, 1);
    pm_source noise = {sizeof noise, bytes, bytes, bytes, sizes.data, sizes.scales, sizes.offsets};
    generator random = make_generator(&sample, 0, 1);
    double sum = 0;
    for (size_t s = 0; s < SAMPLE_STRIPS; s++) {
        pm_strip strip;
        float values[PM_TILE_COLUMNS];
        fill_bytes(&random.state, bytes, sizeof bytes);
        draw_strip(&random, &noise, (pm_place){.rows = 1}, &strip);
        pm_strip_values(&sample.format.scheme, &strip, PM_TILE_COLUMNS, values);
        for (size_t i = 0; i < PM_TILE_COLUMNS; i++) sum += (double)values[i] * values[i];
    }
    return sqrt(sum / SAMPLE_STRIPS / PM_TILE_COLUMNS) *
           pm_scheme_multiplying(shape->format.scheme).factor;
}

static void fill_strips(const pm_shape *shape, uint64_t state, double rms,
                        const pm_target *target) {
    generator random = make_generator(shape, state, rms / measure_unit_rms(shape));
    /* The other arrays hold only scales, which are all drawn below. */
    fill_bytes(&random.state, target->data, target->data_size);
    if (target->scales_size) memset(target->scales, 0, target->scales_size);
    if (target->offsets_size) memset(target->offsets, 0, target->offsets_size);
    pm_source noise = pm_target_as_source(target);
    pm_place place = {.rows = shape->count * shape->m};
    for (place.row = 0; place.row < place.rows; place.row++) {
        for (place.column = 0; place.column < shape->k; place.column += PM_TILE_COLUMNS) {
            pm_strip strip;
            draw_strip(&random, &noise, place, &strip);
            pm_export_strip(shape, &strip, place, target);
        }
    }
}

pm_status pm_randomize(const pm_weight_desc *desc, uint64_t seed, double rms,
                       const pm_target *target, pm_error *error) {
    pm_shape shape;
    pm_target arrays;
    PM_TRY(pm_shape_read(desc, &shape, error));
    uint64_t rows = shape.count * shape.m;
    PM_TRY(pm_target_read(&shape, rows, target, &arrays, error));
    if (!(rms > 0 && isfinite(rms)))
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "rms is %g: it must be positive and finite", rms);
    /* Scrambled, or seeds a multiple of the generator's step apart would share their words. */
    uint64_t state = next_word(&seed);
    const pm_scheme *scheme = &shape.format.scheme;
    if (pm_scheme_is_dense(scheme))
        fill_floats(state, pm_code_dtype(scheme->code), rms, arrays.data, rows * shape.k);
    else
        fill_strips(&shape, state, rms, &arrays);
    return PM_OK;
}
