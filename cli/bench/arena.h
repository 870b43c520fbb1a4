/* One case's operands on one device, what y should be, and the ways to compute it. */
#ifndef CLI_BENCH_ARENA_H
#define CLI_BENCH_ARENA_H

#include "session.h"

enum { METHOD_SAMPLES = 7 };

typedef struct weight_usage {
    uint64_t copies, wanted_copies;
    double weight_bytes, operations; /* of one product */
} weight_usage;

typedef struct arena {
    const session *on;
    pm_context *context;
    stock *weights;
    weight_usage usage;
    double packing_seconds; /* of the last copy that was made */
    inputs data;
    reference expected;
    bool has_expected;
    pm_buffer *y;
    /* A token's experts move on each time the copies come round again, or the cache would hold the
     * few that it uses. Both are [turns][n][slots]. */
    int32_t *ids;
    pm_buffer *id_buffer;
} arena;

/* How the library is asked to compute a case. */
typedef struct way {
    pm_precision precision;
    uint64_t flags;
    const char *route; /* NULL: the planner's choice */
    uint64_t chunk;    /* tokens in one call; 0: all */
    uint64_t tokens;   /* that the calls cover; 0: all */
} way;

/* One of our ways, or the peer. A wrong output counts as a failure of its timer. */
typedef struct entrant {
    pm_timer timer;
    way how;
    pm_route_info route;
    double error; /* of its output, or NaN */
    bool is_peer;
    bool chosen, chosen_untuned; /* by the planner, and by its estimates alone */
    double rough;                /* seconds for one product, from a run or two */
    bool hopeless;               /* so far behind the best that one sample will do */
    size_t wanted_samples;
} entrant;

/* With one copy of the weight in use. Close it even after a failure. */
pm_status arena_open(arena *self, session *on, pm_context *context, const bench_case *item,
                     pm_error *error);
void arena_close(arena *self);
/* Makes samples of this many products rotate over enough copies of the weight. */
pm_status arena_grow(arena *self, uint64_t products, pm_error *error);
/* The product at this place in a sample. */
pm_product arena_product(const arena *self, const way *how, size_t index);

/* Of one product, in the session's usual way. */
entrant entrant_make(const session *on);
/* Makes the entrant's recording anew, and finds its route if it has none. Threads may record
 * different entrants at once. */
void arena_record(const arena *self, entrant *ours);
/* Gives an entrant of one product its first run, and judges its output. */
void arena_verify(arena *self, entrant *each);
/* Takes a sample in place of all earlier ones, and returns its seconds for one product, by the
 * device's clock if there is one. They are NaN after a failure. */
double entrant_pace(entrant *self);
/* NULL if it has not failed. */
const char *entrant_fault(const entrant *self);
/* By the wall clock, for one product. They are NaN after a failure. */
pm_quartiles entrant_times(const entrant *self);

#endif
