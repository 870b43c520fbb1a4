#include "bench/contest.h"
#include "bench/request.h"
#include "commands.h"
#include "problem/basics.h"
#include "progress.h"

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
    double seconds;  /* measured, or NaN */
    verdict outcome; /* of its run, if it had one */
} candidate;

typedef struct explanation {
    pm_route_choice choice;
    const char *chosen;
    candidate *candidates;
    size_t count;
} explanation;

static pm_status ask_planner(const explain_options *options, const arena *field, explanation *self,
                             pm_error *error) {
    const pm_context *context = field->settings->context;
    pm_product product = arena_product(field, 0);
    product.route = options->route;
    PASS_ON(pm_route_explain(context, &product, &self->choice, error));
    self->candidates = calloc(pm_route_count(context), sizeof *self->candidates);
    if (!self->candidates) return OUT_OF_MEMORY(error);
    for (; self->count < pm_route_count(context); self->count++) {
        candidate *each = &self->candidates[self->count];
        *each = (candidate){.route = PM_INIT(pm_route_info), .index = self->count, .seconds = NAN};
        PASS_ON(pm_route_describe(context, self->count, &product, &each->route, error));
    }
    self->chosen = self->candidates[self->choice.index].route.name;
    return PM_OK;
}

static pm_status measure(const bench_settings *settings, const bench_case *item, stock *weights,
                         explanation *self, pm_error *error) {
    standings result;
    pm_status status = contest_run(settings, item, weights, &result, error);
    for (size_t i = 0; status == PM_OK && i < result.routes; i++) {
        for (candidate *each = self->candidates; each < self->candidates + self->count; each++) {
            if (each->route.name != result.entrants[i].route.name) continue;
            each->seconds = entrant_seconds(&result.entrants[i]);
            each->outcome = result.entrants[i].outcome;
        }
    }
    free(result.entrants);
    return status;
}

static double estimate_of(const candidate *self) {
    return self->route.declined ? NAN : self->route.estimated_seconds;
}

static int least_estimate_first(const void *a, const void *b) {
    const candidate *left = a, *right = b;
    double x = fmin(estimate_of(left), INFINITY), y = fmin(estimate_of(right), INFINITY);
    return x != y ? (x > y) - (x < y) : (left->index > right->index) - (left->index < right->index);
}

static pm_status explain_case(const explain_options *options, const bench_settings *settings,
                              const bench_case *item, stock *weights, explanation *self,
                              pm_error *error) {
    arena field;
    pm_status status = arena_open(&field, settings, item, weights, error);
    if (status == PM_OK) status = ask_planner(options, &field, self, error);
    arena_close(&field);
    PASS_ON(status);
    if (!options->estimates_only) PASS_ON(measure(settings, item, weights, self, error));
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
        json_put_number(json, "microseconds", each->seconds * 1e6);
        json_put_text(json, "failure", verdict_passed(&each->outcome) ? NULL : each->outcome.fault);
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
    print_number(11, each->seconds * 1e6);
    printf(" %10s", each->route.scratch_bytes ? format_bytes(each->route.scratch_bytes).text : "-");
    if (each->route.declined) printf("  declines: %s", each->route.declined);
    if (each->route.miscomputes) printf("  (its family failed the self-check)");
    if (!verdict_passed(&each->outcome)) printf("  FAILED: %s", each->outcome.fault);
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

static void begin_report(const bench_settings *settings, json_writer *json) {
    if (json) {
        json_begin_object(json, NULL);
        json_put_text(json, "version", pm_version());
        json_put_device(json, "device", &settings->device);
        json_put_text(json, "precision", precision_name(settings->precision));
        json_begin_array(json, "products");
        return;
    }
    printf("%s: ", settings->device.id);
    print_escaped(stdout, settings->device.name);
    printf(", precision %s\n", precision_name(settings->precision));
}

static int explain_cases(const explain_options *options, const bench_settings *settings,
                         const case_list *list, json_writer *json) {
    stock weights = {0};
    int status = STATUS_OK;
    begin_report(settings, json);
    for (const bench_case *item = list->cases, *end = item + list->count; item < end; item++) {
        pm_error error;
        explanation found = {.choice = PM_INIT(pm_route_choice)};
        progress_show(item->format.name, (uint64_t)(item - list->cases), list->count);
        bool explained = explain_case(options, settings, item, &weights, &found, &error) == PM_OK;
        progress_clear();
        if (explained && json) put_explanation(json, item, &found);
        if (explained && !json) print_explanation(item, &found);
        fflush(stdout);
        if (!explained) case_report(PM_LOG_ERROR, item, NULL, error.message);
        if (!explained) status = STATUS_FAILED;
        free(found.candidates);
        if (item + 1 == end || !cases_share_weights(item, item + 1))
            stock_release(&weights, settings);
    }
    if (json) json_end_array(json);
    if (json) json_end_object(json);
    return status;
}

static int run(explain_options *options) {
    TRY(case_options_open(&options->cases, "explain"));
    if (!case_options_given(&options->cases))
        return FAIL_USAGE("explain", "name a product: MODEL, --cases, or --type, -m and -k");
    bench_settings settings;
    case_list list = {0};
    json_writer json = {.stream = stdout};
    int status = settings_open(&settings, &options->shared, options->cases.file);
    settings.routes = "*";
    settings_set_times(&settings, options->seconds, 0);
    if (status == STATUS_OK) status = case_options_list(&options->cases, false, &list);
    if (status == STATUS_OK)
        status = explain_cases(options, &settings, &list, options->shared.json ? &json : NULL);
    free(list.cases);
    pm_context_release(settings.context);
    pm_file_release(options->cases.file);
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
