#include "cases.h"

#include "base/report.h"
#include "problem/tensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { USUAL_SLOTS = 8, LARGEST_BATCH = 128 };

const char *const ACTIVATIONS_NAMES[] = {"gaussian", "outliers", NULL};
const char *const DTYPE_NAMES[] = {[PM_F32] = "f32", [PM_F16] = "f16", [PM_BF16] = "bf16", NULL};

static const size_list USUAL_TOKENS = {{1, 16, 512}, 3};
static const size_list MODEL_TOKENS = {{1, 512}, 2}, ONE_TOKEN = {{1}, 1};

static bool is_dense(const pm_format_info *format) { return format->bits >= 16; }

problem case_problem(const bench_case *self) {
    problem task = {.format = self->format.name, .m = self->m, .n = self->n, .k = self->k};
    task.unpacked = strcasecmp(self->class_name, "attention") == 0;
    task.batch[0] = task.weight_batch[0] = self->batch;
    task.rounding = self->rounding;
    task.x.type = task.y.type = self->dtype;
    if (self->x_kind == ACTIVATIONS_OUTLIERS) task.outliers = OUTLIERS_SCATTERED;
    if (self->rounding == PM_INPUT_INT8_STATIC) task.input_scale = 0.03F; /* x reaches 4 or so */
    if (self->experts) {
        task.experts = self->experts;
        task.batch[0] = self->used;
        task.id_values = IDS_CONSECUTIVE;
        task.x.order = "r1";
        task.y.order = "0r1";
    }
    return problem_completed(task);
}

bool cases_share_shape(const bench_case *a, const bench_case *b) {
    return strcmp(a->format.name, b->format.name) == 0 && a->m == b->m && a->k == b->k &&
           a->batch == b->batch && a->experts == b->experts && a->used == b->used &&
           a->x_kind == b->x_kind && a->dtype == b->dtype &&
           case_problem(a).unpacked == case_problem(b).unpacked;
}

short_text case_batch(const bench_case *self) {
    short_text batch;
    snprintf(batch.text, sizeof batch.text, self->experts ? "%u/%u" : "%u",
             (unsigned)(self->experts ? self->used : self->batch), (unsigned)self->experts);
    return batch;
}

const char *case_outliers_note(const bench_case *self) {
    return self->x_kind == ACTIVATIONS_OUTLIERS ? ", outliers" : "";
}

void case_put_shape(json_writer *json, const bench_case *self, uint64_t n) {
    json_put_text(json, "tensor", self->tensor);
    json_put_text(json, "format", self->format.name);
    json_put_count(json, "m", self->m);
    json_put_count(json, "n", n);
    json_put_count(json, "k", self->k);
    json_put_count(json, "batch", self->batch);
    json_put_count(json, "experts", self->experts);
    json_put_count(json, "used", self->used);
    json_put_text(json, "activations", ACTIVATIONS_NAMES[self->x_kind]);
    json_put_text(json, "dtype", DTYPE_NAMES[self->dtype]);
}

bool cases_share_weights(const bench_case *a, const bench_case *b) {
    return cases_share_shape(a, b) && a->tensor == b->tensor;
}

void case_report(pm_log_level level, const bench_case *item, const char *who, const char *what) {
    report(level, "%s m=%" PRIu64 " n=%" PRIu64 " k=%" PRIu64 "%s%s: %s", item->format.name,
           item->m, item->n, item->k, who ? ", " : "", who ? who : "", what);
}

void case_print_shape(const bench_case *self) {
    char label[sizeof self->format.name + 16];
    snprintf(label, sizeof label, "%s%s", self->format.name, case_outliers_note(self));
    print_padded(stdout, label, CASE_FORMAT_WIDTH);
    printf(" %6" PRIu64 " %5" PRIu64 " %6" PRIu64 " %6s", self->m, self->n, self->k,
           case_batch(self).text);
}

static const char *class_of(const bench_case *self) {
    if (self->experts) return "moe";
    if (self->batch > 1 && is_dense(&self->format)) return "attention";
    if (self->n == 1) return "decode";
    return self->n <= LARGEST_BATCH ? "batch" : "prefill";
}

pm_status case_complete(bench_case *self, const char *format, pm_error *error) {
    self->format = (pm_format_info)PM_INIT(pm_format_info);
    PASS_ON(pm_format_describe(format, &self->format, error));
    self->batch = larger(self->batch, 1);
    if (self->experts && !self->used) self->used = smaller(USUAL_SLOTS, self->experts);
    if (!*self->class_name)
        snprintf(self->class_name, sizeof self->class_name, "%s", class_of(self));
    if (!self->m || !self->n || !self->k)
        return REFUSE(error, PM_ERROR_ARGUMENT, "m, n and k must be at least 1");
    if (self->used > self->experts)
        return REFUSE(error, PM_ERROR_ARGUMENT, "more experts are used than there are");
    if (self->experts && self->batch > 1)
        return REFUSE(error, PM_ERROR_ARGUMENT, "a product has a batch or experts, not both");
    if (self->n * larger(self->batch, self->used) > INT32_MAX)
        return REFUSE(error, PM_ERROR_ARGUMENT, "tokens times batches must be below 2^31");
    problem task = case_problem(self);
    if (task.unpacked && (self->experts || !is_dense(&self->format)))
        return REFUSE(error, PM_ERROR_ARGUMENT, "attention takes f32, f16 or bf16 and no experts");
    pm_weight_desc desc = {.struct_size = sizeof desc,
                           .format = format,
                           .m = self->m,
                           .k = self->k,
                           .count = problem_matrices(&task)};
    pm_target sizes = PM_INIT(pm_target);
    return pm_source_sizes(&desc, &sizes, error);
}

