/* A weight's source may hold its columns in another order, as GPTQ's act-order needs. The expected
 * values are those of the plain weight, moved here. */
#include "scenario.h"

#include "core/numbers.h"

enum { M = 50, K = 288, COUNT = 3 };

/* The steps have no factor in common with K, and no order is its own inverse. */
static uint32_t *make_order(fixture *f, uint64_t count, size_t variant) {
    static const uint32_t steps[] = {5, 7, 11, 13};
    uint32_t *order = fixture_alloc(f, count * K * sizeof *order);
    for (size_t i = 0; i < count * K; i++)
        order[i] = (uint32_t)((i % K * steps[i / K + variant] + 1) % K);
    return order;
}

static fixture_rows ordered_rows(fixture *f, uint64_t count, size_t variant, uint64_t seed) {
    fixture_rows rows = fixture_random_rows(f, "uint4_g32_f16", M, K, count, seed);
    const uint32_t *order = rows.desc.column_order = make_order(f, count, variant);
    float *moved = fixture_alloc(f, count * M * K * sizeof *moved);
    for (size_t i = 0; i < count * M * K; i++)
        moved[i / K * K + order[i / K / M * K + i % K]] = rows.values[i];
    rows.values = moved;
    return rows;
}

static void assert_values(const float *actual, const float *expected, size_t count) {
    assert_memory_equal(actual, expected, count * sizeof *actual);
}

static void values_have_the_true_order(void **state) {
    fixture *f = fixture_open(state, "allocation=16384");
    fixture_rows rows = ordered_rows(f, COUNT, 0, 1);
    uint64_t first = M - 3, rest = (uint64_t)COUNT * M - first;
    float *values = fixture_alloc(f, rest * K * sizeof *values);
    ASSERT_OK(f, pm_dequantize(&rows.desc, &rows.source, first, rest, values, &f->error));
    assert_values(values, rows.values + first * K, rest * K);

    /* A description and an export make the same weight, also once the caller's order is gone. */
    pm_weight *weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    memset((void *)rows.desc.column_order, 0, sizeof(uint32_t[COUNT][K]));
    fixture_rows copy = fixture_random_rows(f, "uint4_g32_f16", M, K, COUNT, 2);
    ASSERT_OK(f, pm_weight_describe(weight, &copy.desc, &f->error));
    ASSERT_OK(f, pm_weight_export(weight, 0, first + rest, &copy.target, &f->error));
    weight = fixture_weight(f, &copy.desc, &copy.source, NULL);
    memset(values, 0, rest * K * sizeof *values);
    ASSERT_OK(f, pm_weight_unpack(weight, first, rest, values, &f->error));
    assert_values(values, rows.values + first * K, rest * K);

    /* The weight and y each take several allocations. */
    int32_t *ids = fixture_alloc(f, rest * sizeof *ids);
    for (uint64_t i = 0; i < rest; i++) ids[i] = (int32_t)(first + i);
    pm_gather gather = {sizeof gather, .weight = weight, .n = rest,
                        .ids.buffer = fixture_buffer(f, ids, rest * sizeof *ids),
                        .y.buffer = fixture_buffer(f, NULL, rest * K * sizeof(float))};
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_gather(recording, &gather, &f->error));
    fixture_run(f, recording);
    assert_values(fixture_read(f, gather.y.buffer), rows.values + first * K, rest * K);
}

static void check_product(fixture *f, scenario plan) {
    plan.has_column_order = true;
    scenario_check(f, plan);
}

static void products_of_every_form(void **state) {
    fixture *f = fixture_open(state, "allocation=8192,submit=4");
    check_product(f, (scenario){"q4_0", .m = 150, .n = 40, .k = 64, .x.type = PM_BF16});
    check_product(f, (scenario){"q4_0", "q4_0", .m = 150, .n = 5, .k = 64, .experts = 4,
                                .batch = {2}, .x.order = "r1"});
    check_product(f, (scenario){"q4_0", .m = 40, .n = 2, .k = 64, .batch = {2, 3},
                                .weight_batch = {2, 3}, .y.order = "r10"});
    check_product(
        f, (scenario){"q4_0", .m = 40, .n = 1, .k = 64, .rounding = PM_INPUT_INT8_PER_TOKEN});
}

/* The first two have equal orders, and share their x. A token of x picks one column. */
static void products_of_one_call_get_their_own_orders(void **state) {
    enum { PRODUCTS = 4, COLUMN = 77 };
    static const size_t variants[PRODUCTS] = {0, 0, 1, 0};
    fixture *f = fixture_open(state, NULL);
    const float x[K] = {[COLUMN] = 1};
    pm_buffer *input = fixture_buffer(f, x, sizeof x);
    fixture_rows rows[PRODUCTS];
    pm_product products[PRODUCTS];
    const pm_product *listed[PRODUCTS];
    for (size_t i = 0; i < PRODUCTS; i++) {
        rows[i] = ordered_rows(f, 1, variants[i], i);
        products[i] = (pm_product){sizeof(pm_product),
                                   fixture_weight(f, &rows[i].desc, &rows[i].source, NULL),
                                   .x.buffer = input,
                                   .y.buffer = fixture_buffer(f, NULL, sizeof(float[M])),
                                   .n = 1,
                                   .precision = PM_PRECISION_F32};
        listed[i] = &products[i];
    }
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_products(recording, listed, PRODUCTS, &f->error));
    fixture_run(f, recording);
    for (size_t i = 0; i < PRODUCTS; i++) {
        const float *y = fixture_read(f, products[i].y.buffer);
        for (size_t row = 0; row < M; row++)
            assert_float_equal(y[row], rows[i].values[row * K + COLUMN], 1e-6);
    }
}

static void wrong_orders_are_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = ordered_rows(f, COUNT, 0, 1);
    ASSERT_FAILS(f, pm_quantize(&rows.desc, rows.values, &rows.target, &f->error),
                 PM_ERROR_ARGUMENT, "takes no column_order");
    pm_weight *weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    pm_weight_desc old = {.struct_size = offsetof(pm_weight_desc, column_order)};
    ASSERT_FAILS(f, pm_weight_describe(weight, &old, &f->error), PM_ERROR_UNSUPPORTED,
                 "column_order");

    uint32_t *last = (uint32_t *)rows.desc.column_order + (size_t)2 * K;
    const uint32_t wrong[] = {K, UINT32_MAX, last[0]};
    for (size_t i = 0; i < PM_COUNT(wrong); i++) {
        last[9] = wrong[i];
        ASSERT_FAILS(f, pm_weight_create(f->context, &rows.desc, NULL, NULL, &weight, &f->error),
                     PM_ERROR_ARGUMENT, "column_order[2][9] is");
        ASSERT_FAILS(f, pm_dequantize(&rows.desc, &rows.source, 99, 2, rows.values, &f->error),
                     PM_ERROR_ARGUMENT, "column_order[2][9] is");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(values_have_the_true_order),
        ON_EVERY_DEVICE(products_of_every_form),
        ON_EVERY_DEVICE(products_of_one_call_get_their_own_orders),
        ON_CPU(wrong_orders_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
