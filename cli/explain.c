#include "base/report.h"
#include "bench/cases.h"
#include "bench/contest.h"
#include "commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double USUAL_SECONDS = 0.5;

/* In the order of pm_basis. */
static const struct {
    const char *name, *words;
} BASES[] = {
    {"estimate", "it has the least estimate"},
    {"plan", "tuning found it for n = "},
    {"invariant", "it has the least estimate in the weight's batch-invariant order of summation"},
    {"forced", "it was forced"},
};

typedef struct explain_options {
    shared_options shared;
    case_options cases;
    const char *route;
    double seconds;
    bool estimates_only;
} explain_options;

typedef struct candidate {
    pm_route_info route;
    size_t index;
    const entrant *measured; /* or NULL */
} candidate;

typedef struct explanation {
    pm_route_choice choice;
    const char *chosen;
    candidate *candidates;
    size_t count;
    standings timed;
} explanation;

static pm_status ask_planner(const explain_options *options, const arena *field, explanation *self,
                             pm_error *error) {
    const pm_context *context = field->context;
    way how = entrant_make(field->on).how;
    how.route = options->route;
    pm_product product = arena_product(field, &how, 0);
    PASS_ON(pm_route_explain(context, &product, &self->choice, error));
    self->candidates = calloc(pm_route_count(context), sizeof *self->candidates);
    if (!self->candidates) return OUT_OF_MEMORY(error);
    for (; self->count < pm_route_count(context); self->count++) {
        candidate *each = &self->candidates[self->count];
        *each = (candidate){.route = PM_INIT(pm_route_info), .index = self->count};
        PASS_ON(pm_route_describe(context, self->count, &product, &each->route, error));
    }
    self->chosen = self->candidates[self->choice.index].route.name;
    return PM_OK;
}

static double seconds_of(const candidate *self) {
    return self->measured ? entrant_times(self->measured).median : NAN;
}

static const char *fault_of(const candidate *self) {
    return self->measured ? entrant_fault(self->measured) : NULL;
}

static double estimate_of(const candidate *self) {
    return self->route.declined ? NAN : self->route.estimated_seconds;
}

static int least_estimate_first(const void *a, const void *b) {
    const candidate *left = a, *right = b;
    double x = fmin(estimate_of(left), INFINITY), y = fmin(estimate_of(right), INFINITY);
    return x != y ? (x > y) - (x < y) : (left->index > right->index) - (left->index < right->index);
}

static pm_status explain_case(const explain_options *options, session *on, explanation *self,
                              pm_error *error) {
    arena field;
    pm_status status = arena_open(&field, on, on->context, on->item, error);
    if (status == PM_OK) status = ask_planner(options, &field, self, error);
    arena_close(&field);
    PASS_ON(status);
    if (!options->estimates_only) PASS_ON(contest_run(on, on->item, &self->timed, error));
    for (candidate *each = self->candidates; each < self->candidates + self->count; each++)
        for (size_t i = 0; i < self->timed.routes; i++)
            if (each->route.name == self->timed.entrants[i].route.name)
                each->measured = &self->timed.entrants[i];
    qsort(self->candidates, self->count, sizeof *self->candidates, least_estimate_first);
    return PM_OK;
}

