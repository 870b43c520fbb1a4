/* The f32 panel kernel's shortcut for one token, which gives the same bits.
 *
 * Reads:  A tile of unpacked rows, and the token's row of floats.
 * Writes: The products are added to product->sums.
 * Needs:  The set has TRANSPOSE_I16, and the columns fill whole vectors. Otherwise it declines.
 *
 * One token needs no panel, and the latency of its additions hides behind the transposing. */
#ifndef PM_BACKENDS_CPU_KERNELS_ONE_TOKEN_H
#define PM_BACKENDS_CPU_KERNELS_ONE_TOKEN_H

#include "backends/cpu/kernels/dots.h"

#ifdef TRANSPOSE_I16
INLINE void multiply_squares(pm_dtype type, const pm_tile_product *product, const char *x,
                             v_f32 *sums) {
    square_reader reader;
    start_squares(product, &reader);
    /* The second vector's rows lag, or rows a multiple of 4 KiB apart would overfill a cache's set.
     */
    enum { LAG = PM_LINE_BYTES / 2 };
    size_t columns = product->plan->columns;
    for (size_t lead = 0; lead < columns + LAG * (BAND_VECTORS - 1); lead += LANES) {
        EACH (v, BAND_VECTORS) {
            size_t column = lead - v * LAG;
            if (column >= columns) continue;
            v_f32 square[LANES];
            read_square(type, product, &reader, column, v, square);
            EACH (i, LANES)
                sums[v] =
                    fmadd(square[i], (v_f32)load_splat(x + (column + i) * sizeof(float)), sums[v]);
        }
    }
}

/* A line is one cache line of each row, in 16-bit floats. It is transposed before it is widened,
 * which halves the shuffles, in parts of two squares. */
enum { LINE_COLUMNS = PM_LINE_BYTES / 2, LINE_PARTS = LINE_COLUMNS / LANES };
enum { VECTOR_PARTS = LINE_PARTS / BAND_VECTORS };
typedef v_u32 line_part[LANES];

INLINE void transpose_part(const pm_tile_product *product, square_reader *reader, size_t line,
                           size_t part, v_u32 *square) {
    const uint8_t *const *rows = reader->rows + part / VECTOR_PARTS * LANES;
    size_t at = line * PM_LINE_BYTES + part % VECTOR_PARTS * VECTOR_BYTES;
    v_u32 own[LANES];
    prefetch_rows(product, &reader->fetch, sizeof own);
    EACH (i, LANES) own[i] = load_u32(rows[i] + at);
    TRANSPOSE_I16(own);
    EACH (i, LANES) square[i] = own[i];
}

/* Adds the line's `index`th LANES columns. */
INLINE void add_square(pm_dtype type, line_part *line, const char *x, size_t index, v_f32 *sums) {
    EACH (i, LANES) {
        v_f32 value = (v_f32)load_splat(x + (index * LANES + i) * sizeof(float));
        EACH (v, BAND_VECTORS) {
            const v_u32 *both = &line[v * VECTOR_PARTS + index / 2][i];
            sums[v] = fmadd(load_as_f32(type, both, index % 2 * LANES), value, sums[v]);
        }
    }
}

/* The next line is transposed between the additions of this one. */
INLINE void multiply_lines(pm_dtype type, const pm_tile_product *product, const char *x,
                           v_f32 *sums) {
    line_part turns[2][LINE_PARTS];
    square_reader reader;
    start_squares(product, &reader);
    size_t lines = product->plan->columns / LINE_COLUMNS;
    EACH (part, LINE_PARTS) transpose_part(product, &reader, 0, part, turns[0][part]);
    for (size_t line = 0; line < lines; line++, x += LINE_COLUMNS * sizeof(float)) {
        EACH (part, LINE_PARTS) {
            add_square(type, turns[line % 2], x, part, sums);
            if (line + 1 < lines)
                transpose_part(product, &reader, line + 1, part, turns[(line + 1) % 2][part]);
        }
    }
}

INLINE void multiply_rows(pm_dtype type, const pm_tile_product *product, const char *x) {
    v_f32 sums[BAND_VECTORS] = {0};
    if (type != PM_F32 && product->plan->columns % LINE_COLUMNS == 0)
        multiply_lines(type, product, x, sums);
    else
        multiply_squares(type, product, x, sums);
    EACH (v, BAND_VECTORS)
        store_f32(*product->sums + v * LANES, load_f32(*product->sums + v * LANES) + sums[v]);
}

/* False if it has left the tile to the panel. */
NOINLINE bool multiply_one_token(const pm_tile_product *product) {
    if (product->plan->columns % LANES != 0) return false;
    tile_row buffer;
#define MULTIPLY(type) multiply_rows(type, product, token_floats(product, 0, buffer))
    FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
    return true;
}
#else
INLINE bool multiply_one_token(const pm_tile_product *product) {
    (void)product;
    return false;
}
#endif

#endif
