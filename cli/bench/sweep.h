/* Times one weight at many n, and sets each n against the ways that might beat it. */
#ifndef CLI_BENCH_SWEEP_H
#define CLI_BENCH_SWEEP_H

#include "ratio.h"
#include "side.h"

typedef enum rival_kind { RIVAL_LARGER, RIVAL_TWO_CALLS, RIVALS } rival_kind;

typedef struct rival {
    uint64_t tokens; /* the larger n, or those of the first of two calls; 0: there is none */
    ratio loss;      /* the step's own time over the rival's */
} rival;

typedef struct sweep_step {
    uint64_t n;
    const char *route;
    double seconds;
    rival rivals[RIVALS];
} sweep_step;

/* Fills in the steps, which have their n, each above the last. `item` has the largest. */
pm_status sweep_run(const bench_settings *settings, const bench_case *item, sweep_step *steps,
                    size_t count, pm_error *error);

#endif
