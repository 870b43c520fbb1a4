/* One side of a comparison: a way to compute a case, as --compare spells it. */
#ifndef CLI_BENCH_SIDE_H
#define CLI_BENCH_SIDE_H

#include "arena.h"

/* It must not move once it is open, as its context logs through `shared`. */
typedef struct side {
    const char *spelling;
    shared_options shared;
    list_item device, route; /* empty if not given */
    uint64_t chunk;          /* tokens in one call; 0: all */
    uint64_t tokens;         /* that the calls cover; 0: all */
    bench_settings settings;
    bool owns_context;
} side;

/* What it does not say is as in `usual`. Returns an exit status; close it even after a failure. */
int side_open(side *self, const char *spelling, const shared_options *shared,
              const bench_settings *usual);
void side_close(side *self);

/* Makes the entrant's recording, of its `products`, and describes its route. */
pm_status side_record(const side *self, const arena *field, entrant *runner, pm_error *error);

#endif
