#include "bench/request.h"
#include "commands.h"
#include "exchange.h"
#include "progress.h"
#include "report.h"
#include "session.h"
#include "shared.h"
#include "text.h"

#include <math.h>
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

typedef struct tune_job {
    const tune_options *options;
    pm_context *context;
    pm_device_info device;
    case_list list; /* empty if plans are only imported or exported */
    output_file output;
    json_writer json;
    bool quiet; /* as the plans go to standard output */
} tune_job;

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
    if (!given && job->device.kind != PM_DEVICE_SOFTWARE_GPU)
        return list_usual_shapes(&options->cases.request, &job->list);
    return case_options_list(&options->cases, false, &job->list);
}

static void begin_report(tune_job *job, size_t imported) {
    const char *precision = precision_name(shared_precision(&job->options->shared));
    if (job->options->shared.json) {
        json_begin_object(&job->json, NULL);
        json_put_text(&job->json, "version", pm_version());
        json_put_device(&job->json, "device", &job->device);
        json_put_text(&job->json, "precision", precision);
        json_put_count(&job->json, "imported", imported);
        json_begin_array(&job->json, "plans");
        return;
    }
    if (job->quiet) return;
    printf("%s: ", job->device.id);
    print_escaped(stdout, job->device.name);
    printf(job->list.count ? ", precision %s\n" : "\n", precision);
    if (imported) printf("Imported %zu plan%s.\n", imported, imported == 1 ? "" : "s");
    fflush(stdout);
}

static void end_report(tune_job *job, const tune_session *session, double seconds) {
    double gain = session->plans ? exp(session->gain_logarithms / (double)session->plans) : NAN;
    if (job->options->shared.json) {
        json_end_array(&job->json);
        json_put_number(&job->json, "mean_gain", gain);
        json_put_number(&job->json, "seconds", seconds);
        json_put_bool(&job->json, "interrupted", session->interrupted);
        json_end_object(&job->json);
    } else if (session->plans) {
        printf("\n%zu plan%s in %.1f s. The default route lost in %zu; the geometric mean of the "
               "gains is %.2f×.\n",
               session->plans, session->plans == 1 ? "" : "s", seconds, session->replaced, gain);
    }
    if (session->interrupted) report(PM_LOG_WARNING, "interrupted; what was found so far is kept");
}

static int work(tune_job *job, double start) {
    const tune_options *options = job->options;
    size_t imported = 0;
    TRY(list_cases(job));
    /* A path that cannot be written should not show only after all the tuning. */
    if (options->export_to) TRY(output_open(options->export_to, &job->output));
    if (options->import_from)
        TRY(plans_import(job->context, options->import_from, options->any_device, &imported));
    tune_session session = {.context = job->context,
                            .precision = shared_precision(&options->shared),
                            .seconds = options->seconds,
                            .every_n = !options->cases.cases && !options->cases.tokens,
                            .json = options->shared.json ? &job->json : NULL};
    begin_report(job, imported);
    int status = job->list.count ? tune_session_run(&session, &job->list) : STATUS_OK;
    end_report(job, &session, seconds_now() - start);
    TRY(status);
    if (options->export_to) TRY(plans_export(job->context, &job->output));
    return session.interrupted ? STATUS_INTERRUPTED : STATUS_OK;
}

static int run(tune_options *options) {
    double start = seconds_now();
    tune_job job = {.options = options, .json.stream = stdout};
    job.quiet = options->export_to && output_is_stdout(options->export_to);
    if (job.quiet && (options->shared.json || case_options_given(&options->cases)))
        return FAIL_USAGE("tune", "the plans and the report cannot both go to standard output");
    if (options->any_device && !options->import_from)
        return FAIL_USAGE("tune", "--any-device needs --import");
    int status = case_options_open(&options->cases, "tune");
    if (status == STATUS_OK)
        status = shared_open_context(&options->shared, &job.context, &job.device);
    if (status == STATUS_OK) status = work(&job, start);
    output_close(&job.output);
    free(job.list.cases);
    pm_context_release(job.context);
    pm_file_release(options->cases.file);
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
