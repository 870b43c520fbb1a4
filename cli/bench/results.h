/* A run's figures, kept for what follows its table, or read back from its JSON. Times are in
 * microseconds, and NaN where they are unknown. */
#ifndef CLI_BENCH_RESULTS_H
#define CLI_BENCH_RESULTS_H

#include "session.h"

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

results results_begin(const session *on);
/* Both return an exit status. Free the rows even after a failure. */
int results_add(results *self, const result_row *row);
int results_read(const char *path, results *self);

/* Whether the row has a time and speaks for its case: the planner's choice, or else the fastest. */
bool results_is_main(const results *self, const result_row *row);
/* NaN without a floor. */
double floor_time(const device_floor *floor, const result_row *row);

/* The bytes per second at which the workers read host memory that no cache holds, or NaN. That
 * limits a product of one token on the CPU. */
double measure_read_bandwidth(void);
/* Times three products that each meet one limit alone. No row of `run` lies below the result. */
void floor_measure(session *on, results *run);
/* Prints it if it was measured, or the field "floor" unless `json` is NULL. */
void floor_report(const device_floor *floor, json_writer *json);

/* Adds a model's cases up to a pass through it, for each n. Prints the tables, or the field
 * "passes" unless `json` is NULL. */
void model_report(const results *run, json_writer *json);

/* Prints the changes, as the field "baseline" unless `json` is NULL. It fails if a case has slowed
 * by more than `tolerance` percent and beyond both runs' noise, or if no case is in both. */
int baseline_report(const results *old, const results *run, double tolerance, json_writer *json);

/* Lets a wrong path show before the run, and changes no file. All three return an exit status. */
int page_check_path(const char *path);
/* These write the run as one self-contained page, or its plots as one picture. */
int page_write_html(const results *run, const char *path);
int page_write_svg(const results *run, const char *path);

#endif
