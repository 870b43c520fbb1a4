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
    double read_bandwidth; /* bytes per second; NaN unless the device is the CPU */
    size_t threads;
} bench_settings;

/* Returns an exit status. Release the context even after a failure. */
int settings_open(bench_settings *self, const shared_options *shared, const pm_file *model);
/* A `warmup` of 0 takes the usual one. */
void settings_set_times(bench_settings *self, double seconds, double warmup);
bool is_real_gpu(const bench_settings *self);

#endif
