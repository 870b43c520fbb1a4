/* Sets a run against an earlier one. */
#ifndef CLI_BENCH_BASELINE_H
#define CLI_BENCH_BASELINE_H

#include "results.h"

/* Prints the changes, as the field "baseline" unless `json` is NULL. It fails if a case has slowed
 * by more than `tolerance` percent and beyond both runs' noise, or if no case is in both. */
int baseline_report(const results *old, const results *run, double tolerance, json_writer *json);

#endif
