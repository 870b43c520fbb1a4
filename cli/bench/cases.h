/* The products to time, from the command line, a file of cases, a model or the built-in set. */
#ifndef CLI_BENCH_CASES_H
#define CLI_BENCH_CASES_H

#include "problem/lists.h"
#include "problem/problem.h"

typedef struct bench_case {
    char class_name[32];
    pm_format_info format;
    uint64_t m, n, k, batch, experts, used;
    double floor, target; /* microseconds, or NaN */
    const char *tensor;   /* its name, if the weight is a model's */
    size_t tensor_index;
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
} case_request;

/* Each appends the cases that the request's filters leave, and returns an exit status. */
int cases_from_shape(case_list *list, const case_request *request);
int cases_from_model(case_list *list, const case_request *request, const pm_file *file);
int cases_from_file(case_list *list, const case_request *request, const char *path);
int cases_built_in(case_list *list, const case_request *request, bool large);

/* It points into `self`. */
problem case_problem(const bench_case *self);

#endif