static void put_explanation(json_writer *json, const bench_case *item, const explanation *self) {
    json_begin_object(json, NULL);
    case_put_shape(json, item, item->n);
    json_put_text(json, "route", self->chosen);
    json_put_text(json, "basis", BASES[self->choice.basis].name);
    json_put_count(json, "jobs", self->choice.jobs);
    json_begin_array(json, "candidates");
    for (const candidate *each = self->candidates; each < self->candidates + self->count; each++) {
        json_begin_object(json, NULL);
        json_put_text(json, "route", each->route.name);
        json_put_text(json, "family", each->route.family);
        json_put_text(json, "precision", precision_name(each->route.precision));
        json_put_text(json, "declined", each->route.declined);
        json_put_bool(json, "miscomputes", each->route.miscomputes);
        json_put_number(json, "estimated_microseconds", estimate_of(each) * 1e6);
        json_put_number(json, "microseconds", seconds_of(each) * 1e6);
        json_put_text(json, "failure", fault_of(each));
        json_put_count(json, "scratch_bytes", each->route.scratch_bytes);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
}

static void print_candidate(const candidate *each, bool chosen, int width) {
    printf("%c %-*s %-9s", chosen ? '*' : ' ', width, each->route.name,
           precision_name(each->route.precision));
    print_number(11, estimate_of(each) * 1e6);
    print_number(11, seconds_of(each) * 1e6);
    printf(" %10s", each->route.scratch_bytes ? format_bytes(each->route.scratch_bytes).text : "-");
    if (each->route.declined) printf("  declines: %s", each->route.declined);
    if (each->route.miscomputes) printf("  (its family failed the self-check)");
    if (fault_of(each)) printf("  FAILED: %s", fault_of(each));
    putchar('\n');
}

static void print_explanation(const bench_case *item, const explanation *self) {
    const pm_route_choice *choice = &self->choice;
    int width = 0;
    for (size_t i = 0; i < self->count; i++)
        width = (int)larger((uint64_t)width, strlen(self->candidates[i].route.name));
    printf("\n%s m=%" PRIu64 " n=%" PRIu64 " k=%" PRIu64 " batch=%s\nThe choice is %s: %s%s.",
           item->format.name, item->m, item->n, item->k, case_batch(item).text, self->chosen,
           BASES[choice->basis].words,
           choice->basis == PM_BASIS_PLAN ? format_interval(choice->first_n, choice->last_n).text
                                          : "");
    if (choice->jobs > 1) printf(" It runs as %" PRIu64 " jobs.", choice->jobs);
    printf("\n\n  %-*s %-9s %11s %11s %10s\n", width, "route", "precision", "estimate us",
           "measured us", "scratch");
    for (size_t i = 0; i < self->count; i++)
        print_candidate(&self->candidates[i], self->candidates[i].index == choice->index, width);
}

static int explain_cases(const explain_options *options, session *on) {
    json_writer *json = on->json;
    if (!case_options_given(&options->cases))
        return FAIL_USAGE("explain", "name a product: MODEL, --cases, or --type, -m and -k");
    TRY(case_options_list(&options->cases, false, &on->list));
    on->routes = "*";
    session_set_times(on, options->seconds, 0, 0);
    print_heading(json, &on->device, precision_name(on->precision));
    if (json)
        json_begin_array(json, "products");
    else
        putchar('\n');
    while (session_next(on)) {
        explanation found = {.choice = PM_INIT(pm_route_choice)};
        bool explained = session_passed(on, explain_case(options, on, &found, &on->error));
        if (explained && json) put_explanation(json, on->item, &found);
        if (explained && !json) print_explanation(on->item, &found);
        free(found.candidates);
        free(found.timed.entrants);
    }
    if (json) json_end_array(json);
    if (json) json_end_object(json);
    return on->failures ? STATUS_FAILED : STATUS_OK;
}

static int run(explain_options *options) {
    session on;
    int status = session_open(&on, "explain", &options->shared, &options->cases);
    if (status == STATUS_OK) status = explain_cases(options, &on);
    session_close(&on);
    return status;
}

int explain_command(int argc, char **argv) {
    explain_options options = {.seconds = USUAL_SECONDS};
    option_spec specs[] = {
        [CASE_OPTION_COUNT] = {"--route", "NAME",
                               "Force a route, in place of the planner's choice.",
                               .text = &options.route},
        {"--estimates", NULL, "Show the estimates alone, and time nothing.",
         .flag = &options.estimates_only},
        {"--seconds", "S", "The most that one route's samples should take (default: 0.5).",
         .number = &options.seconds},
    };
    case_option_specs(&options.cases, BENCH_TOKENS_HELP, specs);
    const command_spec command = {
        .name = "explain",
        .usage = "[MODEL | --cases FILE | --type T -m M -n N -k K] [options]",
        .description = "Show the planner's choice for a product and its reason, with every route's "
                       "estimated and measured time, or why it declines.",
        .examples = "packmul explain --type q4_K -m 4096 -n 9 -k 14336\n"
                    "packmul explain model.gguf --tensor output.weight -n 1 --estimates",
        .options = specs,
        .option_count = COUNT_OF(specs),
        .shared = &options.shared,
        .shared_mask = SHARED_ALL,
    };
    int status;
    return options_parse(&command, argc, argv, &status) ? run(&options) : status;
}
