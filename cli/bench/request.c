#include "request.h"

#include "report.h"

#include <string.h>

#define SIZE_OPTION(target) .count = &(target), .least = 1, .most = INT32_MAX

void case_option_specs(case_options *self, const char *tokens_help, option_spec *specs) {
    case_request *request = &self->request;
    const option_spec all[CASE_OPTION_COUNT] = {
        {"MODEL", NULL, "Take each format and shape of weight in this model.", .text = &self->model,
         .reads = true},
        {"--tensor", "PATTERNS", "Take these tensors of MODEL.", .text = &request->tensors},
        {"--cases", "FILE", "Take the rows of a table such as benchmarks/cases.tsv.",
         .text = &self->cases, .reads = true},
        {"--type", "FORMATS", "The weight formats. With MODEL or --cases, a filter.",
         .text = &request->formats},
        {"-m", "M", "Output features.", SIZE_OPTION(request->m)},
        {"-n", "LIST", tokens_help, .text = &self->tokens},
        {"-k", "K", "Input features.", SIZE_OPTION(request->k)},
        {"--batch", "B",
         "Matrices, each with its own x. Plain floats stay unpacked, as in attention.",
         SIZE_OPTION(request->batch)},
        {"--experts", "E", "Matrices of a mixture of experts.", SIZE_OPTION(request->experts)},
        {"--used", "U", "Experts for each token (default: 8).", SIZE_OPTION(request->used)},
        {"--class", "PATTERNS", "Only these classes of case: decode, batch, prefill, moe, ...",
         .text = &request->classes},
    };
    memcpy(specs, all, sizeof all);
}

bool case_options_given(const case_options *self) {
    return self->model || self->cases || self->request.m;
}

int case_options_open(case_options *self, const char *command) {
    case_request *request = &self->request;
    bool shaped = request->m || request->k || request->batch || request->experts;
    if (self->model && self->cases) return FAIL_USAGE(command, "give MODEL or --cases, not both");
    if (shaped && (self->model || self->cases))
        return FAIL_USAGE(command, "-m, -k, --batch and --experts do not go with %s",
                          self->model ? "MODEL" : "--cases");
    if (shaped && !(request->formats && request->m && request->k))
        return FAIL_USAGE(command, "a shape of your own needs --type, -m and -k");
    if (request->used && !request->experts && !self->model)
        return FAIL_USAGE(command, "--used needs --experts or MODEL");
    if (request->tensors && !self->model) return FAIL_USAGE(command, "--tensor needs MODEL");
    if (self->tokens) TRY(parse_tokens(command, self->tokens, &request->tokens));
    TRY(require_formats(command, request->formats));
    pm_error error;
    return self->model ? checked(pm_file_open(self->model, &self->file, &error), &error)
                       : STATUS_OK;
}

int case_options_list(const case_options *self, bool large, case_list *list) {
    const case_request *request = &self->request;
    if (self->file)
        TRY(cases_from_model(list, request, self->file));
    else if (self->cases)
        TRY(cases_from_file(list, request, self->cases));
    else
        TRY(request->m ? cases_from_shape(list, request) : cases_built_in(list, request, large));
    if (list->count) return STATUS_OK;
    return FAIL("there is no case to run, or --class, --type and -n leave none");
}
