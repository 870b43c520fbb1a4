#include "formats/rounders.h"

#include <float.h>
#include <math.h>

typedef struct range {
    float low, high;
} range;

static range find_range(const float *values, size_t count) {
    range found = {values[0], values[0]};
    for (size_t i = 1; i < count; i++) {
        found.low = values[i] < found.low ? values[i] : found.low;
        found.high = values[i] > found.high ? values[i] : found.high;
    }
    return found;
}

/* The first value of the largest magnitude, with its sign. */
static float find_extreme(const float *values, size_t count) {
    float extreme = 0;
    for (size_t i = 0; i < count; i++)
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    return extreme;
}

static float highest_code(const pm_scheme *scheme) { return (float)((1u << scheme->bits) - 1); }

static uint8_t clamp_code(float code, float highest) {
    return (uint8_t)(code > 0 ? code < highest ? code : highest : 0);
}

/* 0 where it would be infinite: such a scale is stored as 0, so that any code will do. */
static float reciprocal(float scale) { return fabsf(scale) > 1 / FLT_MAX ? 1 / scale : 0; }

/* The extreme value takes the lowest code, which reaches one step further than the highest. */
static pm_fit fit_ggml_signed(const pm_scheme *scheme, const float *values, size_t count) {
    return (pm_fit){.scale = find_extreme(values, count) / -(float)scheme->zero};
}

static pm_fit fit_ggml_range(const pm_scheme *scheme, const float *values, size_t count) {
    range found = find_range(values, count);
    return (pm_fit){(found.high - found.low) / highest_code(scheme), found.low};
}

static void encode_ties_up(const pm_scheme *scheme, pm_fit fit, const float *values, size_t count,
                           uint8_t *codes) {
    float inverse = reciprocal(fit.scale), middle = (float)scheme->zero + 0.5f;
    float highest = highest_code(scheme);
    for (size_t i = 0; i < count; i++)
        codes[i] = clamp_code((values[i] - fit.offset) * inverse + middle, highest);
}

static pm_fit fit_ggml_int8(const pm_scheme *scheme, const float *values, size_t count) {
    return (pm_fit){.scale = fabsf(find_extreme(values, count)) / (float)(scheme->zero - 1)};
}

static inline void encode_symmetric(float (*nearest)(float), const pm_scheme *scheme, pm_fit fit,
                                    const float *values, size_t count, uint8_t *codes) {
    float inverse = reciprocal(fit.scale), zero = (float)scheme->zero;
    float highest = highest_code(scheme);
    for (size_t i = 0; i < count; i++)
        codes[i] = clamp_code(nearest(values[i] * inverse) + zero, highest);
}

static void encode_ties_away(const pm_scheme *scheme, pm_fit fit, const float *values, size_t count,
                             uint8_t *codes) {
    encode_symmetric(roundf, scheme, fit, values, count, codes);
}

/* Code 0 is the end of the range that lies further from zero, and zero is a whole number of steps
 * from there. */
static pm_fit fit_mlx(const pm_scheme *scheme, const float *values, size_t count) {
    range found = find_range(values, count);
    float step = fmaxf((found.high - found.low) / highest_code(scheme), 1e-7f);
    bool from_low = fabsf(found.low) > fabsf(found.high);
    float edge = from_low ? found.low : found.high, scale = from_low ? step : -step;
    float steps = rintf(edge / scale);
    return steps == 0 ? (pm_fit){scale, 0} : (pm_fit){edge / steps, edge};
}

static void encode_mlx(const pm_scheme *scheme, pm_fit fit, const float *values, size_t count,
                       uint8_t *codes) {
    float highest = highest_code(scheme);
    for (size_t i = 0; i < count; i++)
        codes[i] = clamp_code(rintf((values[i] - fit.offset) / fit.scale), highest);
}

static pm_fit fit_torch(const pm_scheme *scheme, const float *values, size_t count) {
    float scale = fabsf(find_extreme(values, count)) / (highest_code(scheme) / 2);
    /* The floors of torchao's quantizer for groups, and of the observer for whole rows. */
    float smallest = scheme->group ? FLT_MIN : FLT_EPSILON;
    return (pm_fit){.scale = pm_round_scale(scheme->scale, fmaxf(scale, smallest))};
}

static void encode_ties_even(const pm_scheme *scheme, pm_fit fit, const float *values, size_t count,
                             uint8_t *codes) {
    encode_symmetric(rintf, scheme, fit, values, count, codes);
}

const pm_rounder pm_ggml_signed_rounder = {fit_ggml_signed, encode_ties_up};
const pm_rounder pm_ggml_range_rounder = {fit_ggml_range, encode_ties_up};
const pm_rounder pm_ggml_int8_rounder = {fit_ggml_int8, encode_ties_away};
const pm_rounder pm_mlx_affine_rounder = {fit_mlx, encode_mlx};
const pm_rounder pm_torch_symmetric_rounder = {fit_torch, encode_ties_even};
