/* The benchmark's method, on entrants that only note when they are run. */
#include "base/report.h"
#include "bench/contest.h"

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

static pm_status play(const pm_timer *self, double *device_seconds, pm_error *error) {
    const script *part = self->user;
    size_t length = strlen(part->log);
    part->log[length] = part->name;
    *device_seconds = part->seconds * (double)self->products;
    if (part->fails_at && length >= part->fails_at) return REFUSE(error, PM_ERROR_DRIVER, "broke");
    return PM_OK;
}

static entrant planned(double each, double seconds) {
    char log[16] = "";
    script part = {'a', each, log, 0};
    entrant only = {.timer = {.run = play, .user = &part, .products = 1}, .rough = each};
    contest_plan(&only, 1, seconds);
    only.timer.user = NULL;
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
        assert_int_equal(only.timer.products, rows[i].products);
        assert_int_equal(only.wanted_samples, rows[i].samples);
    }
}

static void shortens_the_sample_of_a_route_far_behind_but_not_the_peers(void **state) {
    (void)state;
    char log[16] = "";
    script parts[] = {{'a', 1e-5, log, 0}, {'b', 1e-3, log, 0}, {'p', 1e-3, log, 0}};
    entrant all[3];
    for (size_t i = 0; i < 3; i++)
        all[i] = (entrant){.timer = {.run = play, .user = &parts[i], .products = 1},
                           .is_peer = i == 2,
                           .rough = 1};
    contest_plan(all, 3, 3);
    assert_int_equal(all[0].timer.products, 64);
    assert_true(all[1].hopeless && all[1].timer.products < 8);
    assert_true(!all[2].hopeless && all[2].timer.products == 64);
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
        all[i] = (entrant){.timer = {.run = play,
                                     .user = &parts[i],
                                     .products = 1,
                                     .samples = 1,
                                     .wall = {first_samples[i]}},
                           .is_peer = i == 4,
                           .rough = 1,
                           .wanted_samples = 4};
    contest_measure(all, 5, 0);
    assert_string_equal(log, "abdpabdpabp");
    assert_true(entrant_times(&all[2]).median == 3.1);
    assert_string_equal(entrant_fault(&all[3]), "broke");
    assert_true(isnan(entrant_times(&all[3]).median));
}

static void six_rounds_take_three_timers_in_every_order(void **state) {
    (void)state;
    char log[64] = "";
    script parts[] = {{'a', 1, log, 0}, {'b', 1, log, 0}, {'c', 1, log, 0}};
    pm_timer all[3];
    for (size_t i = 0; i < 3; i++)
        all[i] = (pm_timer){.run = play, .user = &parts[i], .products = 1};
    for (size_t round = 0; round < 6; round++)
        pm_timer_round((pm_timer *[]){all, all + 1, all + 2}, 3, round);
    assert_string_equal(log, "abcbcacabacbbaccba");
    all[0].leads_in = true;
    pm_timer_sample(all);
    assert_string_equal(log + 18, "aa");
    assert_int_equal(all[0].samples, 7);
}

static void reports_the_median(void **state) {
    (void)state;
    entrant only = {.timer = {.samples = 7, .wall = {9, 1, 80, 3, 2, 7, 4}}};
    assert_true(entrant_times(&only).median == 4);
    only.timer.samples = 4;
    assert_true(entrant_times(&only).median == 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cuts_products_and_then_samples_to_fit),
        cmocka_unit_test(shortens_the_sample_of_a_route_far_behind_but_not_the_peers),
        cmocka_unit_test(takes_turns_and_drops_the_hopeless_and_the_broken),
        cmocka_unit_test(six_rounds_take_three_timers_in_every_order),
        cmocka_unit_test(reports_the_median),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
