/* AVX2 with FMA and F16C. */
#include "backends/cpu/kernels.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define DOT_KIND PM_DOT_PAIRS
#define MULTIPLY_HALVES(a, b) ((words)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#define LARGER_SHORTS(a, b) ((ints)_mm256_max_epi16((__m256i)(a), (__m256i)(b)))
#define SHORT_TOKENS 4

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/round_shorts.h"
#include "backends/cpu/kernels/runs.h"

INLINE words dot(words sum, words w, words x) {
    __m256i total = _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
    /* Or the compiler would do all the multiplications first, and run out of registers. */
    __asm__("" : "+x"(total));
    return (words)total;
}

INLINE words join_halves(words low, words high) {
    return (words)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
}

INLINE words dot_halves(words sum, words w, words x) {
    sum += MULTIPLY_HALVES(w, x);
    __asm__("" : "+x"(sum)); /* as in dot() */
    return sum;
}

static void round_any(const pm_cpu_form *form, pm_x_tile x, pm_rounded *out,
                      pm_outliers *outliers) {
    (form->in_runs ? round_runs : round_tile)(form, x, out, outliers);
}

static void any_vector(const pm_tile_product *product) {
    (product->form->in_runs ? runs_vector : integer_vector)(product);
}

static void any_panel(const pm_tile_product *product) {
    (product->form->in_runs ? runs_panel : integer_panel)(product);
}

bool pm_install_avx2(pm_cpu_kernels *kernels) {
    install_integers(kernels, 20);
    kernels->round = round_any;
    kernels->multiply[PM_KERNEL_INTEGER_VECTOR] = any_vector;
    kernels->multiply[PM_KERNEL_INTEGER_PANEL] = any_panel;
    kernels->round_to_shorts = round_to_shorts;
    kernels->multiply[PM_KERNEL_SHORT_PANEL] = shorts_panel;
    install_floats(kernels, 8);
    return true;
}
#else
PM_NOT_COMPILED(pm_install_avx2)
#endif
