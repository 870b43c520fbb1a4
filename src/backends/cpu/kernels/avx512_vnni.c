/* AVX-512 with BW, VL and VNNI. One vector is a whole band, so the panels are multiplied two bands
 * at a time. Floats in a single band are bound by loads or by memory, and keep AVX2's kernels. */
#include "backends/cpu/kernels.h"

#if defined(__AVX512VNNI__) && defined(__AVX512BW__) || defined(PM_EMULATED)
#define LANES 16
#define DOT_KIND PM_DOT_UNSIGNED
#define INT8_TOKENS 8
#define FLOAT_TOKENS 12
#define INT16_TOKENS 12
#define WIDE_BANDS 2
#define WIDE_TOKENS 6

#include "backends/cpu/kernels/vectors.h"

#include <immintrin.h>

#define TRANSPOSE_F32 transpose_square

/* Each perfect shuffle moves one bit of an element's row to its column, and one the other way. */
INLINE void transpose_square(v_f32 *square) {
    const v_u32 low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    EACH (round, 4) {
        v_f32 shuffled[LANES];
        EACH (i, LANES) {
            __m512i places = (__m512i)(low + (uint32_t)(i % 2 * LANES / 2));
            shuffled[i] = _mm512_permutex2var_ps(square[i / 2], places, square[i / 2 + LANES / 2]);
        }
        EACH (i, LANES) square[i] = shuffled[i];
    }
}

#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/int16.h"
#include "backends/cpu/kernels/int8.h"

INLINE v_u32 load_u8(const void *at) { return (v_u32)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }

INLINE v_u32 load_u16(const void *at) {
    return (v_u32)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at));
}

INLINE v_f32 load_f16(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE v_f32 fmadd(v_f32 a, v_f32 b, v_f32 sum) { return _mm512_fmadd_ps(a, b, sum); }

INLINE v_i32 max_i32(v_i32 a, v_i32 b) { return (v_i32)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t reduce_max(v_i32 values) { return _mm512_reduce_max_epi32((__m512i)values); }

INLINE uint32_t mask_above(v_i32 values, int32_t bound) {
    return _mm512_cmpgt_epi32_mask((__m512i)values, _mm512_set1_epi32(bound));
}

INLINE v_u32 shuffle_table(const uint8_t *table, v_u32 codes) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (v_u32)_mm512_shuffle_epi8(entries, (__m512i)codes);
}

INLINE v_u32 dot_i8(v_u32 sum, v_u32 w, v_u32 x) {
    return (v_u32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

INLINE v_u32 pack_i16(v_u32 low, v_u32 high) {
    return (v_u32)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)low, (__m512i)(high << 16));
}

INLINE v_u32 dot_i16(v_u32 sum, v_u32 w, v_u32 x) {
    return (v_u32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

bool pm_install_avx512_vnni(pm_cpu_kernels *kernels) {
    install_integers(kernels, 24);
    kernels->wide[PM_KERNEL_INTEGER_PANEL] = (pm_wide_kernel){wide_integer_panel, WIDE_BANDS, 1.8};
    kernels->wide[PM_KERNEL_SHORT_PANEL] = (pm_wide_kernel){wide_int16_multiply, WIDE_BANDS, 1.7};
    kernels->wide[PM_KERNEL_FLOAT_PANEL] = (pm_wide_kernel){wide_float_panel, WIDE_BANDS, 1.55};
    return true;
}
#else
PM_NOT_COMPILED(pm_install_avx512_vnni)
#endif
