/* The epilogue: y = sums * factor + bias, and then plus the residual or through the GLU.
 *
 * Reads:  One token's 16 sums of a band, and its rows of the bias and of `extra`.
 * Writes: That band of y, in y's type, up to row m. */
#ifndef PM_BACKENDS_CPU_KERNELS_EPILOGUE_H
#define PM_BACKENDS_CPU_KERNELS_EPILOGUE_H

#include "backends/cpu/kernels/vectors.h"
#include "backends/glu.h"

/* e^t for t <= 0, as 2^whole * e^rest, with Taylor's series for the rest. It stops at e^-87. */
INLINE v_f32 exp_negative(v_f32 t) {
    const float lowest = -87, magic = 0x1.8p23f;
    const float log2_e = 1.44269504f, ln2_head = 0x1.63p-1f, ln2_tail = -2.12194440e-4f;
    t = (v_f32)blend(t < lowest, (v_u32)splat_f32(lowest), (v_u32)t);
    v_f32 shifted = t * log2_e + magic, whole = shifted - magic;
    v_f32 rest = t - whole * ln2_head - whole * ln2_tail, series = splat_f32(1);
    EACH (i, 7) series = fmadd(series, rest * (1.0f / (float)(7 - i)), splat_f32(1));
    return series * (v_f32)(((v_u32)shifted + 127) << 23);
}

INLINE v_f32 blend_f32(v_i32 condition, v_f32 yes, v_f32 no) {
    return (v_f32)blend(condition, (v_u32)yes, (v_u32)no);
}

/* The exponential comes as its root, twice, so that it does not underflow before the result does.
 */
INLINE v_f32 apply_glu(const pm_glu_params *glu, v_f32 value, v_f32 gate) {
    if (glu->limit > 0) {
        v_f32 limit = splat_f32(glu->limit);
        gate = blend_f32(gate > limit, limit, gate);
        value = blend_f32(value > limit, limit, blend_f32(value < -limit, -limit, value));
    }
    if (glu->kind == PM_GLU_REGLU) return value * blend_f32(gate < 0, splat_f32(0), gate);
    if (glu->kind == PM_GLU_SWIGLU_OAI) value += 1;
    v_f32 size = (v_f32)abs_bits(gate);
    v_f32 exponent = glu->kind == PM_GLU_SWIGLU      ? size
                     : glu->kind == PM_GLU_GEGLU     ? GELU_LOGIT(size)
                     : glu->kind == PM_GLU_GEGLU_ERF ? 0.5f * size * size
                                                     : glu->alpha * size;
    v_f32 root = exp_negative(exponent * -0.5f), shrink = blend_f32(gate < 0, root, splat_f32(1));
    if (glu->kind != PM_GLU_GEGLU_ERF) return value * shrink * (gate * shrink / (1 + root * root));
    v_f32 node = NORMAL_NODE(size), tail = NORMAL_TAIL(node);
    return value * shrink * (gate * shrink * blend_f32(gate < 0, tail, 1 - tail * root * root));
}

INLINE void store_row(pm_dtype type, char *y, const float *values, size_t count) {
    if (type == PM_F32 && count == PM_TILE_ROWS)
        memcpy(y, values, sizeof(pm_band_sums));
    else
        for (size_t i = 0; i < count; i++) pm_store_float(type, y, i, values[i]);
}

NOINLINE void general_epilogue(const pm_job *job, const pm_token_rows *token, size_t first_row,
                               const float *sums) {
    size_t rows = pm_min(PM_TILE_ROWS, job->m - first_row);
    pm_band_sums bias, extra, results;
    if (token->bias)
        row_to_f32(job->bias.type, token->bias + first_row * pm_dtype_size(job->bias.type), rows,
                   bias);
    if (token->extra)
        row_to_f32(job->extra.type, token->extra + first_row * pm_dtype_size(job->extra.type), rows,
                   extra);
    for (size_t i = 0; i < rows; i += LANES) {
        v_f32 value = load_f32(sums + i) * token->factor;
        if (token->bias) value += load_f32(bias + i);
        if (token->extra && job->epilogue == PM_EPILOGUE_ADD)
            value += load_f32(extra + i);
        else if (token->extra)
            value = apply_glu(&job->glu, value, load_f32(extra + i));
        store_f32(results + i, value);
    }
    store_row(job->y.type, token->y + first_row * pm_dtype_size(job->y.type), results, rows);
}

/* The common case goes first, as a band of short rows takes little longer than finishing it. */
NOINLINE void band_epilogue(const pm_job *job, const pm_token_rows *token, size_t first_row,
                            const float *sums) {
    if (token->bias || token->extra || job->y.type != PM_F32 || first_row + PM_TILE_ROWS > job->m) {
        general_epilogue(job, token, first_row, sums);
        return;
    }
    EACH (v, BAND_VECTORS)
        store_f32(token->y + (first_row + v * LANES) * sizeof(float),
                  load_f32(sums + v * LANES) * token->factor);
}

#endif
