/* --startup: what comes before a product's first result. */
#ifndef CLI_BENCH_STARTUP_H
#define CLI_BENCH_STARTUP_H

#include "cases.h"
#include "settings.h"

/* The context must be unused so far. `json` is NULL for text. Returns an exit status. */
int startup_run(bench_settings *settings, const case_list *list, json_writer *json);

#endif
