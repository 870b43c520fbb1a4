/* Lowering: from checked products and gathers to jobs that a back end can take. */
#ifndef PM_RUNTIME_LOWER_H
#define PM_RUNTIME_LOWER_H

#include "runtime/block.h"
#include "runtime/fusion.h"

/* Those below PM_ROLES hold an operand of that role that straddles two allocations. */
enum { PM_TEMPORARY_ROUNDED = PM_ROLES, PM_TEMPORARY_PERMUTED, PM_TEMPORARY_GATE };
_Static_assert(PM_TEMPORARY_GATE + 1 == PM_TEMPORARIES, "each has a binding");

/* Memory that the jobs of all calls share. Jobs point at the stand-in, whose size is the largest
 * need so far. */
typedef struct pm_temporary {
    pm_memory stand_in;
    pm_memory *piece;
    pm_buffer buffer;
} pm_temporary;

typedef struct pm_job_list {
    pm_job *jobs;
    size_t count, capacity;
    uint64_t call;
    pm_profile *profile; /* or NULL */
    pm_temporary temporaries[PM_TEMPORARIES];
} pm_job_list;

/* What became of one product. */
typedef struct pm_summary {
    pm_choice costliest; /* of its jobs; or the route that declined one */
    size_t job_count;
    double seconds, modelled_seconds;
    uint64_t scratch_bytes;
} pm_summary;

/* The state of one call that records. */
typedef struct pm_lowering {
    pm_planner *planner;
    const pm_device *device;
    pm_job_list *list;
    bool dry;   /* whether jobs are only counted */
    bool waits; /* whether the next job must */
    pm_request request;
    uint64_t flags; /* the product's */
    pm_block whole; /* the block before it was cut, which is what plans speak of */
    pm_summary summary;
    pm_fusion fusion;
    pm_block rounded;  /* the rounding whose result PM_TEMPORARY_ROUNDED holds, if its n is not 0 */
    pm_block permuted; /* likewise for PM_TEMPORARY_PERMUTED */
} pm_lowering;

/* The list must not move afterwards. */
void pm_job_list_init(pm_job_list *list);
pm_status pm_job_list_append(pm_job_list *list, const pm_job *job, pm_error *error);

pm_lowering pm_lowering_start(const pm_context *context, pm_job_list *list, bool dry);
/* Both append to the list, also some jobs if they fail. */
pm_status pm_lower_product(pm_lowering *lowering, const pm_checked *checked, pm_error *error);
pm_status pm_lower_gather(pm_lowering *lowering, const pm_gather *gather, pm_error *error);

#endif
