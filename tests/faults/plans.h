/* Text with many plans, for tests of importing, exporting and saving them. */
#ifndef PM_TESTS_FAULTS_PLANS_H
#define PM_TESTS_FAULTS_PLANS_H

#include "support/fixture.h"

/* One for each m from `first_m` on, for the first route of the fixture's device. */
const char *plans_text(fixture *f, size_t first_m, size_t count);
/* Fails the test if a plan in `text` is cut short or run into the next. */
size_t count_plans(const char *text);
/* Those that a new context finds in the cache that `options` name. */
size_t count_saved_plans(const pm_context_options *options);

#endif
