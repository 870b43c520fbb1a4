#include "runner.h"

#include "problem/basics.h"
#include "problem/workers.h"
#include "progress.h"
#include "stage.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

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

static void join_lists(const char *first, const char *second, char *list, size_t size) {
    snprintf(list, size, "%s%s%s", first ? first : "", first && *first && second ? "," : "",
             second ? second : "");
}

static int open_restricted(const shared_options *shared, const restriction *restricted,
                           pm_context **context) {
    char limits[1024], disable[1024];
    join_lists(shared->limits, restricted->limits, limits, sizeof limits);
    join_lists(shared->disable, restricted->disable, disable, sizeof disable);
    pm_error error;
    pm_context_options options = shared_context_options(shared);
    options.limits = limits;
    options.disable = disable;
    return checked(pm_context_open(&options, context, &error), &error);
}

/* The first trial with the same restriction as this one, which owns their context. */
static size_t context_owner(const plan *work, size_t index) {
    size_t owner = 0;
    while (work->trials[owner].origin->restricted != work->trials[index].origin->restricted)
        owner++;
    return owner;
}

static int open_contexts(plan *work, const shared_options *shared, pm_context *context) {
    for (size_t i = 0; i < work->count; i++) {
        trial *item = &work->trials[i];
        if (!item->origin->restricted)
            item->context = context;
        else if (context_owner(work, i) == i)
            TRY(open_restricted(shared, item->origin->restricted, &item->context));
        else
            item->context = work->trials[context_owner(work, i)].context;
    }
    return STATUS_OK;
}

static int expect_all(const plan *work, const char *patterns, const pm_context *context,
                      ledger *book) {
    for (size_t i = 0; i < pm_route_count(context); i++) {
        pm_error error;
        pm_route_info route = PM_INIT(pm_route_info);
        TRY(checked(pm_route_describe(context, i, NULL, &route, &error), &error));
        if (list_matches(patterns, route.name)) ledger_expect_route(book, &route, NULL);
    }
    for (size_t i = 0; i < work->count; i++) ledger_expect_trial(book, &work->trials[i]);
    return STATUS_OK;
}

int runner_run(plan *work, const plan_request *request, pm_context *context, const pm_file *model,
               ledger *book) {
    double start = seconds_now();
    pm_error error;
    pm_device_info device = PM_INIT(pm_device_info);
    TRY(checked(pm_context_device(context, &device, &error), &error));
    TRY(expect_all(work, request->routes, context, book));
    int status = open_contexts(work, book->options, context);
    if (status == STATUS_OK) {
        run_trials(work->trials, work->count, model, book);
        trial *more = run_left_out(model, book);
        ledger_print(book, &device, request->level, seconds_now() - start);
        free(more);
        if (book->failed) status = STATUS_FAILED;
        if (!book->checks) status = FAIL("no check ran: the filters leave no case with a route");
    }
    for (size_t i = 0; i < work->count; i++)
        if (work->trials[i].origin->restricted && context_owner(work, i) == i)
            pm_context_release(work->trials[i].context);
    return status;
}
