/* Every kind of job in plain C, for any layout, on memory whose addresses are the host's. Results
 * do not depend on the number of threads, nor a token's on the other tokens. */
#ifndef PM_BACKENDS_REFERENCE_REFERENCE_H
#define PM_BACKENDS_REFERENCE_REFERENCE_H

#include "backends/backend.h"

/* It declines nothing. */
const char *pm_reference_assess(const pm_device *device, const pm_route *route, const pm_job *job,
                                pm_work *work);

/* A job's tasks may run in any order, and at the same time. */
size_t pm_reference_tasks(const pm_job *job);
void pm_reference_run(const pm_layout *layout, const pm_job *job, size_t task);

#endif
