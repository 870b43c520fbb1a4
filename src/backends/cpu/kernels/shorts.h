/* Plain floats as 16-bit integers, which AVX2 multiplies and adds 1.6 times as fast. Each row of a
 * tile and each token's tile get the finest steps with which no sum can leave 32 bits. The error is
 * about that of rounding x to f16. */
#ifndef PM_BACKENDS_CPU_KERNELS_SHORTS_H
#define PM_BACKENDS_CPU_KERNELS_SHORTS_H

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/expand.h"
#include "backends/cpu/kernels/round.h"

enum {
    LARGEST_WEIGHT = 8191,
    LARGEST_SIZES = 262000, /* of a token's codes together, to which rounding adds up to 128 */
    SHORT_TOKENS = 4,
    SHORT_STRETCH = 8, /* columns or pairs from one fetch to the next */
    TILE_PAIRS = PM_TILE_COLUMNS / 2
};

/* Below it, a step's reciprocal would not be finite. */
#define SMALLEST_STEP 0x1p-126f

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

typedef struct short_panel {
    words pairs[TILE_PAIRS][BAND_VECTORS]; /* two columns in each lane */
    floats steps[BAND_VECTORS];
} short_panel;

INLINE void note_sizes(pm_dtype type, const uint8_t *column, ints *most) {
    if (type == PM_F32)
        EACH (v, BAND_VECTORS)
            most[v] = larger(most[v], size_of(load_typed(type, column, v * LANES)));
    else
        *most = (ints)_mm256_max_epi16((__m256i)*most, (__m256i)(load_words(column) & 0x7fff7fff));
}

INLINE void round_pair(pm_dtype type, const uint8_t *first, const uint8_t *second,
                       const floats *inverses, words *pair) {
    const floats rounder = repeat_float(0x1.8p23f); /* its last place is worth 1 */
    EACH (v, BAND_VECTORS)
        pair[v] = join_halves(
            (words)multiply_add(load_typed(type, first, v * LANES), inverses[v], rounder),
            (words)multiply_add(load_typed(type, second, v * LANES), inverses[v], rounder));
}

/* One sweep. A NaN or an infinity is its row's largest size, and spoils the step. */
INLINE void find_steps(pm_dtype type, const pm_tile_product *product, fetcher *fetch, floats *steps,
                       floats *inverses) {
    const uint8_t *w = product->w;
    size_t columns = product->plan->columns, whole = columns - columns % SHORT_STRETCH;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type);
    ints most[BAND_VECTORS] = {0};
    for (size_t column = 0; column < whole; column += SHORT_STRETCH) {
        keep_fetching(fetch, PM_CHUNK_COLUMNS / SHORT_STRETCH);
        EACH (i, SHORT_STRETCH) note_sizes(type, w + (column + i) * size, most);
    }
    ROLLED for (size_t column = whole; column < columns; column++)
        note_sizes(type, w + column * size, most);
    EACH (v, BAND_VECTORS) {
        steps[v] = load_typed(type, most, v * LANES) * (1.0f / LARGEST_WEIGHT) + SMALLEST_STEP;
        inverses[v] = 1 / steps[v];
    }
}

/* Two sweeps. */
INLINE void expand_to_shorts(pm_dtype type, const pm_tile_product *product, fetcher *fetch,
                             short_panel *restrict panel) {
    const uint8_t *w = product->w;
    size_t columns = product->plan->columns, whole = columns - columns % SHORT_STRETCH;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type);
    floats inverses[BAND_VECTORS];
    find_steps(type, product, fetch, panel->steps, inverses);
    for (size_t column = 0; column < whole; column += SHORT_STRETCH) {
        keep_fetching(fetch, PM_CHUNK_COLUMNS / SHORT_STRETCH);
        EACH (i, SHORT_STRETCH / 2)
            round_pair(type, w + (column + 2 * i) * size, w + (column + 2 * i + 1) * size, inverses,
                       panel->pairs[column / 2 + i]);
    }
    /* An odd last column is paired with itself, and meets a 0 of x. */
    ROLLED for (size_t column = whole; column < columns; column += 2)
        round_pair(type, w + column * size, w + pm_min(column + 1, columns - 1) * size, inverses,
                   panel->pairs[column / 2]);
}

