/* The device, and how to time products on it. */
#ifndef CLI_BENCH_SETTINGS_H
#define CLI_BENCH_SETTINGS_H

#include "ggml.h"
#include "shared.h"

typedef struct bench_settings {
    pm_context *context;
    pm_device_info device;
    const pm_file *model;     /* or NULL */
    const ggml_library *ggml; /* or NULL */
    const char *routes;       /* patterns; NULL for the planner's choice alone */
    pm_precision precision;
    uint64_t flags; /* of each product */
    double seconds, warmup;
    double opening_seconds;      /* that the device took */
    double time_limit, deadline; /* of the whole run, or infinite; the latter on the clock */
    double case_seconds;         /* the part of that for the case at hand */
    double read_bandwidth;       /* bytes per second; NaN unless the device is the CPU */
    size_t threads;
} bench_settings;

/* Returns an exit status. Release the context even after a failure. */
int settings_open(bench_settings *self, const shared_options *shared, const pm_file *model);
/* A `warmup` of 0 takes the usual one. */
void settings_set_times(bench_settings *self, double seconds, double warmup);
/* From now. 0 is none. */
void settings_limit_time(bench_settings *self, double seconds);
/* Gives the next `taken` of `left` cases their part of the time that remains. With none left, it
 * warns and returns false. */
bool settings_share_time(bench_settings *self, size_t taken, size_t left);
/* For the samples of each of a case's `rows`. */
double settings_row_seconds(const bench_settings *self, size_t rows);
double settings_warmup(const bench_settings *self);
bool is_real_gpu(const bench_settings *self);

/* Opens a report's outermost object, with the fields that say how it ran. */
void settings_begin_json(const bench_settings *self, json_writer *json);
/* The same on stdout, without ending the line. */
void settings_print(const bench_settings *self);

#endif
