/* The small float types, against their definitions and against the compiler. */
#include "core/error.h"
#include "core/numbers.h"
#include "support/fixture.h"

#include <math.h>

/* A finite value by the IEEE 754 formula; an exponent of all ones is not special here. */
static double decode(uint32_t bits, int exponent_bits, int fraction_bits) {
    int fraction = (int)bits & ((1 << fraction_bits) - 1), bias = (1 << (exponent_bits - 1)) - 1;
    int exponent = (int)(bits >> fraction_bits) & ((1 << exponent_bits) - 1);
    double size = exponent ? ldexp((1 << fraction_bits) + fraction, exponent - bias - fraction_bits)
                           : ldexp(fraction, 1 - bias - fraction_bits);
    return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

static void assert_same_bits(float actual, float expected) {
    assert_int_equal(pm_f32_bits(actual), pm_f32_bits(expected));
}

/* Every value, and both sides of every point where the rounding changes. */
static void check_half_type(pm_dtype type, int fraction_bits) {
    int exponent_bits = 15 - fraction_bits;
    uint32_t infinity = ((1u << exponent_bits) - 1) << fraction_bits;
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
        uint16_t half = (uint16_t)bits, narrowed[5];
        float wide, toward = bits >> 15 ? -INFINITY : INFINITY;
        assert_int_equal(pm_convert(type, &half, PM_F32, &wide, 1, NULL), PM_OK);
        if ((bits & 0x7fff) >= infinity) {
            assert_true((bits & 0x7fff) == infinity ? wide == toward : isnan(wide));
            continue;
        }
        double value = decode(bits, exponent_bits, fraction_bits);
        assert_same_bits(wide, (float)value);
        float tie = (float)((value + decode(bits + 1, exponent_bits, fraction_bits)) / 2);
        const float probes[] = {wide, nextafterf(tie, 0), tie, nextafterf(tie, toward), toward};
        const uint16_t want[] = {half, half, half + (half & 1), half + 1,
                                 (half & 0x8000) | infinity};
        assert_int_equal(pm_convert(PM_F32, probes, type, narrowed, 5, NULL), PM_OK);
        assert_memory_equal(narrowed, want, sizeof want);
    }
}

static void f16_follows_its_definition(void **state) {
    (void)state;
    check_half_type(PM_F16, 10);
}

static void bf16_follows_its_definition(void **state) {
    (void)state;
    check_half_type(PM_BF16, 7);
}

static void f16_agrees_with_the_compiler(void **state) {
    (void)state;
#ifdef __FLT16_MANT_DIG__
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 4093) {
        float value = pm_f32_from_bits((uint32_t)bits);
        if (isnan(value)) continue;
        _Float16 theirs = (_Float16)value;
        uint16_t ours = pm_f32_to_f16(value);
        assert_memory_equal(&ours, &theirs, sizeof ours);
        assert_same_bits(pm_f16_to_f32(ours), (float)theirs);
    }
#else
    skip();
#endif
}

static void a_nan_stays_one(void **state) {
    (void)state;
    const uint32_t nans[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (size_t i = 0; i < PM_COUNT(nans); i++) {
        assert_true(isnan(pm_f16_to_f32(pm_f32_to_f16(pm_f32_from_bits(nans[i])))));
        assert_true(isnan(pm_bf16_to_f32(pm_f32_to_bf16(pm_f32_from_bits(nans[i])))));
    }
}

static void one_byte_scales_follow_their_definitions(void **state) {
    (void)state;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        assert_same_bits(pm_e4m3_to_f32((uint8_t)byte), (float)decode((uint32_t)byte, 4, 3));
        assert_same_bits(pm_e8m0_to_f32((uint8_t)byte), ldexpf(1, byte - 128));
    }
}

static void dividing_up_does_not_wrap(void **state) {
    (void)state;
    assert_int_equal(pm_divide_up(5, UINT64_MAX), 1);
    assert_int_equal(pm_divide_up(UINT64_MAX, 2), (uint64_t)1 << 63);
    assert_int_equal(pm_round_up(32, 16), 32);
    assert_int_equal(pm_round_up(33, 16), 48);
}

static void converts_between_halves_and_checks_arguments(void **state) {
    fixture *f = *state;
    const uint16_t f16[] = {0x3c00, 0xc100}, bf16[] = {0x3f80, 0xc020}; /* 1 and -2.5 */
    char unaligned[1 + sizeof bf16];
    ASSERT_OK(f, pm_convert(PM_F16, f16, PM_BF16, unaligned + 1, 2, &f->error));
    assert_memory_equal(unaligned + 1, bf16, sizeof bf16);
    ASSERT_OK(f, pm_convert(PM_F16, NULL, PM_F32, NULL, 0, &f->error));
    ASSERT_FAILS(f, pm_convert(7, f16, PM_F32, unaligned, 1, &f->error), PM_ERROR_ARGUMENT,
                 "from is 7; it must be PM_F32");
    ASSERT_FAILS(f, pm_convert(PM_F16, f16, PM_F32, NULL, 1, &f->error), PM_ERROR_ARGUMENT,
                 "target is NULL");
    ASSERT_FAILS(f, pm_convert(PM_F16, f16, PM_F32, unaligned, SIZE_MAX, &f->error),
                 PM_ERROR_ARGUMENT, "more than memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f16_follows_its_definition),
        cmocka_unit_test(bf16_follows_its_definition),
        cmocka_unit_test(f16_agrees_with_the_compiler),
        cmocka_unit_test(a_nan_stays_one),
        cmocka_unit_test(one_byte_scales_follow_their_definitions),
        cmocka_unit_test(dividing_up_does_not_wrap),
        ON_CPU(converts_between_halves_and_checks_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
