/* The profile that $PACKMUL_PROFILE asks for: the device's time, grouped by shape and route. */
#ifndef PM_PLAN_PROFILE_H
#define PM_PLAN_PROFILE_H

#include "plan/plans.h"

typedef struct pm_profile pm_profile;
typedef struct pm_profile_row pm_profile_row;

/* Both give NULL if there is no memory, which only leaves things out of the profile. `route` must
 * outlive it. */
pm_profile *pm_profile_open(void);
pm_profile_row *pm_profile_row_for(pm_profile *profile, const pm_plan_key *key, uint64_t n,
                                   const char *route);
/* After each run of these jobs. */
void pm_profile_add(pm_profile *profile, const pm_job *jobs, size_t count);
/* Prints the table on stderr, unless nothing ran. `profile` may be NULL. */
void pm_profile_close(pm_profile *profile, const char *device);

#endif
