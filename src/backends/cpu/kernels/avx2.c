/* AVX2 with FMA and F16C. */
#include "backends/cpu/kernels.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define DOT_KIND PM_DOT_PAIRS
#define MADD_I16(a, b) ((v_u32)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#define MAX_I16(a, b) ((v_i32)_mm256_max_epi16((__m256i)(a), (__m256i)(b)))
#define INT16_TOKENS 4

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/quantize_int16.h"
#include "backends/cpu/kernels/subblocks.h"

INLINE v_u32 dot_i8(v_u32 sum, v_u32 w, v_u32 x) {
    __m256i total = _mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
    /* Or the compiler would do all the multiplications first, and run out of registers. */
    __asm__("" : "+x"(total));
    return (v_u32)total;
}

INLINE v_u32 pack_i16(v_u32 low, v_u32 high) {
    return (v_u32)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
}

INLINE v_u32 dot_i16(v_u32 sum, v_u32 w, v_u32 x) {
    sum += MADD_I16(w, x);
    __asm__("" : "+x"(sum)); /* as in dot_i8() */
    return sum;
}

static void quantize_any(const pm_cpu_form *form, pm_x_tile x, pm_rounded *out,
                         pm_outliers *outliers) {
    (form->in_subblocks ? quantize_subblock_tile : quantize_tile)(form, x, out, outliers);
}

static void any_vector(const pm_tile_product *product) {
    (product->form->in_subblocks ? subblock_vector : integer_vector)(product);
}

static void any_panel(const pm_tile_product *product) {
    (product->form->in_subblocks ? subblock_panel : integer_panel)(product);
}

bool pm_install_avx2(pm_cpu_kernels *kernels) {
    install_integers(kernels, 20);
    kernels->round = quantize_any;
    kernels->multiply[PM_KERNEL_INTEGER_VECTOR] = any_vector;
    kernels->multiply[PM_KERNEL_INTEGER_PANEL] = any_panel;
    kernels->round_to_shorts = round_to_shorts;
    kernels->multiply[PM_KERNEL_SHORT_PANEL] = int16_multiply;
    install_floats(kernels, 8);
    return true;
}
#else
PM_NOT_COMPILED(pm_install_avx2)
#endif
