/* The int16 kernel for float weights, since AVX2 multiplies and adds 16-bit integers 1.6 times as
 * fast as floats.
 *
 * Reads:  A packed tile of f32, f16 or bf16, and for each token a pm_shorts and its row of floats.
 * Writes: The products are added to product->sums, with those of x's outliers and the exact
 *         weights.
 *
 * Each row of a tile and each token's tile get the finest scale with which no sum can leave 32
 * bits. The error is about that of rounding x to f16. A tile with outliers among its weights goes
 * to the float kernel. */
#ifndef PM_BACKENDS_CPU_KERNELS_INT16_H
#define PM_BACKENDS_CPU_KERNELS_INT16_H

#include "backends/cpu/kernels/floats.h"

enum {
    MAX_WEIGHT_CODE = 8191,
    MAX_L1_NORM = 262000, /* of a token's codes together, to which rounding adds up to 128 */
    K_BLOCK = 8,          /* columns or pairs from one prefetch to the next */
    TILE_PAIRS = PM_TILE_COLUMNS / 2,
    /* A row's largest weight may be this many times the largest of any k block. Rounding then moves
     * a weight by about 1e-3 of the smallest block's largest at most. */
    MAX_RANGE = 32
};

/* Below it, a scale's reciprocal would not be finite. */
#define MIN_SCALE 0x1p-126f

/* The set's file defines INT16_TOKENS and these. The first takes each lane's low 16 bits. */
INLINE v_u32 pack_i16(v_u32 low, v_u32 high);
/* Adds the products of each lane's two halves. */
INLINE v_u32 dot_i16(v_u32 sum, v_u32 w, v_u32 x);

typedef struct int16_panel {
    v_u32 pairs[TILE_PAIRS][BAND_VECTORS]; /* two columns in each lane */
    v_f32 row_scales[BAND_VECTORS];
} int16_panel;

/* MAX_I16 is for a set whose vector is a column of 16-bit floats. It need not widen them. */
INLINE void update_amax(pm_dtype type, const uint8_t *column, v_i32 *amax) {
#ifdef MAX_I16
    if (type != PM_F32) {
        *amax = MAX_I16(*amax, load_u32(column) & 0x7fff7fff);
        return;
    }
#endif
    EACH (v, BAND_VECTORS)
        amax[v] = max_i32(amax[v], abs_bits(load_as_f32(type, column, v * LANES)));
}

INLINE v_i32 merge_amax(pm_dtype type, v_i32 a, v_i32 b) {
#ifdef MAX_I16
    if (type != PM_F32) return MAX_I16(a, b);
#endif
    (void)type;
    return max_i32(a, b);
}

INLINE v_f32 amax_to_f32(pm_dtype type, const v_i32 *amax, size_t vector) {
#ifndef MAX_I16
    type = PM_F32;
#endif
    return load_as_f32(type, amax, vector * LANES);
}

INLINE void quantize_pair(pm_dtype type, const uint8_t *first, const uint8_t *second,
                          const v_f32 *inverses, v_u32 *pair) {
    const v_f32 magic = splat_f32(0x1.8p23f); /* its last place is worth 1 */
    EACH (v, BAND_VECTORS)
        pair[v] = pack_i16((v_u32)fmadd(load_as_f32(type, first, v * LANES), inverses[v], magic),
                           (v_u32)fmadd(load_as_f32(type, second, v * LANES), inverses[v], magic));
}

/* It traverses the tile once, and is false if a row's range is too wide to be quantized. A NaN or
 * an infinity is its row's amax, and spoils the scale. */
