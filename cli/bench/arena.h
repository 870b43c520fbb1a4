/* One case's operands on one device, and what y should be. */
#ifndef CLI_BENCH_ARENA_H
#define CLI_BENCH_ARENA_H

#include "cases.h"
#include "peer.h"
#include "settings.h"

/* A weight and its copies, kept from one n to the next. Start it as {0}. */
typedef struct stock {
    matrices host;
    resident copies[METHOD_PRODUCTS];
    size_t count;
    peer_weights peer;
} stock;

void stock_release(stock *self, const bench_settings *settings);

typedef struct weight_usage {
    uint64_t copies, wanted_copies;
    double weight_bytes, operations; /* of one product */
} weight_usage;

typedef struct arena {
    const bench_settings *settings;
    stock *weights;
    weight_usage usage;
    double packing_seconds; /* of the last copy that was made */
    inputs data;
    reference expected;
    pm_buffer *y;
    /* A token's experts move on each time the copies come round again, or the cache would hold the
     * few that it uses. Both are [turns][n][slots]. */
    int32_t *ids;
    pm_buffer *id_buffer;
} arena;

/* With one copy of the weight in use. Close it even after a failure. */
pm_status arena_open(arena *self, const bench_settings *settings, const bench_case *item,
                     stock *weights, pm_error *error);
void arena_close(arena *self);
/* Sets how many copies the products rotate over. */
pm_status arena_grow(arena *self, size_t count, pm_error *error);
/* The product at this place in a sample. */
pm_product arena_product(const arena *self, size_t index);

/* An entrant's `run`, whose state is a recording. */
pm_status arena_submit(entrant *self, double *device_seconds, pm_error *error);
/* Computes the reference, which the next function needs. */
pm_status arena_expect(arena *self, pm_error *error);
/* Gives an entrant of one product its first run, and its outcome. */
void arena_verify(arena *self, entrant *ours);

#endif
