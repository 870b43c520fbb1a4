/* Verifies and times one case: our routes and the peer, side by side. */
#ifndef CLI_BENCH_CONTEST_H
#define CLI_BENCH_CONTEST_H

#include "arena.h"

typedef struct standings {
    entrant *entrants;             /* malloc'd: our routes from the fastest, then any peer */
    size_t routes, skipped_routes; /* the latter for the time limit */
    const entrant *peer;           /* or NULL */
    weight_usage usage;
} standings;

/* It fails only if the case cannot be set up. Each entrant has an outcome of its own. */
pm_status contest_run(const bench_settings *settings, const bench_case *item, stock *weights,
                      standings *result, pm_error *error);

#endif
