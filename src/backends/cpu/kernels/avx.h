/* The primitives that the 32-byte x86 sets share. */
#ifndef PM_BACKENDS_CPU_KERNELS_AVX_H
#define PM_BACKENDS_CPU_KERNELS_AVX_H

#define LANES 8
#define INT8_TOKENS 4
#define FLOAT_TOKENS 6

#include "backends/cpu/kernels/vectors.h"

#include <immintrin.h>

INLINE v_u32 load_u8(const void *at) { return (v_u32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }

INLINE v_u32 load_u16(const void *at) { return (v_u32)_mm256_cvtepu16_epi32(_mm_loadu_si128(at)); }

INLINE v_f32 load_f16(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE v_f32 fmadd(v_f32 a, v_f32 b, v_f32 sum) { return _mm256_fmadd_ps(a, b, sum); }

INLINE v_i32 max_i32(v_i32 a, v_i32 b) { return (v_i32)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE int32_t reduce_max(v_i32 values) {
    __m128i largest = _mm_max_epi32(_mm256_castsi256_si128((__m256i)values),
                                    _mm256_extracti128_si256((__m256i)values, 1));
    largest = _mm_max_epi32(largest, _mm_unpackhi_epi64(largest, largest));
    return _mm_cvtsi128_si32(_mm_max_epi32(largest, _mm_srli_epi64(largest, 32)));
}

INLINE uint32_t mask_above(v_i32 values, int32_t bound) {
    return (uint32_t)_mm256_movemask_ps((__m256)(values > bound));
}

/* Four vectors, within each of their halves. */
INLINE void transpose_halves(const v_f32 *in, v_f32 *out) {
    __m256 low[] = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpacklo_ps(in[2], in[3])};
    __m256 high[] = {_mm256_unpackhi_ps(in[0], in[1]), _mm256_unpackhi_ps(in[2], in[3])};
    out[0] = _mm256_shuffle_ps(low[0], low[1], 0x44);
    out[1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
    out[2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
    out[3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
}

#define TRANSPOSE_F32 transpose_square

INLINE void transpose_square(v_f32 *square) {
    v_f32 quarters[LANES];
    EACH (i, 2) transpose_halves(square + 4 * i, quarters + 4 * i);
    EACH (i, 4) {
        square[i] = _mm256_permute2f128_ps(quarters[i], quarters[4 + i], 0x20);
        square[4 + i] = _mm256_permute2f128_ps(quarters[i], quarters[4 + i], 0x31);
    }
}

#define TRANSPOSE_I16 transpose_i16

INLINE void transpose_i16(v_u32 *square) {
    __m256i twos[LANES], fours[LANES];
    EACH (i, 4) {
        twos[i] = _mm256_unpacklo_epi16((__m256i)square[2 * i], (__m256i)square[2 * i + 1]);
        twos[4 + i] = _mm256_unpackhi_epi16((__m256i)square[2 * i], (__m256i)square[2 * i + 1]);
    }
    EACH (i, 4) {
        fours[i / 2 * 4 + i % 2] = _mm256_unpacklo_epi32(twos[2 * i], twos[2 * i + 1]);
        fours[i / 2 * 4 + i % 2 + 2] = _mm256_unpackhi_epi32(twos[2 * i], twos[2 * i + 1]);
    }
    EACH (i, 4) {
        square[2 * i] = (v_u32)_mm256_unpacklo_epi64(fours[2 * i], fours[2 * i + 1]);
        square[2 * i + 1] = (v_u32)_mm256_unpackhi_epi64(fours[2 * i], fours[2 * i + 1]);
    }
}

INLINE v_u32 shuffle_table(const uint8_t *table, v_u32 codes) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (v_u32)_mm256_shuffle_epi8(entries, (__m256i)codes);
}

#endif
