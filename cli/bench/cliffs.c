#include "cliffs.h"

#include "progress.h"
#include "report.h"
#include "sweep.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct findings {
    double tolerance;
    json_writer *json;
    size_t steps, cliffs, failures;
    ratio_summary losses;
} findings;

/* Its median is beyond the tolerance, and its whole interval above 1. */
static bool is_cliff(const findings *self, const sweep_step *step) {
    for (const rival *each = step->rivals; each < step->rivals + RIVALS; each++)
        if (each->loss.median > 1 + self->tolerance / 100 && each->loss.low > 1) return true;
    return false;
}

static void put_step(const findings *self, const bench_case *item, const sweep_step *step) {
    static const char *const keys[RIVALS] = {"larger", "two_calls"};
    json_writer *json = self->json;
    json_begin_object(json, NULL);
    case_put_shape(json, item, step->n);
    json_put_text(json, "route", step->route);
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

static void print_step(const findings *self, bench_case item, const sweep_step *step) {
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
    printf(" %s%s\n", step->route, is_cliff(self, step) ? "  CLIFF" : "");
}

static int compare_steps(const void *a, const void *b) {
    uint64_t left = ((const sweep_step *)a)->n, right = ((const sweep_step *)b)->n;
    return (left > right) - (left < right);
}

/* Of cases that share their weights. `steps` has room for one each. */
static void run_sweep(findings *self, const bench_settings *settings, const bench_case *cases,
                      size_t count, sweep_step *steps) {
    for (size_t i = 0; i < count; i++) steps[i] = (sweep_step){.n = cases[i].n};
    qsort(steps, count, sizeof *steps, compare_steps);
    size_t distinct = 1;
    for (size_t i = 1; i < count; i++)
        if (steps[i].n != steps[distinct - 1].n) steps[distinct++] = steps[i];
    bench_case largest = *cases;
    largest.n = steps[distinct - 1].n;
    pm_error error;
    pm_status status = sweep_run(settings, &largest, steps, distinct, &error);
    progress_clear();
    if (status != PM_OK) {
        self->failures++;
        case_report(PM_LOG_ERROR, &largest, NULL, error.message);
        return;
    }
    for (const sweep_step *step = steps; step < steps + distinct; step++) {
        self->steps++;
        self->cliffs += is_cliff(self, step);
        for (size_t kind = 0; kind < RIVALS; kind++)
            ratio_summary_add(&self->losses, step->rivals[kind].loss.median);
        if (self->json)
            put_step(self, cases, step);
        else
            print_step(self, *cases, step);
    }
    fflush(stdout);
}

static void begin(const findings *self, const bench_settings *settings) {
    if (self->json) {
        settings_begin_json(settings, self->json);
        json_put_number(self->json, "tolerance_percent", self->tolerance);
        json_begin_array(self->json, "steps");
        return;
    }
    settings_print(settings);
    printf("\n\n" CASE_SHAPE_HEADING " %10s %9s %-22s %9s %-22s route\n", "us", "larger n",
           "time over that", "two calls", "time over those");
}

static void conclude(const findings *self, size_t skipped) {
    json_writer *json = self->json;
    if (json) {
        json_end_array(json);
        json_put_count(json, "cliffs", self->cliffs);
        json_put_number(json, "greatest_speedup", ratio_summary_greatest(&self->losses));
        json_put_count(json, "failures", self->failures);
        json_put_count(json, "skipped_cases", skipped);
        json_end_object(json);
    } else if (self->losses.count) {
        printf("\n%zu of %zu n are cliffs of over %g%%. At worst, an n takes %.3f× the time of a "
               "larger n or of two calls.\n",
               self->cliffs, self->steps, self->tolerance, self->losses.greatest);
    }
}

static size_t count_sharing(const bench_case *first, size_t left) {
    size_t count = 1;
    while (count < left && cases_share_weights(first, first + count)) count++;
    return count;
}

int cliffs_run(bench_settings *settings, const case_list *list, double tolerance,
               json_writer *json) {
    findings found = {.tolerance = tolerance, .json = json};
    sweep_step *steps = calloc(list->count, sizeof *steps);
    if (!steps) return FAIL("out of memory");
    begin(&found, settings);
    size_t left = list->count;
    for (size_t count; left; left -= count) {
        const bench_case *first = list->cases + list->count - left;
        count = count_sharing(first, left);
        if (!settings_share_time(settings, count, left)) break;
        run_sweep(&found, settings, first, count, steps);
    }
    free(steps);
    conclude(&found, left);
    return found.failures ? STATUS_FAILED : STATUS_OK;
}
