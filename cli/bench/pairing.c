#include "pairing.h"

#include "problem/basics.h"
#include "progress.h"

#include <math.h>

enum { A, B, CONTROL, RUNNERS };

typedef struct pairing {
    const side *sides;
    arena fields[2];
    size_t field_count;
    entrant runners[RUNNERS];
} pairing;

static arena *field_of(pairing *self, size_t runner) {
    return &self->fields[runner == B ? self->field_count - 1 : 0];
}

static pm_status require_passed(const pairing *self, pm_error *error) {
    for (size_t i = 0; i < RUNNERS; i++) {
        const verdict *outcome = &self->runners[i].outcome;
        if (!verdict_passed(outcome))
            return REFUSE(error, PM_ERROR_DRIVER, "%s: %s", self->sides[i == B].spelling,
                          outcome->fault);
    }
    return PM_OK;
}

static pm_status record_all(pairing *self, pm_error *error) {
    for (size_t i = 0; i < RUNNERS; i++)
        PASS_ON(side_record(&self->sides[i == B], field_of(self, i), &self->runners[i], error));
    return PM_OK;
}

uint64_t pairing_products(double seconds, double round) {
    return (uint64_t)fmax(1, fmin(seconds / MOST_PAIRS / round, METHOD_PRODUCTS));
}

size_t pairing_rounds(double seconds, double round) {
    return (size_t)fmax(LEAST_PAIRS, fmin(seconds / round, MOST_PAIRS)) / LEAST_PAIRS * LEAST_PAIRS;
}

/* Six rounds take the three in every order. */
size_t pairing_turn(size_t round, size_t turn) {
    return (round + (round / RUNNERS % 2 ? RUNNERS - turn : turn)) % RUNNERS;
}

/* All get the same number of products, so that a submission's own cost weighs alike on each. */
static pm_status prepare(pairing *self, size_t *pairs, pm_error *error) {
    double round = 0, seconds = settings_row_seconds(&self->sides->settings, 1), wall, device;
    for (size_t i = 0; i < RUNNERS; i++)
        self->runners[i] = (entrant){.run = arena_submit, .products = 1};
    PASS_ON(record_all(self, error));
    for (size_t i = 0; i < RUNNERS; i++) {
        arena_verify(field_of(self, i), &self->runners[i]);
        if (timing_run(&self->runners[i], &wall, &device)) round += device > 0 ? device : wall;
    }
    PASS_ON(require_passed(self, error));
    uint64_t products = pairing_products(seconds, round);
    *pairs = pairing_rounds(seconds, round);
    for (size_t i = 0; i < RUNNERS; i++) self->runners[i].products = products;
    for (arena *field = self->fields; field < self->fields + self->field_count; field++)
        PASS_ON(arena_grow(field, smaller(products, field->usage.wanted_copies), error));
    return record_all(self, error);
}

/* With two devices, each turn starts untimed. */
static void run_round(pairing *self, size_t round, double seconds[RUNNERS]) {
    for (size_t turn = 0; turn < RUNNERS; turn++) {
        size_t i = pairing_turn(round, turn);
        double device;
        for (size_t run = 0; run < self->field_count; run++)
            timing_run(&self->runners[i], &seconds[i], &device);
    }
}

static pm_status measure(pairing *self, pairing_result *result, pm_error *error) {
    PASS_ON(prepare(self, &result->pairs, error));
    double seconds[RUNNERS] = {0}, end = seconds_now() + settings_warmup(&self->sides->settings);
    do run_round(self, 0, seconds);
    while (seconds_now() < end);
    double times[2][MOST_PAIRS], speedups[MOST_PAIRS], controls[MOST_PAIRS];
    for (size_t round = 0; round < result->pairs; round++) {
        run_round(self, round, seconds);
        PASS_ON(require_passed(self, error));
        times[A][round] = seconds[A];
        times[B][round] = seconds[B];
        speedups[round] = seconds[A] / seconds[B];
        controls[round] = seconds[A] / seconds[CONTROL];
    }
    for (size_t i = A; i <= B; i++) {
        result->routes[i] = self->runners[i].route.name;
        result->seconds[i] = sorted_median(times[i], result->pairs);
    }
    result->speedup = ratio_of(speedups, result->pairs);
    result->control = ratio_of(controls, result->pairs);
    return PM_OK;
}

pm_status pairing_run(const side sides[2], const bench_case *item, stock stocks[2],
                      pairing_result *result, pm_error *error) {
    pairing self = {.sides = sides,
                    .field_count = sides[A].settings.context == sides[B].settings.context ? 1 : 2};
    pm_status status = PM_OK;
    for (size_t i = 0; i < self.field_count && status == PM_OK; i++) {
        status = arena_open(&self.fields[i], &sides[i].settings, item, &stocks[i], error);
        if (status == PM_OK) status = arena_expect(&self.fields[i], error);
    }
    if (status == PM_OK) status = measure(&self, result, error);
    for (size_t i = 0; i < RUNNERS; i++) pm_recording_release(self.runners[i].state);
    for (size_t i = 0; i < self.field_count; i++) arena_close(&self.fields[i]);
    return status;
}
