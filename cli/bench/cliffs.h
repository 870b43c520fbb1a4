/* --cliffs: the n that are slower than a larger n, or than two calls that cover their rows. */
#ifndef CLI_BENCH_CLIFFS_H
#define CLI_BENCH_CLIFFS_H

#include "cases.h"
#include "settings.h"

/* `tolerance` is in percent, and `json` NULL for text. Returns an exit status, which cliffs do not
 * affect. */
int cliffs_run(bench_settings *settings, const case_list *list, double tolerance,
               json_writer *json);

#endif
