/* The f32 kernel whose lanes lie along k, for very few rows, or unpacked weights with few tokens.
 *
 * Reads:  Up to PM_MOST_DOTS_TILES tiles of W, packed or not, and each token's row of floats. It
 *         takes that many so that its reads of each row are long.
 * Writes: One dot product for each row and token is added to product->sums.
 * Needs:  The form is made for PM_DOT_SIGNED.
 *
 * Its functions are not inlined, so that the stack holds few long rows at a time. */
#ifndef PM_BACKENDS_CPU_KERNELS_DOTS_H
#define PM_BACKENDS_CPU_KERNELS_DOTS_H

#include "backends/cpu/kernels/dequantize.h"

typedef float long_row[PM_MOST_DOTS_TILES * PM_TILE_COLUMNS];

INLINE size_t all_columns(const pm_tile_product *product) {
    return product->whole_tiles * PM_TILE_COLUMNS + product->plan->columns;
}

/* A token's columns as f32: in place, or else in `buffer`. */
INLINE const char *token_floats(const pm_tile_product *product, size_t token, float *buffer) {
    const char *x = product->x[token] + product->x_offset;
    if (product->x_type == PM_F32) return x;
    row_to_f32(product->x_type, x, all_columns(product), buffer);
    return (const char *)buffer;
}

/* What lies `ahead` of w is prefetched meanwhile, unless that is 0. */
INLINE float dot_row(pm_dtype type, const void *w, const char *x, size_t columns, size_t ahead) {
    enum { ACCUMULATORS = 4, STRIDE = ACCUMULATORS * LANES };
    v_f32 sums[ACCUMULATORS] = {0};
    size_t at = 0, size = pm_dtype_size(type);
    for (; at + STRIDE <= columns; at += STRIDE) {
        if (ahead) prefetch_lines(w, ahead + at * size, pm_divide_up(STRIDE * size, PM_LINE_BYTES));
        EACH (i, ACCUMULATORS) {
            sums[i] = fmadd(load_as_f32(type, w, at + i * LANES),
                            load_as_f32(PM_F32, x, at + i * LANES), sums[i]);
        }
    }
    f32x4 parts[LANES / 4];
    store_f32(parts, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (size_t i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    float sum = (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
    for (; at < columns; at++) sum += pm_load_float(type, w, at) * pm_load_float(PM_F32, x, at);
    return sum;
}

INLINE void dot_unpacked(pm_dtype type, const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) long_row buffer;
    size_t columns = all_columns(product);
    for (size_t token = 0; token < product->tokens; token++) {
        const char *x = token_floats(product, token, buffer);
        for (size_t row = 0; row < product->rows; row++)
            product->sums[token][row] += dot_row(type, product->w + row * product->row_bytes, x,
                                                 columns, product->row_fetch.ahead);
    }
}

/* One row of the packed tiles. Plain f32 needs no panel. */
NOINLINE void copy_row(const pm_tile_product *product, size_t row, float *w) {
    _Alignas(PM_LINE_BYTES) tile_column panel[PM_TILE_COLUMNS];
    const pm_tile_plan whole = pm_plan_tile(&product->form->scheme, PM_TILE_COLUMNS);
    bool plain = product->form->scheme.code == PM_CODE_F32;
    pm_tile_product tile = *product;
    for (size_t i = 0; i <= product->whole_tiles; i++) {
        tile.plan = i < product->whole_tiles ? &whole : product->plan;
        tile.w = product->w + i * whole.bytes;
        if (!plain) dequantize_tile(&tile, panel);
        const void *values = plain ? (const void *)tile.w : panel;
        for (size_t column = 0, end = tile.plan->columns; column < end; column++)
            *w++ = pm_load_float(PM_F32, values, column * PM_TILE_ROWS + row);
    }
}

NOINLINE void dot_tokens(const pm_tile_product *product, size_t row, const float *w) {
    _Alignas(PM_LINE_BYTES) long_row buffer;
    size_t columns = all_columns(product);
    for (size_t token = 0; token < product->tokens; token++)
        product->sums[token][row] +=
            dot_row(PM_F32, w, token_floats(product, token, buffer), columns, 0);
}

NOINLINE void dot_packed_rows(const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) long_row w;
    for (size_t row = 0; row < product->rows; row++) {
        copy_row(product, row, w);
        dot_tokens(product, row, w);
    }
}

NOINLINE void dot_unpacked_rows(const pm_tile_product *product) {
#define MULTIPLY(type) dot_unpacked(type, product)
    FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
}

NOINLINE void float_dots(const pm_tile_product *product) {
    (product->packed ? dot_packed_rows : dot_unpacked_rows)(product);
}

#endif
