#include "bandwidth.h"
#include "baseline.h"
#include "cliffs.h"
#include "commands.h"
#include "compare.h"
#include "floor.h"
#include "model.h"
#include "page.h"
#include "problem/basics.h"
#include "progress.h"
#include "request.h"
#include "startup.h"
#include "table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double DEMO_SECONDS = 0.3, USUAL_TOLERANCE = 5, CLIFF_TOLERANCE = 3;

typedef struct bench_options {
    shared_options shared;
    case_options cases;
    const char *routes, *ggml_folder, *sides[2], *baseline, *saved, *html, *svg;
    double seconds, warmup, time_limit, tolerance;
    int peer, rounding; /* the latter a pm_input_rounding */
    bool has_peer, floor, cliffs, startup;
} bench_options;

/* Hands a case's weights on to the next case that wants them. Those that wait for a distant one may
 * take a quarter of the device's memory. */
static void hand_on(const bench_settings *settings, const case_list *list, stock *stocks,
                    size_t index) {
    size_t heir = index + 1;
    uint64_t kept = 0;
    while (heir < list->count && !cases_share_weights(&list->cases[index], &list->cases[heir]))
        heir++;
    for (size_t i = index; i < list->count; i++)
        kept += matrices_bytes(&stocks[i].host) * (1 + stocks[i].count + stocks[i].peer.count);
    if (heir < list->count && (heir == index + 1 || kept < settings->device.memory_bytes / 4)) {
        stocks[heir] = stocks[index];
        stocks[index] = (stock){0};
    }
    stock_release(&stocks[index], settings);
}

static void run_cases(bench_settings *settings, const case_list *list, stock *stocks,
                      table *output) {
    table_begin(output, list);
    size_t i = 0;
    for (; i < list->count && settings_share_time(settings, 1, list->count - i); i++) {
        pm_error error;
        standings result;
        progress_show(list->cases[i].format.name, i, list->count);
        if (contest_run(settings, &list->cases[i], &stocks[i], &result, &error) == PM_OK)
            table_add(output, &list->cases[i], &result);
        else
            table_add_failure(output, &list->cases[i], &error);
        free(result.entrants);
        hand_on(settings, list, stocks, i);
    }
    output->skipped_cases = list->count - i;
    for (; i < list->count; i++) stock_release(&stocks[i], settings);
    table_end(output);
}

/* What follows the table. `json` is inside the outermost object, or NULL for text. */
static int conclude(const bench_options *options, const results *run, const results *old,
                    json_writer *json) {
    double tolerance = options->tolerance > 0 ? options->tolerance : USUAL_TOLERANCE;
    int status = options->baseline ? baseline_report(old, run, tolerance, json) : STATUS_OK;
    if (json) json_end_object(json);
    if (options->html && page_write_html(run, options->html) != STATUS_OK) status = STATUS_FAILED;
    if (options->svg && page_write_svg(run, options->svg) != STATUS_OK) status = STATUS_FAILED;
    return status;
}

static int measure(const bench_options *options, bench_settings *settings, const case_list *list,
                   const results *old) {
    stock *stocks = calloc(list->count, sizeof *stocks);
    if (!stocks) return FAIL("out of memory");
    results run = results_begin(settings);
    table output = {.settings = settings, .as_json = options->shared.json, .kept = &run};
    json_writer *json = output.as_json ? &output.json : NULL;
    run_cases(settings, list, stocks, &output);
    free(stocks);
    settings_limit_time(settings, 0);
    /* A sum that lacks cases would flatter the model. */
    if (settings->model && !output.skipped_cases) model_report(&run, json);
    if (options->floor || options->html || options->svg) floor_measure(settings, &run);
    floor_report(&run.floor, json);
    int status = conclude(options, &run, old, json);
    free(run.rows);
    if (!output.rows) return FAIL("nothing was timed: no route that matches applies to any case");
    return output.failures ? STATUS_FAILED : status;
}

static int list_cases(const bench_options *options, bench_settings *settings, case_list *list) {
    bool real_gpu = is_real_gpu(settings);
    double usual = real_gpu || case_options_given(&options->cases) ? METHOD_SECONDS : DEMO_SECONDS;
    settings_set_times(settings, options->seconds > 0 ? options->seconds : usual, options->warmup);
    TRY(case_options_list(&options->cases, real_gpu, list));
    for (bench_case *item = list->cases; item < list->cases + list->count; item++) {
        item->rounding = (pm_input_rounding)options->rounding;
        if (item->rounding != PM_INPUT_AS_IS && item->x_kind == ACTIVATIONS_OUTLIERS)
            return FAIL_USAGE("bench", "--round-x makes its own x, which has no outliers");
    }
    return STATUS_OK;
}

