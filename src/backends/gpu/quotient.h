/* Division that is rounded as IEEE 754 says, which Vulkan and Metal do not promise. This file is in
 * the same subset of C, GLSL and Metal as layout.h, which must come before it. */
#ifndef PM_BACKENDS_GPU_QUOTIENT_H
#define PM_BACKENDS_GPU_QUOTIENT_H

/* Takes and returns the bits of f32s. All three are normal, unless the dividend is zero. */
SHARED_FUNCTION uint32_t quotient_bits(uint32_t dividend, uint32_t divisor) {
    uint32_t sign_bit = (dividend ^ divisor) & 0x80000000U;
    if ((dividend & 0x7fffffffU) == 0U) return sign_bit;
    uint32_t rest = (dividend & 0x7fffffU) | 0x800000U, unit = (divisor & 0x7fffffU) | 0x800000U;
    /* The leading digit adds one more to this exponent. */
    uint32_t exponent = (dividend >> 23 & 0xffU) + 126U - (divisor >> 23 & 0xffU);
    if (rest < unit) {
        rest *= 2U;
        exponent--;
    }
    uint32_t digits = 0U;
    for (uint32_t i = 0U; i < 25U; i++) {
        digits = 2U * digits + (rest >= unit ? 1U : 0U);
        rest = 2U * (rest >= unit ? rest - unit : rest);
    }
    /* A quotient of two floats never lies halfway between two, so the last digit decides. */
    return sign_bit | ((exponent << 23) + (digits + 1U) / 2U);
}

#endif
