/* Dequantizes a tile for the f32 kernels.
 *
 * Reads:  A packed tile in any format, or unpacked rows of floats.
 * Writes: A panel of f32 [column][16 rows]. Unpacked rows past the matrix's end repeat its last.
 * Needs:  The form is made for PM_DOT_SIGNED. */
#ifndef PM_BACKENDS_CPU_KERNELS_DEQUANTIZE_H
#define PM_BACKENDS_CPU_KERNELS_DEQUANTIZE_H

#include "backends/cpu/kernels/decode.h"

typedef float tile_row[PM_TILE_COLUMNS];
typedef float tile_column[PM_TILE_ROWS];

INLINE pm_dtype dense_type(const pm_tile_product *product) {
    pm_code_kind code = product->form->scheme.code;
    return code == PM_CODE_F32 ? PM_F32 : code == PM_CODE_F16 ? PM_F16 : PM_BF16;
}

/* Runs call(type) with the type of dense weights as a constant. */
#define FOR_TYPE(product, call)                                                                    \
    (dense_type(product) == PM_F32   ? call(PM_F32)                                                \
     : dense_type(product) == PM_F16 ? call(PM_F16)                                                \
                                     : call(PM_BF16))

NOINLINE void dequantize_codes(const pm_tile_product *product, tile_column *panel) {
    const pm_cpu_form *form = product->form;
    tile_scales scales;
    v_u32 operands[PANEL_VECTORS];
    decode_scales(product, &scales);
    unpack_codes(product, (prefetcher){0}, operands);
    for (size_t column = 0; column < product->plan->columns; column += PM_STEP_COLUMNS) {
        size_t group = column >> __builtin_ctz(form->segment) >> form->group_shift;
        EACH (v, BAND_VECTORS) {
            v_u32 level = scales.scales[group * BAND_VECTORS + v];
            v_f32 scale = form->two_levels ? to_f32(level) * scales.outer[v] : (v_f32)level;
            v_u32 step = operands[column / PM_STEP_COLUMNS * BAND_VECTORS + v];
            EACH (i, PM_STEP_COLUMNS) {
                v_u32 operand = (v_u32)((v_i32)(step << (24 - 8 * i)) >> 24);
                v_f32 value = scale * (form->scheme.code == PM_CODE_E4M3
                                           ? decode_e4m3(operand)
                                           : to_f32(operand - (uint32_t)form->bias));
                if (form->scheme.has_offset) value += scales.offsets[group * BAND_VECTORS + v];
                store_f32(panel[column + i] + v * LANES, value);
            }
        }
    }
}

/* Four columns of four rows, into the panel's corner that `target` points at. */
INLINE void transpose(tile_row *rows, size_t column, float *target) {
    f32x4 in[4], low[2], high[2];
    EACH (i, 4) memcpy(&in[i], rows[i] + column, sizeof in[i]);
    EACH (i, 2) {
        low[i] = (f32x4){in[2 * i][0], in[2 * i + 1][0], in[2 * i][1], in[2 * i + 1][1]};
        high[i] = (f32x4){in[2 * i][2], in[2 * i + 1][2], in[2 * i][3], in[2 * i + 1][3]};
    }
    EACH (i, 4) {
        const f32x4 *from = i < 2 ? low : high;
        size_t at = i % 2 * 2;
        f32x4 out = {from[0][at], from[0][at + 1], from[1][at], from[1][at + 1]};
        memcpy(target + i * PM_TILE_ROWS, &out, sizeof out);
    }
}

/* Rows past the matrix's end repeat its last. */
INLINE const uint8_t *row_at(const pm_tile_product *product, size_t row) {
    return product->w + pm_min(row, product->rows - 1) * product->row_bytes;
}

INLINE void prefetch_rows(const pm_tile_product *product, pm_row_fetch *fetch, size_t bytes) {
    prefetch_lines(product->w, fetch->ahead + fetch->place, bytes / PM_LINE_BYTES);
    fetch->place += bytes;
    if (fetch->place < fetch->length) return;
    fetch->place = 0;
    fetch->ahead += product->row_bytes;
}

#ifdef TRANSPOSE_F32
typedef struct square_reader {
    const uint8_t *rows[PM_TILE_ROWS];
    pm_row_fetch fetch;
} square_reader;

INLINE void start_squares(const pm_tile_product *product, square_reader *self) {
    EACH (i, PM_TILE_ROWS) self->rows[i] = row_at(product, i);
    self->fetch = product->row_fetch;
}

/* Gives LANES columns of one vector's rows. */
INLINE void read_square(pm_dtype type, const pm_tile_product *product, square_reader *self,
                        size_t column, size_t vector, v_f32 *square) {
    prefetch_rows(product, &self->fetch, LANES * LANES * pm_dtype_size(type));
    EACH (i, LANES) square[i] = load_as_f32(type, self->rows[vector * LANES + i], column);
    TRANSPOSE_F32(square);
}

/* The columns that fill whole vectors, of which it returns the number. */
INLINE size_t transpose_squares(pm_dtype type, const pm_tile_product *product, tile_column *panel) {
    size_t columns = product->plan->columns / LANES * LANES;
    square_reader reader;
    start_squares(product, &reader);
    ROLLED for (size_t v = 0; v < BAND_VECTORS; v++) {
        for (size_t column = 0; column < columns; column += LANES) {
            v_f32 square[LANES];
            read_square(type, product, &reader, column, v, square);
            EACH (i, LANES) store_f32(panel[column + i] + v * LANES, square[i]);
        }
    }
    return columns;
}
#endif

NOINLINE void transpose_unpacked(const pm_tile_product *product, tile_column *panel) {
    size_t done = 0, columns = product->plan->columns;
#ifdef TRANSPOSE_F32
#define TRANSPOSE(type) transpose_squares(type, product, panel)
    done = FOR_TYPE(product, TRANSPOSE);
#undef TRANSPOSE
#endif
    pm_dtype type = dense_type(product);
    pm_row_fetch fetch = product->row_fetch;
    for (size_t first = 0; first < PM_TILE_ROWS && done < columns; first += 4) {
        _Alignas(PM_LINE_BYTES) tile_row rows[4];
        for (size_t i = 0; i < 4; i++) {
            const uint8_t *row = row_at(product, first + i) + done * pm_dtype_size(type);
            for (size_t at = 0; !done && at < columns * pm_dtype_size(type); at += PM_LINE_BYTES)
                prefetch_rows(product, &fetch, PM_LINE_BYTES);
            row_to_f32(type, row, columns - done, rows[i]);
        }
        for (size_t column = done; column < columns; column += 4)
            transpose(rows, column - done, (float *)panel + column * PM_TILE_ROWS + first);
    }
}

INLINE void dequantize_tile(const pm_tile_product *product, tile_column *panel) {
    if (!product->packed)
        transpose_unpacked(product, panel);
    else if (pm_scheme_is_dense(&product->form->scheme))
        row_to_f32(dense_type(product), product->w, product->plan->columns * PM_TILE_ROWS, *panel);
    else
        dequantize_codes(product, panel);
}

#endif
