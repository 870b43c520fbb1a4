/* NEON's 8-bit matrix instruction, which multiplies two tokens by two rows over eight columns. It
 * replaces only the integer panel kernel. */
#include "backends/cpu/kernels.h"

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD) && defined(__ARM_FEATURE_MATMUL_INT8)
#define CUSTOM_PANEL

#include "backends/cpu/kernels/neon.h"

#include "backends/cpu/kernels/int8.h"

/* Two steps of four rows become eight columns of the first two rows, then of the other two. */
INLINE void arrange_panel(v_u32 *panel, size_t chunks) {
    for (size_t pair = 0; pair < chunks * PM_CHUNK_STEPS / 2; pair++, panel += 2 * BAND_VECTORS) {
        EACH (v, BAND_VECTORS) {
            uint32x4x2_t rows =
                vzipq_u32((uint32x4_t)panel[v], (uint32x4_t)panel[BAND_VECTORS + v]);
            panel[v] = (v_u32)rows.val[0];
            panel[BAND_VECTORS + v] = (v_u32)rows.val[1];
        }
    }
}

/* Between two tokens of four rows each, and two pairs of rows with both tokens each. */
INLINE void exchange_halves(v_u32 *a, v_u32 *b) {
    uint64x2_t first = (uint64x2_t)*a, second = (uint64x2_t)*b;
    *a = (v_u32)vzip1q_u64(first, second);
    *b = (v_u32)vzip2q_u64(first, second);
}

/* An odd token is paired with itself. */
INLINE void dot_panel(kernel_spec spec, const v_u32 *panel, const uint8_t *rounded, size_t step,
                      size_t steps, token_i32 *dots) {
    EACH (pair, (spec.tokens + 1) / 2) {
        size_t t = 2 * pair, other = t + 1 < spec.tokens ? t + 1 : t;
        v_u32 low[BAND_VECTORS], high[BAND_VECTORS];
        EACH (v, BAND_VECTORS) {
            low[v] = dots[t][v], high[v] = dots[other][v];
            exchange_halves(&low[v], &high[v]);
        }
        EACH (i, steps / 2) {
            size_t column = (step + 2 * i) * PM_STEP_COLUMNS;
            const v_u32 *w = panel + (step + 2 * i) * BAND_VECTORS;
            int8x16_t x = vcombine_s8(vld1_s8(token_at(spec, rounded, t)->codes + column),
                                      vld1_s8(token_at(spec, rounded, other)->codes + column));
            EACH (v, BAND_VECTORS) {
                low[v] = (v_u32)vmmlaq_s32((int32x4_t)low[v], x, (int8x16_t)w[v]);
                high[v] = (v_u32)vmmlaq_s32((int32x4_t)high[v], x, (int8x16_t)w[BAND_VECTORS + v]);
            }
        }
        EACH (v, BAND_VECTORS) {
            exchange_halves(&low[v], &high[v]);
            dots[other][v] = high[v], dots[t][v] = low[v];
        }
    }
}

bool pm_install_i8mm(pm_cpu_kernels *kernels) {
    kernels->integer_macs = 20;
    kernels->multiply[PM_KERNEL_INTEGER_PANEL] = integer_panel;
    return true;
}
#else
PM_NOT_COMPILED(pm_install_i8mm)
#endif
