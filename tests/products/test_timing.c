/* The benchmark's method, on entrants that only note when they are run. */
#include "bench/timing.h"
#include "problem/basics.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

typedef struct script {
    char name;
    double seconds; /* that it reports for one product */
    char *log;
    size_t fails_at; /* the length of the log at which it fails, or 0 */
} script;

static pm_status play(entrant *self, double *device_seconds, pm_error *error) {
    const script *part = self->state;
    size_t length = strlen(part->log);
    part->log[length] = part->name;
    *device_seconds = part->seconds * (double)self->products;
    if (part->fails_at && length >= part->fails_at) return REFUSE(error, PM_ERROR_DRIVER, "broke");
    return PM_OK;
}

static entrant planned(double each, double seconds) {
    char log[16] = "";
    script part = {'a', each, log, 0};
    entrant only = {.run = play, .state = &part, .products = 1, .rough = each};
    timing_plan(&only, 1, seconds);
    only.state = NULL;
    return only;
}

static void cuts_products_and_then_samples_to_fit(void **state) {
    (void)state;
    const struct {
        double each;
        uint64_t products, samples;
    } rows[] = {{1e-5, 64, 7}, {6e-3, 64, 7}, {0.04, 10, 7}, {0.4, 1, 7}, {0.9, 1, 3}, {99, 1, 1}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        entrant only = planned(rows[i].each, 3);
        assert_int_equal(only.products, rows[i].products);
        assert_int_equal(only.wanted_samples, rows[i].samples);
    }
}

static void shortens_the_sample_of_a_route_far_behind_but_not_the_peers(void **state) {
    (void)state;
    char log[16] = "";
    script parts[] = {{'a', 1e-5, log, 0}, {'b', 1e-3, log, 0}, {'p', 1e-3, log, 0}};
    entrant all[3];
    for (size_t i = 0; i < 3; i++)
        all[i] = (entrant){
            .run = play, .state = &parts[i], .is_peer = i == 2, .products = 1, .rough = 1};
    timing_plan(all, 3, 3);
    assert_int_equal(all[0].products, 64);
    assert_true(all[1].hopeless && all[1].products < 8);
    assert_true(!all[2].hopeless && all[2].products == 64);
}

/* Sample 0 is given, as it is the one from which the wall clock decides who is hopeless. */
static void takes_turns_and_drops_the_hopeless_and_the_broken(void **state) {
    (void)state;
    char log[64] = "";
    script parts[] = {
        {'a', 1, log, 0}, {'b', 1, log, 0}, {'c', 1, log, 0}, {'d', 1, log, 4}, {'p', 1, log, 0}};
    const double first_samples[] = {1, 2.9, 3.1, 1, 50};
    entrant all[5];
    for (size_t i = 0; i < 5; i++)
        all[i] = (entrant){.run = play,
                           .state = &parts[i],
                           .is_peer = i == 4,
                           .rough = 1,
                           .products = 1,
                           .wanted_samples = 4,
                           .samples = 1,
                           .wall = {first_samples[i]}};
    timing_measure(all, 5, 0);
    assert_string_equal(log, "abdpabdpabp");
    assert_true(entrant_seconds(&all[2]) == 3.1);
    assert_string_equal(all[3].outcome.fault, "broke");
    assert_true(isnan(entrant_seconds(&all[3])));
}

static void reports_the_median(void **state) {
    (void)state;
    entrant only = {.samples = 7, .wall = {9, 1, 80, 3, 2, 7, 4}};
    assert_true(entrant_seconds(&only) == 4);
    only.samples = 4;
    assert_true(entrant_seconds(&only) == 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cuts_products_and_then_samples_to_fit),
        cmocka_unit_test(shortens_the_sample_of_a_route_far_behind_but_not_the_peers),
        cmocka_unit_test(takes_turns_and_drops_the_hopeless_and_the_broken),
        cmocka_unit_test(reports_the_median),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
