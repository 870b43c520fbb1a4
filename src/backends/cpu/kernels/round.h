/* Rounding activations to 8 bits. The loops have fixed lengths, for the compiler to vectorize. */
#ifndef PM_BACKENDS_CPU_KERNELS_ROUND_H
#define PM_BACKENDS_CPU_KERNELS_ROUND_H

#include "backends/cpu/kernels/vectors.h"

/* Returns the scale. Sizes are compared as integers, so that a NaN wins and spoils the scale. */
INLINE float round_block(const char *x, size_t columns, int32_t *codes) {
    ints most = {0};
    for (size_t i = 0; i < columns; i += LANES) {
        ints size = (ints)load_typed(PM_F32, x, i) & INT32_MAX;
        most = (ints)choose(size > most, (words)size, (words)most);
    }
    int32_t lanes[LANES], top = 0;
    memcpy(lanes, &most, sizeof lanes);
    _Pragma("GCC unroll 1") for (size_t i = 0; i < LANES; i++) top =
        lanes[i] > top ? lanes[i] : top;
    float largest = pm_f32_from_bits((uint32_t)top);
    /* Lifting a tiny block keeps its reciprocal finite. */
    float lift = largest < 0x1p-64f ? 0x1p64f : 1, inverse = top ? INT8_MAX / (largest * lift) : 0;
    /* The last place of this number is worth 1, so adding it rounds. */
    const float rounder = 0x1.8p23f;
    for (size_t i = 0; i < columns; i += LANES) {
        words bits = (words)(load_typed(PM_F32, x, i) * lift * inverse + rounder);
        ints code = (ints)(bits << 24) >> 24;
        memcpy(codes + i, &code, sizeof code);
    }
    return largest * (1.0f / INT8_MAX);
}

INLINE void sum_segment(const pm_cpu_form *form, const int32_t *codes, size_t segment, size_t index,
                        pm_rounded *out) {
    typedef int32_t step __attribute__((vector_size(PM_STEP_COLUMNS * sizeof(int32_t))));
    step sums = {0};
    EACH (i, segment / PM_STEP_COLUMNS) {
        step part;
        memcpy(&part, codes + index * segment + i * PM_STEP_COLUMNS, sizeof part);
        sums += part;
    }
    int32_t low = sums[0] + sums[1], high = sums[2] + sums[3];
    uint32_t low_start = (uint32_t)(-form->bias * low), high_start = (uint32_t)(-form->bias * high);
    out->starts[index] =
        form->paired ? (low_start & 0xffff) | high_start << 16 : low_start + high_start;
    out->totals[index] = out->scales[index] * (float)(low + high);
}

INLINE void round_segments(const pm_cpu_form *form, const char *x, size_t segment, int32_t *codes,
                           pm_rounded *out) {
    size_t count = PM_TILE_COLUMNS / segment;
    float shared = form->two_levels ? round_block(x, PM_TILE_COLUMNS, codes) : 0;
    for (size_t i = 0; i < count; i++)
        out->scales[i] = form->two_levels ? shared
                                          : round_block(x + i * segment * sizeof(float), segment,
                                                        codes + i * segment);
    for (size_t i = 0; i < count; i++) sum_segment(form, codes, segment, i, out);
}

APART void round_tile(const pm_cpu_form *form, pm_dtype type, const char *x, size_t columns,
                      pm_rounded *out) {
    _Alignas(VECTOR_BYTES) float padded[PM_TILE_COLUMNS];
    _Alignas(VECTOR_BYTES) int32_t codes[PM_TILE_COLUMNS];
    if (type != PM_F32 || columns < PM_TILE_COLUMNS) {
        widen_row(type, x, columns, padded);
        memset(padded + columns, 0, (PM_TILE_COLUMNS - columns) * sizeof *padded);
        x = (const char *)padded;
    }
    if (form->segment == PM_CHUNK_COLUMNS)
        round_segments(form, x, PM_CHUNK_COLUMNS, codes, out);
    else
        round_segments(form, x, PM_SMALLEST_GROUP, codes, out);
    if (DOT_KIND != PM_DOT_PAIRS || !form->wide) {
        for (size_t i = 0; i < PM_TILE_COLUMNS; i++) out->codes[i] = (uint8_t)codes[i];
        return;
    }
    int16_t *wide = (int16_t *)out->codes;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += PM_STEP_COLUMNS)
        EACH (j, PM_STEP_COLUMNS) wide[i + j] = (int16_t)codes[i + j / 2 + j % 2 * 2];
}

#endif
