/* Prints the results as a table or as JSON, each row as soon as it is known. */
#ifndef CLI_BENCH_TABLE_H
#define CLI_BENCH_TABLE_H

#include "contest.h"
#include "json.h"
#include "ratio.h"
#include "results.h"

/* Start it with the first three fields. */
typedef struct table {
    const bench_settings *settings;
    bool as_json;
    results *kept; /* receives the rows */
    json_writer json;
    bool has_targets, has_outliers, any_cut, any_tuned;
    int format_width, route_width;
    size_t rows, failures, skipped_cases, skipped_routes;
    ratio_summary ratios, regrets, untuned_regrets;
} table;

void table_begin(table *self, const case_list *list);
/* Both also report each fault on stderr. */
void table_add(table *self, const bench_case *item, const standings *result);
void table_add_failure(table *self, const bench_case *item, const pm_error *error);
/* It leaves the outermost JSON object open, for more fields. */
void table_end(table *self);

#endif
