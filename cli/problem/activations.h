/* The values of x. */
#ifndef CLI_PROBLEM_ACTIVATIONS_H
#define CLI_PROBLEM_ACTIVATIONS_H

#include "problem.h"

/* One line of k values. */
void activations_make(const problem *task, uint64_t line, uint64_t stream, float *values);
/* Rounds one line as the problem's pm_input_rounding defines. */
void activations_round(const problem *task, float *values);

#endif
