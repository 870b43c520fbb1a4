/* A problem's operands other than the weights, made from its seed. */
#ifndef CLI_PROBLEM_INPUTS_H
#define CLI_PROBLEM_INPUTS_H

#include "matrices.h"

typedef struct inputs {
    problem task;
    array x, ids, bias, gate_bias, residual;
    array y; /* as it is before the product: poison, or the residual */
} inputs;

pm_status inputs_make(inputs *self, const problem *task, pm_error *error);
/* All but y, of which each run has a buffer of its own. */
pm_status inputs_upload(inputs *self, pm_context *context, pm_error *error);
void inputs_release(inputs *self);

/* Rounds one line of x as the problem's pm_input_rounding defines. */
void inputs_round(const problem *task, float *values);
/* The id that a line of y has, whether or not it names anything. */
int32_t inputs_id(const inputs *self, uint64_t line);
/* The matrix that a line of y uses, or -1. */
int64_t inputs_matrix(const inputs *self, uint64_t line);

/* With no route. `gate` is read only if the problem has one. */
pm_product inputs_product(const inputs *self, const resident *weight, const resident *gate,
                          pm_buffer *y);
pm_gather inputs_gather(const inputs *self, const resident *weight, pm_buffer *y);

#endif
