/* Verifies and times one case by bench's method: our routes and the peer, side by side. */
#ifndef CLI_BENCH_CONTEST_H
#define CLI_BENCH_CONTEST_H

#include "arena.h"

enum { HOPELESS_RATIO = 3 };

typedef struct standings {
    entrant *entrants;             /* malloc'd: our routes from the fastest, then any peer */
    size_t routes, skipped_routes; /* the latter for the time limit */
    const entrant *peer;           /* or NULL */
    weight_usage usage;
} standings;

/* It fails only if the case cannot be set up. Each entrant has an outcome of its own. */
pm_status contest_run(session *on, const bench_case *item, standings *result, pm_error *error);

/* Sets each entrant's products and samples to fit `seconds`. */
void contest_plan(entrant *all, size_t count, double seconds);
/* Warms up, and takes the samples in turns. */
void contest_measure(entrant *all, size_t count, double warmup);

#endif
