/* Runs a plan on many threads. */
#ifndef CLI_CHECK_RUNNER_H
#define CLI_CHECK_RUNNER_H

#include "ledger.h"

/* Opens the contexts that the trials need beside `context`, runs them and prints the outcome.
 * `model` may be NULL. Returns an exit status. */
int runner_run(plan *work, const plan_request *request, pm_context *context, const pm_file *model,
               ledger *book);

#endif
