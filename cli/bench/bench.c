#include "bandwidth.h"
#include "commands.h"
#include "problem/basics.h"
#include "problem/workers.h"
#include "progress.h"
#include "request.h"
#include "shared.h"
#include "table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double USUAL_SECONDS = 3, DEMO_SECONDS = 0.3;

typedef struct bench_options {
    shared_options shared;
    case_options cases;
    const char *routes, *ggml_folder;
    double seconds, warmup;
    int peer;
    bool has_peer;
} bench_options;

static bool share_weights(const bench_case *a, const bench_case *b) {
    return cases_share_shape(a, b) && a->tensor == b->tensor;
}

/* Hands a case's weights on to the next case that wants them. Those that wait for a distant one may
 * take a quarter of the device's memory. */
static void hand_on(const bench_settings *settings, const case_list *list, stock *stocks,
                    size_t index) {
    size_t heir = index + 1;
    uint64_t kept = 0;
    while (heir < list->count && !share_weights(&list->cases[index], &list->cases[heir])) heir++;
    for (size_t i = index; i < list->count; i++)
        kept += matrices_bytes(&stocks[i].host) * (1 + stocks[i].count + stocks[i].peer.count);
    if (heir < list->count && (heir == index + 1 || kept < settings->device.memory_bytes / 4)) {
        stocks[heir] = stocks[index];
        stocks[index] = (stock){0};
    }
    stock_release(&stocks[index], settings);
}

static int run_cases(const bench_settings *settings, const case_list *list, bool as_json) {
    stock *stocks = calloc(list->count, sizeof *stocks);
    if (!stocks) return FAIL("out of memory");
    table output = {.settings = settings, .as_json = as_json};
    table_begin(&output, list);
    for (size_t i = 0; i < list->count; i++) {
        pm_error error;
        standings result;
        progress_show(list->cases[i].format.name, i, list->count);
        if (contest_run(settings, &list->cases[i], &stocks[i], &result, &error) == PM_OK)
            table_add(&output, &list->cases[i], &result);
        else
            table_add_failure(&output, &list->cases[i], &error);
        free(result.entrants);
        hand_on(settings, list, stocks, i);
    }
    free(stocks);
    table_end(&output);
    if (!output.rows) return FAIL("nothing was timed: no route that matches applies to any case");
    return output.failures ? STATUS_FAILED : STATUS_OK;
}

static int list_cases(const bench_options *options, bench_settings *settings, case_list *list) {
    pm_device_kind kind = settings->device.kind;
    bool real_gpu = kind == PM_DEVICE_DISCRETE_GPU || kind == PM_DEVICE_INTEGRATED_GPU;
    if (!real_gpu && !case_options_given(&options->cases)) settings->seconds = DEMO_SECONDS;
    return case_options_list(&options->cases, real_gpu, list);
}

static int run_on_device(const bench_options *options, bench_settings settings) {
    case_list list = {0};
    ggml_library ggml = {0};
    TRY(require_routes("bench", settings.context, settings.routes));
    int status = list_cases(options, &settings, &list);
    if (status == STATUS_OK && options->has_peer) {
        settings.ggml = &ggml;
        status = ggml_open(&ggml, options->ggml_folder, &settings.device, settings.threads,
                           options->shared.verbose);
    }
    bool on_cpu = status == STATUS_OK && settings.device.kind == PM_DEVICE_CPU;
    settings.read_bandwidth = on_cpu ? measure_read_bandwidth(settings.threads) : NAN;
    if (options->seconds > 0) settings.seconds = options->seconds;
    settings.warmup =
        options->warmup > 0 ? options->warmup : fmin(METHOD_WARMUP, settings.seconds / 2);
    if (status == STATUS_OK) status = run_cases(&settings, &list, options->shared.json);
    ggml_close(&ggml);
    free(list.cases);
    return status;
}

static int run(bench_options *options) {
    if (options->ggml_folder && !options->has_peer)
        return FAIL_USAGE("bench", "--ggml-dir needs --vs ggml");
    TRY(case_options_open(&options->cases, "bench"));
    bench_settings settings = {.device = PM_INIT(pm_device_info),
                               .model = options->cases.file,
                               .flags = shared_product_flags(&options->shared),
                               .routes = options->routes,
                               .precision = shared_precision(&options->shared),
                               .seconds = USUAL_SECONDS,
                               .threads = workers_count(options->shared.threads)};
    /* The library's own count may be lower than the peer's, under a container's quota. */
    if (options->has_peer) options->shared.threads = settings.threads;
    int status = shared_open_context(&options->shared, &settings.context, &settings.device);
    if (status == STATUS_OK) status = run_on_device(options, settings);
    pm_context_release(settings.context);
    pm_file_release(options->cases.file);
    return status;
}

int bench_command(int argc, char **argv) {
    static const char *const peers[] = {"ggml", NULL};
    bench_options options = {0};
    option_spec specs[] = {
        [CASE_OPTION_COUNT] = {"--route", "PATTERNS",
                               "Time every matching route that applies; '*' for all.",
                               .text = &options.routes},
        {"--vs", "PEER", "Time an installed ggml too, taking turns.", .choice = &options.peer,
         .choices = peers, .given = &options.has_peer},
        {"--ggml-dir", "FOLDER",
         "Where libggml is (default: $PACKMUL_GGML_DIR, or the usual places).",
         .text = &options.ggml_folder},
        {"--seconds", "S", "The most that one row's samples should take (default: 3).",
         .number = &options.seconds},
        {"--warmup", "S", "Seconds of work before each case is timed (default: 0.4).",
         .number = &options.warmup},
    };
    case_option_specs(&options.cases,
                      "Tokens, as in 1,8..12,512 (default: 1,16,512). With --cases, a filter.",
                      specs);
    const command_spec command = {
        .name = "bench",
        .usage = "[MODEL | --cases FILE | --type T -m M -n N -k K] [options]",
        .description = "Verify products against float64, then time them: 64 in a row, on cold "
                       "weights, the median of 7 runs. With no arguments, a few built-in cases. "
                       "Lists have commas between their items, and patterns may hold * and ?.",
        .examples = "packmul bench\n"
                    "packmul bench model.gguf -n 1,512\n"
                    "packmul bench --type q4_K,q6_K -m 4096 -n 1,16,512 -k 14336 --vs ggml\n"
                    "packmul bench --type q4_K -m 4096 -n 16 -k 14336 --route '*'\n"
                    "packmul bench --cases benchmarks/cases.tsv --class moe --json",
        .options = specs,
        .option_count = COUNT_OF(specs),
        .shared = &options.shared,
        .shared_mask = SHARED_ALL,
    };
    int status;
    return options_parse(&command, argc, argv, &status) ? run(&options) : status;
}
