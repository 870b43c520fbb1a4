/* --cliffs: times one weight at many n, and sets each n against a larger n and against two calls
 * that cover its rows. */
#include "base/report.h"
#include "base/workers.h"
#include "modes.h"
#include "ratio.h"

#include <inttypes.h>
#include <stdlib.h>

enum { RIVAL_LARGER, RIVAL_TWO_CALLS, RIVALS };

typedef struct rival {
    uint64_t tokens; /* the larger n, or those of the first of two calls; 0: there is none */
    ratio loss;      /* the step's own time over the rival's */
} rival;

typedef struct sweep_step {
    uint64_t n;
    entrant runner;
    double seconds;
    rival rivals[RIVALS];
} sweep_step;

typedef struct sweep {
    session *on;
    double tolerance;
    arena field;
    sweep_step *steps; /* of the weight at hand, by rising n */
    size_t count;
    size_t steps_done, cliffs;
    ratio_summary losses;
} sweep;

static void record_step(void *argument, size_t index) {
    sweep *self = argument;
    arena_record(&self->field, &self->steps[index].runner);
}

static pm_status require_passed(const sweep *self, pm_error *error) {
    for (const sweep_step *step = self->steps; step < self->steps + self->count; step++) {
        const char *fault = entrant_fault(&step->runner);
        if (fault) return REFUSE(error, PM_ERROR_DRIVER, "at n=%" PRIu64 ": %s", step->n, fault);
    }
    return PM_OK;
}

/* While they are verified, the calls of each n cover all the rows, so one reference serves them
 * all. */
static pm_status prepare(sweep *self, double row_seconds, pm_error *error) {
    workers_run(self->count, record_step, self);
    for (size_t i = 0; i < self->count; i++) arena_verify(&self->field, &self->steps[i].runner);
    PASS_ON(require_passed(self, error));
    double slowest = entrant_pace(&self->steps[self->count - 1].runner);
    uint64_t products = pairs_products(row_seconds, (1 + RIVALS) * slowest);
    PASS_ON(arena_grow(&self->field, products, error));
    for (sweep_step *step = self->steps; step < self->steps + self->count; step++) {
        step->runner.how.tokens = step->n;
        step->runner.timer.products = products;
        step->runner.timer.samples = 0;
    }
    workers_run(self->count, record_step, self);
    return PM_OK;
}

/* All n take turns, so that a drift of the machine's speed weighs alike on each. */
static pm_status survey(sweep *self, double row_seconds, pm_error *error) {
    pm_timer_warm_up(&(pm_timer *){&self->steps->runner.timer}, 1, session_warmup(self->on));
    double end = seconds_now() + row_seconds * (double)self->count / 4;
    for (size_t round = 0; round < METHOD_SAMPLES && (round < 3 || seconds_now() < end); round++)
        for (size_t i = 0; i < self->count; i++) pm_timer_sample(&self->steps[i].runner.timer);
    for (size_t i = 0; i < self->count; i++)
        self->steps[i].seconds = entrant_times(&self->steps[i].runner).median;
    return require_passed(self, error);
}

/* The fastest larger n, or NULL. */
static sweep_step *fastest_larger(const sweep *self, sweep_step *step) {
    sweep_step *best = NULL;
    for (sweep_step *other = step + 1; other < self->steps + self->count; other++)
        if (!best || other->seconds < best->seconds) best = other;
    return best;
}

/* The tokens of the first of the fastest two calls that add up to the step, or 0. */
static uint64_t fastest_split(const sweep *self, const sweep_step *step) {
    double least = INFINITY;
    uint64_t tokens = 0;
    for (const sweep_step *first = self->steps; first < step; first++) {
        for (const sweep_step *second = self->steps; second <= first; second++) {
            if (first->n + second->n != step->n || first->seconds + second->seconds >= least)
                continue;
            least = first->seconds + second->seconds;
            tokens = first->n;
        }
    }
    return tokens;
}

/* On fresh samples, as the survey's own would favour whichever rival was lucky in it. */
static pm_status challenge(sweep *self, sweep_step *step, double row_seconds, pm_error *error) {
    sweep_step *above = fastest_larger(self, step);
    entrant two_calls = entrant_make(self->on);
    pm_timer *own = &step->runner.timer, *timers[1 + RIVALS] = {own};
    size_t count = 1;
    two_calls.how.chunk = fastest_split(self, step);
    two_calls.how.tokens = step->n;
    two_calls.timer.products = own->products;
    if (above) timers[count++] = &above->runner.timer;
    if (two_calls.how.chunk) {
        arena_record(&self->field, &two_calls);
        timers[count++] = &two_calls.timer;
    }
    pairs_measure(timers, count, row_seconds, (1 + RIVALS) * step->seconds * (double)own->products);
    pm_recording_release(two_calls.timer.recording);
    PASS_ON(require_passed(self, error));
    PASS_ON(pm_timer_status(timers, count, error));
    for (size_t kind = 0; kind < RIVALS; kind++) step->rivals[kind] = (rival){.loss.median = NAN};
    if (above) step->rivals[RIVAL_LARGER] = (rival){above->n, ratio_between(own, timers[1])};
    if (two_calls.how.chunk)
        step->rivals[RIVAL_TWO_CALLS] =
            (rival){two_calls.how.chunk, ratio_between(own, &two_calls.timer)};
    return PM_OK;
}

