/* The statistics of paired timings, with no assumption about their distribution. */
#ifndef CLI_BENCH_RATIO_H
#define CLI_BENCH_RATIO_H

#include "json.h"

#include <stddef.h>

/* With fewer, not even the least and the greatest enclose the median 95 times in 100. */
enum { LEAST_PAIRS = 6, MOST_PAIRS = 42 };

/* A median and its 95% confidence interval. */
typedef struct ratio {
    double median, low, high;
} ratio;

typedef enum ratio_verdict { RATIO_SAME, RATIO_ABOVE, RATIO_BELOW } ratio_verdict;

/* It sorts the values, of which there are from LEAST_PAIRS to MOST_PAIRS. */
ratio ratio_of(double *values, size_t count);
/* A difference counts if all of its interval lies further from 1 than the control's median does,
 * and its median further than any of the control's interval. */
ratio_verdict ratio_judge(ratio measured, ratio control);

/* A NaN median stands for none. */
void ratio_put(json_writer *json, const char *key, ratio value);
/* A column of a table on stdout. */
void ratio_print(ratio value);

/* The geometric mean and the extremes of some ratios. Start it as {0}. */
typedef struct ratio_summary {
    size_t count;
    double logarithms, least, greatest;
} ratio_summary;

/* It passes over a NaN. */
void ratio_summary_add(ratio_summary *self, double value);
/* Each is NaN if there were none. */
double ratio_summary_mean(const ratio_summary *self);
double ratio_summary_least(const ratio_summary *self);
double ratio_summary_greatest(const ratio_summary *self);

#endif
