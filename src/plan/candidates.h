/* Which routes are worth timing. */
#ifndef PM_PLAN_CANDIDATES_H
#define PM_PLAN_CANDIDATES_H

#include "plan/race.h"

/* Enters the default, the best several by estimate and the best of each family, at race->n. */
pm_status pm_candidates_enter(pm_race *race, const pm_trial *trial, pm_error *error);
/* Learns from the `count` races at smaller n that precede `race` in its array: the last winner runs
 * early, and a family that was far behind stays out unless its estimate has gained on the rest. */
void pm_candidates_revise(pm_race *race, size_t count, const pm_trial *trial);
/* Enters the route if it applies. */
void pm_candidates_invite(pm_race *race, const pm_trial *trial, const pm_route *route);

#endif
