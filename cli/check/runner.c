#include "runner.h"

#include "problem/basics.h"
#include "problem/workers.h"
#include "progress.h"
#include "stage.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Threads for the routes of one trial among many, so that a long one does not finish alone. */
enum { ROUTE_THREADS = 4 };

typedef struct runner {
    const trial *trials;
    size_t count, threads;
    const pm_file *model;
    ledger *book;
    atomic_size_t done;
} runner;

typedef struct route_work {
    const stage *data;
    const pm_route_info *routes;
    size_t count, first;
    ledger *book;
} route_work;

static void run_route(void *argument, size_t index) {
    const route_work *work = argument;
    const trial *item = work->data->item;
    const pm_route_info *route = &work->routes[(work->first + index) % work->count];
    /* Said beforehand, so that the last line names what crashed a driver. */
    if (work->book->options->verbose)
        report(PM_LOG_INFO, "checking %s, %s, n=%" PRIu64 " on %s", item->origin->name,
               item->format.name, item->task.n, route->name);
    verdict found = stage_run(work->data, route);
    ledger_add(work->book, item, route, &found);
}

static void run_trial(void *argument, size_t index) {
    runner *self = argument;
    const trial *item = &self->trials[index];
    size_t threads = larger(self->threads / self->count, smaller(self->threads, ROUTE_THREADS));
    if (item->origin->heavy || item->tensor) threads = self->threads;
    pm_error error;
    stage data = {0};
    size_t count = 0;
    pm_route_info *routes = calloc(pm_route_count(item->context), sizeof *routes);
    pm_status status =
        routes ? stage_make(&data, item, self->model, threads, &error) : OUT_OF_MEMORY(&error);
    if (status == PM_OK) status = stage_routes(&data, routes, &count, &error);
    if (status == PM_OK) {
        for (size_t i = 0; i < count; i++) ledger_expect_route(self->book, &routes[i], item);
        /* Trials start at different routes, so as not to wait for the same pipeline. */
        route_work work = {&data, routes, plan_routes(item, routes, count), index * ROUTE_THREADS,
                           self->book};
        workers_run(threads, work.count, run_route, &work);
    } else {
        verdict found = verdict_of_error(&error);
        ledger_add(self->book, item, NULL, &found);
    }
    stage_release(&data);
    free(routes);
    progress_show(item->origin->name, ++self->done, self->count);
}

static void run_trials(const trial *trials, size_t count, const pm_file *model, ledger *book) {
    runner self = {.trials = trials, .count = count, .model = model, .book = book};
    self.threads = workers_count(book->options->threads);
    /* A model's tensors take turns, as each may be large. */
    workers_run(model ? 1 : self.threads, count, run_trial, &self);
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
