/* Rounding activations to 8 bits. */
#ifndef PM_BACKENDS_CPU_KERNELS_ROUND_H
#define PM_BACKENDS_CPU_KERNELS_ROUND_H

#include "backends/cpu/kernels/outliers.h"

/* Sizes are compared as integers, so that a NaN wins and spoils the scale. */
INLINE int32_t largest_size(const char *x, size_t columns) {
    ints most = {0};
    for (size_t i = 0; i < columns; i += LANES)
        most = larger(most, size_of(load_typed(PM_F32, x, i)));
    return largest_lane(most);
}

/* Rounds a tile in blocks of this many columns. Each stage is done for all blocks before the next,
 * as a block alone would wait for its own reduction and division. */
INLINE void round_blocks(const plain_tile *tile, size_t columns, float *scales, words *codes) {
    const char *x = tile->x;
    size_t blocks = PM_TILE_COLUMNS / columns, vectors = columns / LANES;
    int32_t tops[PM_STRIP_GROUPS];
    float lifts[PM_STRIP_GROUPS], inverses[PM_STRIP_GROUPS];
    for (size_t b = 0; b < blocks; b++)
        tops[b] = blocks == 1 ? (int32_t)pm_f32_bits(tile->largest)
                              : largest_size(x + b * columns * sizeof(float), columns);
    for (size_t b = 0; b < blocks; b++) {
        float largest = pm_f32_from_bits((uint32_t)tops[b]);
        /* Lifting a tiny block keeps its reciprocal finite. */
        lifts[b] = largest < 0x1p-64f ? 0x1p64f : 1;
        inverses[b] = tops[b] ? INT8_MAX / (largest * lifts[b]) : 0;
        scales[b] = largest * (1.0f / INT8_MAX);
    }
    /* The last place of this number is worth 1, so adding it rounds. */
    const float rounder = 0x1.8p23f;
    for (size_t b = 0; b < blocks; b++) {
        for (size_t i = 0; i < vectors; i++) {
            floats value = load_typed(PM_F32, x, b * columns + i * LANES);
            words bits = (words)(value * lifts[b] * inverses[b] + rounder);
            *codes++ = (words)((ints)(bits << 24) >> 24); /* a byte, even for a NaN */
        }
    }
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

INLINE void round_segments(const pm_cpu_form *form, const plain_tile *tile, size_t segment,
                           pm_rounded *out) {
    words codes[PM_TILE_COLUMNS / LANES];
    size_t count = PM_TILE_COLUMNS / segment, vectors = segment / LANES;
    if (form->two_levels) {
        round_blocks(tile, PM_TILE_COLUMNS, out->scales, codes);
        for (size_t i = 1; i < count; i++) out->scales[i] = out->scales[0];
    } else {
        round_blocks(tile, segment, out->scales, codes);
    }
    for (size_t i = 0; i < count; i++) sum_segment(form, codes + i * vectors, segment, i, out);
    const int32_t *plain = (const int32_t *)codes;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i++) out->codes[i] = (int8_t)plain[i];
}

APART void round_tile(const pm_cpu_form *form, pm_x_tile x, pm_rounded *out,
                      pm_outliers *outliers) {
    plain_tile tile;
    set_outliers_aside(x, form->two_levels ? OUTLIER_LIMIT : OUTLIER_LIMIT_IN_SMALL_BLOCKS, &tile,
                       outliers);
    if (form->segment == PM_CHUNK_COLUMNS)
        round_segments(form, &tile, PM_CHUNK_COLUMNS, out);
    else
        round_segments(form, &tile, PM_SMALLEST_GROUP, out);
}

#endif
