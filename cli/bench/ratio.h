/* Paired timings, and their statistics with no assumption about their distribution. */
#ifndef CLI_BENCH_RATIO_H
#define CLI_BENCH_RATIO_H

#include "arena.h"

#include <math.h>

/* With fewer, not even the least and the greatest enclose the median 95 times in 100. */
enum { LEAST_PAIRS = 6, MOST_PAIRS = PM_TIMER_MOST_SAMPLES };

/* A median and its 95% confidence interval. */
typedef struct ratio {
    double median, low, high;
} ratio;

typedef enum ratio_verdict { RATIO_SAME, RATIO_ABOVE, RATIO_BELOW } ratio_verdict;

/* For samples that fit `seconds`, if one product of each side takes `round` in all. */
uint64_t pairs_products(double seconds, double round);
/* Gives each timer the same number of fresh samples, in every order. `round` is for one sample of
 * each. */
void pairs_measure(pm_timer *const *timers, size_t count, double seconds, double round);
/* Of one timer's samples over the other's. */
ratio ratio_between(const pm_timer *above, const pm_timer *below);

/* It sorts the values, of which there are from LEAST_PAIRS to MOST_PAIRS. */
ratio ratio_of(double *values, size_t count);
/* A difference counts if all of its interval lies further from 1 than the control's median does,
 * and its median further than any of the control's interval. */
ratio_verdict ratio_judge(ratio measured, ratio control);

/* A NaN median stands for none. */
void ratio_put(json_writer *json, const char *key, ratio value);
/* A column of a table on stdout. */
void ratio_print(ratio value);

/* The geometric mean and the extremes of some ratios, which are NaN while there are none. */
typedef struct ratio_summary {
    size_t count;
    double logarithms, mean, least, greatest;
} ratio_summary;

#define NO_RATIOS ((ratio_summary){0, 0, NAN, NAN, NAN})

/* It passes over a NaN. */
void ratio_summary_add(ratio_summary *self, double value);

#endif