static int run_mode(const bench_options *options, bench_settings *settings, const case_list *list,
                    const results *old) {
    json_writer writer = {.stream = stdout}, *json = options->shared.json ? &writer : NULL;
    settings_limit_time(settings, options->time_limit);
    if (options->sides[0]) return compare_run(&options->shared, settings, options->sides, list);
    if (options->startup) return startup_run(settings, list, json);
    if (options->cliffs)
        return cliffs_run(settings, list,
                          options->tolerance > 0 ? options->tolerance : CLIFF_TOLERANCE, json);
    if (settings->device.kind == PM_DEVICE_CPU) settings->read_bandwidth = measure_read_bandwidth();
    return measure(options, settings, list, old);
}

static int run_on_device(const bench_options *options, bench_settings settings,
                         const results *old) {
    case_list list = {0};
    ggml_library ggml = {0};
    TRY(require_routes("bench", settings.context, settings.routes));
    int status = list_cases(options, &settings, &list);
    if (status == STATUS_OK && options->has_peer) {
        settings.ggml = &ggml;
        status = ggml_open(&ggml, options->ggml_folder, &settings.device, settings.threads,
                           options->shared.verbose);
    }
    if (status == STATUS_OK) status = run_mode(options, &settings, &list, old);
    ggml_close(&ggml);
    free(list.cases);
    return status;
}

static int run_anew(bench_options *options, const results *old) {
    TRY(case_options_open(&options->cases, "bench"));
    bench_settings settings;
    int status = settings_open(&settings, &options->shared, options->cases.file);
    settings.routes = options->routes;
    if (status == STATUS_OK) status = run_on_device(options, settings, old);
    pm_context_release(settings.context);
    pm_file_release(options->cases.file);
    return status;
}

static int run_from_saved(const bench_options *options, const results *old) {
    results run;
    json_writer json = {.stream = stdout};
    int status = results_read(options->saved, &run);
    if (status == STATUS_OK && options->shared.json) json_begin_object(&json, NULL);
    if (status == STATUS_OK)
        status = conclude(options, &run, old, options->shared.json ? &json : NULL);
    free(run.rows);
    return status;
}

static int check_options(const bench_options *options) {
    bool reports = options->baseline || options->html || options->svg;
    bool measures = options->routes || options->has_peer || options->floor;
    int modes = (options->sides[0] != NULL) + options->cliffs + options->startup;
    const char *conflict = NULL;
    if (options->ggml_folder && !options->has_peer)
        conflict = "--ggml-dir needs --vs ggml";
    else if (options->rounding != PM_INPUT_AS_IS && options->has_peer)
        conflict = "ggml has no --round-x";
    else if (options->tolerance > 0 && !options->baseline && !options->cliffs)
        conflict = "--tolerance needs --baseline or --cliffs";
    else if (modes > 1)
        conflict = "give only one of --compare, --cliffs and --startup";
    else if (modes && (reports || measures || options->saved))
        conflict = "any of --compare, --cliffs and --startup does not go with --route, --vs, "
                   "--floor, --baseline, --from, --html or --svg";
    else if (options->saved && !reports)
        conflict = "--from needs --html, --svg or --baseline";
    else if (options->saved && (measures || case_options_given(&options->cases)))
        conflict = "--from measures nothing, so it takes no cases, --route, --vs or --floor";
    return conflict ? FAIL_USAGE("bench", "%s", conflict) : STATUS_OK;
}

static int run(bench_options *options) {
    TRY(check_options(options));
    if (options->html) TRY(page_check_path(options->html));
    if (options->svg) TRY(page_check_path(options->svg));
    results old = {0};
    int status = options->baseline ? results_read(options->baseline, &old) : STATUS_OK;
    if (status == STATUS_OK)
        status = options->saved ? run_from_saved(options, &old) : run_anew(options, &old);
    free(old.rows);
    return status;
}

