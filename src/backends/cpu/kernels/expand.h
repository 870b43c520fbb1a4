/* Expanding a tile to f32. It takes forms made for PM_DOT_SIGNED. */
#ifndef PM_BACKENDS_CPU_KERNELS_EXPAND_H
#define PM_BACKENDS_CPU_KERNELS_EXPAND_H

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

APART void expand_quantized(const pm_tile_product *product, tile_column *panel) {
    const pm_cpu_form *form = product->form;
    tile_scales levels;
    words operands[PANEL_VECTORS];
    decode_scales(product, &levels);
    expand_codes(product, (fetcher){0}, operands);
    for (size_t column = 0; column < product->plan->columns; column += PM_STEP_COLUMNS) {
        size_t group = column >> __builtin_ctz(form->segment) >> form->group_shift;
        EACH (v, BAND_VECTORS) {
            words level = levels.scales[group * BAND_VECTORS + v];
            floats scale = form->two_levels ? to_floats(level) * levels.outer[v] : (floats)level;
            words step = operands[column / PM_STEP_COLUMNS * BAND_VECTORS + v];
            EACH (i, PM_STEP_COLUMNS) {
                words operand = (words)((ints)(step << (24 - 8 * i)) >> 24);
                floats value = scale * (form->scheme.code == PM_CODE_E4M3
                                            ? decode_e4m3(operand)
                                            : to_floats(operand - (uint32_t)form->bias));
                if (form->scheme.has_offset) value += levels.offsets[group * BAND_VECTORS + v];
                store_floats(panel[column + i] + v * LANES, value);
            }
        }
    }
}

/* Four columns of four rows, into the panel's corner that `target` points at. */
INLINE void transpose(tile_row *rows, size_t column, float *target) {
    four_floats in[4], low[2], high[2];
    EACH (i, 4) memcpy(&in[i], rows[i] + column, sizeof in[i]);
    EACH (i, 2) {
        low[i] = (four_floats){in[2 * i][0], in[2 * i + 1][0], in[2 * i][1], in[2 * i + 1][1]};
        high[i] = (four_floats){in[2 * i][2], in[2 * i + 1][2], in[2 * i][3], in[2 * i + 1][3]};
    }
    EACH (i, 4) {
        const four_floats *from = i < 2 ? low : high;
        size_t at = i % 2 * 2;
        four_floats out = {from[0][at], from[0][at + 1], from[1][at], from[1][at + 1]};
        memcpy(target + i * PM_TILE_ROWS, &out, sizeof out);
    }
}

APART void expand_unpacked(const pm_tile_product *product, tile_column *panel) {
    size_t columns = product->plan->columns;
    for (size_t first = 0; first < PM_TILE_ROWS; first += 4) {
        _Alignas(PM_LINE_BYTES) tile_row rows[4];
        for (size_t i = 0; i < 4; i++) {
            const uint8_t *row =
                product->w + pm_min(first + i, product->rows - 1) * product->row_bytes;
            fetch_lines(row, product->ahead, 4);
            widen_row(dense_type(product), row, columns, rows[i]);
        }
        for (size_t column = 0; column < columns; column += 4)
            transpose(rows, column, (float *)panel + column * PM_TILE_ROWS + first);
    }
}

INLINE void expand_floats(const pm_tile_product *product, tile_column *panel) {
    if (!product->packed)
        expand_unpacked(product, panel);
    else if (pm_scheme_is_dense(&product->form->scheme))
        widen_row(dense_type(product), product->w, product->plan->columns * PM_TILE_ROWS, *panel);
    else
        expand_quantized(product, panel);
}

#endif
