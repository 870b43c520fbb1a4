/* A run's figures, kept for what follows its table, or read back from its JSON. Times are in
 * microseconds, and NaN where they are unknown. */
#ifndef CLI_BENCH_RESULTS_H
#define CLI_BENCH_RESULTS_H

#include "cases.h"
#include "settings.h"

typedef struct result_row {
    bench_case item;
    char route[64];
    bool chosen, cut;
    double time, low, high, peer_time;
    double weight_bytes, operations;
} result_row;

/* What the device can do at best. The rates are 0 if it was not measured. */
typedef struct device_floor {
    double launch;
    double bytes_per_second, operations_per_second;
} device_floor;

typedef struct results {
    char version[32], device[256], driver[256], precision[16], peer[96];
    bool batch_invariant;
    device_floor floor;
    result_row *rows; /* malloc'd; those of one case follow each other, from the fastest */
    size_t count;
} results;

results results_begin(const bench_settings *settings);
/* Both return an exit status. Free the rows even after a failure. */
int results_add(results *self, const result_row *row);
int results_read(const char *path, results *self);

/* Whether the row has a time and speaks for its case: the planner's choice, or else the fastest. */
bool results_is_main(const results *self, const result_row *row);
/* NaN without a floor. */
double floor_time(const device_floor *floor, const result_row *row);

#endif
