/* Names, sizes, and what is said of bad ones. */
#include "tensor.h"

#include "formats/format.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define assert_refused(call, expected, words)                                                      \
    do {                                                                                           \
        pm_error error = {0};                                                                      \
        assert_int_equal(call, expected);                                                          \
        if (!strstr(error.message, words)) fail_msg("no \"%s\" in: %s", words, error.message);     \
    } while (0)

static pm_format_info info_of(const char *format) {
    pm_format_info info = PM_INIT(pm_format_info);
    assert_succeeds(pm_format_describe(format, &info, &error));
    return info;
}

static void listed_names_are_usual_and_distinct(void **state) {
    (void)state;
    const char *name;
    for (size_t i = 0; (name = pm_format_name(i)); i++) {
        pm_format_info info = info_of(name);
        assert_string_equal(info.name, name);
        for (size_t j = 0; j < i; j++) assert_string_not_equal(pm_format_name(j), name);
        pm_format format;
        assert_int_equal(pm_format_from_ggml((uint32_t)info.ggml_type, &format),
                         info.ggml_type >= 0);
        if (info.ggml_type >= 0) assert_string_equal(format.name, name);
    }
    assert_null(pm_format_name(SIZE_MAX));
}

static void names_are_described_in_any_case(void **state) {
    (void)state;
    static const struct {
        const char *given;
        pm_format_info info;
    } cases[] = {{"Q4_k", {0, "q4_K", 256, 4, 32, 12}},
                 {"BF16", {0, "bf16", 1, 16, 0, 30}},
                 {"NVFP4", {0, "nvfp4", 64, 4, 16, 40}},
                 {"MLX_Affine6_G128_BF16", {0, "mlx_affine6_g128_bf16", 128, 6, 128, -1}},
                 {"ET_INT8_F32", {0, "et_int8", 1, 8, 0, -1}},
                 {"et_q4gsw_g4096_f16", {0, "et_q4gsw_g4096_f16", 4096, 4, 4096, -1}}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        pm_format_info info = info_of(cases[i].given);
        assert_string_equal(info.name, cases[i].info.name);
        assert_int_equal(info.k_multiple, cases[i].info.k_multiple);
        assert_int_equal(info.bits, cases[i].info.bits);
        assert_int_equal(info.group, cases[i].info.group);
        assert_int_equal(info.ggml_type, cases[i].info.ggml_type);
    }
}

static void unknown_names_get_the_valid_ones(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "q4_K"},
        {"q4_K_M", "et_q4gsw_g<group>[_<type>]"},
        {"q4", "mlx_affine<bits>"},
        {"mlx_affine7_g64_f16", "bits is 2, 3, 4, 5, 6 or 8"},
        {"mlx_affine04_g64_f16", "bits is"},
        {"mlx_affine4_g16_f16", "group is 32, 64 or 128"},
        {"mlx_affine4_g64", "type is f16, bf16 or f32"},
        {"mlx_affine4_g64_f16_", "type is"},
        {"et_q4gsw_g", "group is"},
        {"et_q4gsw_g8", "multiple of 16"},
        {"et_q4gsw_g4294967328", "up to 1048576"},
        {"et_int8_f64", "type is"},
        {"et_int8_f16_and_more_than_any_name_has_room_for_in_a_format", "type is"}};
    pm_format_info info = PM_INIT(pm_format_info);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(pm_format_describe(cases[i][0], &info, &error), PM_ERROR_NOT_FOUND,
                       cases[i][1]);
    assert_refused(pm_format_describe(NULL, &info, &error), PM_ERROR_ARGUMENT, "NULL");
    assert_refused(pm_format_describe("f16", NULL, &error), PM_ERROR_ARGUMENT, "NULL");
}

