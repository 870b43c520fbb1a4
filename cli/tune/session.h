/* Tunes a list of cases, and prints each plan as it is found. */
#ifndef CLI_TUNE_SESSION_H
#define CLI_TUNE_SESSION_H

#include "bench/cases.h"
#include "json.h"

/* Start it with the first five fields. */
typedef struct tune_session {
    pm_context *context;
    pm_precision precision;
    double seconds;
    bool every_n;      /* or else just the cases' own */
    json_writer *json; /* inside an array; NULL for a table */

    const bench_case **firsts; /* of each shape */
    size_t plans, replaced;
    double gain_logarithms;
    bool interrupted;
} tune_session;

/* Ctrl-C ends it early, with `interrupted` set. Returns an exit status. */
int tune_session_run(tune_session *self, const case_list *list);

#endif
