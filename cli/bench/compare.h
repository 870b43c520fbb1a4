/* bench --compare: two ways to compute each case, and whether they differ. */
#ifndef CLI_BENCH_COMPARE_H
#define CLI_BENCH_COMPARE_H

#include "cases.h"
#include "settings.h"

/* Returns an exit status. */
int compare_run(const shared_options *shared, const bench_settings *usual,
                const char *const spellings[2], const case_list *list);

#endif
