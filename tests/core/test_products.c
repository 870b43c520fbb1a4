/* Every form of product, against a float64 loop. */
#include "scenario.h"

#include "core/numbers.h"

#include <math.h>

static void check_all(void **state, const scenario *plans, size_t count) {
    fixture *f = fixture_open(state, NULL);
    for (size_t i = 0; i < count; i++) {
        scenario plan = plans[i];
        plan.seed = i;
        scenario_check(f, plan);
    }
}

static void plain_products(void **state) {
    const scenario plans[] = {
        {.format = "q4_K", .m = 33, .n = 1, .k = 512},
        {.format = "q6_K", .m = 16, .n = 9, .k = 256},
        {.format = "q4_0", .m = 1, .n = 70, .k = 544},
        {.format = "f16", .m = 17, .n = 3, .k = 257},
        {.format = "f32", .m = 5, .n = 2, .k = 1},
        {.format = "q4_0", .m = 40, .n = 20, .k = 288, .precision = PM_PRECISION_F16},
        {.format = "q4_0", .m = 40, .n = 20, .k = 288, .precision = PM_PRECISION_INT8},
    };
    check_all(state, plans, PM_COUNT(plans));
}

static void every_format(void **state) {
    fixture *f = fixture_open(state, NULL);
    assert_non_null(pm_format_name(0));
    for (size_t i = 0; pm_format_name(i); i++)
        scenario_check(
            f, (scenario){.format = pm_format_name(i), .m = 19, .n = 2, .k = 512, .seed = i});
}

static void types_strides_and_epilogues(void **state) {
    const layout odd = {.type = PM_F32, .skew = 1, .gap = 65},
                 half = {.type = PM_F16, .skew = 3, .gap = 1},
                 brain = {.type = PM_BF16, .skew = 1, .gap = 2};
    const scenario plans[] = {
        {"q4_0", .m = 21, .n = 5, .k = 96, .x = odd, .y = odd, .bias = BIAS_SHARED},
        {"q4_0", .m = 21, .n = 5, .k = 96, .x = half, .y = brain, .residual = RESIDUAL_IN_PLACE},
        {"q4_0", .m = 21, .n = 5, .k = 96, .x = brain, .y = half, .bias = BIAS_SHARED,
         .bias_layout = half, .residual = RESIDUAL_APART, .residual_layout = odd},
        {"q4_0", "q8_0", .m = 21, .n = 5, .k = 96, .y = odd},
        {"q4_0", "q4_0", .m = 21, .n = 5, .k = 96, .bias = BIAS_SHARED},
    };
    check_all(state, plans, PM_COUNT(plans));
}

static void batches(void **state) {
    const scenario plans[] = {
        {"q4_0", .m = 20, .n = 3, .k = 64, .batch = {3, 2}},
        {"q4_0", .m = 20, .n = 3, .k = 64, .batch = {4, 3}, .weight_batch = {2, 3},
         .bias = BIAS_PER_MATRIX},
        {"q4_0", .m = 20, .n = 3, .k = 64, .batch = {4, 6}, .weight_batch = {2, 3},
         .x.order = "01r", .y.order = "1r0", .bias = BIAS_PER_MATRIX},
        {"q4_0", .m = 20, .n = 1, .k = 64, .batch = {6}, .weight_batch = {3}, .x.order = "r"},
    };
    check_all(state, plans, PM_COUNT(plans));
}

static void attention_on_an_unpacked_cache(void **state) {
    const layout cache = {.type = PM_F16, .order = "0r1"};
    const scenario plans[] = {
        {.m = 37, .n = 1, .k = 64, .batch = {8}, .weight_batch = {2}, .w = cache},
        {.m = 37, .n = 5, .k = 64, .batch = {8}, .weight_batch = {2}, .w = cache, .x.order = "0r1"},
        {.m = 64,
         .n = 5,
         .k = 37,
         .batch = {4, 2},
         .weight_batch = {4, 2},
         .w = {.type = PM_F32, .skew = 1, .gap = 3}},
        {.m = 9,
         .n = 2,
         .k = 300,
         .batch = {2},
         .weight_batch = {2},
         .w = {.type = PM_BF16, .order = "r"}},
    };
    check_all(state, plans, PM_COUNT(plans));
}

static void experts(void **state) {
    const scenario plans[] = {
        {"q4_0", .m = 20, .n = 1, .k = 64, .experts = 8, .batch = {6}, .x.order = "r"},
        {"q4_0", .m = 20, .n = 33, .k = 64, .experts = 4, .batch = {2}, .x.order = "0r",
         .y.order = "0r1", .bias = BIAS_PER_MATRIX, .ids = {.skew = 1, .gap = 3}},
        {"q4_0", "q4_0", .m = 20, .n = 9, .k = 64, .experts = 3, .batch = {2}, .bias = BIAS_SHARED},
        {"q4_0", .m = 20, .n = 9, .k = 64, .experts = 1, .residual = RESIDUAL_IN_PLACE},
    };
    check_all(state, plans, PM_COUNT(plans));
}

/* Products of one call share the lists of their slots, but only if they share the ids. */
static void experts_with_one_x_and_other_ids(void **state) {
    fixture *f = fixture_open(state, NULL);
    scenario plan = {"q4_0", .m = 20, .n = 50, .k = 64, .experts = 4, .batch = {2}, .seed = 1};
    staged first = scenario_stage(f, plan);
    plan.seed = 2;
    staged second = scenario_stage(f, plan);
    second.product.x = first.product.x;
    second.data.x = first.data.x;
    first.product.route = second.product.route = "tiled_f32.4x4.16x16x1.w1x1";
    pm_recording *recording = fixture_recording(f);
    const pm_product *both[] = {&first.product, &second.product};
    ASSERT_OK(f, pm_record_products(recording, both, 2, &f->error));
    fixture_run(f, recording);
    scenario_verify(f, &first);
    scenario_verify(f, &second);
}

