/* Products and gathers beyond the device's limits are cut, and still right. */
#include "scenario.h"

#include "core/numbers.h"

static void weights_of_several_allocations(void **state) {
    fixture *f = fixture_open(state, "allocation=8192");
    scenario_check(f, (scenario){"q4_0", .m = 150, .n = 3, .k = 256, .bias = BIAS_SHARED,
                                 .residual = RESIDUAL_IN_PLACE});
    scenario_check(f, (scenario){"q4_0", "q8_0", .m = 150, .n = 3, .k = 64, .experts = 3,
                                 .batch = {2}, .bias = BIAS_PER_MATRIX});
}

static void views_across_allocations(void **state) {
    const layout before_boundary = {.skew = 2040};
    fixture *f = fixture_open(state, "allocation=8200");
    scenario_check(f, (scenario){"q4_0", .m = 50, .n = 70, .k = 96, .residual = RESIDUAL_IN_PLACE});
    scenario_check(f, (scenario){"q4_0", .m = 50, .n = 9, .k = 96, .experts = 3, .batch = {2},
                                 .bias = BIAS_PER_MATRIX, .bias_layout = before_boundary,
                                 .ids = {.skew = 2043}, .rounding = PM_INPUT_INT8_PER_TOKEN});
    scenario_check(f, (scenario){.m = 70,
                                 .n = 2,
                                 .k = 50,
                                 .batch = {4},
                                 .weight_batch = {2},
                                 .w = {.type = PM_F16, .order = "0r1"}});
}

static void rows_of_y_longer_than_an_allocation(void **state) {
    fixture *f = fixture_open(state, "allocation=2048");
    scenario_check(f, (scenario){"q4_0", .m = 1300, .n = 2, .k = 32, .bias = BIAS_SHARED,
                                 .residual = RESIDUAL_APART});
    scenario_check(f, (scenario){"q4_0", "q4_0", .m = 1300, .n = 2, .k = 32, .experts = 2,
                                 .bias = BIAS_PER_MATRIX});
    scenario_check(f, (scenario){"q4_0", "q4_0", .m = 1300, .n = 2, .k = 32, .experts = 2,
                                 .y.type = PM_F16, .bias = BIAS_PER_MATRIX});
}

static void short_submissions(void **state) {
    fixture *f = fixture_open(state, "submit=20");
    scenario_check(f, (scenario){"q4_0", .m = 130, .n = 30, .k = 256, .batch = {4},
                                 .weight_batch = {2}, .bias = BIAS_PER_MATRIX});
}

static void random_forms_under_low_limits(void **state) {
    const char *const limits[] = {"allocation=8192", "allocation=9000,submit=4",
                                  "allocation=20000"};
    for (size_t i = 0; i < PM_COUNT(limits); i++) {
        fixture *f = fixture_open(state, limits[i]);
        for (uint64_t seed = 1; seed <= 300; seed++)
            scenario_check(f, scenario_random(1000 * i + seed));
    }
}

static void check_gather(fixture *f, pm_dtype type) {
    enum { M = 50, K = 96, COUNT = 2, N = 60, LEAD = 2030, STRIDE = K + 3 };
    fixture_rows rows = fixture_random_rows(f, "q8_0", M, K, COUNT, 1);
    int32_t ids[LEAD + N] = {[LEAD] = -1, M * COUNT, INT32_MIN, 0, M * COUNT - 1, M, M - 1};
    uint64_t seed = 1;
    for (size_t i = 7; i < N; i++) ids[LEAD + i] = (int32_t)fixture_random(&seed, M * COUNT);
    size_t element = pm_dtype_size(type), size = (1 + N * STRIDE) * element;
    char *want = memset(fixture_alloc(f, size), 0xff, size);
    pm_gather gather = {sizeof gather, .weight = fixture_weight(f, &rows.desc, &rows.source, NULL),
                        .ids = {fixture_buffer(f, ids, sizeof ids), LEAD * sizeof ids[0], 0},
                        .y = {fixture_buffer(f, want, size), element, STRIDE, {0}, type}, .n = N};
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_gather(recording, &gather, &f->error));
    fixture_run(f, recording);

    for (size_t i = 0; i < N; i++) {
        int32_t id = ids[LEAD + i];
        for (size_t column = 0; column < K; column++)
            pm_store_float(type, want, 1 + i * STRIDE + column,
                           id >= 0 && id < M * COUNT ? rows.values[id * K + column] : 0);
    }
    assert_memory_equal(fixture_read(f, gather.y.buffer), want, size);
}

static void gathers(void **state) {
    check_gather(fixture_open(state, NULL), PM_F32);
    check_gather(*state, PM_F16);
    check_gather(fixture_open(state, "allocation=8192"), PM_F32);
    check_gather(*state, PM_BF16);
}

static void what_cannot_be_cut_is_refused(void **state) {
    fixture *f = fixture_open(state, "allocation=1024");
    pm_weight_desc desc = {sizeof desc, "f32", .m = 1, .k = 300};
    pm_weight *weight;
    ASSERT_FAILS(f, pm_weight_create(f->context, &desc, NULL, NULL, &weight, &f->error),
                 PM_ERROR_UNSUPPORTED, "must fit in one allocation of at most 1024");
    staged run = scenario_stage(f, (scenario){.m = 2, .n = 1, .k = 300});
    ASSERT_FAILS(f, pm_multiply(f->context, &run.product, &f->error), PM_ERROR_UNSUPPORTED,
                 "a temporary of 1200 bytes");
    run.product.input_rounding = PM_INPUT_INT8_PER_TOKEN;
    pm_route_info info = PM_INIT(pm_route_info);
    ASSERT_FAILS(f, pm_route_describe(f->context, 0, &run.product, &info, &f->error),
                 PM_ERROR_UNSUPPORTED, "a temporary of 1200 bytes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(weights_of_several_allocations),
        ON_EVERY_DEVICE(views_across_allocations),
        ON_EVERY_DEVICE(rows_of_y_longer_than_an_allocation),
        ON_EVERY_DEVICE(short_submissions),
        ON_SPY(random_forms_under_low_limits),
        ON_EVERY_DEVICE(gathers),
        ON_CPU(what_cannot_be_cut_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
