#include "commands.h"
#include "report.h"
#include "runner.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct check_options {
    shared_options shared;
    plan_request request;
    const char *model;
    bool quick, full, list;
} check_options;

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

static int run_plan(const check_options *options, plan *work, const pm_file *model) {
    const char *routes = options->request.routes;
    pm_context *context;
    TRY(shared_open_context(&options->shared, &context, NULL));
    int status = STATUS_OK;
    for (list_item route; status == STATUS_OK && list_next(&routes, &route);)
        if (strcmp(route.text, "gather") != 0)
            status = require_routes("check", context, route.text);
    ledger book = {
        .lock = PTHREAD_MUTEX_INITIALIZER, .options = &options->shared, .model = options->model};
    if (status == STATUS_OK) status = runner_run(work, &options->request, context, model, &book);
    ledger_release(&book);
    pm_context_release(context);
    return status;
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
    if (status == STATUS_OK) status = run_plan(options, &work, model);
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
