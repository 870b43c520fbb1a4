/* Each matrix of a weight may have a scale of its own, as NVFP4's experts do. The expected values
 * are those of the plain weight, multiplied here. */
#include "scenario.h"

#include "core/numbers.h"

#include <math.h>

enum { M = 50, K = 128, COUNT = 3, ROWS = COUNT * M };

/* Powers of two, so that the products are exact in whatever order they are taken. */
static const float SCALES[COUNT] = {0x1p-13f, -2, 0x1p9f};

static fixture_rows scaled_rows(fixture *f, const char *format, uint64_t count) {
    fixture_rows rows = fixture_random_rows(f, format, M, K, count, 7);
    for (uint64_t i = 0; i < count * M * K; i++) rows.values[i] *= SCALES[i / M / K];
    rows.desc.matrix_scales = SCALES;
    return rows;
}

/* As numbers, since the sign of a zero may differ. */
static void assert_values(const float *actual, const float *expected, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (actual[i] != expected[i])
            fail_msg("value %zu is %a, not %a", i, actual[i], expected[i]);
    }
}

static void check_gather(fixture *f, const pm_weight *weight, const fixture_rows *rows) {
    uint64_t n = rows->desc.count * M;
    int32_t ids[ROWS];
    for (uint64_t i = 0; i < n; i++) ids[i] = (int32_t)i;
    pm_gather gather = {sizeof gather, .weight = weight, .n = n,
                        .ids.buffer = fixture_buffer(f, ids, n * sizeof ids[0]),
                        .y.buffer = fixture_buffer(f, NULL, n * K * sizeof(float))};
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_gather(recording, &gather, &f->error));
    fixture_run(f, recording);
    assert_values(fixture_read(f, gather.y.buffer), rows->values, n * K);
}

static void check_values(fixture *f, const char *format, uint64_t count) {
    fixture_rows rows = scaled_rows(f, format, count);
    uint64_t first = M - 3, rest = count * M - first;
    float *values = fixture_alloc(f, count * M * K * sizeof *values);
    ASSERT_OK(f, pm_dequantize(&rows.desc, &rows.source, first, rest, values, &f->error));
    assert_values(values, rows.values + first * K, rest * K);

    pm_weight *weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    memset(values, 0, count * M * K * sizeof *values);
    ASSERT_OK(f, pm_weight_unpack(weight, first, rest, values, &f->error));
    assert_values(values, rows.values + first * K, rest * K);
    const uint64_t listed[] = {count * M - 1, 0};
    ASSERT_OK(f, pm_weight_gather(weight, listed, 2, values, &f->error));
    assert_values(values, rows.values + listed[0] * K, K);
    assert_values(values + K, rows.values, K);
    check_gather(f, weight, &rows);
}

static void rows_have_their_matrix_s_scale(void **state) {
    const char *const limits[] = {NULL, "allocation=16384"};
    for (size_t i = 0; i < PM_COUNT(limits); i++) {
        fixture *f = fixture_open(state, limits[i]);
        check_values(f, "nvfp4", COUNT);
        check_values(f, "nvfp4", 1);
        check_values(f, "q4_1", COUNT);
        check_values(f, "f16", COUNT);
        check_values(f, "f16", 1);
    }
}

/* Dividing by these differs from multiplying by their inverses, in the last place of many values.
 * The expected ones are the host's, which files/test_checkpoints.py compares with the library's. */
static void divisors_give_exact_gathers_and_right_products(void **state) {
    static const float divisors[COUNT] = {2688 / 0.3f, -7e-29f, 3e29f};
    fixture *f = fixture_open(state, NULL);
    for (uint64_t count = 1; count <= COUNT; count += 2) {
        fixture_rows rows = fixture_random_rows(f, "fp4_g16_e4m3", M, K, count, 7);
        uint8_t *scales = rows.target.scales;
        for (size_t i = 0; i < rows.target.scales_size; i++) scales[i] = (uint8_t)i;
        rows.desc.matrix_scales = divisors;
        ASSERT_OK(f, pm_dequantize(&rows.desc, &rows.source, 0, count * M, rows.values, &f->error));
        check_gather(f, fixture_weight(f, &rows.desc, &rows.source, NULL), &rows);
        scenario_check(f, (scenario){"fp4_g16_e4m3", .m = 40, .n = 2, .k = 64, .batch = {count},
                                     .weight_batch = {count}, .has_matrix_scales = true});
    }
    pm_weight_desc desc = {sizeof desc, "fp4_g16_e4m3", M, K, .matrix_scales = &(float){0}};
    pm_weight *weight;
    ASSERT_FAILS(f, pm_weight_create(f->context, &desc, NULL, NULL, &weight, &f->error),
                 PM_ERROR_ARGUMENT, "the scale of matrix 0 is 0");
}

static void a_description_and_an_export_make_the_same_weight(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = scaled_rows(f, "mlx_nvfp4", COUNT);
    float scales[COUNT];
    rows.desc.matrix_scales = memcpy(scales, SCALES, sizeof scales);
    pm_weight *weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    memset(scales, 0, sizeof scales); /* The weight has its own copy. */

    fixture_rows copy = fixture_random_rows(f, "mlx_nvfp4", M, K, COUNT, 8);
    ASSERT_OK(f, pm_weight_describe(weight, &copy.desc, &f->error));
    ASSERT_OK(f, pm_weight_export(weight, 0, ROWS, &copy.target, &f->error));
    pm_weight *again = fixture_weight(f, &copy.desc, NULL, NULL);
    ASSERT_OK(f, pm_weight_write(again, 0, ROWS, &copy.source, &f->error));
    check_gather(f, again, &rows);
}

