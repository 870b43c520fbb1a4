/* Rounding activations for the kernels in runs.h, on AVX2. The tile is transposed first, so that a
 * vector's lanes are its eight chunks and all but the tile's scale is found lane by lane. */
#ifndef PM_BACKENDS_CPU_KERNELS_ROUND_RUNS_H
#define PM_BACKENDS_CPU_KERNELS_ROUND_RUNS_H

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/round.h"

enum {
    /* Rounding adds up to 3 to a strand's sizes, and 255 * 128 still fits in 16 bits. */
    STRAND_ROOM = 252,
    /* Six strands of 255 * 255 then fit in 32 bits. It has 3 as a divisor, so that equal
     * activations round without loss in runs of both lengths. */
    LARGEST_FACTOR = 5460
};

/* A chunk's runs have 3, 3 and 2 steps, or else 2 each, so that none crosses a short segment. */
INLINE size_t run_count(bool short_segments) { return short_segments ? 4 : 3; }

INLINE size_t run_start(bool short_segments, size_t run) {
    return pm_min(run * (short_segments ? 2 : 3), PM_CHUNK_STEPS);
}

/* The four columns of one step. */
INLINE void load_step(const char *x, size_t step, floats *columns) {
    floats in[4];
    EACH (i, 4) {
        const float *at = (const float *)x + i * PM_CHUNK_COLUMNS + step * PM_STEP_COLUMNS;
        in[i] = _mm256_loadu2_m128(at + 4 * PM_CHUNK_COLUMNS, at);
    }
    transpose_halves(in, columns);
}

/* What must round to half of STRAND_ROOM at most: each element, each pair's sum, and half the sum
 * of all sizes. */
INLINE ints strand_need(const floats *pairs, size_t steps) {
    ints most = {0};
    floats sizes = {0};
    EACH (i, steps) {
        floats a = pairs[i * PM_STEP_COLUMNS], b = pairs[i * PM_STEP_COLUMNS + 1];
        most = larger(larger(most, size_of(a + b)), larger(size_of(a), size_of(b)));
        sizes += (floats)size_of(a) + (floats)size_of(b);
    }
    return larger(most, (ints)(sizes * 0.5f));
}

/* One token's tile. `sums` are each strand's codes times its factor. */
typedef struct strands {
    floats columns[PM_CHUNK_COLUMNS];
    ints needs[PM_MOST_RUNS][2];
    float unit; /* the need that a factor of 1 meets */
    ints sums[PM_MOST_RUNS];
} strands;

/* Packing leaves each half of a vector as [column][chunk]. */
INLINE words by_chunk(words bytes) {
    __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (words)_mm256_shuffle_epi8((__m256i)bytes, _mm256_broadcastsi128_si256(order));
}

INLINE void round_run(const pm_cpu_form *form, bool short_segments, size_t run, strands *tile,
                      pm_rounded_runs *out) {
    floats inverses[2];
    words factors[2], sum = {0};
    EACH (half, 2) {
        /* The margin keeps a whole ratio from being rounded up for an error in its last place. */
        floats ratio = (floats)tile->needs[run][half] * ((1 - 0x1p-20f) / tile->unit);
        floats factor = _mm256_max_ps(_mm256_ceil_ps(ratio), repeat_float(1));
        factors[half] = (words)_mm256_cvttps_epi32(factor);
        inverses[half] = STRAND_ROOM * 0.5f / (factor * tile->unit);
    }
    size_t first = run_start(short_segments, run);
    EACH (i, run_start(short_segments, run + 1) - first) {
        const floats *x = tile->columns + (first + i) * PM_STEP_COLUMNS;
        __m256i codes[PM_STEP_COLUMNS];
        EACH (column, PM_STEP_COLUMNS)
            codes[column] = _mm256_cvtps_epi32(x[column] * inverses[column / 2]);
        words bytes = by_chunk((words)_mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                                         _mm256_packs_epi32(codes[2], codes[3])));
        sum = dot(sum, repeat(0x01010101), bytes);
        store_floats(out->head.codes + (first + i) * sizeof bytes, (floats)bytes);
    }
    words factor = join_halves(factors[0], factors[1]);
    store_floats(out->starts[run],
                 (floats)((shorts)sum * (uint16_t) - (form->bias + form->excess)));
    store_floats(out->factors[run], (floats)factor);
    tile->sums[run] = (ints)MULTIPLY_HALVES(sum, factor);
}

INLINE void round_strands(const pm_cpu_form *form, bool short_segments, const char *x,
                          pm_rounded_runs *out) {
    strands tile;
    ints most = {0};
    EACH (step, PM_CHUNK_STEPS) load_step(x, step, tile.columns + step * PM_STEP_COLUMNS);
    EACH (run, run_count(short_segments)) {
        size_t first = run_start(short_segments, run), end = run_start(short_segments, run + 1);
        EACH (half, 2) {
            const floats *pairs = tile.columns + first * PM_STEP_COLUMNS + 2 * half;
            most = larger(most, tile.needs[run][half] = strand_need(pairs, end - first));
        }
    }
    const float least_unit = 0x1p-120f; /* keeps the reciprocals of steps finite */
    tile.unit = pm_f32_from_bits((uint32_t)largest_lane(most)) * (1.0f / LARGEST_FACTOR);
    if (tile.unit < least_unit) tile.unit = least_unit;
    float scale = out->head.scales[0] = tile.unit * (LARGEST_FACTOR * 2.0f / STRAND_ROOM);
    EACH (run, run_count(short_segments)) round_run(form, short_segments, run, &tile, out);
    if (!form->scheme.has_offset && !form->excess) return;
    size_t parts = short_segments ? 2 : 1, runs = run_count(short_segments) / parts;
    for (size_t s = 0; s < PM_TILE_CHUNKS * parts; s++) {
        int32_t sum = 0;
        EACH (i, runs) sum += tile.sums[s % parts * runs + i][s / parts];
        out->head.starts[s] = (uint32_t)(sum * form->excess);
        out->head.totals[s] = (float)sum * (1.0f / LARGEST_FACTOR) * scale;
    }
}

APART void round_runs(const pm_cpu_form *form, pm_x_tile x, pm_rounded *out,
                      pm_outliers *outliers) {
    plain_tile tile;
    set_outliers_aside(x, OUTLIER_LIMIT_IN_SMALL_BLOCKS, &tile, outliers);
    if (form->segment == PM_CHUNK_COLUMNS)
        round_strands(form, false, tile.x, (pm_rounded_runs *)out);
    else
        round_strands(form, true, tile.x, (pm_rounded_runs *)out);
}

#endif
