/* NEON's 8-bit matrix instruction, which multiplies two tokens by two rows over eight columns. It
 * replaces only the integer panel kernel. */
#include "backends/cpu/kernels.h"

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD) && defined(__ARM_FEATURE_MATMUL_INT8)
#define OWN_PANEL

#include "backends/cpu/kernels/neon.h"

#include "backends/cpu/kernels/integers.h"

/* Two steps of four rows become eight columns of the first two rows, then of the other two. */
INLINE void arrange_panel(words *panel, size_t chunks) {
    for (size_t pair = 0; pair < chunks * PM_CHUNK_STEPS / 2; pair++, panel += 2 * BAND_VECTORS) {
        EACH (v, BAND_VECTORS) {
            uint32x4x2_t rows =
                vzipq_u32((uint32x4_t)panel[v], (uint32x4_t)panel[BAND_VECTORS + v]);
            panel[v] = (words)rows.val[0];
            panel[BAND_VECTORS + v] = (words)rows.val[1];
        }
    }
}

/* Between two tokens of four rows each, and two pairs of rows with both tokens each. */
INLINE void exchange_halves(words *a, words *b) {
    uint64x2_t first = (uint64x2_t)*a, second = (uint64x2_t)*b;
    *a = (words)vzip1q_u64(first, second);
    *b = (words)vzip2q_u64(first, second);
}

/* An odd token is paired with itself. */
INLINE void dot_panel(variant is, const words *panel, const uint8_t *rounded, size_t step,
                      size_t steps, token_words *dots) {
    EACH (pair, (is.tokens + 1) / 2) {
        size_t t = 2 * pair, other = t + 1 < is.tokens ? t + 1 : t;
        words low[BAND_VECTORS], high[BAND_VECTORS];
        EACH (v, BAND_VECTORS) {
            low[v] = dots[t][v], high[v] = dots[other][v];
            exchange_halves(&low[v], &high[v]);
        }
        EACH (i, steps / 2) {
            size_t column = (step + 2 * i) * PM_STEP_COLUMNS;
            const words *w = panel + (step + 2 * i) * BAND_VECTORS;
            int8x16_t x = vcombine_s8(vld1_s8(token_at(is, rounded, t)->codes + column),
                                      vld1_s8(token_at(is, rounded, other)->codes + column));
            EACH (v, BAND_VECTORS) {
                low[v] = (words)vmmlaq_s32((int32x4_t)low[v], x, (int8x16_t)w[v]);
                high[v] = (words)vmmlaq_s32((int32x4_t)high[v], x, (int8x16_t)w[BAND_VECTORS + v]);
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
