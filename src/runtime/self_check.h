/* Trying routes on small products with known answers, since drivers miscompile kernels. */
#ifndef PM_RUNTIME_SELF_CHECK_H
#define PM_RUNTIME_SELF_CHECK_H

#include "runtime/context.h"

/* The planner's pm_self_check_fn, whose `user` is the context. */
pm_status pm_self_check(void *user, const pm_plan_key *key, const pm_job *job,
                        const pm_route *route, pm_finding *finding, pm_error *error);

/* For a back end that has never run on its hardware: tries every route, unless an earlier context
 * has. Those that fail are no longer chosen, and `fault`, which is not NULL, tells of the first. */
pm_status pm_vet_routes(pm_context *context, pm_error *fault);

#endif
