/* Every kind of job in plain C, for any layout whose memory the host can reach. Results do not
 * depend on the number of threads, nor a token's on the other tokens. */
#ifndef PM_BACKENDS_REFERENCE_REFERENCE_H
#define PM_BACKENDS_REFERENCE_REFERENCE_H

#include "backends/backend.h"

/* It declines nothing. */
const char *pm_reference_assess(const pm_device *device, const pm_route *route, const pm_job *job,
                                pm_work *work);
void pm_reference_run(const pm_device *device, const pm_job *job);

#endif
