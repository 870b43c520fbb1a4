/* `packmul check`: runs a plan of trials on many threads. */
#include "base/report.h"
#include "base/text.h"
#include "base/workers.h"
#include "check/ledger.h"
#include "check/stage.h"
#include "commands.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef struct check_options {
    shared_options shared;
    plan_request request;
    const char *model;
    bool quick, full, list;
} check_options;

typedef struct runner {
    trial *trials;
    size_t count;
    const pm_file *model;
    ledger *book;
    atomic_size_t done;
} runner;

typedef struct route_work {
    runner *whole;
    stage *data;
    const pm_route_info *routes;
} route_work;

/* Compiling kernels takes most of the time on a GPU. Neighbouring trials need the same kernels, so
 * threads that went through trials and routes in order would all wait for the one ahead. */
static void shuffle(void *items, size_t count, size_t size, uint64_t stream) {
    for (; count > 1; count--) {
        char *last = (char *)items + (count - 1) * size;
        char *drawn = (char *)items + random_next(&stream) % count * size;
        for (size_t i = 0; i < size; i++) {
            char kept = last[i];
            last[i] = drawn[i];
            drawn[i] = kept;
        }
    }
}

static void run_route(void *argument, size_t index) {
    const route_work *work = argument;
    const trial *item = work->data->item;
    const pm_route_info *route = &work->routes[index];
    ledger *book = work->whole->book;
    /* Said beforehand, so that the last line names what crashed a driver. */
    if (book->options->verbose)
        report(PM_LOG_INFO, "checking %s, %s, n=%" PRIu64 " on %s", item->origin->name,
               item->format.name, item->task.n, route->name);
    double start = seconds_now(), preparing;
    verdict found = stage_run(work->data, route, &preparing);
    ledger_add(book, item, route, &found);
    ledger_show_progress(book, work->whole->done, work->whole->count, seconds_now() - start,
                         preparing);
}

static void run_trial(void *argument, size_t index) {
    runner *self = argument;
    const trial *item = &self->trials[index];
    pm_error error;
    stage data = {0};
    size_t count = 0;
    double start = seconds_now();
    pm_route_info *routes = calloc(pm_route_count(item->context), sizeof *routes);
    pm_status status =
        routes ? stage_make(&data, item, self->model, &error) : OUT_OF_MEMORY(&error);
    if (status == PM_OK) status = stage_routes(&data, routes, &count, &error);
    double staging = seconds_now() - start;
    if (status == PM_OK) {
        for (size_t i = 0; i < count; i++) ledger_expect_route(self->book, &routes[i], item);
        count = plan_routes(item, routes, count);
        shuffle(routes, count, sizeof *routes, index);
        workers_run(count, run_route, &(route_work){self, &data, routes});
    } else {
        verdict found = verdict_of_error(&error);
        ledger_add(self->book, item, NULL, &found);
    }
    stage_release(&data);
    free(routes);
    ledger_show_progress(self->book, ++self->done, self->count, staging, 0);
}

static void run_trials(trial *trials, size_t count, const pm_file *model, ledger *book) {
    runner self = {.trials = trials, .count = count, .model = model, .book = book};
    /* A model's tensors take turns, as each may be large. */
    for (size_t i = 0; model && i < count; i++) run_trial(&self, i);
    if (model) return;
    shuffle(trials, count, sizeof *trials, 0);
    workers_run(count, run_trial, &self);
}

/* Gives each route that applied somewhere, but was never picked, a trial of its own. The result is
 * malloc'd, and the ledger points into it. */
static trial *run_left_out(const pm_file *model, ledger *book) {
    size_t count = 0;
    trial *trials = calloc(book->routes.count + 1, sizeof *trials);
    if (!trials) report(PM_LOG_ERROR, "out of memory");
    for (size_t i = 0; trials && i < book->routes.count; i++) {
        const account *route = &book->routes.items[i];
        if (route->checks || !route->first_chance) continue;
        trials[count] = *route->first_chance;
        trials[count++].routes = route->name;
    }
    run_trials(trials, count, model, book);
    return trials;
}

static int open_restricted(const shared_options *usual, const restriction *restricted,
                           pm_context **context) {
    char limits[1024] = "", disable[1024] = "";
    const char *const lists[][2] = {{usual->limits, usual->disable},
                                    {restricted->limits, restricted->disable}};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        if (lists[i][0]) append_item(limits, sizeof limits, ",", lists[i][0]);
        if (lists[i][1]) append_item(disable, sizeof disable, ",", lists[i][1]);
    }
    pm_error error;
    pm_context_options options = shared_context_options(usual);
    options.limits = limits;
    options.disable = disable;
    return checked(pm_context_open(&options, context, &error), &error);
}

