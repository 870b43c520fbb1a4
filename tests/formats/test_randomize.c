/* Random weights: their statistics, their variety and their seeds. */
#include "tensor.h"

#include "formats/format.h"

#include <math.h>
#include <string.h>

static tensor random_tensor(const char *format, uint64_t m, uint64_t seed, double rms) {
    tensor made = new_tensor(describe(format, m, columns_for(format, 501)));
    assert_succeeds(pm_randomize(&made.desc, seed, rms, &made.target, &error));
    return made;
}

typedef struct moments {
    double mean, rms;
} moments;

static moments measure(const tensor *made) {
    float *values = tensor_values(made);
    size_t count = made->desc.count * made->desc.m * made->desc.k;
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        sum += values[i];
        squares += (double)values[i] * values[i];
    }
    free(values);
    return (moments){sum / (double)count, sqrt(squares / (double)count)};
}

static void assert_near(const tensor *made, double rms) {
    moments found = measure(made);
    if (!(fabs(found.mean) < 0.1 * rms && fabs(found.rms / rms - 1) < 0.1))
        fail_msg("%s: mean %g and rms %g, for an rms of %g", made->desc.format, found.mean,
                 found.rms, rms);
}

static void check_rms(const char *format, double rms) {
    tensor made = random_tensor(format, 128, 7, rms);
    assert_near(&made, rms);
    free_tensor(&made);
}

static void rms_is_as_asked(void **state) {
    (void)state;
    const char *format;
    for (size_t i = 0; (format = pm_format_name(i)); i++) {
        check_rms(format, 0.02);
        check_rms(format, 100);
    }
}

static void wide_scales_reach_far(void **state) {
    (void)state;
    static const char *const formats[] = {
        "f32", "bf16", "mxfp4", "mlx_mxfp8", "mlx_affine4_g64_bf16", "et_int8"};
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        check_rms(formats[i], 1e-30);
        check_rms(formats[i], 1e30);
    }
    check_rms("q4_0", 1e-6);
    check_rms("q4_K", 1e4);
}

static void global_scale_and_stacks_count(void **state) {
    (void)state;
    pm_weight_desc desc = describe("mlx_nvfp4", 16, 512);
    desc.count = 3;
    desc.global_scale = 1e-5;
    tensor made = new_tensor(desc);
    assert_succeeds(pm_randomize(&desc, 1, 1e-7, &made.target, &error));
    assert_near(&made, 1e-7);
    free_tensor(&made);
}

static void an_rms_out_of_range_stays_finite_and_above_zero(void **state) {
    (void)state;
    const char *format;
    for (size_t i = 0; (format = pm_format_name(i)); i++) {
        for (int exponent = -300; exponent <= 300; exponent += 600) {
            tensor made = random_tensor(format, 8, 3, pow(10, exponent));
            double rms = measure(&made).rms;
            if (!(isfinite(rms) && rms > 0)) fail_msg("%s: rms %g for 1e%d", format, rms, exponent);
            free_tensor(&made);
        }
    }
}

static void the_seed_decides_every_byte(void **state) {
    (void)state;
    const char *format;
    for (size_t i = 0; (format = pm_format_name(i)); i++) {
        tensor first = random_tensor(format, 3, 1, 1), second = random_tensor(format, 3, 2, 1);
        assert_false(same_bytes(&first, &second));
        assert_succeeds(pm_randomize(&second.desc, 1, 1, &second.target, &error));
        assert_true(same_bytes(&first, &second));
        free_tensor(&first);
        free_tensor(&second);
    }
}

static size_t count_set(const bool seen[256]) {
    size_t count = 0;
    for (size_t i = 0; i < 256; i++) count += seen[i];
    return count;
}

/* How many of each a format can hold. */
typedef struct variety {
    const char *format;
    size_t codes, inner_scales, signs;
} variety;

static void check_variety(variety expected) {
    tensor made = random_tensor(expected.format, 512, 5, 1);
    pm_shape shape;
    assert_succeeds(pm_shape_read(&made.desc, &shape, &error));
    const pm_scheme *scheme = &shape.format.scheme;
    bool codes[256] = {0}, inner_scales[256] = {0}, signs[256] = {0};
    for (uint64_t row = 0; row < shape.m; row++) {
        pm_strip strip;
        pm_import_strip(&shape, &made.source, (pm_place){shape.m, row, 0}, &strip);
        for (size_t i = 0; i < PM_TILE_COLUMNS; i++) codes[strip.codes[i]] = true;
        for (uint32_t g = 0; g < PM_TILE_COLUMNS / pm_scheme_strip_group(scheme); g++) {
            if (pm_scheme_has_two_levels(scheme)) inner_scales[strip.scales[g]] = true;
            signs[pm_strip_scale(scheme, &strip, g) < 0] = true;
        }
    }
    assert_int_equal(count_set(codes), expected.codes);
    assert_int_equal(count_set(inner_scales), expected.inner_scales);
    assert_int_equal(count_set(signs), expected.signs);
    if (strcmp(expected.format, "q8_0") == 0) assert_false(codes[0]);
    if (scheme->code == PM_CODE_E4M3) assert_false(codes[0x7f] || codes[0xff]);
    free_tensor(&made);
}

static void every_code_scale_and_sign_appears(void **state) {
    (void)state;
    static const variety expected[] = {{"q4_0", 16, 0, 2},     {"q5_1", 32, 0, 2},
                                       {"q8_0", 255, 0, 2},    {"q2_K", 4, 16, 2},
                                       {"q3_K", 8, 64, 2},     {"q4_K", 16, 64, 2},
                                       {"q6_K", 64, 256, 2},   {"tq1_0", 3, 0, 2},
                                       {"iq1_s", 3, 16, 2},    {"iq2_xs", 6, 16, 2},
                                       {"iq3_s", 16, 16, 2},   {"mxfp4", 16, 0, 1},
                                       {"nvfp4", 16, 0, 1},    {"mlx_mxfp8", 254, 0, 1},
                                       {"et_int8", 256, 0, 2}, {"mlx_affine3_g128_f16", 8, 0, 2}};
    for (size_t i = 0; i < sizeof expected / sizeof *expected; i++) check_variety(expected[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rms_is_as_asked),
        cmocka_unit_test(wide_scales_reach_far),
        cmocka_unit_test(global_scale_and_stacks_count),
        cmocka_unit_test(an_rms_out_of_range_stays_finite_and_above_zero),
        cmocka_unit_test(the_seed_decides_every_byte),
        cmocka_unit_test(every_code_scale_and_sign_appears),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