INLINE bool find_row_scales(pm_dtype type, const pm_tile_product *product, prefetcher *fetch,
                            v_f32 *row_scales, v_f32 *inverses) {
    const uint8_t *w = product->w;
    size_t columns = product->plan->columns, whole = columns - columns % K_BLOCK;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type);
    /* The minimum is kept as its complement, of which the larger is wanted. */
    v_i32 amax[BAND_VECTORS] = {0}, min_amax[BAND_VECTORS];
    EACH (v, BAND_VECTORS) min_amax[v] = ~(v_i32)splat(0x7bff7bff);
    for (size_t column = 0; column < whole; column += K_BLOCK) {
        prefetch_next(fetch, PM_CHUNK_COLUMNS / K_BLOCK);
        v_i32 block_amax[BAND_VECTORS] = {0};
        EACH (i, K_BLOCK) update_amax(type, w + (column + i) * size, block_amax);
        EACH (v, BAND_VECTORS) {
            amax[v] = merge_amax(type, amax[v], block_amax[v]);
            min_amax[v] = merge_amax(type, min_amax[v], ~block_amax[v]);
        }
    }
    ROLLED for (size_t column = whole; column < columns; column++)
        update_amax(type, w + column * size, amax);
    EACH (v, BAND_VECTORS) min_amax[v] = ~min_amax[v];
    v_i32 too_wide = {0};
    EACH (v, BAND_VECTORS) {
        v_f32 largest = amax_to_f32(type, amax, v);
        too_wide |= largest * (1.0f / MAX_RANGE) > amax_to_f32(type, min_amax, v);
        row_scales[v] = largest * (1.0f / MAX_WEIGHT_CODE) + MIN_SCALE;
        inverses[v] = 1 / row_scales[v];
    }
    return !mask_above(-too_wide, 0);
}

/* It traverses the tile twice, and fails as find_row_scales() does. */
INLINE bool quantize_panel(pm_dtype type, const pm_tile_product *product, prefetcher *fetch,
                           int16_panel *restrict panel) {
    const uint8_t *w = product->w;
    size_t columns = product->plan->columns, whole = columns - columns % K_BLOCK;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type);
    v_f32 inverses[BAND_VECTORS];
    if (!find_row_scales(type, product, fetch, panel->row_scales, inverses)) return false;
    for (size_t column = 0; column < whole; column += K_BLOCK) {
        prefetch_next(fetch, PM_CHUNK_COLUMNS / K_BLOCK);
        EACH (i, K_BLOCK / 2)
            quantize_pair(type, w + (column + 2 * i) * size, w + (column + 2 * i + 1) * size,
                          inverses, panel->pairs[column / 2 + i]);
    }
    /* An odd last column is paired with itself, and meets a 0 of x. */
    ROLLED for (size_t column = whole; column < columns; column += 2)
        quantize_pair(type, w + column * size, w + pm_min(column + 1, columns - 1) * size, inverses,
                      panel->pairs[column / 2]);
    return true;
}

INLINE void add_pair(bool wide, size_t tokens, const int16_panel *panel, const pm_shorts *x,
                     size_t pair, v_u32 (*sums)[MAX_VECTORS]) {
    EACH (t, tokens) {
        v_u32 value = load_splat(x[t].codes + 2 * pair);
        EACH (v, vectors_of(wide))
            sums[t][v] =
                dot_i16(sums[t][v], panel[v / BAND_VECTORS].pairs[pair][v % BAND_VECTORS], value);
    }
}

INLINE void add_to_sums(const v_u32 *own, const v_f32 *row_scales, float scale, float *sums) {
    EACH (v, BAND_VECTORS)
        store_f32(sums + v * LANES, fmadd(to_f32(own[v]) * row_scales[v], splat_f32(scale),
                                          load_f32(sums + v * LANES)));
}

INLINE void multiply_int16(bool wide, size_t tokens, const pm_tile_product *product,
                           const int16_panel *panel, prefetcher *fetch, size_t first) {
    enum { K_BLOCKS = TILE_PAIRS / K_BLOCK };
    const pm_shorts *x = (const pm_shorts *)product->rounded + first;
    v_u32 sums[INT16_TOKENS][MAX_VECTORS];
    EACH (t, tokens)
        EACH (v, vectors_of(wide)) sums[t][v] = (v_u32){0};
    size_t pair = 0, pairs = pm_divide_up(product->plan->columns, 2),
           share = tokens * sizeof *x / K_BLOCKS;
    for (; pair + K_BLOCK <= pairs; pair += K_BLOCK) {
        prefetch_next(fetch, K_BLOCKS / PM_TILE_CHUNKS);
        prefetch_lines(x + tokens, pair / K_BLOCK * share, pm_divide_up(share, PM_LINE_BYTES));
        EACH (i, K_BLOCK) add_pair(wide, tokens, panel, x, pair + i, sums);
    }
    ROLLED for (; pair < pairs; pair++) add_pair(wide, tokens, panel, x, pair, sums);
    EACH (t, tokens)
        EACH (band, bands_of(wide))
            add_to_sums(sums[t] + band * BAND_VECTORS, panel[band].row_scales, x[t].scale,
                        sums_at(product, product->sums + first + t, band * BAND_VECTORS));
}

