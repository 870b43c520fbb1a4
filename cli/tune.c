/* `packmul tune`: tunes a list of cases, prints each plan as it is found, and moves plans to and
 * from files. */
#include "base/output.h"
#include "base/report.h"
#include "base/shared.h"
#include "base/text.h"
#include "base/text_file.h"
#include "bench/cases.h"
#include "bench/session.h"
#include "commands.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { STATUS_INTERRUPTED = 130 };

typedef struct tune_options {
    shared_options shared;
    case_options cases;
    const char *import_from, *export_to;
    double seconds;
    bool any_device;
} tune_options;

typedef struct shape_to_tune {
    pm_tune_shape shape;
    const bench_case *first; /* of the cases that have it */
} shape_to_tune;

typedef struct tune_job {
    const tune_options *options;
    session on; /* its list is empty if plans are only imported or exported */
    output_file output;
    bool quiet; /* as the plans go to standard output */
    shape_to_tune *shapes;
    size_t shape_count, plans, replaced;
    double gain_logarithms;
    bool interrupted;
} tune_job;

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
    tune_job *self = user;
    bool replaced = strcmp(result->route, result->default_route) != 0;
    progress_clear();
    if (!self->on.json && !self->plans)
        printf("\n%-14s %6s %6s %6s %9s %10s %10s %7s  %s\n", "type", "m", "k", "batch", "n", "us",
               "default us", "gain", "route");
    self->plans++;
    self->replaced += replaced;
    if (result->default_seconds > 0)
        self->gain_logarithms += log(result->default_seconds / result->seconds);
    if (self->on.json)
        put_result(self->on.json, self->shapes[result->shape].first, result);
    else
        print_result(self->shapes[result->shape].first, result, replaced);
    fflush(stdout);
}

/* `tokens` and `pointers` have room for one each of the cases. */
static void gather_shapes(tune_job *self, uint64_t *tokens, const pm_tune_shape **pointers) {
    const case_list *list = &self->on.list;
    bool every_n = !self->options->cases.cases && !self->options->cases.tokens;
    for (const bench_case *item = list->cases; item < list->cases + list->count; item++) {
        const bench_case *first = list->cases;
        while (!cases_share_shape(first, item)) first++;
        if (first != item) continue;
        problem task = case_problem(item);
        pm_tune_shape *shape = &self->shapes[self->shape_count].shape;
        *shape = (pm_tune_shape){.struct_size = sizeof *shape,
                                 .format = item->format.name,
                                 .m = item->m,
                                 .k = item->k,
                                 .count = problem_matrices(&task),
                                 .slots = item->used,
                                 .tokens = every_n ? NULL : tokens,
                                 .precision = self->on.precision,
                                 .unpacked = task.unpacked};
        for (const bench_case *other = item; other < list->cases + list->count; other++)
            if (!every_n && cases_share_shape(item, other)) tokens[shape->token_count++] = other->n;
        tokens += shape->token_count;
        self->shapes[self->shape_count].first = item;
        pointers[self->shape_count++] = shape;
    }
}

/* Ctrl-C ends it early, and a second one ends the program at once. */
static int tune_shapes(tune_job *self, const pm_tune_shape *const *shapes) {
    struct sigaction stop = {.sa_handler = ask_to_stop, .sa_flags = SA_RESETHAND | SA_RESTART};
    struct sigaction before;
    sigaction(SIGINT, &stop, &before);
    pm_tune_options options = PM_INIT(pm_tune_options);
    options.seconds = self->options->seconds;
    options.progress = show_progress;
    options.report = take_result;
    options.report_user = self;
    pm_error error;
    pm_status status = pm_tune(self->on.context, shapes, self->shape_count, &options, &error);
    sigaction(SIGINT, &before, NULL);
    progress_clear();
    self->interrupted = status == PM_ERROR_CANCELLED;
    return self->interrupted ? STATUS_OK : checked(status, &error);
}

static int tune_cases(tune_job *self) {
    size_t count = self->on.list.count;
    uint64_t *tokens = calloc(count, sizeof *tokens);
    const pm_tune_shape **pointers =
        (const pm_tune_shape **)calloc(count, sizeof(const pm_tune_shape *));
    self->shapes = calloc(count, sizeof *self->shapes);
    bool allocated = tokens && pointers && self->shapes;
    if (allocated) gather_shapes(self, tokens, pointers);
    int status = allocated ? tune_shapes(self, pointers) : FAIL("out of memory");
    free(tokens);
    free((void *)pointers);
    free(self->shapes);
    return status;
}

static int plans_import(pm_context *context, const char *path, bool any_device, size_t *count) {
    char *text;
    pm_error error;
    TRY(text_file_read(path, "a file of plans", &text));
    pm_status status =
        pm_plans_import(context, text, any_device ? PM_IMPORT_ANY_DEVICE : 0, count, &error);
    free(text);
    if (status == PM_OK) return STATUS_OK;
    bool may_help = status == PM_ERROR_NOT_FOUND && !any_device;
    return FAIL("%s: %s%s", path, error.message,
                may_help ? "; --any-device takes those of other devices too" : "");
}

/* Writes and commits an open output. */
static int plans_export(const pm_context *context, output_file *output) {
    pm_error error;
    char *text;
    TRY(checked(pm_plans_export(context, &text, &error), &error));
    if (!strstr(text, "\nproduct "))
        report(PM_LOG_WARNING, "there are no plans to export: 'packmul tune MODEL' makes some");
    int status = output_write(output, text, strlen(text));
    pm_text_release(text);
    return status == STATUS_OK ? output_commit(output) : status;
}

