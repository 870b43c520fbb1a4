/* Rounding activations to 8 bits. */
#ifndef PM_BACKENDS_CPU_KERNELS_ROUND_H
#define PM_BACKENDS_CPU_KERNELS_ROUND_H

#include "backends/cpu/kernels/vectors.h"

/* Returns the scale. Sizes are compared as integers, so that a NaN wins and spoils the scale. */
INLINE float round_block(const char *x, size_t columns, words *codes) {
    ints most = {0};
    for (size_t i = 0; i < columns; i += LANES)
        most = larger(most, (ints)load_typed(PM_F32, x, i) & INT32_MAX);
    int32_t top = largest_lane(most);
    float largest = pm_f32_from_bits((uint32_t)top);
    /* Lifting a tiny block keeps its reciprocal finite. */
    float lift = largest < 0x1p-64f ? 0x1p64f : 1, inverse = top ? INT8_MAX / (largest * lift) : 0;
    /* The last place of this number is worth 1, so adding it rounds. */
    const float rounder = 0x1.8p23f;
    for (size_t i = 0; i < columns; i += LANES) {
        words bits = (words)(load_typed(PM_F32, x, i) * lift * inverse + rounder);
        codes[i / LANES] = (words)((ints)(bits << 24) >> 24);
    }
    return largest * (1.0f / INT8_MAX);
}

typedef int32_t four_ints __attribute__((vector_size(PM_STEP_COLUMNS * sizeof(int32_t))));

/* Sums the lanes that belong to the same column of a step. */
INLINE four_ints fold_steps(words sums) {
    four_ints parts[LANES / PM_STEP_COLUMNS];
    memcpy(parts, &sums, sizeof parts);
    for (size_t i = 1; i < LANES / PM_STEP_COLUMNS; i++) parts[0] += parts[i];
    return parts[0];
}

INLINE void sum_segment(const pm_cpu_form *form, const words *codes, size_t segment, size_t index,
                        pm_rounded *out) {
    words all = {0};
    EACH (i, segment / LANES) all += codes[i];
    four_ints sums = fold_steps(all);
    int32_t low = sums[0] + sums[1], high = sums[2] + sums[3];
    uint32_t low_start = (uint32_t)(-form->bias * low), high_start = (uint32_t)(-form->bias * high);
    out->starts[index] =
        form->paired ? (low_start & 0xffff) | high_start << 16 : low_start + high_start;
    out->totals[index] = out->scales[index] * (float)(low + high);
}

/* Stores a segment's codes as 16-bit numbers, and its start less Winograd's x0 x1. */
INLINE void store_wide(const words *codes, size_t segment, size_t index, pm_rounded *out) {
#ifdef NARROW_TO_SHORTS
    words crossed = {0};
    EACH (i, segment / LANES / 2) {
        words x = NARROW_TO_SHORTS(codes[2 * i], codes[2 * i + 1]);
        memcpy(out->codes + index * segment * sizeof(int16_t) + i * sizeof x, &x, sizeof x);
        crossed = dot(crossed, x, SWAP_PAIRS(x), true);
    }
    four_ints sums = fold_steps(crossed);
    uint32_t start = out->starts[index] - (uint32_t)(sums[0] + sums[2]);
    memcpy(out->codes + PM_CROSSED_STARTS + index * sizeof start, &start, sizeof start);
#else
    (void)codes, (void)segment, (void)index, (void)out;
#endif
}

INLINE void round_segments(const pm_cpu_form *form, const char *x, size_t segment,
                           pm_rounded *out) {
    words codes[PM_TILE_COLUMNS / LANES];
    size_t count = PM_TILE_COLUMNS / segment, vectors = segment / LANES;
    float shared = form->two_levels ? round_block(x, PM_TILE_COLUMNS, codes) : 0;
    for (size_t i = 0; i < count; i++)
        out->scales[i] = form->two_levels ? shared
                                          : round_block(x + i * segment * sizeof(float), segment,
                                                        codes + i * vectors);
    for (size_t i = 0; i < count; i++) {
        sum_segment(form, codes + i * vectors, segment, i, out);
        if (form->wide) store_wide(codes + i * vectors, segment, i, out);
    }
    if (form->wide) return;
    const int32_t *plain = (const int32_t *)codes;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i++) out->codes[i] = (uint8_t)plain[i];
}

APART void round_tile(const pm_cpu_form *form, pm_dtype type, const char *x, size_t columns,
                      pm_rounded *out) {
    _Alignas(VECTOR_BYTES) float padded[PM_TILE_COLUMNS];
    fetch_lines(x, columns * pm_dtype_size(type), sizeof padded / PM_LINE_BYTES);
    if (type != PM_F32 || columns < PM_TILE_COLUMNS) {
        widen_row(type, x, columns, padded);
        memset(padded + columns, 0, (PM_TILE_COLUMNS - columns) * sizeof *padded);
        x = (const char *)padded;
    }
    if (form->segment == PM_CHUNK_COLUMNS)
        round_segments(form, x, PM_CHUNK_COLUMNS, out);
    else
        round_segments(form, x, PM_SMALLEST_GROUP, out);
}

#endif
