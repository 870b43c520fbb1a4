#include "session.h"

#include "problem/basics.h"
#include "progress.h"
#include "text.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static volatile sig_atomic_t stop_asked;

static void ask_to_stop(int signal_number) {
    (void)signal_number;
    stop_asked = 1;
}

static bool show_progress(void *user, uint64_t done, uint64_t total) {
    (void)user;
    progress_show("tuning", done, total);
    return !stop_asked;
}

static void put_result(json_writer *json, const bench_case *item, const pm_tune_result *result) {
    json_begin_object(json, NULL);
    case_put_shape(json, item, result->n);
    json_put_count(json, "first_n", result->first_n);
    if (result->last_n == UINT64_MAX)
        json_put_null(json, "last_n");
    else
        json_put_count(json, "last_n", result->last_n);
    json_put_text(json, "route", result->route);
    json_put_number(json, "microseconds", result->seconds * 1e6);
    json_put_text(json, "default_route", result->default_route);
    json_put_number(json, "default_microseconds", result->default_seconds * 1e6);
    json_put_count(json, "candidates", result->candidates);
    json_end_object(json);
}

static void print_result(const bench_case *item, const pm_tune_result *result, bool replaced) {
    printf("%-14s %6" PRIu64 " %6" PRIu64 " %6s %9s", item->format.name, item->m, item->k,
           case_batch(item).text, format_interval(result->first_n, result->last_n).text);
    print_number(10, result->seconds * 1e6);
    print_number(10, result->default_seconds * 1e6);
    if (replaced && result->default_seconds > 0)
        printf(" %6.2f×", result->default_seconds / result->seconds);
    else
        printf(" %7s", "-");
    printf("  %s\n", result->route);
}

static void take_result(void *user, const pm_tune_result *result) {
    tune_session *self = user;
    bool replaced = strcmp(result->route, result->default_route) != 0;
    progress_clear();
    if (!self->json && !self->plans)
        printf("\n%-14s %6s %6s %6s %9s %10s %10s %7s  %s\n", "type", "m", "k", "batch", "n", "us",
               "default us", "gain", "route");
    self->plans++;
    self->replaced += replaced;
    if (result->default_seconds > 0)
        self->gain_logarithms += log(result->default_seconds / result->seconds);
    if (self->json)
        put_result(self->json, self->firsts[result->shape], result);
    else
        print_result(self->firsts[result->shape], result, replaced);
    fflush(stdout);
}

typedef struct shape_list {
    pm_tune_shape *shapes;
    const pm_tune_shape **pointers;
    uint64_t *tokens;
    size_t count;
} shape_list;

static void gather_shapes(tune_session *self, const case_list *list, shape_list *all) {
    uint64_t *tokens = all->tokens;
    for (const bench_case *item = list->cases; item < list->cases + list->count; item++) {
        const bench_case *first = list->cases;
        while (!cases_share_shape(first, item)) first++;
        if (first != item) continue;
        problem task = case_problem(item);
        pm_tune_shape *shape = &all->shapes[all->count];
        *shape = (pm_tune_shape){.struct_size = sizeof *shape,
                                 .format = item->format.name,
                                 .m = item->m,
                                 .k = item->k,
                                 .count = problem_matrices(&task),
                                 .slots = item->used,
                                 .tokens = self->every_n ? NULL : tokens,
                                 .precision = self->precision,
                                 .unpacked = task.unpacked};
        for (const bench_case *other = item; other < list->cases + list->count; other++)
            if (!self->every_n && cases_share_shape(item, other))
                tokens[shape->token_count++] = other->n;
        tokens += shape->token_count;
        self->firsts[all->count] = item;
        all->pointers[all->count++] = shape;
    }
}

/* A second Ctrl-C ends the program at once. */
static int tune_shapes(tune_session *self, const shape_list *all) {
    struct sigaction stop = {.sa_handler = ask_to_stop, .sa_flags = SA_RESETHAND | SA_RESTART};
    struct sigaction before;
    sigaction(SIGINT, &stop, &before);
    pm_tune_options options = PM_INIT(pm_tune_options);
    options.seconds = self->seconds;
    options.progress = show_progress;
    options.report = take_result;
    options.report_user = self;
    pm_error error;
    pm_status status = pm_tune(self->context, all->pointers, all->count, &options, &error);
    sigaction(SIGINT, &before, NULL);
    progress_clear();
    self->interrupted = status == PM_ERROR_CANCELLED;
    return self->interrupted ? STATUS_OK : checked(status, &error);
}

int tune_session_run(tune_session *self, const case_list *list) {
    shape_list all = {
        .shapes = calloc(list->count, sizeof *all.shapes),
        .pointers = (const pm_tune_shape **)calloc(list->count, sizeof(const pm_tune_shape *)),
        .tokens = calloc(list->count, sizeof *all.tokens)};
    self->firsts = (const bench_case **)calloc(list->count, sizeof(const bench_case *));
    bool allocated = all.shapes && all.pointers && all.tokens && self->firsts;
    if (allocated) gather_shapes(self, list, &all);
    int status = allocated ? tune_shapes(self, &all) : FAIL("out of memory");
    free(all.shapes);
    free((void *)all.pointers);
    free(all.tokens);
    free((void *)self->firsts);
    return status;
}
