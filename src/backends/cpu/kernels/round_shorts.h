/* Rounding activations to 16 bits, on AVX2. */
#ifndef PM_BACKENDS_CPU_KERNELS_ROUND_SHORTS_H
#define PM_BACKENDS_CPU_KERNELS_ROUND_SHORTS_H

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/round.h"
#include "backends/cpu/kernels/shorts.h"

APART void round_to_shorts(pm_dtype type, const char *x, size_t columns, pm_shorts *out) {
    _Alignas(VECTOR_BYTES) float padded[PM_TILE_COLUMNS];
    x = whole_tile(type, x, columns, padded);
    ints most = {0};
    floats shares = {0};
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += LANES) {
        ints size = size_of(load_typed(PM_F32, x, i));
        most = larger(most, size);
        shares = multiply_add((floats)size, repeat_float(1.0f / LARGEST_SIZES), shares);
    }
    float step = SMALLEST_STEP;
    EACH (i, LANES) step += shares[i];
    float for_largest = pm_f32_from_bits((uint32_t)largest_lane(most)) * (1.0f / INT16_MAX);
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