static void bad_shapes_are_named(void **state) {
    (void)state;
    static const struct {
        pm_weight_desc desc;
        const char *words;
    } cases[] = {{{0, "q4_0", 0, 32, 0, 0, NULL, NULL}, "m is 0"},
                 {{0, "q4_0", 1, 0, 0, 0, NULL, NULL}, "k is 0"},
                 {{0, "q4_K", 1, 288, 0, 0, NULL, NULL}, "q4_K needs a multiple of 256"},
                 {{0, "f32", 1, 1, 1u << 31, 0, NULL, NULL}, "count is 2147483648"},
                 {{0, "f32", INT32_MAX, INT32_MAX, INT32_MAX, 0, NULL, NULL}, "too large"},
                 {{0, "nvfp4", 1, 64, 0, 2, NULL, NULL}, "nvfp4 has none"},
                 {{0, "mlx_nvfp4", 1, 64, 0, -2, NULL, NULL}, "global_scale is -2"},
                 {{0, "mlx_nvfp4", 1, 64, 0, NAN, NULL, NULL}, "global_scale is"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        pm_weight_desc desc = cases[i].desc;
        desc.struct_size = sizeof desc;
        pm_target sizes = PM_INIT(pm_target);
        assert_refused(pm_source_sizes(&desc, &sizes, &error), PM_ERROR_ARGUMENT, cases[i].words);
    }
}

static void sizes_cover_a_stack_and_keep_the_pointers(void **state) {
    (void)state;
    pm_weight_desc desc = describe("mlx_affine3_g64_bf16", 5, 128);
    desc.count = 2;
    pm_target sizes = {.struct_size = sizeof sizes, .data = &desc};
    assert_succeeds(pm_source_sizes(&desc, &sizes, &error));
    assert_ptr_equal(sizes.data, &desc);
    assert_int_equal(sizes.data_size, 480);
    assert_int_equal(sizes.scales_size, 40);
    assert_int_equal(sizes.offsets_size, 40);
}

static void wrong_arrays_are_named(void **state) {
    (void)state;
    tensor made = new_tensor(describe("et_q4gsw_g32", 5, 64));
    float row[64];
    pm_source bad[] = {made.source, made.source, made.source, made.source};
    bad[0].data_size--;
    bad[1].scales_size = 48;
    bad[2].scales = NULL;
    bad[3].offsets_size = 4;
    static const char *const words[] = {"data_size is 159 bytes", "need 40, or 64 with padding",
                                        "scales is NULL", "offsets_size is 4"};
    for (size_t i = 0; i < 4; i++)
        assert_refused(pm_dequantize(&made.desc, &bad[i], 0, 1, row, &error), PM_ERROR_ARGUMENT,
                       words[i]);
    made.target.data = NULL;
    assert_refused(pm_randomize(&made.desc, 0, 1, &made.target, &error), PM_ERROR_ARGUMENT,
                   "pm_target.data is NULL");
    made.target.data = (void *)made.source.data;
    free_tensor(&made);
}

static void some_rows_are_those_of_the_whole(void **state) {
    (void)state;
    tensor made = new_tensor(describe("et_q4gsw_g32", 5, 64));
    assert_succeeds(pm_randomize(&made.desc, 0, 1, &made.target, &error));
    float *whole = tensor_values(&made), rows[2 * 64];
    const pm_weight_desc *desc = &made.desc;
    assert_succeeds(pm_dequantize(desc, &made.source, 3, 2, rows, &error));
    assert_memory_equal(rows, whole + 3 * 64, sizeof rows);
    assert_succeeds(pm_dequantize(desc, &made.source, 5, 0, NULL, &error));
    assert_refused(pm_dequantize(desc, &made.source, 4, 2, rows, &error), PM_ERROR_ARGUMENT,
                   "5 rows");
    assert_refused(pm_dequantize(desc, &made.source, 2, UINT64_MAX, rows, &error),
                   PM_ERROR_ARGUMENT, "5 rows");
    assert_refused(pm_dequantize(desc, &made.source, 0, 1, NULL, &error), PM_ERROR_ARGUMENT,
                   "NULL");
    free(whole);
    free_tensor(&made);
}

static void check_bad_value(const char *format, float value, const char *words) {
    tensor made = new_tensor(describe(format, 2, 64)), untouched = tensor_like(&made);
    float values[2 * 64] = {[96] = value, [97] = -value};
    assert_refused(pm_quantize(&made.desc, values, &made.target, &error), PM_ERROR_ARGUMENT, words);
    assert_true(same_bytes(&made, &untouched));
    free_tensor(&made);
    free_tensor(&untouched);
}

static void values_that_cannot_be_stored_change_nothing(void **state) {
    (void)state;
    check_bad_value("f32", NAN, "row 1, column 32 is NaN");
    check_bad_value("q8_0", INFINITY, "row 1, column 32 is infinite");
    check_bad_value("f16", 65520, "row 1, column 32 are too large");
    check_bad_value("q4_0", 1e6f, "too large for q4_0");
    check_bad_value("q4_1", 1e5f, "too large for q4_1");
    check_bad_value("nvfp4", 2700, "column 32 is too large for nvfp4, whose scales reach 2688");
    check_bad_value("iq4_nl", 1e7f, "too large for iq4_nl");
    check_bad_value("mxfp4", FLT_MAX, "too large for mxfp4");
    check_bad_value("mlx_affine4_g32_f32", FLT_MAX, "too large");
    check_bad_value("et_int8_f16", 1e7f, "too large");
}

/* The reciprocal of such a block's scale is infinite. */
static void tiny_values_quantize_to_tiny_ones(void **state) {
    (void)state;
    static const char *const formats[] = {"q4_0",     "q5_1", "q8_0", "mlx_affine4_g32_f32",
                                          "et_qcs4w", "q4_K", "q6_K", "iq4_nl",
                                          "mxfp4",    "nvfp4"};
    float values[256] = {1e-39f, -1e-44f};
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        tensor made = new_tensor(describe(formats[i], 1, 256));
        assert_succeeds(pm_quantize(&made.desc, values, &made.target, &error));
        float *back = tensor_values(&made);
        for (size_t c = 0; c < 256; c++) assert_true(fabsf(back[c] - values[c]) <= 1e-39f);
        free(back);
        free_tensor(&made);
    }
}

static void a_bad_rms_is_refused(void **state) {
    (void)state;
    tensor made = new_tensor(describe("q4_0", 1, 32));
    const double bad[] = {0, -1, NAN, INFINITY};
    for (size_t i = 0; i < 4; i++)
        assert_refused(pm_randomize(&made.desc, 0, bad[i], &made.target, &error), PM_ERROR_ARGUMENT,
                       "positive and finite");
    free_tensor(&made);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(listed_names_are_usual_and_distinct),
        cmocka_unit_test(names_are_described_in_any_case),
        cmocka_unit_test(unknown_names_get_the_valid_ones),
        cmocka_unit_test(bad_shapes_are_named),
        cmocka_unit_test(sizes_cover_a_stack_and_keep_the_pointers),
        cmocka_unit_test(wrong_arrays_are_named),
        cmocka_unit_test(some_rows_are_those_of_the_whole),
        cmocka_unit_test(values_that_cannot_be_stored_change_nothing),
        cmocka_unit_test(tiny_values_quantize_to_tiny_ones),
        cmocka_unit_test(a_bad_rms_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
