/* Verifies and times one case: our routes and the peer, side by side. */
#ifndef CLI_BENCH_CONTEST_H
#define CLI_BENCH_CONTEST_H

#include "cases.h"
#include "peer.h"

typedef struct bench_settings {
    pm_context *context;
    pm_device_info device;
    const pm_file *model;     /* or NULL */
    const ggml_library *ggml; /* or NULL */
    const char *routes;       /* patterns; NULL for the planner's choice alone */
    pm_precision precision;
    uint64_t flags; /* of each product */
    double seconds, warmup;
    double read_bandwidth; /* bytes per second; NaN unless the device is the CPU */
    size_t threads;
} bench_settings;

/* A weight and its copies, kept from one n to the next. Start it as {0}. */
typedef struct stock {
    matrices host;
    resident copies[METHOD_PRODUCTS];
    size_t count;
    peer_weights peer;
} stock;

void stock_release(stock *self, const bench_settings *settings);

typedef struct standings {
    entrant *entrants; /* malloc'd: our routes from the fastest, then any peer */
    size_t routes;
    const entrant *peer; /* or NULL */
    uint64_t copies, wanted_copies;
    double weight_bytes, operations; /* of one product */
} standings;

/* It fails only if the case cannot be set up. Each entrant has an outcome of its own. */
pm_status contest_run(const bench_settings *settings, const bench_case *item, stock *weights,
                      standings *result, pm_error *error);

#endif
