/* What the tuner makes of times and outputs that the test dictates. */
#include "mock.h"

#include <math.h>

static void the_faster_route_wins_its_interval_and_is_saved(void **state) {
    static const uint64_t tokens[] = {8, 1, 4, 8};
    mock.routes[MATRIX].actual = (mock_cost){20, 0};
    fixture *f = mock_open(state);
    ASSERT_OK(f, mock_tune(f, mock_shape(tokens, PM_COUNT(tokens)), NULL));
    for (int opening = 0; opening < 2; opening++, f = mock_open(state)) {
        assert_int_equal(mock_choice(f, 1, 0).index, VECTOR);
        assert_int_equal(mock_choice(f, 4, 0).index, MATRIX);
        pm_route_choice between = mock_choice(f, 7, 0);
        assert_int_equal(between.index, MATRIX);
        assert_int_equal(between.basis, PM_BASIS_PLAN);
        assert_int_equal(between.first_n, 7);
        assert_int_equal(between.last_n, 8);
        assert_int_equal(mock_choice(f, 9, 0).basis, PM_BASIS_ESTIMATE);
        assert_int_equal(mock_choice(f, 4, PM_PRODUCT_UNTUNED).index, VECTOR);
        assert_string_equal(mock.warnings, "");
    }
}

static void a_family_runs_however_bad_its_estimate(void **state) {
    mock.routes[PLAIN].actual = (mock_cost){1, 0};
    fixture *f = mock_open(state);
    ASSERT_OK(f, mock_tune(f, mock_shape(&(uint64_t){1}, 1), NULL));
    assert_int_equal(mock_choice(f, 1, 0).index, PLAIN);
}

static void a_gain_within_the_noise_leaves_the_default(void **state) {
    static const uint64_t tokens[] = {1, 2, 3, 4};
    mock.noise = 0.02;
    mock.routes[VECTOR].actual = (mock_cost){20, 0};
    mock.routes[WIDE_VECTOR].actual = mock.routes[MATRIX].actual = (mock_cost){19.95, 0};
    fixture *f = mock_open(state);
    ASSERT_OK(f, mock_tune(f, mock_shape(tokens, PM_COUNT(tokens)), NULL));
    for (uint64_t n = 1; n <= 4; n++) assert_int_equal(mock_choice(f, n, 0).index, VECTOR);

    mock.routes[MATRIX].actual.fixed = 19;
    ASSERT_OK(f, mock_tune(f, mock_shape(tokens, PM_COUNT(tokens)), NULL));
    for (uint64_t n = 1; n <= 4; n++) assert_int_equal(mock_choice(f, n, 0).index, MATRIX);
}

static void a_wrong_route_cannot_win(void **state) {
    mock.routes[WIDE_VECTOR] = (mock_route){.estimate = {19, 2}, .actual = {1, 0}, .wrong = true};
    fixture *f = mock_open(state);
    ASSERT_OK(f, mock_tune(f, mock_shape(&(uint64_t){2}, 1), NULL));
    assert_int_equal(mock_choice(f, 2, 0).index, VECTOR);
    assert_non_null(strstr(mock.warnings, "route wide_vector is wrong for q8_0 m=20 n=2 k=32"));
}

static void tuning_never_loosens_the_precision(void **state) {
    fixture *f = mock_open(state);
    pm_tune_shape shape = mock_shape(&(uint64_t){1}, 1);
    shape.precision = PM_PRECISION_F16;
    ASSERT_OK(f, mock_tune(f, shape, NULL));
    assert_int_equal(mock.routes[VECTOR].runs + mock.routes[WIDE_VECTOR].runs, 0);
    assert_int_equal(mock_choice(f, 1, 0).basis, PM_BASIS_ESTIMATE);
}

