/* The kernels of each instruction set that this processor has. */
#include "kernel_check.h"
#include "support/fixture.h"

static void check_without(uint64_t disabled) {
    pm_cpu_kernels kernels;
    assert_int_equal(pm_cpu_choose_kernels(disabled, &kernels) & disabled, 0);
    assert_int_equal(count_kernel_faults(&kernels), 0);
}

static void every_instruction_set_is_right(void **state) {
    (void)state;
    uint64_t disabled = 0;
    check_without(disabled);
    for (uint64_t feature = PM_FEATURE_I8MM; feature >= PM_FEATURE_AVX2; feature /= 2)
        if (pm_cpu_features() & feature) check_without(disabled |= feature);
}

static void a_feature_takes_those_on_top_of_it_along(void **state) {
    (void)state;
    pm_cpu_kernels kernels;
    assert_int_equal(pm_cpu_choose_kernels(PM_FEATURE_AVX2 | PM_FEATURE_DOTPROD, &kernels), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_instruction_set_is_right),
                                       cmocka_unit_test(a_feature_takes_those_on_top_of_it_along)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
