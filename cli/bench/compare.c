/* --compare: times two ways to compute each case in pairs, beside a control. */
#include "base/report.h"
#include "modes.h"
#include "ratio.h"

#include <string.h>

/* The control is a second recording of A. */
enum { A, B, CONTROL, RUNNERS };

static const char *const SIDE_KEYS[] = {"a", "b"};

/* It must not move once it is open, as a context of its own logs through `shared`. */
typedef struct side {
    const char *spelling;
    list_item device_name, route; /* empty if not given */
    way how;
    shared_options shared;
    pm_context *context;
    pm_device_info device;
} side;

typedef struct pairing {
    session *on;
    side sides[2];
    arena fields[2]; /* with one device, the second stays unused */
    size_t field_count;
    entrant runners[RUNNERS];
} pairing;

static int read_item(side *self, const list_item *item) {
    const char *text = item->text, *chunk = strncmp(text, "chunk=", 6) ? NULL : text + 6;
    for (pm_precision each = PM_PRECISION_F32; each <= PM_PRECISION_INT8; each++) {
        if (strcmp(text, precision_name(each)) != 0) continue;
        self->how.precision = each;
        return STATUS_OK;
    }
    if (!strcmp(text, "untuned"))
        self->how.flags |= PM_PRODUCT_UNTUNED;
    else if (!strcmp(text, "batch-invariant"))
        self->how.flags |= PM_PRODUCT_BATCH_INVARIANT;
    else if (list_matches("auto,cpu,metal,vulkan,vulkan:*,cuda,cuda:*", text))
        self->device_name = *item;
    else if (chunk && (!parse_size(chunk, &self->how.chunk) || !self->how.chunk))
        return FAIL_USAGE("bench", "chunk= takes a whole number above 0, not '%s'", chunk);
    else if (!chunk && strcmp(text, "default") != 0)
        self->route = *item;
    return STATUS_OK;
}

/* What its spelling does not say is as in the session. */
static int open_side(side *self, const char *spelling, const shared_options *shared,
                     const session *on) {
    *self = (side){.spelling = spelling,
                   .how = entrant_make(on).how,
                   .shared = *shared,
                   .context = on->context,
                   .device = on->device};
    for (list_item item; list_next(&spelling, &item);) TRY(read_item(self, &item));
    self->shared.device = self->device_name.text;
    if (*self->shared.device && strcmp(self->shared.device, on->device.id) != 0)
        TRY(shared_open_context(&self->shared, &self->context, &self->device));
    if (!*self->route.text) return STATUS_OK;
    self->how.route = self->route.text;
    for (size_t i = 0; i < pm_route_count(self->context); i++)
        if (!strcmp(route_at(self->context, i).name, self->route.text)) return STATUS_OK;
    return FAIL_USAGE(
        "bench",
        "'%s' is neither a route of %s ('packmul explain' lists them), a precision, a "
        "device, default, untuned, batch-invariant nor chunk=N",
        self->route.text, self->device.id);
}

static arena *field_of(pairing *self, size_t runner) {
    return &self->fields[runner == B ? self->field_count - 1 : 0];
}

static pm_status require_passed(const pairing *self, pm_error *error) {
    for (size_t i = 0; i < RUNNERS; i++) {
        const char *fault = entrant_fault(&self->runners[i]);
        if (fault)
            return REFUSE(error, PM_ERROR_DRIVER, "%s: %s", self->sides[i == B].spelling, fault);
    }
    return PM_OK;
}

static pm_status measure(pairing *self, pm_error *error) {
    double round = 0, seconds = session_row_seconds(self->on, 1);
    pm_timer *timers[RUNNERS];
    for (size_t i = 0; i < RUNNERS; i++) {
        timers[i] = &self->runners[i].timer;
        self->runners[i].how = self->sides[i == B].how;
        arena_record(field_of(self, i), &self->runners[i]);
        arena_verify(field_of(self, i), &self->runners[i]);
        round += entrant_pace(&self->runners[i]);
    }
    PASS_ON(require_passed(self, error));
    /* All get the same number of products, so that a submission's own cost weighs alike on each. */
    uint64_t products = pairs_products(seconds, round);
    for (size_t i = 0; i < RUNNERS; i++) {
        PASS_ON(arena_grow(field_of(self, i), products, error));
        timers[i]->products = products;
        timers[i]->leads_in = self->field_count > 1;
        arena_record(field_of(self, i), &self->runners[i]);
    }
    pm_timer_warm_up(timers, RUNNERS, session_warmup(self->on));
    pairs_measure(timers, RUNNERS, seconds, round);
    return require_passed(self, error);
}

