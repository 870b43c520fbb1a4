/* Small float types, and integer rounding. */
#ifndef PM_CORE_NUMBERS_H
#define PM_CORE_NUMBERS_H

#include "packmul.h"

#include <string.h>

/* Never forms value + divisor, which wraps for limits such as UINT64_MAX. */
static inline uint64_t pm_divide_up(uint64_t value, uint64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

static inline uint64_t pm_round_up(uint64_t value, uint64_t step) {
    return pm_divide_up(value, step) * step;
}

static inline uint64_t pm_min(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t pm_max(uint64_t a, uint64_t b) { return a > b ? a : b; }

static inline size_t pm_dtype_size(pm_dtype type) { return type == PM_F32 ? 4 : 2; }

static inline float pm_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t pm_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float pm_f16_to_f32(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest >= 0x7c00) return pm_f32_from_bits(sign | 0x7f800000 | (rest & 0x3ff) << 13);
    if (rest < 0x400) return pm_f32_from_bits(sign | pm_f32_bits((float)rest * 0x1p-24f));
    return pm_f32_from_bits(sign | ((rest << 13) + ((127 - 15) << 23)));
}

static inline uint16_t pm_f32_to_f16(float value) {
    uint32_t bits = pm_f32_bits(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (rest >= pm_f32_bits(65520.0f)) return (uint16_t)(sign | 0x7c00);
    /* The last place of 0.5f is worth 2^-24, a subnormal's step, so the addition rounds for us. */
    if (rest < pm_f32_bits(0x1p-14f))
        return (uint16_t)(sign | (pm_f32_bits(pm_f32_from_bits(rest) + 0.5f) & 0x7ff));
    rest -= (127 - 15) << 23;
    return (uint16_t)(sign | (rest + 0xfff + (rest >> 13 & 1)) >> 13);
}

static inline float pm_bf16_to_f32(uint16_t half) { return pm_f32_from_bits((uint32_t)half << 16); }

static inline uint16_t pm_f32_to_bf16(float value) {
    uint32_t bits = pm_f32_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Signed, bias 7, and all finite: 0x7f is 480. Its bits are an f16's, shifted. */
static inline float pm_e4m3_to_f32(uint8_t byte) {
    return pm_f16_to_f32((uint16_t)((byte & 0x80) << 8 | (byte & 0x7f) << 7)) * 256.0f;
}

/* 2^(byte - 128): half of the OCP value, since FP4 tables hold twice theirs, and so 255 is finite.
 */
static inline float pm_e8m0_to_f32(uint8_t byte) {
    return pm_f32_from_bits(byte < 2 ? 0x00200000u << byte : (uint32_t)(byte - 1) << 23);
}

/* Element `index` of an array at any alignment. */
static inline float pm_load_float(pm_dtype type, const void *array, size_t index) {
    if (type == PM_F32) {
        float value;
        memcpy(&value, (const char *)array + index * 4, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const char *)array + index * 2, sizeof half);
    return type == PM_F16 ? pm_f16_to_f32(half) : pm_bf16_to_f32(half);
}

static inline void pm_store_float(pm_dtype type, void *array, size_t index, float value) {
    if (type == PM_F32) {
        memcpy((char *)array + index * 4, &value, sizeof value);
        return;
    }
    uint16_t half = type == PM_F16 ? pm_f32_to_f16(value) : pm_f32_to_bf16(value);
    memcpy((char *)array + index * 2, &half, sizeof half);
}

#endif