int bench_command(int argc, char **argv) {
    static const char *const peers[] = {"ggml", NULL};
    static const char *const roundings[] = {[PM_INPUT_AS_IS] = "none",
                                            [PM_INPUT_INT8_PER_TOKEN] = "token",
                                            [PM_INPUT_INT8_STATIC] = "static",
                                            NULL};
    bench_options options = {0};
    option_spec specs[] = {
        [CASE_OPTION_COUNT] = {"--route", "PATTERNS",
                               "Time every matching route that applies; '*' for all.",
                               .text = &options.routes},
        {"--vs", "PEER", "Time an installed ggml too, taking turns.", .choice = &options.peer,
         .choices = peers, .given = &options.has_peer},
        {"--ggml-dir", "FOLDER",
         "Where libggml is (default: $PACKMUL_GGML_DIR, or the usual places).",
         .text = &options.ggml_folder, .reads = true},
        {"--activations", "KIND",
         "What x is like. With outliers, 0.6% of its channels are 20 to 1000 times the rest, as in "
         "a real model (default: gaussian).",
         .choice = &options.cases.request.x_kind, .choices = ACTIVATIONS_NAMES},
        {"--round-x", "WAY", "Round x to 8 bits first, as ExecuTorch's linears may.",
         .choice = &options.rounding, .choices = roundings},
        {"--seconds", "S", "The most that one row's samples should take (default: 3).",
         .number = &options.seconds},
        {"--warmup", "S", "Seconds of work before each case is timed (default: 0.4).",
         .number = &options.warmup},
        {"--time-limit", "S",
         "Shorten the samples so that all cases take about this long, and leave out what does not "
         "fit.",
         .number = &options.time_limit},
        {"--cliffs", NULL, "Find the n that are slower than a larger n, or than two calls.",
         .flag = &options.cliffs},
        {"--startup", NULL, "Time opening the device, packing each weight and its first product.",
         .flag = &options.startup},
        {"--compare", "A B",
         "Time two ways in pairs, with a control. Each is a list of a route, a precision, a "
         "device, untuned, batch-invariant and chunk=N (tokens in one call), or default.",
         .text = &options.sides[0], .second_text = &options.sides[1]},
        {"--baseline", "FILE",
         "Compare with the --json output of an earlier run, and fail on a regression.",
         .text = &options.baseline, .reads = true},
        {"--tolerance", "PERCENT",
         "The slowdown that --baseline (default: 5) or --cliffs (3) lets pass.",
         .number = &options.tolerance},
        {"--floor", NULL, "Also measure the device's floor, as --html and --svg do.",
         .flag = &options.floor},
        {"--html", "FILE", "Write a page with time against n, a roofline and the table.",
         .text = &options.html, .writes = "<!doctype html>"},
        {"--svg", "FILE", "Write the plots of time against n alone.", .text = &options.svg,
         .writes = "<svg "},
        {"--from", "FILE", "Take the --json output of an earlier run, and measure nothing.",
         .text = &options.saved, .reads = true},
    };
    case_option_specs(&options.cases, BENCH_TOKENS_HELP, specs);
    const command_spec command = {
        .name = "bench",
        .usage = "[MODEL | --cases FILE | --type T -m M -n N -k K] [options]",
        .description = "Verify products against float64, then time them: 64 in a row, on cold "
                       "weights, the median of 7 runs. With no arguments, a few built-in cases. "
                       "Lists have commas between their items, and patterns may hold * and ?.",
        .examples = "packmul bench\n"
                    "packmul bench model.gguf\n"
                    "packmul bench --type q4_K,q6_K -m 4096 -n 1,16,512 -k 14336 --vs ggml\n"
                    "packmul bench --type q4_K -m 4096 -n 16 -k 14336 --route '*'\n"
                    "packmul bench --cases benchmarks/cases.tsv --class moe --json\n"
                    "packmul bench --type q4_K -m 4096 -n 32 -k 14336 --compare default chunk=8\n"
                    "packmul bench --type q4_K -m 4096 -n 1..64 -k 14336 --cliffs --time-limit 20\n"
                    "packmul bench --type q4_K -m 4096 -n 1..64 -k 14336 --html sweep.html",
        .options = specs,
        .option_count = COUNT_OF(specs),
        .shared = &options.shared,
        .shared_mask = SHARED_ALL,
    };
    int status;
    return options_parse(&command, argc, argv, &status) ? run(&options) : status;
}
