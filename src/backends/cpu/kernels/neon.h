/* The primitives that the Arm sets share. */
#ifndef PM_BACKENDS_CPU_KERNELS_NEON_H
#define PM_BACKENDS_CPU_KERNELS_NEON_H

#define LANES 4
#define DOT_KIND PM_DOT_SIGNED
#define INTEGER_TOKENS 4
#define FLOAT_TOKENS 4

#include "backends/cpu/kernels/vectors.h"

#include <arm_neon.h>

INLINE words load_bytes(const void *at) {
    uint32_t bytes;
    memcpy(&bytes, at, sizeof bytes);
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE words load_shorts(const void *at) {
    return (words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(at)));
}

INLINE floats load_halves(const void *at) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at)));
}

INLINE floats multiply_add(floats a, floats b, floats sum) {
    return (floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}

INLINE ints larger(ints a, ints b) { return (ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE int32_t largest_lane(ints values) { return vmaxvq_s32((int32x4_t)values); }

INLINE uint32_t lanes_above(ints values, int32_t bound) {
    return vaddvq_u32((uint32x4_t)((words)(values > bound) & (words){1, 2, 4, 8}));
}

INLINE words look_up(const uint8_t *table, words codes) {
    return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}

INLINE words dot(words sum, words w, words x) {
    return (words)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
}

#endif