INLINE void add_pair(size_t tokens, const short_panel *panel, const pm_shorts *x, size_t pair,
                     words (*sums)[BAND_VECTORS]) {
    EACH (t, tokens) {
        words value = repeat_from(x[t].codes + 2 * pair);
        EACH (v, BAND_VECTORS) {
            sums[t][v] += MULTIPLY_HALVES(panel->pairs[pair][v], value);
            __asm__("" : "+x"(sums[t][v])); /* as in dot() */
        }
    }
}

INLINE void add_to_sums(const words *own, const floats *steps, float scale, float *sums) {
    EACH (v, BAND_VECTORS)
        store_floats(sums + v * LANES,
                     multiply_add(to_floats(own[v]) * steps[v], repeat_float(scale),
                                  load_floats(sums + v * LANES)));
}

INLINE void multiply_shorts(size_t tokens, const pm_tile_product *product, const short_panel *panel,
                            fetcher *fetch, size_t first) {
    enum { STRETCHES = TILE_PAIRS / SHORT_STRETCH };
    const pm_shorts *x = (const pm_shorts *)product->rounded + first;
    words sums[SHORT_TOKENS][BAND_VECTORS];
    EACH (t, tokens)
        EACH (v, BAND_VECTORS) sums[t][v] = (words){0};
    size_t pair = 0, pairs = pm_divide_up(product->plan->columns, 2),
           share = tokens * sizeof *x / STRETCHES;
    for (; pair + SHORT_STRETCH <= pairs; pair += SHORT_STRETCH) {
        keep_fetching(fetch, STRETCHES / PM_TILE_CHUNKS);
        fetch_lines(x + tokens, pair / SHORT_STRETCH * share, pm_divide_up(share, PM_LINE_BYTES));
        EACH (i, SHORT_STRETCH) add_pair(tokens, panel, x, pair + i, sums);
    }
    ROLLED for (; pair < pairs; pair++) add_pair(tokens, panel, x, pair, sums);
    EACH (t, tokens) add_to_sums(sums[t], panel->steps, x[t].scale, product->sums[first + t]);
}

/* One token uses each pair as soon as it is rounded, and needs no panel. */
INLINE void round_and_multiply(pm_dtype type, const pm_tile_product *product) {
    const pm_shorts *x = (const pm_shorts *)product->rounded;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type), columns = product->plan->columns;
    fetcher fetch = start_fetching(product, 2);
    floats steps[BAND_VECTORS], inverses[BAND_VECTORS];
    find_steps(type, product, &fetch, steps, inverses);
    words sums[BAND_VECTORS] = {0};
    for (size_t column = 0; column < columns; column += SHORT_STRETCH) {
        keep_fetching(&fetch, PM_CHUNK_COLUMNS / SHORT_STRETCH);
        EACH (i, SHORT_STRETCH / 2) {
            const uint8_t *first = product->w + (column + 2 * i) * size;
            words pair[BAND_VECTORS], value = repeat_from(x->codes + column + 2 * i);
            round_pair(type, first, first + size, inverses, pair);
            EACH (v, BAND_VECTORS) sums[v] += MULTIPLY_HALVES(pair[v], value);
        }
    }
    add_to_sums(sums, steps, x->scale, *product->sums);
}

APART void shorts_panel(const pm_tile_product *product) {
    if (product->tokens == 1 && product->plan->columns % SHORT_STRETCH == 0) {
#define MULTIPLY(type) round_and_multiply(type, product)
        FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
        return;
    }
    short_panel panel;
    fetcher fetch = start_fetching(product, 2 + pm_divide_up(product->tokens, SHORT_TOKENS));
#define EXPAND(type) expand_to_shorts(type, product, &fetch, &panel)
    FOR_TYPE(product, EXPAND);
#undef EXPAND
#define MULTIPLY(size, first) multiply_shorts(size, product, &panel, &fetch, first)
    FOR_GROUPS(product->tokens, 1, SHORT_TOKENS, MULTIPLY)
#undef MULTIPLY
}

#endif
