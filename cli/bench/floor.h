/* The device's floor: the least time of a product, and the best rates that products reach on it. */
#ifndef CLI_BENCH_FLOOR_H
#define CLI_BENCH_FLOOR_H

#include "results.h"

/* Times three products that each meet one limit alone. No row of `run` lies below the result. */
void floor_measure(const bench_settings *settings, results *run);
/* Prints it if it was measured, or the field "floor" unless `json` is NULL. */
void floor_report(const device_floor *floor, json_writer *json);

#endif