int cases_append(case_list *list, const case_request *request, const bench_case *item) {
    bool listed = !request->tokens.count;
    for (size_t i = 0; i < request->tokens.count; i++)
        listed = listed || request->tokens.sizes[i] == item->n;
    if (!listed || !list_matches(request->classes, item->class_name) ||
        !formats_hold(request->formats, item->format.name))
        return STATUS_OK;
    bench_case *grown = realloc(list->cases, (list->count + 1) * sizeof *grown);
    if (!grown) return FAIL("out of memory");
    list->cases = grown;
    list->cases[list->count++] = *item;
    return STATUS_OK;
}

static int append_each_n(case_list *list, const case_request *request, const char *format,
                         const bench_case *shape, const size_list *tokens) {
    for (size_t i = 0; i < tokens->count; i++) {
        pm_error error;
        bench_case item = *shape;
        item.n = tokens->sizes[i];
        item.x_kind = (activations)request->x_kind;
        item.floor = item.target = NAN;
        TRY(checked(case_complete(&item, format, &error), &error));
        TRY(cases_append(list, request, &item));
    }
    return STATUS_OK;
}

static const size_list *tokens_of(const case_request *request) {
    return request->tokens.count ? &request->tokens : &USUAL_TOKENS;
}

int cases_from_shape(case_list *list, const case_request *request) {
    const bench_case shape = {.m = request->m,
                              .k = request->k,
                              .batch = request->batch,
                              .experts = request->experts,
                              .used = request->used};
    const char *formats = request->formats;
    for (list_item format; list_next(&formats, &format);)
        TRY(append_each_n(list, request, format.text, &shape, tokens_of(request)));
    return STATUS_OK;
}

static const char EMBEDDINGS[] = "token_embd.weight,position_embd.weight,*embed_tokens.weight,"
                                 "*tok_embeddings.weight,*wte.weight,*wpe.weight";
static const char POSITIONS[] = "position_embd.weight,*wpe.weight";
static const char HEADS[] = "output.weight,*lm_head.weight";

/* Embeddings are looked up and not multiplied by, unless a model without a head ties the two. */
static void count_uses(const pm_file *file, const pm_tensor_info *sample, bench_case *shape) {
    uint64_t layers = 0, heads = 0, embeddings = 0;
    bool has_head = false;
    for (size_t i = 0; i < pm_file_tensor_count(file); i++) {
        pm_tensor_info info = tensor_at(file, i);
        bool is_head = list_matches(HEADS, info.name);
        has_head = has_head || is_head;
        if (info.problem || info.rank < 2 || !tensors_alike(sample, &info) ||
            list_matches(POSITIONS, info.name) || list_matches("*.bias", info.name))
            continue;
        ++*(is_head ? &heads : list_matches(EMBEDDINGS, info.name) ? &embeddings : &layers);
    }
    shape->uses = layers + (has_head ? heads : embeddings);
    shape->is_head = !layers;
}

static int cases_from_model(case_list *list, const case_request *request, const pm_file *file) {
    size_t *indices, count;
    tensor_filter filter = {.names = request->tensors, .formats = request->formats};
    TRY(tensors_choose(file, &filter, &indices, &count));
    int status = STATUS_OK;
    for (size_t i = 0; i < count && status == STATUS_OK; i++) {
        pm_tensor_info info = tensor_at(file, indices[i]);
        bench_case shape = {
            .m = info.m, .k = info.k, .tensor = info.name, .tensor_index = indices[i]};
        if (info.count > 1) {
            shape.experts = info.count;
            shape.used = smaller(request->used, info.count);
        }
        shape.uses = 1;
        if (!request->tensors) count_uses(file, &info, &shape);
        const size_list *usual = shape.is_head ? &ONE_TOKEN : &MODEL_TOKENS;
        if (shape.uses)
            status = append_each_n(list, request, info.format, &shape,
                                   request->tokens.count ? &request->tokens : usual);
    }
    free(indices);
    return status;
}

static int cases_built_in(case_list *list, const case_request *request, bool large) {
    static const char *const formats[] = {"q4_K", "q6_K"};
    static const size_list few_tokens = {{1, 16, 64}, 3};
    const bench_case shape = {.m = large ? 4096 : 512, .k = large ? 14336 : 1024};
    const size_list *tokens = large || request->tokens.count ? tokens_of(request) : &few_tokens;
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        TRY(append_each_n(list, request, formats[i], &shape, tokens));
    return STATUS_OK;
}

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
