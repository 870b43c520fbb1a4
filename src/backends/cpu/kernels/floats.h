/* Tiles times activations as they are. Each tile is summed from zero, so that the error grows
 * slowly with k. These kernels take forms made for PM_DOT_SIGNED. */
#ifndef PM_BACKENDS_CPU_KERNELS_FLOATS_H
#define PM_BACKENDS_CPU_KERNELS_FLOATS_H

#include "backends/cpu/kernels/decode.h"
#include "backends/cpu/kernels/finish.h"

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

/* A token's columns as f32: in place, or else in `spare`. */
INLINE const char *token_floats(const pm_tile_product *product, size_t token, float *spare) {
    const char *x = product->x[token] + product->x_offset;
    if (product->x_type == PM_F32) return x;
    widen_row(product->x_type, x, product->plan->columns, spare);
    return (const char *)spare;
}

APART void expand_quantized(const pm_tile_product *product, tile_column *panel) {
    const pm_cpu_form *form = product->form;
    tile_scales levels;
    words operands[PANEL_VECTORS];
    decode_scales(product, &levels);
    expand_codes(product, operands);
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

/* `w` is [column][16 rows]. */
INLINE void multiply_columns(size_t tokens, bool from_panel, pm_dtype type,
                             const pm_tile_product *product, const void *w, size_t first,
                             tile_row *spare) {
    const char *x[FLOAT_TOKENS];
    floats sums[FLOAT_TOKENS][BAND_VECTORS];
    EACH (t, tokens) {
        x[t] = token_floats(product, first + t, spare[t]);
        EACH (v, BAND_VECTORS) sums[t][v] = (floats){0};
    }
    size_t columns = product->plan->columns;
    _Pragma("GCC unroll 2") for (size_t column = 0; column < columns; column++) {
        if (!from_panel)
            fetch_lines(w, product->ahead + column * PM_TILE_ROWS * pm_dtype_size(type), 1);
        floats weights[BAND_VECTORS];
        EACH (v, BAND_VECTORS) weights[v] = load_typed(type, w, column * PM_TILE_ROWS + v * LANES);
        EACH (t, tokens) {
            floats value = (floats)repeat_from(x[t] + column * sizeof(float));
            EACH (v, BAND_VECTORS) sums[t][v] = multiply_add(weights[v], value, sums[t][v]);
        }
    }
    EACH (t, tokens)
        EACH (v, BAND_VECTORS) {
            float *sum = product->sums[first + t] + v * LANES;
            store_floats(sum, load_floats(sum) + sums[t][v]);
        }
}

APART void float_vector(const pm_tile_product *product) {
    tile_row spare;
#define MULTIPLY(type) multiply_columns(1, false, type, product, product->w, token, &spare)
    for (size_t token = 0; token < product->tokens; token++) FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
}

APART void float_panel(const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) tile_column panel[PM_TILE_COLUMNS];
    tile_row spare[FLOAT_TOKENS];
    expand_floats(product, panel);
    size_t token = 0;
    for (; token + FLOAT_TOKENS <= product->tokens; token += FLOAT_TOKENS)
        multiply_columns(FLOAT_TOKENS, true, PM_F32, product, panel, token, spare);
    for (; FLOAT_TOKENS > 4 && token + 4 <= product->tokens; token += 4)
        multiply_columns(pm_min(4, FLOAT_TOKENS), true, PM_F32, product, panel, token, spare);
    for (; token + 2 <= product->tokens; token += 2)
        multiply_columns(2, true, PM_F32, product, panel, token, spare);
    for (; token < product->tokens; token++)
        multiply_columns(1, true, PM_F32, product, panel, token, spare);
}

/* What lies `distance` past `ahead` is fetched at the pace at which `w` is read. */
INLINE float dot_row(pm_dtype type, const void *w, const char *x, size_t columns, const void *ahead,
                     size_t distance) {
    enum { CHAINS = 4, STRIDE = CHAINS * LANES };
    floats sums[CHAINS] = {0};
    size_t at = 0, size = pm_dtype_size(type);
    for (; at + STRIDE <= columns; at += STRIDE) {
        fetch_lines(ahead, distance + at * size, pm_divide_up(STRIDE * size, PM_LINE_BYTES));
        EACH (i, CHAINS) {
            sums[i] = multiply_add(load_typed(type, w, at + i * LANES),
                                   load_typed(PM_F32, x, at + i * LANES), sums[i]);
        }
    }
    four_floats parts[LANES / 4];
    store_floats(parts, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (size_t i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    float sum = (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
    for (; at < columns; at++) sum += pm_load_float(type, w, at) * pm_load_float(PM_F32, x, at);
    return sum;
}

INLINE void dot_unpacked(pm_dtype type, const pm_tile_product *product) {
    tile_row spare;
    for (size_t token = 0; token < product->tokens; token++) {
        const char *x = token_floats(product, token, spare);
        for (size_t row = 0; row < product->rows; row++) {
            size_t at = row * product->row_bytes;
            product->sums[token][row] += dot_row(type, product->w + at, x, product->plan->columns,
                                                 product->w + at, product->ahead);
        }
    }
}

/* One row of a packed tile. Plain f32 needs no panel. */
INLINE void copy_row(const char *columns_first, size_t row, size_t columns, float *w) {
    for (size_t column = 0; column < columns; column++)
        w[column] = pm_load_float(PM_F32, columns_first, column * PM_TILE_ROWS + row);
}

APART void dot_packed_rows(const pm_tile_product *product) {
    enum { TOKENS_AHEAD = 2 };
    _Alignas(PM_LINE_BYTES) tile_column panel[PM_TILE_COLUMNS];
    _Alignas(PM_LINE_BYTES) tile_row w, spare;
    size_t columns = product->plan->columns;
    bool plain = product->form->scheme.code == PM_CODE_F32;
    if (!plain) expand_floats(product, panel);
    for (size_t row = 0; row < product->rows; row++) {
        copy_row(plain ? (const char *)product->w : (const char *)panel, row, columns, w);
        for (size_t token = 0; token < product->tokens; token++) {
            const char *next = product->x[pm_min(token + TOKENS_AHEAD, product->tokens - 1)];
            product->sums[token][row] += dot_row(PM_F32, w, token_floats(product, token, spare),
                                                 columns, next, product->x_offset);
        }
    }
}

APART void float_dots(const pm_tile_product *product) {
#define MULTIPLY(type) dot_unpacked(type, product)
    product->packed ? dot_packed_rows(product) : FOR_TYPE(product, MULTIPLY);
#undef MULTIPLY
}

INLINE void install_floats(pm_cpu_kernels *kernels, double macs) {
    kernels->float_macs = macs;
    kernels->multiply[PM_KERNEL_FLOAT_VECTOR] = float_vector;
    kernels->multiply[PM_KERNEL_FLOAT_PANEL] = float_panel;
    kernels->multiply[PM_KERNEL_FLOAT_DOTS] = float_dots;
    kernels->finish = finish_band;
}

#endif
