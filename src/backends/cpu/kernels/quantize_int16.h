/* Quantizes x to int16 for the kernels of int16.h, on AVX2.
 *
 * Reads:  Up to 256 columns of one token, of any float type.
 * Writes: A whole pm_shorts, whose codes' magnitudes add up to about MAX_L1_NORM at most. The
 *         outliers are appended to the list. */
#ifndef PM_BACKENDS_CPU_KERNELS_QUANTIZE_INT16_H
#define PM_BACKENDS_CPU_KERNELS_QUANTIZE_INT16_H

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/int16.h"
#include "backends/cpu/kernels/quantize.h"

/* The limit is the low one, as a high one would let a few outliers hide behind each other. */
NOINLINE void round_to_shorts(pm_x_tile from, pm_shorts *out, pm_outliers *outliers) {
    inlier_tile tile;
    extract_outliers(from, OUTLIER_LIMIT, &tile, outliers);
    const char *x = tile.x;
    v_f32 scaled_sum = {0};
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += LANES)
        scaled_sum = fmadd((v_f32)abs_bits(load_as_f32(PM_F32, x, i)),
                           splat_f32(1.0f / MAX_L1_NORM), scaled_sum);
    float for_sum = MIN_SCALE + reduce_add(scaled_sum),
          for_largest = tile.largest * (1.0f / INT16_MAX);
    out->scale = for_largest > for_sum ? for_largest : for_sum;
    float inverse = 1 / out->scale;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += 2 * LANES) {
        __m256i low = _mm256_cvtps_epi32(load_as_f32(PM_F32, x, i) * inverse);
        __m256i high = _mm256_cvtps_epi32(load_as_f32(PM_F32, x, i + LANES) * inverse);
        store_f32(out->codes + i,
                  (v_f32)_mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8));
    }
}

#endif
