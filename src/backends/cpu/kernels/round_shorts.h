/* Rounding activations to 16 bits, on AVX2. */
#ifndef PM_BACKENDS_CPU_KERNELS_ROUND_SHORTS_H
#define PM_BACKENDS_CPU_KERNELS_ROUND_SHORTS_H

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/round.h"
#include "backends/cpu/kernels/shorts.h"

/* The limit is the low one, as a high one would let a few outliers hide behind each other. */
APART void round_to_shorts(pm_x_tile from, pm_shorts *out, pm_outliers *outliers) {
    plain_tile tile;
    set_outliers_aside(from, OUTLIER_LIMIT, &tile, outliers);
    const char *x = tile.x;
    floats shares = {0};
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += LANES)
        shares = multiply_add((floats)size_of(load_typed(PM_F32, x, i)),
                              repeat_float(1.0f / LARGEST_SIZES), shares);
    float step = SMALLEST_STEP + sum_lanes(shares), for_largest = tile.largest * (1.0f / INT16_MAX);
    out->scale = for_largest > step ? for_largest : step;
    float inverse = 1 / out->scale;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += 2 * LANES) {
        __m256i low = _mm256_cvtps_epi32(load_typed(PM_F32, x, i) * inverse);
        __m256i high = _mm256_cvtps_epi32(load_typed(PM_F32, x, i + LANES) * inverse);
        store_floats(out->codes + i,
                     (floats)_mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8));
    }
}

#endif