/* Makes a step for each n of the cases at hand. */
static void list_steps(sweep *self) {
    const session *on = self->on;
    for (uint64_t last = self->count = 0;; self->count++) {
        uint64_t next = UINT64_MAX;
        for (size_t i = 0; i < on->taken; i++)
            if (on->item[i].n > last) next = smaller(next, on->item[i].n);
        if (next == UINT64_MAX) return;
        self->steps[self->count] = (sweep_step){.n = next, .runner = entrant_make(on)};
        self->steps[self->count].runner.how.chunk = last = next;
    }
}

static pm_status run_sweep(sweep *self, pm_error *error) {
    list_steps(self);
    bench_case largest = *self->on->item;
    largest.n = self->steps[self->count - 1].n;
    double row_seconds = session_row_seconds(self->on, self->count);
    pm_status status = arena_open(&self->field, self->on, self->on->context, &largest, error);
    if (status == PM_OK) status = prepare(self, row_seconds, error);
    if (status == PM_OK) status = survey(self, row_seconds, error);
    for (size_t i = 0; i < self->count && status == PM_OK; i++) {
        progress_show("rivals", i, self->count);
        status = challenge(self, &self->steps[i], row_seconds, error);
    }
    for (size_t i = 0; i < self->count; i++)
        pm_recording_release(self->steps[i].runner.timer.recording);
    arena_close(&self->field);
    return status;
}

/* Its median is beyond the tolerance, and its whole interval above 1. */
static bool is_cliff(const sweep *self, const sweep_step *step) {
    for (const rival *each = step->rivals; each < step->rivals + RIVALS; each++)
        if (each->loss.median > 1 + self->tolerance / 100 && each->loss.low > 1) return true;
    return false;
}

static void put_step(const sweep *self, const bench_case *item, const sweep_step *step) {
    static const char *const keys[RIVALS] = {"larger", "two_calls"};
    json_writer *json = self->on->json;
    json_begin_object(json, NULL);
    case_put_shape(json, item, step->n);
    json_put_text(json, "route", step->runner.route.name);
    json_put_number(json, "microseconds", step->seconds * 1e6);
    for (size_t kind = 0; kind < RIVALS; kind++) {
        if (!step->rivals[kind].tokens) {
            json_put_null(json, keys[kind]);
            continue;
        }
        json_begin_object(json, keys[kind]);
        json_put_count(json, "n", step->rivals[kind].tokens);
        ratio_put(json, "speedup", step->rivals[kind].loss);
        json_end_object(json);
    }
    json_put_bool(json, "cliff", is_cliff(self, step));
    json_end_object(json);
}

static void print_step(const sweep *self, bench_case item, const sweep_step *step) {
    item.n = step->n;
    case_print_shape(&item);
    print_number(10, step->seconds * 1e6);
    for (size_t kind = 0; kind < RIVALS; kind++) {
        uint64_t tokens = step->rivals[kind].tokens;
        char name[48] = "-";
        if (tokens)
            snprintf(name, sizeof name, kind == RIVAL_LARGER ? "%" PRIu64 : "%" PRIu64 "+%" PRIu64,
                     tokens, step->n - tokens);
        printf(" %9s", name);
        ratio_print(step->rivals[kind].loss);
    }
    printf(" %s%s\n", step->runner.route.name, is_cliff(self, step) ? "  CLIFF" : "");
}

static void report_steps(sweep *self) {
    for (const sweep_step *step = self->steps; step < self->steps + self->count; step++) {
        self->steps_done++;
        self->cliffs += is_cliff(self, step);
        for (size_t kind = 0; kind < RIVALS; kind++)
            ratio_summary_add(&self->losses, step->rivals[kind].loss.median);
        if (self->on->json)
            put_step(self, self->on->item, step);
        else
            print_step(self, *self->on->item, step);
    }
}

int cliffs_run(session *on, double tolerance) {
    sweep self = {.on = on,
                  .tolerance = tolerance,
                  .steps = calloc(on->list.count, sizeof *self.steps),
                  .losses = NO_RATIOS};
    if (!self.steps) return FAIL("out of memory");
    session_begin_report(on);
    if (on->json) {
        json_put_number(on->json, "tolerance_percent", tolerance);
        json_begin_array(on->json, "steps");
    } else {
        printf("\n\n" CASE_SHAPE_HEADING " %10s %9s %-22s %9s %-22s route\n", "us", "larger n",
               "time over that", "two calls", "time over those");
    }
    on->groups = true;
    while (session_next(on))
        if (session_passed(on, run_sweep(&self, &on->error))) report_steps(&self);
    free(self.steps);
    if (on->json) {
        json_end_array(on->json);
        json_put_count(on->json, "cliffs", self.cliffs);
        json_put_number(on->json, "greatest_speedup", self.losses.greatest);
    } else if (self.losses.count) {
        printf("\n%zu of %zu n are cliffs of over %g%%. At worst, an n takes %.3f× the time of a "
               "larger n or of two calls.\n",
               self.cliffs, self.steps_done, tolerance, self.losses.greatest);
    }
    return session_end_report(on);
}