/* One token uses each pair as soon as it is rounded, and needs no panel. */
INLINE bool quantize_and_multiply(pm_dtype type, const pm_tile_product *product) {
    const pm_shorts *x = (const pm_shorts *)product->rounded;
    size_t size = PM_TILE_ROWS * pm_dtype_size(type), columns = product->plan->columns;
    prefetcher fetch = prefetch_start(product, 2);
    v_f32 row_scales[BAND_VECTORS], inverses[BAND_VECTORS];
    if (!find_row_scales(type, product, &fetch, row_scales, inverses)) return false;
    v_u32 sums[BAND_VECTORS] = {0};
    for (size_t column = 0; column < columns; column += K_BLOCK) {
        prefetch_next(&fetch, PM_CHUNK_COLUMNS / K_BLOCK);
        EACH (i, K_BLOCK / 2) {
            const uint8_t *first = product->w + (column + 2 * i) * size;
            v_u32 pair[BAND_VECTORS], value = load_splat(x->codes + column + 2 * i);
            quantize_pair(type, first, first + size, inverses, pair);
            EACH (v, BAND_VECTORS) sums[v] = dot_i16(sums[v], pair[v], value);
        }
    }
    add_to_sums(sums, row_scales, x->scale, *product->sums);
    return true;
}

INLINE bool multiply_int16_panel(bool wide, const pm_tile_product *product) {
    int16_panel panel[WIDE_BANDS];
    pm_tile_product own;
    size_t bands = bands_of(wide);
    prefetcher fetch =
        prefetch_start(product, 2 * bands + pm_divide_up(product->tokens, INT16_TOKENS));
#define EXPAND(type) quantize_panel(type, band_of(product, band, &own), &fetch, panel + band)
    ROLLED for (size_t band = 0; band < bands; band++) {
        if (!FOR_TYPE(product, EXPAND)) return false;
    }
#undef EXPAND
#define MULTIPLY(size, first) multiply_int16(wide, size, product, panel, &fetch, first)
    FOR_GROUPS(product->tokens, 1, INT16_TOKENS, MULTIPLY)
#undef MULTIPLY
    return true;
}

INLINE void add_dense_outliers(pm_dtype type, bool wide, const pm_tile_product *product) {
    const pm_tile_product own = *product;
    const pm_outlier *outlier = own.outliers->entries, *end = outlier + own.outliers->count;
    for (; outlier < end; outlier++) {
        v_f32 value = (v_f32)load_splat(&outlier->value);
        size_t first = (size_t)outlier->column * PM_TILE_ROWS;
        pm_band_sums *token = own.sums + outlier->token;
        EACH (v, vectors_of(wide)) {
            v_f32 w = load_as_f32(type, own.w + v / BAND_VECTORS * own.band_bytes,
                                  first + v % BAND_VECTORS * LANES);
            float *sums = sums_at(&own, token, v);
            store_f32(sums, fmadd(w, value, load_f32(sums)));
        }
    }
}

NOINLINE void int16_multiply(const pm_tile_product *product) {
    bool is_one_token = product->tokens == 1 && product->plan->columns % K_BLOCK == 0;
#define MULTIPLY(type) quantize_and_multiply(type, product)
#define ADD(type) add_dense_outliers(type, false, product)
    if (is_one_token ? FOR_TYPE(product, MULTIPLY) : multiply_int16_panel(false, product))
        FOR_TYPE(product, ADD);
    else
        float_panel(product);
#undef ADD
#undef MULTIPLY
}

NOINLINE void wide_int16_multiply(const pm_tile_product *product) {
#define ADD(type) add_dense_outliers(type, true, product)
    if (multiply_int16_panel(true, product)) {
        FOR_TYPE(product, ADD);
        return;
    }
#undef ADD
    /* Each band decides for itself whether it is rounded, so that its bits are its own. */
    for (size_t band = 0; band < WIDE_BANDS; band++) {
        pm_tile_product buffer, own = *band_of(product, band, &buffer);
        own.sums += band * product->tokens;
        int16_multiply(&own);
    }
}

#endif
