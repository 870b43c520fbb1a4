/* Lets one launch compute consecutive products that share their x, or a gate with its up, on a back
 * end that can. Their route is then chosen for all their rows together. */
#ifndef PM_RUNTIME_FUSION_H
#define PM_RUNTIME_FUSION_H

#include "plan/planner.h"

/* The latest jobs of a call, which have one launch. Start it as zeros. */
typedef struct pm_fusion {
    pm_job jobs[PM_MOST_FUSED];
    pm_plan_query queries[PM_MOST_FUSED];
    size_t count;
    pm_request request; /* that they all have */
    double seconds, modelled_seconds;
} pm_fusion;

/* Takes the call's next job, with the choice for it alone. If one launch for it and the jobs before
 * it is expected to be faster, it updates them all, and `choice` becomes their route with the time
 * that this job adds. Otherwise the job is the only one left. */
pm_status pm_fusion_add(pm_fusion *fusion, pm_planner *planner, const pm_plan_query *query,
                        const pm_job *job, pm_request request, pm_choice *choice, pm_error *error);

#endif
