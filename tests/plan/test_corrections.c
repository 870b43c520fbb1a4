/* The tables of measured times, and how they correct the cost model. */
#include "mock.h"

#include <math.h>

static const char *const ROUTES[] = {"retired", "matrix", "vector", NULL};
static const pm_table_case CASES[] = {
    {"q8_0", MOCK_M, 1, MOCK_K, 1, 0, 0, PM_F32, (const uint16_t[]){200, 1, 50, 300}},
    {"q8_0", MOCK_M, 256, MOCK_K, 1, 0, 0, PM_F32, (const uint16_t[]){400, 1, 800, 0}},
    {.format = NULL}};

static fixture *open_with_table(void **state) {
    fixture *f = mock_open(state);
    pm_corrections_open(&f->context->planner.corrections, f->context->device,
                        &(pm_table){"cpu", "mock-1", ROUTES, CASES});
    return f;
}

static double correction_for_x(fixture *f, size_t route, pm_dtype type, uint64_t n) {
    pm_product product = mock_product(f, n);
    product.x.type = type;
    pm_route_info info = PM_INIT(pm_route_info);
    ASSERT_OK(f, pm_route_describe(f->context, route, &product, &info, &f->error));
    mock_cost cost = mock.routes[route].estimate;
    assert_true(fabs(info.modelled_seconds * 1e6 - (cost.fixed + cost.each * (double)n)) < 1e-6);
    return info.estimated_seconds / info.modelled_seconds;
}

static double correction(fixture *f, size_t route, uint64_t n) {
    return correction_for_x(f, route, PM_F32, n);
}

#define ASSERT_NEAR(value, expected) assert_true(fabs((value) / (expected)-1) < 0.01)

static void without_a_table_the_model_decides(void **state) {
    fixture *f = mock_open(state);
    ASSERT_NEAR(correction(f, MATRIX, 1), 1);
    assert_int_equal(mock_choice(f, 1, 0).index, VECTOR);
}

/* The model expects 14 us of vector and 39 of matrix, and the table makes those 42 and 20. */
static void the_table_changes_the_choice(void **state) {
    assert_int_equal(mock_choice(open_with_table(state), 1, 0).index, MATRIX);
}

static void the_nearest_cases_count_most(void **state) {
    fixture *f = open_with_table(state);
    ASSERT_NEAR(correction(f, MATRIX, 1), 0.5);
    ASSERT_NEAR(correction(f, MATRIX, 256), 8);
    ASSERT_NEAR(correction(f, MATRIX, 16), (0.5 + 8) / 2);
    assert_true(correction(f, MATRIX, 4) < 1);
}

static void a_case_with_an_x_of_the_same_size_counts_most(void **state) {
    const pm_table_case cases[] = {
        CASES[0],
        CASES[1],
        {"q8_0", MOCK_M, 1, MOCK_K, 1, 0, 0, PM_F16, (const uint16_t[]){200, 1, 100, 300}},
        {.format = NULL}};
    fixture *f = mock_open(state);
    pm_corrections_open(&f->context->planner.corrections, f->context->device,
                        &(pm_table){"cpu", "mock-1", ROUTES, cases});
    assert_true(correction_for_x(f, MATRIX, PM_F32, 1) < 0.55);
    assert_true(correction_for_x(f, MATRIX, PM_F16, 1) > 0.95);
    assert_true(correction_for_x(f, MATRIX, PM_BF16, 1) > 0.95);
    ASSERT_NEAR(correction_for_x(f, MATRIX, PM_F16, 256), 8);
}

static void a_case_that_lacks_a_route_has_no_say_on_it(void **state) {
    ASSERT_NEAR(correction(open_with_table(state), VECTOR, 256), 3);
}

static void a_route_that_the_table_lacks_takes_the_median(void **state) {
    fixture *f = open_with_table(state);
    ASSERT_NEAR(correction(f, WIDE_VECTOR, 1), 2);
    ASSERT_NEAR(correction(f, PLAIN, 256), 4);
}

static void an_architecture_falls_back_to_its_vendor(void **state) {
    (void)state;
    const pm_table tables[] = {{"vulkan", "amd-74xx", ROUTES, CASES},
                               {"vulkan", "nvidia-23xx", ROUTES, CASES},
                               {"cuda", "nvidia-sm100", ROUTES, CASES},
                               {"cuda", "nvidia-sm10", ROUTES, CASES},
                               {.backend = NULL}};
    assert_ptr_equal(pm_table_for(tables, "cuda", "nvidia-sm10"), &tables[3]);
    assert_ptr_equal(pm_table_for(tables, "cuda", "nvidia-sm103"), &tables[2]);
    assert_ptr_equal(pm_table_for(tables, "vulkan", "nvidia-1exx"), &tables[1]);
    assert_null(pm_table_for(tables, "vulkan", "apple-g13"));
    assert_null(pm_table_for(tables, "vulkan", "am-74xx"));
    assert_null(pm_table_for(tables, "metal", "amd-74xx"));
    assert_null(pm_table_for(tables, "vulkan", ""));
}

static void every_case_of_every_table_is_read(void **state) {
    fixture *f = mock_open(state);
    assert_non_null(pm_table_for(pm_tables, "vulkan", "nvidia-23xx"));
    pm_corrections *corrections = &f->context->planner.corrections;
    for (const pm_table *table = pm_tables; table->backend; table++) {
        pm_corrections_open(corrections, f->context->device, table);
        assert_null(table->cases[corrections->count].format);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_MOCK(without_a_table_the_model_decides),
                                       ON_MOCK(the_table_changes_the_choice),
                                       ON_MOCK(the_nearest_cases_count_most),
                                       ON_MOCK(a_case_with_an_x_of_the_same_size_counts_most),
                                       ON_MOCK(a_case_that_lacks_a_route_has_no_say_on_it),
                                       ON_MOCK(a_route_that_the_table_lacks_takes_the_median),
                                       ON_MOCK(an_architecture_falls_back_to_its_vendor),
                                       ON_MOCK(every_case_of_every_table_is_read)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