/* The layers of Llama 3 8B, Mistral 7B and their kin. */
static int list_usual_shapes(const case_request *filter, case_list *list) {
    static const uint64_t shapes[][2] = {{4096, 4096}, {1024, 4096}, {14336, 4096}, {4096, 14336}};
    case_request request = *filter;
    if (!request.formats) request.formats = "q4_K,q6_K";
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        request.m = shapes[i][0];
        request.k = shapes[i][1];
        TRY(cases_from_shape(list, &request));
    }
    return list->count ? STATUS_OK : FAIL("--class leaves nothing to tune");
}

static int list_cases(tune_job *job) {
    const tune_options *options = job->options;
    bool given = case_options_given(&options->cases);
    if (!given && (options->import_from || options->export_to)) return STATUS_OK;
    if (!given && job->on.device.kind != PM_DEVICE_SOFTWARE_GPU)
        return list_usual_shapes(&options->cases.request, &job->on.list);
    return case_options_list(&options->cases, false, &job->on.list);
}

static void begin_report(tune_job *job, size_t imported) {
    session *on = &job->on;
    if (job->quiet) return;
    print_heading(on->json, &on->device,
                  on->json || on->list.count ? precision_name(on->precision) : NULL);
    if (on->json) {
        json_put_count(on->json, "imported", imported);
        json_begin_array(on->json, "plans");
        return;
    }
    putchar('\n');
    if (imported) printf("Imported %zu plan%s.\n", imported, imported == 1 ? "" : "s");
    fflush(stdout);
}

static void end_report(tune_job *job, double seconds) {
    double gain = job->plans ? exp(job->gain_logarithms / (double)job->plans) : NAN;
    if (job->on.json) {
        json_end_array(job->on.json);
        json_put_number(job->on.json, "mean_gain", gain);
        json_put_number(job->on.json, "seconds", seconds);
        json_put_bool(job->on.json, "interrupted", job->interrupted);
        json_end_object(job->on.json);
    } else if (job->plans) {
        printf("\n%zu plan%s in %.1f s. The default route lost in %zu; the geometric mean of the "
               "gains is %.2f×.\n",
               job->plans, job->plans == 1 ? "" : "s", seconds, job->replaced, gain);
    }
    if (job->interrupted) report(PM_LOG_WARNING, "interrupted; what was found so far is kept");
}

static int work(tune_job *job, double start) {
    const tune_options *options = job->options;
    size_t imported = 0;
    TRY(list_cases(job));
    /* A path that cannot be written should not show only after all the tuning. */
    if (options->export_to) TRY(output_open(options->export_to, &job->output));
    if (options->import_from)
        TRY(plans_import(job->on.context, options->import_from, options->any_device, &imported));
    begin_report(job, imported);
    int status = job->on.list.count ? tune_cases(job) : STATUS_OK;
    end_report(job, seconds_now() - start);
    TRY(status);
    if (options->export_to) TRY(plans_export(job->on.context, &job->output));
    return job->interrupted ? STATUS_INTERRUPTED : STATUS_OK;
}

static int run(tune_options *options) {
    double start = seconds_now();
    tune_job job = {.options = options};
    job.quiet = options->export_to && output_is_stdout(options->export_to);
    if (job.quiet && (options->shared.json || case_options_given(&options->cases)))
        return FAIL_USAGE("tune", "the plans and the report cannot both go to standard output");
    if (options->any_device && !options->import_from)
        return FAIL_USAGE("tune", "--any-device needs --import");
    int status = session_open(&job.on, "tune", &options->shared, &options->cases);
    if (status == STATUS_OK) status = work(&job, start);
    output_close(&job.output);
    session_close(&job.on);
    return status;
}

int tune_command(int argc, char **argv) {
    tune_options options = {0};
    option_spec specs[] = {
        [CASE_OPTION_COUNT] =
            {"--seconds", "S",
             "About how long to measure in all (default: 30). Compiling comes on top.",
             .number = &options.seconds},
        {"--export", "FILE", "Write the device's plans to this file, after any tuning.",
         .text = &options.export_to, .writes = "packmul-plans "},
        {"--import", "FILE",
         "Use and save the plans in this file, whatever driver and build made them.",
         .text = &options.import_from, .reads = true},
        {"--any-device", NULL, "Import the plans of other devices too.",
         .flag = &options.any_device},
    };
    case_option_specs(
        &options.cases,
        "Tokens, as in 1,8..12,512 (default: steps from 1 to 2048). With --cases, a filter.",
        specs);
    const command_spec command = {
        .name = "tune",
        .usage = "[MODEL | --cases FILE | --type T -m M -k K] [options]",
        .description =
            "Find the fastest route for each shape of weight and each interval of n, and "
            "save these plans for every program that uses packmul on this device. With "
            "no arguments, the shapes of an 8B model. Ctrl-C keeps what was found.",
        .examples = "packmul tune model.gguf\n"
                    "packmul tune --type q4_K -m 4096 -k 14336 --seconds 5\n"
                    "packmul tune --export h100.plans\n"
                    "packmul tune --import h100.plans",
        .options = specs,
        .option_count = COUNT_OF(specs),
        .shared = &options.shared,
        .shared_mask = SHARED_ALL & ~SHARED_PLANNING,
    };
    int status;
    return options_parse(&command, argc, argv, &status) ? run(&options) : status;
}
