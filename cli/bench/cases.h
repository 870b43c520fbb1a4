/* The products to time, from the command line, a file of cases, a model or the built-in set. */
#ifndef CLI_BENCH_CASES_H
#define CLI_BENCH_CASES_H

#include "base/json.h"
#include "base/lists.h"
#include "base/options.h"
#include "base/text.h"
#include "problem/problem.h"

typedef enum activations { ACTIVATIONS_GAUSSIAN, ACTIVATIONS_OUTLIERS } activations;
extern const char *const ACTIVATIONS_NAMES[], *const DTYPE_NAMES[]; /* each ends with NULL */

typedef struct bench_case {
    char class_name[32];
    pm_format_info format;
    uint64_t m, n, k, batch, experts, used;
    pm_input_rounding rounding;
    activations x_kind;
    pm_dtype dtype;       /* of x and y */
    double floor, target; /* microseconds, or NaN */
    const char *tensor;   /* its name, if the weight is a model's */
    size_t tensor_index;
    uint64_t uses; /* products like it in one pass through the model; 0 without a model */
    bool is_head;  /* it gives the logits, which a prompt needs for its last token alone */
} bench_case;

typedef struct case_list {
    bench_case *cases; /* malloc'd */
    size_t count;
} case_list;

/* What the options say. NULL and 0 stand for those that were not given. */
typedef struct case_request {
    const char *formats, *classes, *tensors;
    size_list tokens;
    uint64_t m, k, batch, experts, used;
    int x_kind; /* the activations of each case that does not name its own */
} case_request;

/* Each appends the cases that the request's filters leave, and returns an exit status. */
int cases_append(case_list *list, const case_request *request, const bench_case *item);
int cases_from_shape(case_list *list, const case_request *request);
int cases_from_file(case_list *list, const case_request *request, const char *path);

/* Fills in the format, and the class if there is none, and checks that the case can be run. */
pm_status case_complete(bench_case *self, const char *format, pm_error *error);
/* It points into `self`. */
problem case_problem(const bench_case *self);
/* Whether they differ at most in n, and in the values of their weights. */
bool cases_share_shape(const bench_case *a, const bench_case *b);
bool cases_share_weights(const bench_case *a, const bench_case *b);
/* "1", or "8/128" for experts. */
short_text case_batch(const bench_case *self);
/* What follows a label of the case: ", outliers" or nothing. */
const char *case_outliers_note(const bench_case *self);
/* The fields that stand for a case in every command's JSON. */
void case_put_shape(json_writer *json, const bench_case *self, uint64_t n);
/* The first columns of a table, on stdout. */
enum { CASE_FORMAT_WIDTH = 16 };
#define CASE_SHAPE_HEADING "type                  m     n      k  batch"
void case_print_shape(const bench_case *self);
/* A message that names the case, and `who` unless that is NULL. */
void case_report(pm_log_level level, const bench_case *item, const char *who, const char *what);

/* The options that name products, which bench, tune and explain share. */
enum { CASE_OPTION_COUNT = 11 };

#define BENCH_TOKENS_HELP                                                                          \
    "Tokens, as in 1,8..12,512 (default: 1,16,512, or 1,512 for MODEL). With --cases, a filter."

/* Start it as {0}. */
typedef struct case_options {
    case_request request;
    const char *model, *cases, *tokens;
    pm_file *file; /* the model, once it is open; the session releases it */
} case_options;

/* Fills the first CASE_OPTION_COUNT entries. */
void case_option_specs(case_options *self, const char *tokens_help, option_spec *specs);
/* Whether they name anything, and do not just filter. */
bool case_options_given(const case_options *self);

/* Both return an exit status. The first checks the options and opens the model. The second takes
 * the built-in cases, `large` or small, if none are given. */
int case_options_open(case_options *self, const char *command);
int case_options_list(const case_options *self, bool large, case_list *list);

#endif
