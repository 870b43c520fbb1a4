/* The statistics of bench --compare. */
#include "bench/ratio.h"
#include "support/fixture.h"

/* The ranks are those of the sign test's tables at the 5% level. */
static void intervals_end_at_the_tabulated_ranks(void **state) {
    (void)state;
    static const int ranks[][3] = {{6, 1, 6}, {12, 3, 10}, {18, 5, 14}, {30, 10, 21}, {42, 15, 28}};
    for (size_t i = 0; i < sizeof ranks / sizeof *ranks; i++) {
        int count = ranks[i][0];
        double values[MOST_PAIRS];
        for (int j = 0; j < count; j++) values[j] = count - j;
        ratio found = ratio_of(values, (size_t)count);
        assert_true(found.median == (count + 1) / 2.0);
        assert_true(found.low == ranks[i][1] && found.high == ranks[i][2]);
    }
}

static void a_difference_must_stand_out_from_noise_and_bias(void **state) {
    (void)state;
    const ratio fair = {1, 0.99, 1.01}, biased = {0.95, 0.94, 0.96};
    assert_int_equal(ratio_judge((ratio){1.04, 1.03, 1.05}, fair), RATIO_ABOVE);
    assert_int_equal(ratio_judge((ratio){0.96, 0.95, 0.97}, fair), RATIO_BELOW);
    assert_int_equal(ratio_judge((ratio){1.20, 0.99, 1.40}, fair), RATIO_SAME);
    assert_int_equal(ratio_judge((ratio){1.04, 1.03, 1.05}, biased), RATIO_SAME);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(intervals_end_at_the_tabulated_ranks),
        cmocka_unit_test(a_difference_must_stand_out_from_noise_and_bias),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