/* Opens the contexts that the trials need beside the first, runs them and prints the outcome. */
static int run_plan(const check_options *options, plan *work, const pm_file *model,
                    pm_context *contexts[RESTRICTION_COUNT], ledger *book) {
    pm_device_info device;
    TRY(shared_open_context(&options->shared, contexts, &device));
    const char *routes = options->request.routes;
    for (list_item route; list_next(&routes, &route);)
        if (strcmp(route.text, "gather") != 0) TRY(require_routes("check", *contexts, route.text));
    double start = seconds_now();
    for (size_t i = 0; i < pm_route_count(*contexts); i++) {
        pm_route_info route = route_at(*contexts, i);
        if (list_matches(options->request.routes, route.name))
            ledger_expect_route(book, &route, NULL);
    }
    for (trial *item = work->trials; item < work->trials + work->count; item++) {
        size_t kind = item->origin->restricted;
        if (!contexts[kind])
            TRY(open_restricted(&options->shared, &RESTRICTIONS[kind], &contexts[kind]));
        item->context = contexts[kind];
        ledger_expect_trial(book, item);
    }
    run_trials(work->trials, work->count, model, book);
    trial *more = run_left_out(model, book);
    ledger_print(book, &device, options->request.level, seconds_now() - start);
    free(more);
    if (!book->checks) return FAIL("no check ran: the filters leave no case with a route");
    return book->failed ? STATUS_FAILED : STATUS_OK;
}

static void list_cases(const check_options *options) {
    json_writer json = {.stream = stdout};
    if (options->shared.json) {
        json_begin_object(&json, NULL);
        json_begin_array(&json, "cases");
    }
    for (const check_case *each = SUITE; each < SUITE + SUITE_COUNT; each++) {
        static const char *const notes[] = {"", "; not with --quick", "; only with --full"};
        if (!list_matches(options->request.cases, each->name)) continue;
        if (!options->shared.json) {
            printf("%-27s m=%" PRIu64 " n=%s k=%" PRIu64 ", %s%s\n", each->name, each->task.m,
                   each->tokens, each->task.k,
                   each->kind == KIND_FORMATS ? "every format" : each->formats,
                   notes[each->least_depth]);
            continue;
        }
        json_begin_object(&json, NULL);
        json_put_text(&json, "name", each->name);
        json_put_text(&json, "depth", DEPTH_NAMES[each->least_depth]);
        json_end_object(&json);
    }
    if (options->shared.json) {
        json_end_array(&json);
        json_end_object(&json);
    }
}

static int run(check_options *options) {
    plan_request *request = &options->request;
    if (options->quick && options->full)
        return FAIL_USAGE("check", "give --quick or --full, not both");
    if (!options->model && (request->tensors || request->all_tensors))
        return FAIL_USAGE("check", "--tensor and --all need MODEL");
    if (options->model && options->list)
        return FAIL_USAGE("check", "--list shows the built-in cases, so it takes no MODEL");
    TRY(require_formats("check", request->formats));
    request->level = options->quick ? DEPTH_QUICK : options->full ? DEPTH_FULL : DEPTH_DEFAULT;
    if (options->list) {
        list_cases(options);
        return STATUS_OK;
    }
    pm_error error;
    pm_file *model = NULL;
    if (options->model) TRY(checked(pm_file_open(options->model, &model, &error), &error));
    plan work = {0};
    int status = model ? plan_model(&work, request, model) : plan_suite(&work, request);
    pm_context *contexts[RESTRICTION_COUNT] = {NULL};
    ledger book = {
        .lock = PTHREAD_MUTEX_INITIALIZER, .options = &options->shared, .model = options->model};
    if (status == STATUS_OK) status = run_plan(options, &work, model, contexts, &book);
    ledger_release(&book);
    for (size_t i = 0; i < RESTRICTION_COUNT; i++) pm_context_release(contexts[i]);
    free(work.trials);
    pm_file_release(model);
    return status;
}

int check_command(int argc, char **argv) {
    check_options options = {0};
    plan_request *request = &options.request;
    const option_spec specs[] = {
        {"MODEL", NULL,
         "Check one tensor of each format and shape, in place of the built-in cases.",
         .text = &options.model},
        {"--tensor", "PATTERNS", "Check these tensors of MODEL.", .text = &request->tensors},
        {"--all", NULL, "Check all of MODEL's weight matrices.", .flag = &request->all_tensors},
        {"--quick", NULL, "Each route, format and case once or so.", .flag = &options.quick},
        {"--full", NULL, "Every route on every case in every format.", .flag = &options.full},
        {"--route", "PATTERNS", "Only these routes.", .text = &request->routes},
        {"--type", "FORMATS", "Only these formats, in every case that can take them.",
         .text = &request->formats},
        {"--case", "PATTERNS", "Only these cases.", .text = &request->cases},
        {"-n", "LIST", "These token counts, as in 1,8..12, in place of each case's own.",
         .text = &request->tokens},
        {"--list", NULL, "List the built-in cases, and run nothing.", .flag = &options.list},
    };
    const command_spec command = {
        .name = "check",
        .usage = "[MODEL] [options]",
        .description = "Force each route in turn and compare its output with float64, on poisoned "
                       "outputs between guard bands. Each failure is printed with the command that "
                       "repeats it. Lists have commas between their items, and patterns may hold * "
                       "and ?.",
        .examples = "packmul check --quick\n"
                    "packmul check model.gguf\n"
                    "packmul check --device vulkan --case 'experts/*' --type q6_K\n"
                    "packmul check --case tiles/tall -n 1..33 --json",
        .options = specs,
        .option_count = COUNT_OF(specs),
        .shared = &options.shared,
        .shared_mask = SHARED_ALL & ~(SHARED_PRECISION | SHARED_PLANNING),
    };
    int status;
    return options_parse(&command, argc, argv, &status) ? run(&options) : status;
}
