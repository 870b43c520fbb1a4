/* The method: how often, for how long and in what order the entrants of one case run. */
#ifndef CLI_BENCH_TIMING_H
#define CLI_BENCH_TIMING_H

#include "problem/verdict.h"

enum { METHOD_PRODUCTS = 64, METHOD_SAMPLES = 7, METHOD_BYTES = 256 << 20, HOPELESS_RATIO = 3 };
#define METHOD_WARMUP 0.4
#define METHOD_SECONDS 3.0

typedef struct entrant entrant;

/* One of our routes, or the peer. */
struct entrant {
    /* Runs its `products` in a row and waits. `device_seconds` is NaN if it cannot tell. */
    pm_status (*run)(entrant *self, double *device_seconds, pm_error *error);
    void *state;
    bool is_peer;
    pm_route_info route;
    bool chosen, chosen_untuned; /* by the planner, and by its estimates alone */

    verdict outcome;   /* an entrant with a fault runs no more */
    double rough;      /* seconds for one product, from a run or two */
    bool hopeless;     /* so far behind the best that one sample will do */
    uint64_t products; /* in one sample */
    uint64_t wanted_samples, samples;
    double wall[METHOD_SAMPLES], device[METHOD_SAMPLES]; /* seconds for one product */
};

/* The first run, of one product, which is also the one to verify. */
void timing_first_run(entrant *self);
/* Sets each entrant's products and samples to fit `seconds`. */
void timing_plan(entrant *all, size_t count, double seconds);
/* One run. It gives the seconds for one product, or false if the entrant has a fault. */
bool timing_run(entrant *self, double *wall, double *device);
/* Warms up, and takes the samples in turns. */
void timing_measure(entrant *all, size_t count, double warmup);

/* Medians for one product, or NaN if it has a fault. */
double entrant_seconds(const entrant *self);
/* The samples at the lower and the upper quartile, by the wall clock. */
double entrant_low_seconds(const entrant *self);
double entrant_high_seconds(const entrant *self);
double entrant_device_seconds(const entrant *self);

/* Sorts the values, of which there is at least one. */
double sorted_median(double *values, size_t count);

#endif
