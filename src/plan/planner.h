/* A context's planner: its plans, what it knows of the driver, and the choice that they lead to. */
#ifndef PM_PLAN_PLANNER_H
#define PM_PLAN_PLANNER_H

#include "files/paths.h"
#include "plan/memo.h"

#include <pthread.h>

typedef struct pm_plan {
    pm_plan_key key;
    pm_interval n;
    const pm_route *route;
    double seconds, default_seconds; /* as measured; not above 0 if unknown */
} pm_plan;

/* Where plans overlap, the later one counts. Start it as {0}. */
typedef struct pm_plan_list {
    pm_plan *plans;
    size_t count, capacity;
} pm_plan_list;

typedef struct pm_invariant_order pm_invariant_order;

typedef struct pm_planner {
    pthread_mutex_t lock; /* of `tuned` and `orders` */
    pm_plan_list tuned;
    pm_invariant_order *orders;
    pthread_mutex_t check_lock; /* held during a self-check */
    pm_trust trust;
    pm_memo memo;
    pm_path cache; /* the folder; empty if there is none */
    atomic_bool told_unwritable;
} pm_planner;

/* A cache that cannot be read costs a warning. `cache` is as in pm_context_options. */
void pm_planner_open(pm_context *context, const char *cache, bool load_plans);
void pm_planner_close(pm_planner *planner);

/* Appends `plan`, and drops those that it makes useless. */
pm_status pm_plan_list_add(pm_plan_list *list, const pm_plan *plan, pm_error *error);
bool pm_plan_replaces(const pm_plan *plan, const pm_plan *older);
/* Uses the plans from now on, and saves them. */
pm_status pm_planner_adopt(pm_context *context, const pm_plan_list *plans, pm_error *error);

/* The product that a job is part of. */
typedef struct pm_plan_query {
    pm_plan_key key;
    uint64_t n;
    uint64_t flags; /* pm_product_flag bits */
} pm_plan_query;

/* It fails only for want of memory, or if a self-check loses the device. */
pm_status pm_plan_job(pm_context *context, const pm_plan_query *query, const pm_job *job,
                      pm_request request, pm_choice *choice, pm_error *error);

/* invariant.c. The one order of summation for this weight and precision; 0 if there is none. */
pm_status pm_invariant_summation(pm_context *context, const pm_plan_key *key, const pm_job *job,
                                 uint64_t *summation, pm_error *error);
void pm_invariant_orders_free(pm_invariant_order *orders);

/* self_check.c. Unless the route's family is known, tries it on a small product like the job. */
pm_status pm_self_check(pm_context *context, const pm_plan_key *key, const pm_job *job,
                        const pm_route *route, pm_error *error);
/* Warns, once in a context, if the route's family is known to miscompute. */
void pm_self_check_warn(pm_context *context, const char *family);

/* vetting.c. Tries every route, unless an earlier context has. Those that fail are no longer
 * chosen, and `fault`, which is not NULL, tells of the first. */
pm_status pm_vet_routes(pm_context *context, pm_error *fault);

#endif
