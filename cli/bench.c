#include "base/report.h"
#include "bench/modes.h"
#include "commands.h"

#include <stdlib.h>

static const double USUAL_SECONDS = 3, DEMO_SECONDS = 0.3, USUAL_TOLERANCE = 5, CLIFF_TOLERANCE = 3;

typedef struct bench_options {
    shared_options shared;
    case_options cases;
    const char *routes, *ggml_folder, *sides[2], *baseline, *saved, *html, *svg;
    double seconds, warmup, time_limit, tolerance;
    int peer, rounding, dtype; /* the last two are a pm_input_rounding and a pm_dtype */
    bool has_peer, floor, cliffs, startup;
} bench_options;

/* What follows the table. `json` is inside the outermost object, or NULL for text. */
static int conclude(const bench_options *options, const results *run, const results *old,
                    json_writer *json) {
    double tolerance = options->tolerance > 0 ? options->tolerance : USUAL_TOLERANCE;
    int status = options->baseline ? baseline_report(old, run, tolerance, json) : STATUS_OK;
    if (options->html && page_write_html(run, options->html) != STATUS_OK) status = STATUS_FAILED;
    if (options->svg && page_write_svg(run, options->svg) != STATUS_OK) status = STATUS_FAILED;
    return status;
}

static int measure(const bench_options *options, session *on, const results *old) {
    if (on->device.kind == PM_DEVICE_CPU) on->read_bandwidth = measure_read_bandwidth();
    results run = results_begin(on);
    table_run(on, &run);
    /* A sum that lacks cases would flatter the model. */
    if (on->model && on->done == on->list.count) model_report(&run, on->json);
    if (options->floor || options->html || options->svg) floor_measure(on, &run);
    floor_report(&run.floor, on->json);
    int status = conclude(options, &run, old, on->json);
    if (session_end_report(on) != STATUS_OK) status = STATUS_FAILED;
    free(run.rows);
    return run.count ? status
                     : FAIL("nothing was timed: no route that matches applies to any case");
}

static int run_session(const bench_options *options, session *on, ggml_library *ggml,
                       const results *old) {
    on->routes = options->routes;
    TRY(require_routes("bench", on->context, on->routes));
    TRY(case_options_list(&options->cases, is_real_gpu(on), &on->list));
    for (bench_case *item = on->list.cases; item < on->list.cases + on->list.count; item++) {
        item->rounding = (pm_input_rounding)options->rounding;
        item->dtype = (pm_dtype)options->dtype;
        if (item->rounding != PM_INPUT_AS_IS && item->x_kind == ACTIVATIONS_OUTLIERS)
            return FAIL_USAGE("bench", "--round-x makes its own x, which has no outliers");
    }
    if (options->has_peer) {
        on->ggml = ggml;
        TRY(ggml_open(ggml, options->ggml_folder, &on->device, on->threads,
                      options->shared.verbose));
    }
    double usual =
        is_real_gpu(on) || case_options_given(&options->cases) ? USUAL_SECONDS : DEMO_SECONDS;
    session_set_times(on, options->seconds > 0 ? options->seconds : usual, options->warmup,
                      options->time_limit);
    if (options->sides[0]) return compare_run(on, &options->shared, options->sides);
    if (options->startup) return startup_run(on);
    if (options->cliffs)
        return cliffs_run(on, options->tolerance > 0 ? options->tolerance : CLIFF_TOLERANCE);
    return measure(options, on, old);
}

static int run_anew(bench_options *options, const results *old) {
    session on;
    ggml_library ggml = {0};
    int status = session_open(&on, "bench", &options->shared, &options->cases);
    if (status == STATUS_OK) status = run_session(options, &on, &ggml, old);
    session_close(&on);
    ggml_close(&ggml);
    return status;
}

static int run_from_saved(const bench_options *options, const results *old) {
    results run;
    json_writer json = {.stream = stdout};
    int status = results_read(options->saved, &run);
    if (status == STATUS_OK) {
        if (options->shared.json) json_begin_object(&json, NULL);
        status = conclude(options, &run, old, options->shared.json ? &json : NULL);
        if (options->shared.json) json_end_object(&json);
    }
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
    else if (options->dtype != PM_F32 && options->has_peer)
        conflict = "ggml takes x and y only in f32";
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
        {"--dtype", "TYPE", "The type of x and y (default: f32).", .choice = &options.dtype,
         .choices = DTYPE_NAMES},
        {"--round-x", "WAY",
         "Round x to 8 bits first, as ExecuTorch's linears may. That counts in the time.",
         .choice = &options.rounding, .choices = roundings},
        {"--seconds", "S",
         "The most that one row's samples should take (default: 3, or 0.3 for the built-in cases "
         "without a GPU).",
         .number = &options.seconds},
        {"--warmup", "S",
         "Seconds of work before each case is timed (default: 0.4, or half of --seconds if that is "
         "less). Raise it if the GPU idles through seconds of compiling.",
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
