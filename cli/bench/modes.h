/* The ways in which bench runs a session's cases. Each prints as it goes. */
#ifndef CLI_BENCH_MODES_H
#define CLI_BENCH_MODES_H

#include "results.h"

/* Times each case, and adds its rows to `kept`. It leaves the report open. */
void table_run(session *on, results *kept);

/* These print a whole report, and return an exit status. */
int compare_run(session *on, const shared_options *shared, const char *const spellings[2]);
/* `tolerance` is in percent. Cliffs do not affect the status. */
int cliffs_run(session *on, double tolerance);
/* The context must be unused so far. */
int startup_run(session *on);

#endif
