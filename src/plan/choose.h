/* Choosing a route for a job. */
#ifndef PM_PLAN_CHOOSE_H
#define PM_PLAN_CHOOSE_H

#include "backends/backend.h"
#include "plan/trust.h"

typedef struct pm_choice {
    const pm_route *route;
    const char *declined; /* static; if set, the figures are 0 */
    double seconds;
    uint64_t scratch_bytes;
    pm_basis basis;
    pm_interval planned; /* with PM_BASIS_PLAN */
} pm_choice;

/* What a job may use. */
typedef struct pm_request {
    pm_precision precision;
    uint64_t scratch_bytes;
    const pm_route *forced; /* or NULL */
    uint64_t summation;     /* 0: any */
    const pm_trust *trust;  /* NULL: also families that miscompute */
} pm_request;

/* The forced route, or else the one with the least estimated time among those that apply. */
pm_choice pm_choose_route(const pm_device *device, const pm_job *job, pm_request request);

/* For an unknown name, the message lists the device's routes. */
pm_status pm_find_route(const pm_device *device, const char *name, const pm_route **route,
                        pm_error *error);

#endif
