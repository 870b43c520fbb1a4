/* From a band's sums to y. */
#ifndef PM_BACKENDS_CPU_KERNELS_FINISH_H
#define PM_BACKENDS_CPU_KERNELS_FINISH_H

#include "backends/cpu/kernels/vectors.h"

/* e^t for t <= 0, as 2^whole * e^rest, with Taylor's series for the rest. It stops at e^-87. */
INLINE floats exponential(floats t) {
    const float lowest = -87, rounder = 0x1.8p23f;
    const float log2_e = 1.44269504f, ln2_head = 0x1.63p-1f, ln2_tail = -2.12194440e-4f;
    t = (floats)choose(t < lowest, (words)repeat_float(lowest), (words)t);
    floats shifted = t * log2_e + rounder, whole = shifted - rounder;
    floats rest = t - whole * ln2_head - whole * ln2_tail, series = repeat_float(1);
    EACH (i, 7) series = multiply_add(series, rest * (1.0f / (float)(7 - i)), repeat_float(1));
    return series * (floats)(((words)shifted + 127) << 23);
}

/* value * silu(gate). The exponential comes as its root, twice, so that it does not underflow
 * before the result does. */
INLINE floats apply_gate(floats value, floats gate) {
    floats root = exponential((floats)((words)gate | 0x80000000u) * 0.5f);
    floats shrink = (floats)choose(gate < 0, (words)root, (words)repeat_float(1));
    return value * shrink * (gate * shrink / (1 + root * root));
}

INLINE void store_row(pm_dtype type, char *y, const float *values, size_t count) {
    if (type == PM_F32 && count == PM_TILE_ROWS)
        memcpy(y, values, sizeof(pm_band_sums));
    else
        for (size_t i = 0; i < count; i++) pm_store_float(type, y, i, values[i]);
}

APART void finish_fully(const pm_job *job, const pm_token_rows *token, size_t first_row,
                        const float *sums) {
    size_t rows = pm_min(PM_TILE_ROWS, job->m - first_row);
    pm_band_sums bias, extra, results;
    if (token->bias)
        widen_row(job->bias.type, token->bias + first_row * pm_dtype_size(job->bias.type), rows,
                  bias);
    if (token->extra)
        widen_row(job->extra.type, token->extra + first_row * pm_dtype_size(job->extra.type), rows,
                  extra);
    for (size_t i = 0; i < rows; i += LANES) {
        floats value = load_floats(sums + i) * token->factor;
        if (token->bias) value += load_floats(bias + i);
        if (token->extra && job->epilogue == PM_EPILOGUE_ADD)
            value += load_floats(extra + i);
        else if (token->extra)
            value = apply_gate(value, load_floats(extra + i));
        store_floats(results + i, value);
    }
    store_row(job->y.type, token->y + first_row * pm_dtype_size(job->y.type), results, rows);
}

/* The common case goes first, as a band of short rows takes little longer than finishing it. */
APART void finish_band(const pm_job *job, const pm_token_rows *token, size_t first_row,
                       const float *sums) {
    if (token->bias || token->extra || job->y.type != PM_F32 || first_row + PM_TILE_ROWS > job->m) {
        finish_fully(job, token, first_row, sums);
        return;
    }
    EACH (v, BAND_VECTORS)
        store_floats(token->y + (first_row + v * LANES) * sizeof(float),
                     load_floats(sums + v * LANES) * token->factor);
}

#endif
