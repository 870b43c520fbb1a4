/* The products to time, from the command line, a file of cases, a model or the built-in set. */
#ifndef CLI_BENCH_CASES_H
#define CLI_BENCH_CASES_H

#include "json.h"
#include "problem/lists.h"
#include "problem/problem.h"
#include "text.h"

typedef enum activations { ACTIVATIONS_GAUSSIAN, ACTIVATIONS_OUTLIERS } activations;
extern const char *const ACTIVATIONS_NAMES[]; /* it ends with NULL */

typedef struct bench_case {
    char class_name[32];
    pm_format_info format;
    uint64_t m, n, k, batch, experts, used;
    pm_input_rounding rounding;
    activations x_kind;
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
int cases_from_model(case_list *list, const case_request *request, const pm_file *file);
int cases_from_file(case_list *list, const case_request *request, const char *path);
int cases_built_in(case_list *list, const case_request *request, bool large);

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

#endif