static void no_n_is_slower_than_a_larger_one(void **state) {
    static const uint64_t tokens[] = {1, 2, 3, 4, 6, 8, 12, 16};
    mock.routes[VECTOR].actual = (mock_cost){10, 9};
    mock.routes[WIDE_VECTOR].actual = (mock_cost){30, 5};
    mock.routes[MATRIX].actual = (mock_cost){35, 0};
    fixture *f = mock_open(state);
    ASSERT_OK(f, mock_tune(f, mock_shape(tokens, PM_COUNT(tokens)), NULL));
    double before = 0;
    for (uint64_t n = 1; n <= 16; n++) {
        mock_cost cost = mock.routes[mock_choice(f, n, 0).index].actual;
        assert_true(cost.fixed + cost.each * (double)n >= before);
        before = cost.fixed + cost.each * (double)n;
    }
}

static bool stop_after_two(void *user, uint64_t done, uint64_t total) {
    *(uint64_t *)user = total;
    return done < 2;
}

static void cancelling_keeps_what_was_found(void **state) {
    fixture *f = mock_open(state);
    uint64_t total = 0;
    pm_tune_options options = PM_INIT(pm_tune_options);
    options.progress = stop_after_two;
    options.progress_user = &total;
    ASSERT_FAILS(f, mock_tune(f, mock_shape(NULL, 0), &options), PM_ERROR_CANCELLED, "cancelled");
    assert_int_equal(total, 20);
    f = mock_open(state);
    assert_int_equal(mock_choice(f, 2, 0).basis, PM_BASIS_PLAN);
    assert_int_equal(mock_choice(f, 3, 0).basis, PM_BASIS_ESTIMATE);
}

static void keep_result(void *user, const pm_tune_result *result) {
    *(pm_tune_result *)user = *result;
}

static void results_are_reported(void **state) {
    mock.routes[MATRIX].actual = (mock_cost){5, 0};
    fixture *f = mock_open(state);
    pm_tune_result result = {0};
    pm_tune_options options = PM_INIT(pm_tune_options);
    options.report = keep_result;
    options.report_user = &result;
    ASSERT_OK(f, mock_tune(f, mock_shape(&(uint64_t){2}, 1), &options));
    assert_string_equal(result.route, "matrix");
    assert_string_equal(result.default_route, "vector");
    assert_true(fabs(result.seconds - 5e-6) < 1e-12 &&
                fabs(result.default_seconds - 18e-6) < 1e-12);
    assert_int_equal(result.candidates, MOCK_ROUTES);
}

static void bad_shapes_are_refused_before_any_work(void **state) {
    fixture *f = mock_open(state);
    pm_tune_shape good = mock_shape(NULL, 0), bad = good;
    const pm_tune_shape *both[] = {&good, &bad};
    bad.k = 33;
    ASSERT_FAILS(f, pm_tune(f->context, both, 2, NULL, &f->error), PM_ERROR_ARGUMENT, "shapes[1]");
    ASSERT_FAILS(f, mock_tune(f, mock_shape(&(uint64_t){0}, 1), NULL), PM_ERROR_ARGUMENT, "tokens");
    ASSERT_FAILS(f, mock_tune(f, mock_shape(NULL, 1), NULL), PM_ERROR_ARGUMENT, "token_count");
    good.unpacked = true;
    ASSERT_FAILS(f, mock_tune(f, good, NULL), PM_ERROR_ARGUMENT, "unpacked");
    pm_product product = mock_product(f, 1);
    product.flags = 4;
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_ARGUMENT, "flags");
    assert_int_equal(mock.routes[VECTOR].runs, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MOCK(the_faster_route_wins_its_interval_and_is_saved),
        ON_MOCK(a_family_runs_however_bad_its_estimate),
        ON_MOCK(a_gain_within_the_noise_leaves_the_default),
        ON_MOCK(a_wrong_route_cannot_win),
        ON_MOCK(tuning_never_loosens_the_precision),
        ON_MOCK(no_n_is_slower_than_a_larger_one),
        ON_MOCK(cancelling_keeps_what_was_found),
        ON_MOCK(results_are_reported),
        ON_MOCK(bad_shapes_are_refused_before_any_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
