/* Plain floats as 16-bit integers, which AVX2 multiplies and adds 1.6 times as fast. Each row of a
 * tile and each token's tile get the finest steps with which no sum can leave 32 bits. The error is
 * about that of rounding x to f16. Outliers of x meet the exact weights, and a tile with outliers
 * among its weights is multiplied in floats. */
#ifndef PM_BACKENDS_CPU_KERNELS_SHORTS_H
#define PM_BACKENDS_CPU_KERNELS_SHORTS_H

#include "backends/cpu/kernels/floats.h"

enum {
    LARGEST_WEIGHT = 8191,
    LARGEST_SIZES = 262000, /* of a token's codes together, to which rounding adds up to 128 */
    SHORT_STRETCH = 8,      /* columns or pairs from one fetch to the next */
    TILE_PAIRS = PM_TILE_COLUMNS / 2,
    /* A row's largest weight may be this many times the largest of any stretch. Rounding then moves
     * a weight by about 1e-3 of the smallest stretch's largest at most. */
    WIDEST_RANGE = 32
};

/* Below it, a step's reciprocal would not be finite. */
#define SMALLEST_STEP 0x1p-126f

/* The set's file defines SHORT_TOKENS and these. The first takes each lane's low 16 bits. */
INLINE words join_halves(words low, words high);
/* Adds the products of each lane's two halves. */
INLINE words dot_halves(words sum, words w, words x);

typedef struct short_panel {
    words pairs[TILE_PAIRS][BAND_VECTORS]; /* two columns in each lane */
    floats steps[BAND_VECTORS];
} short_panel;

/* LARGER_SHORTS is for a set whose vector is a column of 16-bit floats. It need not widen them. */
INLINE void note_sizes(pm_dtype type, const uint8_t *column, ints *most) {
#ifdef LARGER_SHORTS
    if (type != PM_F32) {
        *most = LARGER_SHORTS(*most, load_words(column) & 0x7fff7fff);
        return;
    }
#endif
    EACH (v, BAND_VECTORS) most[v] = larger(most[v], size_of(load_typed(type, column, v * LANES)));
}

/* The larger of two sets of noted sizes. */
INLINE ints larger_noted(pm_dtype type, ints a, ints b) {
#ifdef LARGER_SHORTS
    if (type != PM_F32) return LARGER_SHORTS(a, b);
#endif
    (void)type;
    return larger(a, b);
}

INLINE floats noted_sizes(pm_dtype type, const ints *most, size_t vector) {
#ifndef LARGER_SHORTS
    type = PM_F32;
#endif
    return load_typed(type, most, vector * LANES);
}

INLINE void round_pair(pm_dtype type, const uint8_t *first, const uint8_t *second,
                       const floats *inverses, words *pair) {
    const floats rounder = repeat_float(0x1.8p23f); /* its last place is worth 1 */
    EACH (v, BAND_VECTORS)
        pair[v] = join_halves(
            (words)multiply_add(load_typed(type, first, v * LANES), inverses[v], rounder),
            (words)multiply_add(load_typed(type, second, v * LANES), inverses[v], rounder));
}

/* One sweep. It is false if a row's range is too wide to be rounded. A NaN or an infinity is its
 * row's largest size, and spoils the step. */
INLINE bool find_steps(pm_dtype type, const pm_tile_product *product, fetcher *fetch, floats *steps,
                       floats *inverses) {
    const uint8_t *w = product->w;
    size_t columns = product->plan->columns, whole = columns - columns % SHORT_STRETCH;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type);
    /* The least is kept as its complement, of which the larger is wanted. */
    ints most[BAND_VECTORS] = {0}, least[BAND_VECTORS];
    EACH (v, BAND_VECTORS) least[v] = ~(ints)repeat(0x7bff7bff);
    for (size_t column = 0; column < whole; column += SHORT_STRETCH) {
        keep_fetching(fetch, PM_CHUNK_COLUMNS / SHORT_STRETCH);
        ints stretch[BAND_VECTORS] = {0};
        EACH (i, SHORT_STRETCH) note_sizes(type, w + (column + i) * size, stretch);
        EACH (v, BAND_VECTORS) {
            most[v] = larger_noted(type, most[v], stretch[v]);
            least[v] = larger_noted(type, least[v], ~stretch[v]);
        }
    }
    ROLLED for (size_t column = whole; column < columns; column++)
        note_sizes(type, w + column * size, most);
    EACH (v, BAND_VECTORS) least[v] = ~least[v];
    ints too_wide = {0};
    EACH (v, BAND_VECTORS) {
        floats largest = noted_sizes(type, most, v);
        too_wide |= largest * (1.0f / WIDEST_RANGE) > noted_sizes(type, least, v);
        steps[v] = largest * (1.0f / LARGEST_WEIGHT) + SMALLEST_STEP;
        inverses[v] = 1 / steps[v];
    }
    return !lanes_above(-too_wide, 0);
}

/* Two sweeps. It fails as find_steps() does. */
INLINE bool expand_to_shorts(pm_dtype type, const pm_tile_product *product, fetcher *fetch,
                             short_panel *restrict panel) {
    const uint8_t *w = product->w;
    size_t columns = product->plan->columns, whole = columns - columns % SHORT_STRETCH;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type);
    floats inverses[BAND_VECTORS];
    if (!find_steps(type, product, fetch, panel->steps, inverses)) return false;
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
    return true;
}

INLINE void add_pair(bool wide, size_t tokens, const short_panel *panel, const pm_shorts *x,
                     size_t pair, words (*sums)[MOST_VECTORS]) {
    EACH (t, tokens) {
        words value = repeat_from(x[t].codes + 2 * pair);
        EACH (v, vectors_of(wide))
            sums[t][v] = dot_halves(sums[t][v],
                                    panel[v / BAND_VECTORS].pairs[pair][v % BAND_VECTORS], value);
    }
}