static pm_status run_case(pairing *self, pm_error *error) {
    size_t opened = 0;
    pm_status status = PM_OK;
    for (size_t i = 0; i < RUNNERS; i++) self->runners[i] = entrant_make(self->on);
    for (; opened < self->field_count && status == PM_OK; opened++)
        status = arena_open(&self->fields[opened], self->on, self->sides[opened].context,
                            self->on->item, error);
    if (status == PM_OK) status = measure(self, error);
    for (size_t i = 0; i < RUNNERS; i++) pm_recording_release(self->runners[i].timer.recording);
    while (opened > 0) arena_close(&self->fields[--opened]);
    return status;
}

static void begin(const side sides[2], json_writer *json) {
    if (json) {
        json_begin_object(json, NULL);
        json_put_text(json, "version", pm_version());
    }
    for (size_t i = 0; i < 2; i++) {
        if (json) {
            json_begin_object(json, SIDE_KEYS[i]);
            json_put_text(json, "name", sides[i].spelling);
            json_put_device(json, "device", &sides[i].device);
            json_put_text(json, "precision", precision_name(sides[i].how.precision));
            json_end_object(json);
            continue;
        }
        printf("%c: ", (int)('A' + i));
        print_escaped(stdout, sides[i].spelling);
        printf(", on %s (", sides[i].device.id);
        print_escaped(stdout, sides[i].device.name);
        printf("), precision %s\n", precision_name(sides[i].how.precision));
    }
    if (json)
        json_begin_array(json, "comparisons");
    else
        printf("\n" CASE_SHAPE_HEADING " %10s %10s %5s  %-22s %-22s\n", "A us", "B us", "pairs",
               "A/B (95% interval)", "A/A control");
}

/* Returns A's time over B's. */
static double report_case(const entrant runners[RUNNERS], const bench_case *item,
                          json_writer *json) {
    static const char *const verdicts[] = {"same", "faster", "slower"};
    ratio speedup = ratio_between(&runners[A].timer, &runners[B].timer);
    ratio control = ratio_between(&runners[A].timer, &runners[CONTROL].timer);
    ratio_verdict outcome = ratio_judge(speedup, control);
    if (json) {
        json_begin_object(json, NULL);
        case_put_shape(json, item, item->n);
        for (size_t i = A; i <= B; i++) {
            json_begin_object(json, SIDE_KEYS[i]);
            json_put_text(json, "route", runners[i].route.name);
            json_put_number(json, "microseconds", entrant_times(&runners[i]).median * 1e6);
            json_end_object(json);
        }
        json_put_count(json, "pairs", runners[A].timer.samples);
        ratio_put(json, "speedup", speedup);
        ratio_put(json, "control", control);
        json_put_text(json, "verdict", verdicts[outcome]);
        json_end_object(json);
        return speedup.median;
    }
    case_print_shape(item);
    for (size_t i = A; i <= B; i++) print_number(10, entrant_times(&runners[i]).median * 1e6);
    printf(" %5zu ", runners[A].timer.samples);
    ratio_print(speedup);
    ratio_print(control);
    if (outcome == RATIO_SAME)
        puts(" no difference");
    else
        printf(" %c is %.2f× faster\n", outcome == RATIO_ABOVE ? 'B' : 'A',
               fmax(speedup.median, 1 / speedup.median));
    return speedup.median;
}

static int compare_cases(pairing *self) {
    session *on = self->on;
    ratio_summary speedups = NO_RATIOS;
    self->field_count = self->sides[A].context == self->sides[B].context ? 1 : 2;
    begin(self->sides, on->json);
    while (session_next(on))
        if (session_passed(on, run_case(self, &on->error)))
            ratio_summary_add(&speedups, report_case(self->runners, on->item, on->json));
    if (on->json) {
        json_end_array(on->json);
        json_put_number(on->json, "mean_speedup", speedups.mean);
        json_put_number(on->json, "least_speedup", speedups.least);
        json_put_number(on->json, "greatest_speedup", speedups.greatest);
    } else if (speedups.count > 1) {
        printf("\nB takes %.2f× A's time in the geometric mean of %zu cases, and from %.2f× to "
               "%.2f×.\n",
               1 / speedups.mean, speedups.count, 1 / speedups.greatest, 1 / speedups.least);
    }
    return session_end_report(on);
}

int compare_run(session *on, const shared_options *shared, const char *const spellings[2]) {
    pairing self = {.on = on};
    int status = open_side(&self.sides[A], spellings[A], shared, on);
    if (status == STATUS_OK) status = open_side(&self.sides[B], spellings[B], shared, on);
    if (status == STATUS_OK) status = compare_cases(&self);
    for (size_t i = A; i <= B; i++)
        if (self.sides[i].context != on->context) pm_context_release(self.sides[i].context);
    return status;
}
