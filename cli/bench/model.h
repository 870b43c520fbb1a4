/* Adds a model's cases up to a pass through it, for each n. */
#ifndef CLI_BENCH_MODEL_H
#define CLI_BENCH_MODEL_H

#include "results.h"

/* Prints the tables, or the field "passes" unless `json` is NULL. */
void model_report(const results *run, json_writer *json);

#endif
