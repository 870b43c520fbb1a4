/* The f32 kernels. The vector kernel streams packed float weights, and the panel kernel dequantizes
 * a tile once for all tokens.
 *
 * Reads:  A tile of W, which for the panel kernel may be in any format or unpacked, and each
 *         token's row of floats.
 * Writes: The products are added to product->sums.
 * Needs:  The form is made for PM_DOT_SIGNED.
 *
 * Each tile is summed from zero, so that the error grows slowly with k. */
#ifndef PM_BACKENDS_CPU_KERNELS_FLOATS_H
#define PM_BACKENDS_CPU_KERNELS_FLOATS_H

#include "backends/cpu/kernels/dots.h"
#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/one_token.h"

INLINE void add_column(bool wide, size_t tokens, pm_dtype type, const void *w, const char *const *x,
                       size_t column, v_f32 (*sums)[MAX_VECTORS]) {
    v_f32 weights[MAX_VECTORS];
    EACH (v, vectors_of(wide)) {
        size_t line = v / BAND_VECTORS * PM_TILE_COLUMNS + column;
        weights[v] = load_as_f32(type, w, line * PM_TILE_ROWS + v % BAND_VECTORS * LANES);
    }
    EACH (t, tokens) {
        v_f32 value = (v_f32)load_splat(x[t] + column * sizeof(float));
        EACH (v, vectors_of(wide)) sums[t][v] = fmadd(weights[v], value, sums[t][v]);
    }
}

/* `w` is [band][column][16 rows]. */
INLINE void multiply_columns(bool wide, size_t tokens, pm_dtype type,
                             const pm_tile_product *product, prefetcher *fetch, const void *w,
                             size_t first, tile_row *buffer) {
    enum { K_UNROLL = 8 };
    const char *x[FLOAT_TOKENS];
    v_f32 sums[FLOAT_TOKENS][MAX_VECTORS];
    EACH (t, tokens) {
        x[t] = token_floats(product, first + t, buffer[t]);
        EACH (v, vectors_of(wide)) sums[t][v] = (v_f32){0};
    }
    size_t column = 0, columns = product->plan->columns;
    for (; column + K_UNROLL <= columns; column += K_UNROLL) {
        prefetch_next(fetch, PM_CHUNK_COLUMNS / K_UNROLL);
        EACH (i, K_UNROLL) add_column(wide, tokens, type, w, x, column + i, sums);
    }
    ROLLED for (; column < columns; column++) add_column(wide, tokens, type, w, x, column, sums);
    EACH (t, tokens)
        EACH (v, vectors_of(wide)) {
            float *sum = sums_at(product, product->sums + first + t, v);
            store_f32(sum, load_f32(sum) + sums[t][v]);
        }
}

NOINLINE void float_vector(const pm_tile_product *product) {
    tile_row buffer;
    prefetcher fetch = prefetch_start(product, product->tokens);
#define MULTIPLY(type) multiply_columns(false, 1, type, product, &fetch, product->w, token, &buffer)
    for (size_t token = 0; token < product->tokens; token++) FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_float_panel(bool wide, const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) tile_column panel[WIDE_BANDS * PM_TILE_COLUMNS];
    tile_row buffer[FLOAT_TOKENS];
    pm_tile_product own;
    EACH (band, bands_of(wide))
        dequantize_tile(band_of(product, band, &own), panel + band * PM_TILE_COLUMNS);
    prefetcher fetch = prefetch_start(product, pm_divide_up(product->tokens, FLOAT_TOKENS));
#define MULTIPLY(size, first)                                                                      \
    multiply_columns(wide, size, PM_F32, product, &fetch, panel, first, buffer)
    FOR_GROUPS(product->tokens, 1, FLOAT_TOKENS, MULTIPLY)
#undef MULTIPLY
}

NOINLINE void float_panel(const pm_tile_product *product) {
    if (!product->packed && product->tokens == 1 && multiply_one_token(product)) return;
    multiply_float_panel(false, product);
}

NOINLINE void wide_float_panel(const pm_tile_product *product) {
    multiply_float_panel(true, product);
}

INLINE void install_floats(pm_cpu_kernels *kernels, double macs) {
    kernels->float_macs = macs;
#ifdef TRANSPOSE_F32
    kernels->transposing_ops = 0.6;
#else
    kernels->transposing_ops = 1.5;
#endif
    kernels->multiply[PM_KERNEL_FLOAT_VECTOR] = float_vector;
    kernels->multiply[PM_KERNEL_FLOAT_PANEL] = float_panel;
    kernels->multiply[PM_KERNEL_FLOAT_DOTS] = float_dots;
    kernels->finish = band_epilogue;
}

#endif
