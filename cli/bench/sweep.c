#include "sweep.h"

#include "pairing.h"
#include "problem/basics.h"
#include "problem/workers.h"
#include "progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { SELF = RIVALS, RUNNERS };

typedef struct sweep {
    arena field;
    sweep_step *steps;
    entrant *runners; /* one for each step */
    size_t count;
    uint64_t products; /* in every sample */
    double row_seconds;
} sweep;

static void pick_rivals(sweep_step *steps, size_t count, sweep_step *step) {
    double least[RIVALS] = {INFINITY, INFINITY};
    for (size_t kind = 0; kind < RIVALS; kind++) step->rivals[kind] = (rival){.loss.median = NAN};
    for (const sweep_step *other = step + 1; other < steps + count; other++) {
        if (!(other->seconds < least[RIVAL_LARGER])) continue;
        least[RIVAL_LARGER] = other->seconds;
        step->rivals[RIVAL_LARGER].tokens = other->n;
    }
    for (const sweep_step *first = steps; first < step; first++) {
        for (const sweep_step *second = steps; second <= first; second++) {
            double both = first->seconds + second->seconds;
            if (first->n + second->n != step->n || !(both < least[RIVAL_TWO_CALLS])) continue;
            least[RIVAL_TWO_CALLS] = both;
            step->rivals[RIVAL_TWO_CALLS].tokens = first->n;
        }
    }
}

/* The first `tokens` rows, or all for 0, in calls of `chunk`. */
static void record(const sweep *self, entrant *runner, uint64_t tokens, uint64_t chunk) {
    pm_error error;
    const side way = {.settings = *self->field.settings, .chunk = chunk, .tokens = tokens};
    runner->run = arena_submit;
    runner->products = self->products;
    if (side_record(&way, &self->field, runner, &error) != PM_OK)
        runner->outcome = verdict_of_error(&error);
}

static void record_all_rows(void *argument, size_t index) {
    const sweep *self = argument;
    record(self, &self->runners[index], 0, self->steps[index].n);
}

static void record_own_rows(void *argument, size_t index) {
    const sweep *self = argument;
    record(self, &self->runners[index], self->steps[index].n, self->steps[index].n);
}

static pm_status require_passed(const entrant *runner, uint64_t n, pm_error *error) {
    if (verdict_passed(&runner->outcome)) return PM_OK;
    return REFUSE(error, PM_ERROR_DRIVER, "at n=%" PRIu64 ": %s", n, runner->outcome.fault);
}

/* Calls of each n cover all the rows, so one reference serves them all. */
static pm_status prepare(sweep *self, pm_error *error) {
    size_t last = self->count - 1;
    PASS_ON(arena_expect(&self->field, error));
    self->products = 1;
    workers_run(self->count, record_all_rows, self);
    for (size_t i = 0; i < self->count; i++) {
        if (verdict_passed(&self->runners[i].outcome))
            arena_verify(&self->field, &self->runners[i]);
        PASS_ON(require_passed(&self->runners[i], self->steps[i].n, error));
        self->steps[i].route = self->runners[i].route.name;
    }
    double wall = 1, device = 0;
    timing_run(&self->runners[last], &wall, &device);
    self->products = pairing_products(self->row_seconds, RUNNERS * (device > 0 ? device : wall));
    PASS_ON(
        arena_grow(&self->field, smaller(self->products, self->field.usage.wanted_copies), error));
    workers_run(self->count, record_own_rows, self);
    return PM_OK;
}

/* All n take turns, so that a drift of the machine's speed weighs alike on each. */
static pm_status survey(sweep *self, pm_error *error) {
    double wall, device, end = seconds_now() + settings_warmup(self->field.settings);
    while (seconds_now() < end && timing_run(self->runners, &wall, &device)) continue;
    end = seconds_now() + self->row_seconds * (double)self->count / 4;
    for (size_t round = 0; round < METHOD_SAMPLES && (round < 3 || seconds_now() < end); round++) {
        for (size_t i = 0; i < self->count; i++) {
            entrant *runner = &self->runners[i];
            timing_run(runner, &runner->wall[round], &device);
            PASS_ON(require_passed(runner, self->steps[i].n, error));
            runner->samples = round + 1;
        }
    }
    for (size_t i = 0; i < self->count; i++)
        self->steps[i].seconds = entrant_seconds(&self->runners[i]);
    return PM_OK;
}

/* On fresh samples, as the survey's own would favour whichever rival was lucky in it. */
static void challenge(const sweep *self, sweep_step *step, entrant *runners[RUNNERS]) {
    size_t rounds =
        pairing_rounds(self->row_seconds, RUNNERS * step->seconds * (double)self->products);
    double losses[RIVALS][MOST_PAIRS], device;
    for (size_t round = 0; round < rounds; round++) {
        double seconds[RUNNERS] = {NAN, NAN, NAN};
        for (size_t turn = 0; turn < RUNNERS; turn++) {
            size_t i = pairing_turn(round, turn);
            if (runners[i]) timing_run(runners[i], &seconds[i], &device);
        }
        for (size_t kind = 0; kind < RIVALS; kind++)
            losses[kind][round] = seconds[SELF] / seconds[kind];
    }
    for (size_t kind = 0; kind < RIVALS; kind++)
        if (runners[kind]) step->rivals[kind].loss = ratio_of(losses[kind], rounds);
}

static pm_status judge_step(sweep *self, size_t index, pm_error *error) {
    sweep_step *step = &self->steps[index];
    pick_rivals(self->steps, self->count, step);
    entrant two_calls = {0}, *runners[RUNNERS] = {[SELF] = &self->runners[index]};
    for (size_t i = index; i < self->count; i++)
        if (self->steps[i].n == step->rivals[RIVAL_LARGER].tokens)
            runners[RIVAL_LARGER] = &self->runners[i];
    if (step->rivals[RIVAL_TWO_CALLS].tokens) {
        record(self, &two_calls, step->n, step->rivals[RIVAL_TWO_CALLS].tokens);
        runners[RIVAL_TWO_CALLS] = &two_calls;
    }
    challenge(self, step, runners);
    pm_recording_release(two_calls.state);
    for (size_t i = 0; i < RUNNERS; i++)
        if (runners[i]) PASS_ON(require_passed(runners[i], step->n, error));
    return PM_OK;
}

static pm_status measure(sweep *self, pm_error *error) {
    PASS_ON(prepare(self, error));
    PASS_ON(survey(self, error));
    for (size_t i = 0; i < self->count; i++) {
        progress_show("rivals", i, self->count);
        PASS_ON(judge_step(self, i, error));
    }
    return PM_OK;
}

pm_status sweep_run(const bench_settings *settings, const bench_case *item, sweep_step *steps,
                    size_t count, pm_error *error) {
    stock weights = {0};
    sweep self = {.steps = steps,
                  .runners = calloc(count, sizeof *self.runners),
                  .count = count,
                  .row_seconds = settings_row_seconds(settings, count)};
    if (!self.runners) return OUT_OF_MEMORY(error);
    pm_status status = arena_open(&self.field, settings, item, &weights, error);
    if (status == PM_OK) status = measure(&self, error);
    for (size_t i = 0; i < count; i++) pm_recording_release(self.runners[i].state);
    free(self.runners);
    arena_close(&self.field);
    stock_release(&weights, settings);
    return status;
}