INLINE void add_to_sums(const words *own, const floats *steps, float scale, float *sums) {
    EACH (v, BAND_VECTORS)
        store_floats(sums + v * LANES,
                     multiply_add(to_floats(own[v]) * steps[v], repeat_float(scale),
                                  load_floats(sums + v * LANES)));
}

INLINE void multiply_shorts(bool wide, size_t tokens, const pm_tile_product *product,
                            const short_panel *panel, fetcher *fetch, size_t first) {
    enum { STRETCHES = TILE_PAIRS / SHORT_STRETCH };
    const pm_shorts *x = (const pm_shorts *)product->rounded + first;
    words sums[SHORT_TOKENS][MOST_VECTORS];
    EACH (t, tokens)
        EACH (v, vectors_of(wide)) sums[t][v] = (words){0};
    size_t pair = 0, pairs = pm_divide_up(product->plan->columns, 2),
           share = tokens * sizeof *x / STRETCHES;
    for (; pair + SHORT_STRETCH <= pairs; pair += SHORT_STRETCH) {
        keep_fetching(fetch, STRETCHES / PM_TILE_CHUNKS);
        fetch_lines(x + tokens, pair / SHORT_STRETCH * share, pm_divide_up(share, PM_LINE_BYTES));
        EACH (i, SHORT_STRETCH) add_pair(wide, tokens, panel, x, pair + i, sums);
    }
    ROLLED for (; pair < pairs; pair++) add_pair(wide, tokens, panel, x, pair, sums);
    EACH (t, tokens)
        EACH (band, bands_of(wide))
            add_to_sums(sums[t] + band * BAND_VECTORS, panel[band].steps, x[t].scale,
                        sums_at(product, product->sums + first + t, band * BAND_VECTORS));
}

/* One token uses each pair as soon as it is rounded, and needs no panel. */
INLINE bool round_and_multiply(pm_dtype type, const pm_tile_product *product) {
    const pm_shorts *x = (const pm_shorts *)product->rounded;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type), columns = product->plan->columns;
    fetcher fetch = start_fetching(product, 2);
    floats steps[BAND_VECTORS], inverses[BAND_VECTORS];
    if (!find_steps(type, product, &fetch, steps, inverses)) return false;
    words sums[BAND_VECTORS] = {0};
    for (size_t column = 0; column < columns; column += SHORT_STRETCH) {
        keep_fetching(&fetch, PM_CHUNK_COLUMNS / SHORT_STRETCH);
        EACH (i, SHORT_STRETCH / 2) {
            const uint8_t *first = product->w + (column + 2 * i) * size;
            words pair[BAND_VECTORS], value = repeat_from(x->codes + column + 2 * i);
            round_pair(type, first, first + size, inverses, pair);
            EACH (v, BAND_VECTORS) sums[v] = dot_halves(sums[v], pair[v], value);
        }
    }
    add_to_sums(sums, steps, x->scale, *product->sums);
    return true;
}

INLINE bool multiply_short_panel(bool wide, const pm_tile_product *product) {
    short_panel panel[WIDE_BANDS];
    pm_tile_product own;
    size_t bands = bands_of(wide);
    fetcher fetch =
        start_fetching(product, 2 * bands + pm_divide_up(product->tokens, SHORT_TOKENS));
#define EXPAND(type) expand_to_shorts(type, band_of(product, band, &own), &fetch, panel + band)
    ROLLED for (size_t band = 0; band < bands; band++) {
        if (!FOR_TYPE(product, EXPAND)) return false;
    }
#undef EXPAND
#define MULTIPLY(size, first) multiply_shorts(wide, size, product, panel, &fetch, first)
    FOR_GROUPS(product->tokens, 1, SHORT_TOKENS, MULTIPLY)
#undef MULTIPLY
    return true;
}

INLINE void add_dense_outliers(pm_dtype type, bool wide, const pm_tile_product *product) {
    const pm_tile_product own = *product;
    const pm_outlier *outlier = own.outliers->entries, *end = outlier + own.outliers->count;
    for (; outlier < end; outlier++) {
        floats value = (floats)repeat_from(&outlier->value);
        size_t first = (size_t)outlier->column * PM_TILE_ROWS;
        pm_band_sums *token = own.sums + outlier->token;
        EACH (v, vectors_of(wide)) {
            floats w = load_typed(type, own.w + v / BAND_VECTORS * own.band_bytes,
                                  first + v % BAND_VECTORS * LANES);
            float *sums = sums_at(&own, token, v);
            store_floats(sums, multiply_add(w, value, load_floats(sums)));
        }
    }
}

APART void shorts_panel(const pm_tile_product *product) {
    bool lone = product->tokens == 1 && product->plan->columns % SHORT_STRETCH == 0;
#define MULTIPLY(type) round_and_multiply(type, product)
#define ADD(type) add_dense_outliers(type, false, product)
    if (lone ? FOR_TYPE(product, MULTIPLY) : multiply_short_panel(false, product))
        FOR_TYPE(product, ADD);
    else
        float_panel(product);
#undef ADD
#undef MULTIPLY
}

APART void wide_shorts_panel(const pm_tile_product *product) {
#define ADD(type) add_dense_outliers(type, true, product)
    if (multiply_short_panel(true, product)) {
        FOR_TYPE(product, ADD);
        return;
    }
#undef ADD
    /* Each band decides for itself whether it is rounded, so that its bits are its own. */
    for (size_t band = 0; band < WIDE_BANDS; band++) {
        pm_tile_product spare, own = *band_of(product, band, &spare);
        own.sums += band * product->tokens;
        shorts_panel(&own);
    }
}

#endif