static void neighbours_in_one_buffer_keep_their_scales(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = scaled_rows(f, "nvfp4", COUNT);
    uint64_t bytes;
    ASSERT_OK(f, pm_weight_size(f->context, &rows.desc, &bytes, &f->error));
    pm_weight_options options = {sizeof options, .storage = fixture_buffer(f, NULL, 2 * bytes)};
    pm_weight *first = fixture_weight(f, &rows.desc, &rows.source, &options);
    options.storage_offset = bytes;
    pm_weight *second = fixture_weight(f, &rows.desc, &rows.source, &options);
    check_gather(f, first, &rows);
    check_gather(f, second, &rows);
}

static void check_product(fixture *f, scenario plan) {
    plan.has_matrix_scales = true;
    scenario_check(f, plan);
}

/* Matrices are cut apart by short submissions and by y's allocations, and rows by the weight's. */
static void products_of_every_form(void **state) {
    const char *const limits[] = {NULL, "allocation=8192,submit=4"};
    for (size_t i = 0; i < PM_COUNT(limits); i++) {
        fixture *f = fixture_open(state, limits[i]);
        check_product(f, (scenario){"nvfp4", .m = 150, .n = 3, .k = 64, .bias = BIAS_SHARED});
        check_product(f, (scenario){"nvfp4", "q8_0", .m = 150, .n = 5, .k = 64, .experts = 4,
                                    .batch = {2}, .bias = BIAS_PER_MATRIX});
        check_product(
            f, (scenario){"nvfp4", .m = 150, .n = 5, .k = 64, .batch = {8}, .weight_batch = {4}});
        /* These axes cannot merge, so a job takes every second matrix. */
        check_product(f, (scenario){"nvfp4", .m = 40, .n = 2, .k = 64, .batch = {2, 3},
                                    .weight_batch = {2, 3}, .y.order = "r10"});
    }
}

/* Each family of routes applies the factor in a place of its own. */
static void check_families(fixture *f, scenario plan) {
    plan.has_matrix_scales = true;
    const char *done[32];
    size_t done_count = 0;
    for (size_t i = 0; i < pm_route_count(f->context); i++) {
        pm_route_info info = PM_INIT(pm_route_info);
        ASSERT_OK(f, pm_route_describe(f->context, i, NULL, &info, &f->error));
        bool is_done = false;
        for (size_t j = 0; j < done_count; j++) is_done |= strcmp(done[j], info.family) == 0;
        if (is_done) continue;
        plan.precision = info.precision;
        staged run = scenario_stage(f, plan);
        ASSERT_OK(f, pm_route_describe(f->context, i, &run.product, &info, &f->error));
        if (!info.declined) {
            run.product.route = info.name;
            ASSERT_OK(f, pm_multiply(f->context, &run.product, &f->error));
            scenario_verify(f, &run);
            assert_in_range(done_count, 0, PM_COUNT(done) - 1);
            done[done_count++] = info.family;
        }
        fixture_clear(f);
    }
    assert_true(done_count > 0);
}

static void products_on_every_family_of_routes(void **state) {
    fixture *f = fixture_open(state, NULL);
    check_families(f, (scenario){"nvfp4", .m = 40, .n = 9, .k = 256, .experts = 3, .batch = {2},
                                 .bias = BIAS_PER_MATRIX});
    check_families(f, (scenario){"f16", .m = 40, .n = 3, .k = 128, .batch = {3},
                                 .weight_batch = {3}, .bias = BIAS_SHARED});
}

static void wrong_scales_are_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = scaled_rows(f, "q8_0", COUNT);
    ASSERT_FAILS(f, pm_quantize(&rows.desc, rows.values, &rows.target, &f->error),
                 PM_ERROR_ARGUMENT, "takes no matrix_scales");
    const float wrong[] = {NAN, INFINITY, -1e31f, 1e-31f};
    for (size_t i = 0; i < PM_COUNT(wrong); i++) {
        const float scales[COUNT] = {1, 0, wrong[i]};
        rows.desc.matrix_scales = scales;
        pm_weight *weight;
        ASSERT_FAILS(f, pm_weight_create(f->context, &rows.desc, NULL, NULL, &weight, &f->error),
                     PM_ERROR_ARGUMENT, "the scale of matrix 2 is");
    }
}

static void a_description_too_old_for_the_scales_is_not_filled(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = scaled_rows(f, "nvfp4", COUNT);
    pm_weight_desc old = {.struct_size = offsetof(pm_weight_desc, matrix_scales)};
    pm_weight *scaled = fixture_weight(f, &rows.desc, &rows.source, NULL);
    ASSERT_FAILS(f, pm_weight_describe(scaled, &old, &f->error), PM_ERROR_UNSUPPORTED,
                 "has no place for them");
    assert_null(old.format);

    rows.desc.matrix_scales = NULL;
    pm_weight *plain = fixture_weight(f, &rows.desc, &rows.source, NULL);
    ASSERT_OK(f, pm_weight_describe(plain, &old, &f->error));
    assert_int_equal(old.count, COUNT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(rows_have_their_matrix_s_scale),
        ON_EVERY_DEVICE(divisors_give_exact_gathers_and_right_products),
        ON_EVERY_DEVICE(a_description_and_an_export_make_the_same_weight),
        ON_EVERY_DEVICE(neighbours_in_one_buffer_keep_their_scales),
        ON_EVERY_DEVICE(products_of_every_form),
        ON_CPU(products_on_every_family_of_routes),
        ON_GPU(products_on_every_family_of_routes),
        ON_CPU(wrong_scales_are_refused),
        ON_CPU(a_description_too_old_for_the_scales_is_not_filled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
