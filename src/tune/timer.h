/* The timer of pm_tune() and of `packmul bench`. It uses only the public API, since the command
 * compiles it too. */
#ifndef PM_TUNE_TIMER_H
#define PM_TUNE_TIMER_H

#include "packmul.h"

/* Products rotate over copies of the weight that fill this, so that no cache holds them. */
enum { PM_TIMER_COLD_BYTES = 256 << 20, PM_TIMER_MOST_SAMPLES = 42 };
/* An idle GPU needs about this much work to regain its clocks. */
#define PM_TIMER_WARMUP_SECONDS 0.4

/* Times some products in a row. After a failure it runs no more. */
typedef struct pm_timer {
    pm_recording *recording;
    uint64_t products;
    /* Runs them in place of pm_timer_submit(), unless it is NULL. */
    pm_status (*run)(const struct pm_timer *self, double *device_seconds, pm_error *error);
    void *user;
    bool leads_in; /* an untimed run comes before each sample */
    pm_error failure;
    size_t samples;
    double wall[PM_TIMER_MOST_SAMPLES], device[PM_TIMER_MOST_SAMPLES]; /* seconds for one product */
} pm_timer;

pm_status pm_timer_submit(const pm_timer *self, double *device_seconds, pm_error *error);
/* Runs the timers in turns for this long and at least once, and takes no samples. */
void pm_timer_warm_up(pm_timer *const *timers, size_t count, double seconds);
void pm_timer_sample(pm_timer *self);
/* Takes a sample of each. Round 0 goes in the order given, and six rounds take two or three timers
 * in every order equally often. */
void pm_timer_round(pm_timer *const *timers, size_t count, size_t round);
/* The failure of the first timer that has one. */
pm_status pm_timer_status(pm_timer *const *timers, size_t count, pm_error *error);

typedef struct pm_quartiles {
    double low, median, high;
    double low_median; /* the lower of two in the middle, where `median` is their mean */
} pm_quartiles;

/* Of up to PM_TIMER_MOST_SAMPLES values. With none, all are NaN. */
pm_quartiles pm_quartiles_of(const double *values, size_t count);
void pm_sort_doubles(double *values, size_t count);

#endif
