/* Channels of x that are far larger than the rest, as real models have, and weights to match. */
#ifndef CLI_PROBLEM_OUTLIERS_H
#define CLI_PROBLEM_OUTLIERS_H

#include "matrices.h"

/* Puts the problem's outliers into one line of k ordinary values. */
void outliers_insert(const problem *task, uint64_t line, uint64_t stream, float *values);

/* Makes the weights of each outlier channel as much smaller as the channel is larger, or zero where
 * the format's steps are too coarse for that. It can do so for q4_K, q6_K and the formats of
 * pm_quantize(), and leaves the weights of other formats as they are. */
pm_status outliers_match_weights(const problem *task, matrices *weights, pm_error *error);

#endif
