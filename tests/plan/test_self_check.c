/* The self-check, on a mock driver. test_planning.py has a real faulty one. */
#include "mock.h"

static void a_family_is_checked_once_when_it_is_first_chosen(void **state) {
    for (int opening = 0; opening < 2; opening++) {
        fixture *f = mock_open(state);
        assert_int_equal(mock_choice(f, 1, 0).index, VECTOR);
        assert_int_equal(mock_choice(f, 8, 0).index, WIDE_VECTOR);
        assert_int_equal(mock.routes[VECTOR].runs, 1);
        assert_int_equal(mock.routes[WIDE_VECTOR].runs + mock.routes[MATRIX].runs, 0);
    }
    mock.driver = "mock 1.1";
    mock_choice(mock_open(state), 1, 0);
    assert_int_equal(mock.routes[VECTOR].runs, 2);
}

static void a_wrong_family_is_never_chosen_and_each_context_says_so(void **state) {
    mock.routes[VECTOR].wrong = true;
    for (int opening = 0; opening < 2; opening++) {
        fixture *f = mock_open(state);
        assert_int_equal(mock_choice(f, 1, 0).index, MATRIX);
        assert_int_equal(mock_choice(f, 8, 0).index, MATRIX);
        assert_int_equal(mock_choice(f, 1, PM_PRODUCT_BATCH_INVARIANT).index, MATRIX);
        assert_int_equal(mock.routes[VECTOR].runs, 1);
        assert_non_null(strstr(mock.warnings, "miscomputes the vector routes"));
        assert_non_null(strstr(mock.warnings, "Mock GPU; driver mock 1.0"));
        assert_non_null(strstr(mock.warnings, "route=vector format=q8_0 m=84 n=1 k=32"));
        assert_string_equal(strchr(mock.warnings, '\n'), "\n");
    }
}

static void a_thin_first_product_does_not_vouch_for_a_family(void **state) {
    mock.routes[VECTOR].wrong = true;
    mock.routes[VECTOR].most_right_m = MOCK_M;
    assert_int_equal(mock_choice(mock_open(state), 1, 0).index, MATRIX);
}

static void a_forced_route_still_runs_and_is_marked(void **state) {
    mock.routes[VECTOR].wrong = true;
    fixture *f = mock_open(state);
    mock_choice(f, 1, 0);
    pm_product product = mock_product(f, 1);
    pm_route_info info = PM_INIT(pm_route_info);
    ASSERT_OK(f, pm_route_describe(f->context, WIDE_VECTOR, &product, &info, &f->error));
    assert_true(info.miscomputes && !info.declined);
    product.route = "wide_vector";
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    assert_int_equal(mock.routes[WIDE_VECTOR].runs, 1);
}

static void with_no_right_route_a_product_fails(void **state) {
    mock.routes[PLAIN].wrong = true;
    fixture *f = mock_open(state);
    pm_product product = mock_product(f, 1);
    product.precision = PM_PRECISION_F32;
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_UNSUPPORTED,
                 "miscomputes every route");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MOCK(a_family_is_checked_once_when_it_is_first_chosen),
        ON_MOCK(a_wrong_family_is_never_chosen_and_each_context_says_so),
        ON_MOCK(a_thin_first_product_does_not_vouch_for_a_family),
        ON_MOCK(a_forced_route_still_runs_and_is_marked),
        ON_MOCK(with_no_right_route_a_product_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
