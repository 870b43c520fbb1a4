/* Tiles times activations as they are. Each tile is summed from zero, so that the error grows
 * slowly with k. These kernels take forms made for PM_DOT_SIGNED. */
#ifndef PM_BACKENDS_CPU_KERNELS_FLOATS_H
#define PM_BACKENDS_CPU_KERNELS_FLOATS_H

#include "backends/cpu/kernels/dots.h"
#include "backends/cpu/kernels/finish.h"
#include "backends/cpu/kernels/lone_token.h"

INLINE void add_column(bool wide, size_t tokens, pm_dtype type, const void *w, const char *const *x,
                       size_t column, floats (*sums)[MOST_VECTORS]) {
    floats weights[MOST_VECTORS];
    EACH (v, vectors_of(wide)) {
        size_t line = v / BAND_VECTORS * PM_TILE_COLUMNS + column;
        weights[v] = load_typed(type, w, line * PM_TILE_ROWS + v % BAND_VECTORS * LANES);
    }
    EACH (t, tokens) {
        floats value = (floats)repeat_from(x[t] + column * sizeof(float));
        EACH (v, vectors_of(wide)) sums[t][v] = multiply_add(weights[v], value, sums[t][v]);
    }
}

/* `w` is [band][column][16 rows]. */
INLINE void multiply_columns(bool wide, size_t tokens, pm_dtype type,
                             const pm_tile_product *product, fetcher *fetch, const void *w,
                             size_t first, tile_row *spare) {
    enum { STRETCH = 8 };
    const char *x[FLOAT_TOKENS];
    floats sums[FLOAT_TOKENS][MOST_VECTORS];
    EACH (t, tokens) {
        x[t] = token_floats(product, first + t, spare[t]);
        EACH (v, vectors_of(wide)) sums[t][v] = (floats){0};
    }
    size_t column = 0, columns = product->plan->columns;
    for (; column + STRETCH <= columns; column += STRETCH) {
        keep_fetching(fetch, PM_CHUNK_COLUMNS / STRETCH);
        EACH (i, STRETCH) add_column(wide, tokens, type, w, x, column + i, sums);
    }
    ROLLED for (; column < columns; column++) add_column(wide, tokens, type, w, x, column, sums);
    EACH (t, tokens)
        EACH (v, vectors_of(wide)) {
            float *sum = sums_at(product, product->sums + first + t, v);
            store_floats(sum, load_floats(sum) + sums[t][v]);
        }
}

APART void float_vector(const pm_tile_product *product) {
    tile_row spare;
    fetcher fetch = start_fetching(product, product->tokens);
#define MULTIPLY(type) multiply_columns(false, 1, type, product, &fetch, product->w, token, &spare)
    for (size_t token = 0; token < product->tokens; token++) FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_float_panel(bool wide, const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) tile_column panel[WIDE_BANDS * PM_TILE_COLUMNS];
    tile_row spare[FLOAT_TOKENS];
    pm_tile_product own;
    EACH (band, bands_of(wide))
        expand_floats(band_of(product, band, &own), panel + band * PM_TILE_COLUMNS);
    fetcher fetch = start_fetching(product, pm_divide_up(product->tokens, FLOAT_TOKENS));
#define MULTIPLY(size, first)                                                                      \
    multiply_columns(wide, size, PM_F32, product, &fetch, panel, first, spare)
    FOR_GROUPS(product->tokens, 1, FLOAT_TOKENS, MULTIPLY)
#undef MULTIPLY
}

APART void float_panel(const pm_tile_product *product) {
    if (!product->packed && product->tokens == 1 && multiply_lone_token(product)) return;
    multiply_float_panel(false, product);
}

APART void wide_float_panel(const pm_tile_product *product) { multiply_float_panel(true, product); }

INLINE void install_floats(pm_cpu_kernels *kernels, double macs) {
    kernels->float_macs = macs;
#ifdef OWN_TRANSPOSE
    kernels->transposing_ops = 0.6;
#else
    kernels->transposing_ops = 1.5;
#endif
    kernels->multiply[PM_KERNEL_FLOAT_VECTOR] = float_vector;
    kernels->multiply[PM_KERNEL_FLOAT_PANEL] = float_panel;
    kernels->multiply[PM_KERNEL_FLOAT_DOTS] = float_dots;
    kernels->finish = finish_band;
}

#endif
