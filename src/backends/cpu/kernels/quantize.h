/* Quantizes x to int8 for the kernels of int8.h, symmetrically and to the nearest even.
 *
 * Reads:  Up to 256 columns of one token, of any float type.
 * Writes: A whole pm_rounded, with zeros for outliers and past the last column. The outliers are
 *         appended to the list. */
#ifndef PM_BACKENDS_CPU_KERNELS_QUANTIZE_H
#define PM_BACKENDS_CPU_KERNELS_QUANTIZE_H

#include "backends/cpu/kernels/outliers.h"

/* Magnitudes are compared as integers, so that a NaN wins and spoils the scale. */
INLINE int32_t block_amax(const char *x, size_t columns) {
    v_i32 amax = {0};
    for (size_t i = 0; i < columns; i += LANES)
        amax = max_i32(amax, abs_bits(load_as_f32(PM_F32, x, i)));
    return reduce_max(amax);
}

/* Rounds a tile in blocks of this many columns. Each stage is done for all blocks before the next,
 * as a block alone would wait for its own reduction and division. */
INLINE void quantize_blocks(const inlier_tile *tile, size_t columns, float *scales, v_u32 *codes) {
    const char *x = tile->x;
    size_t blocks = PM_TILE_COLUMNS / columns, vectors = columns / LANES;
    int32_t amaxes[PM_STRIP_GROUPS];
    float prescales[PM_STRIP_GROUPS], inverses[PM_STRIP_GROUPS];
    for (size_t b = 0; b < blocks; b++)
        amaxes[b] = blocks == 1 ? (int32_t)pm_f32_bits(tile->largest)
                                : block_amax(x + b * columns * sizeof(float), columns);
    for (size_t b = 0; b < blocks; b++) {
        float largest = pm_f32_from_bits((uint32_t)amaxes[b]);
        /* A prescale keeps a tiny block's reciprocal finite. */
        prescales[b] = largest < 0x1p-64f ? 0x1p64f : 1;
        inverses[b] = amaxes[b] ? INT8_MAX / (largest * prescales[b]) : 0;
        scales[b] = largest * (1.0f / INT8_MAX);
    }
    /* The last place of this number is worth 1, so adding it rounds. */
    const float magic = 0x1.8p23f;
    for (size_t b = 0; b < blocks; b++) {
        for (size_t i = 0; i < vectors; i++) {
            v_f32 value = load_as_f32(PM_F32, x, b * columns + i * LANES);
            v_u32 bits = (v_u32)(value * prescales[b] * inverses[b] + magic);
            *codes++ = (v_u32)((v_i32)(bits << 24) >> 24); /* a byte, even for a NaN */
        }
    }
}

typedef int32_t i32x4 __attribute__((vector_size(PM_STEP_COLUMNS * sizeof(int32_t))));

/* Sums the lanes that belong to the same column of a step. */
INLINE i32x4 fold_steps(v_u32 sums) {
    i32x4 parts[LANES / PM_STEP_COLUMNS];
    memcpy(parts, &sums, sizeof parts);
    for (size_t i = 1; i < LANES / PM_STEP_COLUMNS; i++) parts[0] += parts[i];
    return parts[0];
}

INLINE void sum_segment(const pm_cpu_form *form, const v_u32 *codes, size_t segment, size_t index,
                        pm_rounded *out) {
    v_u32 all = {0};
    EACH (i, segment / LANES) all += codes[i];
    i32x4 sums = fold_steps(all);
    int32_t low = sums[0] + sums[1], high = sums[2] + sums[3];
    uint32_t low_start = (uint32_t)(-form->bias * low), high_start = (uint32_t)(-form->bias * high);
    out->starts[index] =
        form->paired ? (low_start & 0xffff) | high_start << 16 : low_start + high_start;
    out->totals[index] = out->scales[index] * (float)(low + high);
}

INLINE void quantize_segments(const pm_cpu_form *form, const inlier_tile *tile, size_t segment,
                              pm_rounded *out) {
    v_u32 codes[PM_TILE_COLUMNS / LANES];
    size_t count = PM_TILE_COLUMNS / segment, vectors = segment / LANES;
    if (form->two_levels) {
        quantize_blocks(tile, PM_TILE_COLUMNS, out->scales, codes);
        for (size_t i = 1; i < count; i++) out->scales[i] = out->scales[0];
    } else {
        quantize_blocks(tile, segment, out->scales, codes);
    }
    for (size_t i = 0; i < count; i++) sum_segment(form, codes + i * vectors, segment, i, out);
    const int32_t *plain = (const int32_t *)codes;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i++) out->codes[i] = (int8_t)plain[i];
}

NOINLINE void quantize_tile(const pm_cpu_form *form, pm_x_tile x, pm_rounded *out,
                            pm_outliers *outliers) {
    inlier_tile tile;
    extract_outliers(x, form->two_levels ? OUTLIER_LIMIT : OUTLIER_LIMIT_IN_SMALL_BLOCKS, &tile,
                     outliers);
    if (form->segment == PM_CHUNK_COLUMNS)
        quantize_segments(form, &tile, PM_CHUNK_COLUMNS, out);
    else
        quantize_segments(form, &tile, PM_SMALLEST_GROUP, out);
}

#endif