static void input_rounding(void **state) {
    const scenario plans[] = {
        {"q8_0", .m = 20, .n = 7, .k = 96, .rounding = PM_INPUT_INT8_PER_TOKEN},
        {"q8_0", .m = 20, .n = 7, .k = 96, .rounding = PM_INPUT_INT8_STATIC, .x.type = PM_F16},
        {"q8_0", "q8_0", .m = 20, .n = 7, .k = 96, .rounding = PM_INPUT_INT8_PER_TOKEN,
         .experts = 3, .batch = {2}, .x = {.type = PM_F32, .order = "r", .skew = 1, .gap = 5}},
    };
    check_all(state, plans, PM_COUNT(plans));
}

/* y = x, by an identity matrix. */
static const float *rounded(fixture *f, const float x[4], pm_product product) {
    const float identity[4][4] = {{1}, {0, 1}, {0, 0, 1}, {0, 0, 0, 1}};
    product.unpacked.buffer = fixture_buffer(f, identity, sizeof identity);
    product.unpacked_m = product.unpacked_k = 4;
    product.x.buffer = fixture_buffer(f, x, sizeof identity[0]);
    product.y.buffer = fixture_buffer(f, NULL, sizeof identity[0]);
    product.n = 1;
    product.precision = PM_PRECISION_F32;
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    return fixture_read(f, product.y.buffer);
}

static void rounding_at_the_edges(void **state) {
    fixture *f = fixture_open(state, NULL);
    const struct {
        pm_input_rounding kind;
        float x[4], want[4];
    } cases[] = {
        {PM_INPUT_INT8_PER_TOKEN, {0, 0, 0, 0}, {0, 0, 0, 0}},
        {PM_INPUT_INT8_PER_TOKEN, {6.3e-38f, 0, 0, 0}, {0, 0, 0, 0}},
        /* The range is widened to hold 0. */
        {PM_INPUT_INT8_PER_TOKEN, {255, 100.4f, 100.6f, 254}, {255, 100, 101, 254}},
        {PM_INPUT_INT8_PER_TOKEN, {-510, -2.8f, -3.2f, -8}, {-510, -2, -4, -8}},
        /* The step is at least 6.1e-5. */
        {PM_INPUT_INT8_PER_TOKEN, {2e-4f, -1e-4f, 2e-5f, 0}, {3 * 6.1e-5f, -2 * 6.1e-5f, 0, 0}},
        {PM_INPUT_INT8_STATIC, {0.5f, 1.5f, 1e9f, -1e9f}, {0, 2, 124, -131}},
    };
    for (size_t i = 0; i < PM_COUNT(cases); i++) {
        pm_product product = {sizeof product, .input_rounding = cases[i].kind, .input_scale = 1,
                              .input_zero_point = 3};
        const float *y = rounded(f, cases[i].x, product);
        for (size_t j = 0; j < 4; j++) {
            if (!(fabsf(y[j] - cases[i].want[j]) <= 1e-6f * fabsf(cases[i].want[j])))
                fail_msg("case %zu: %g became %g", i, cases[i].x[j], y[j]);
        }
    }
}

/* One running f32 sum of these would be off by about 1%. */
static void long_rows_keep_their_precision(void **state) {
    enum { K = 1 << 20 };
    fixture *f = fixture_open(state, NULL);
    float *tenths = fixture_alloc(f, K * sizeof(float));
    for (size_t i = 0; i < K; i++) tenths[i] = 0.1f;
    pm_product product = {sizeof product, .n = 1, .unpacked_m = 1, .unpacked_k = K};
    product.x.buffer = product.unpacked.buffer = fixture_buffer(f, tenths, K * sizeof(float));
    product.y.buffer = fixture_buffer(f, NULL, sizeof(float));
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    double y = *(float *)fixture_read(f, product.y.buffer);
    assert_true(fabs(y / ((double)0.1f * 0.1f * K) - 1) < 1e-6);
}

static void bits_do_not_depend_on_threads(void **state) {
    enum { M = 70, N = 150 };
    static float first[N * M];
    for (uint64_t threads = 1; threads <= 5; threads += 2) {
        ((fixture *)*state)->options.threads = threads;
        fixture *f = fixture_open(state, NULL);
        staged run = scenario_stage(f, (scenario){"q4_K", .m = M, .n = N, .k = 512});
        ASSERT_OK(f, pm_multiply(f->context, &run.product, &f->error));
        const void *y = fixture_read(f, run.product.y.buffer);
        if (threads == 1) memcpy(first, y, sizeof first);
        assert_memory_equal(first, y, sizeof first);
    }
}

static void random_forms(void **state) {
    fixture *f = fixture_open(state, NULL);
    for (uint64_t seed = 0; seed < 300; seed++) scenario_check(f, scenario_random(seed));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(plain_products),
        ON_CPU(every_format),
        ON_EVERY_DEVICE(types_strides_and_epilogues),
        ON_EVERY_DEVICE(batches),
        ON_EVERY_DEVICE(attention_on_an_unpacked_cache),
        ON_EVERY_DEVICE(experts),
        ON_VULKAN(experts_with_one_x_and_other_ids),
        ON_EVERY_DEVICE(input_rounding),
        ON_EVERY_DEVICE(rounding_at_the_edges),
        ON_CPU(long_rows_keep_their_precision),
        ON_CPU(bits_do_not_depend_on_threads),
        ON_SPY(random_forms),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
