/* The primitives that the Arm sets share. */
#ifndef PM_BACKENDS_CPU_KERNELS_NEON_H
#define PM_BACKENDS_CPU_KERNELS_NEON_H

#define LANES 4
#define DOT_KIND PM_DOT_SIGNED
#define INT8_TOKENS 4
#define FLOAT_TOKENS 4

#include "backends/cpu/kernels/vectors.h"

#include <arm_neon.h>

INLINE v_u32 load_u8(const void *at) {
    uint32_t bytes;
    memcpy(&bytes, at, sizeof bytes);
    return (v_u32)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE v_u32 load_u16(const void *at) { return (v_u32)vmovl_u16(vreinterpret_u16_u8(vld1_u8(at))); }

INLINE v_f32 load_f16(const void *at) {
    return (v_f32)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at)));
}

INLINE v_f32 fmadd(v_f32 a, v_f32 b, v_f32 sum) {
    return (v_f32)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}

INLINE v_i32 max_i32(v_i32 a, v_i32 b) { return (v_i32)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE int32_t reduce_max(v_i32 values) { return vmaxvq_s32((int32x4_t)values); }

INLINE uint32_t mask_above(v_i32 values, int32_t bound) {
    return vaddvq_u32((uint32x4_t)((v_u32)(values > bound) & (v_u32){1, 2, 4, 8}));
}

INLINE v_u32 shuffle_table(const uint8_t *table, v_u32 codes) {
    return (v_u32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}

INLINE v_u32 dot_i8(v_u32 sum, v_u32 w, v_u32 x) {
    return (v_u32)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
}

#endif
