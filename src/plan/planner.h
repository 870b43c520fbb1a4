/* The planner, which gives each job its route: a saved plan's, or else the one with the least
 * estimated time, among those that pass the self-check. */
#ifndef PM_PLAN_PLANNER_H
#define PM_PLAN_PLANNER_H

#include "plan/cache.h"
#include "plan/corrections.h"

#include <pthread.h>

typedef struct pm_choice {
    const pm_route *route;
    const char *declined; /* static; if set, the figures are 0 */
    double seconds;
    double modelled_seconds; /* before the table's correction */
    uint64_t scratch_bytes;
    pm_basis basis;
    pm_interval planned; /* with PM_BASIS_PLAN */
} pm_choice;

/* What a job may use. */
typedef struct pm_request {
    pm_precision precision;
    uint64_t scratch_bytes;
    const pm_route *forced;            /* or NULL */
    uint64_t summation;                /* 0: any */
    const pm_trust *trust;             /* NULL: also families that miscompute */
    const pm_corrections *corrections; /* NULL: the cost model alone */
} pm_request;

/* The forced route, or else the one with the least estimated time among those that apply. */
pm_choice pm_choose_route(const pm_device *device, const pm_job *job, pm_request request);

/* For an unknown name, the message lists the device's routes. */
pm_status pm_find_route(const pm_device *device, const char *name, const pm_route **route,
                        pm_error *error);

enum { PM_MEMO_ENTRIES = 32, PM_MEMO_FACTS = 40 };

typedef struct pm_memo_entry {
    pm_plan_key key;
    uint64_t facts[PM_MEMO_FACTS];
    pm_choice choice;
} pm_memo_entry;

/* The cost model's latest choices. Estimating every route takes longer than a small product does,
 * and a model repeats a few jobs in all of its layers. */
typedef struct pm_memo {
    pthread_mutex_t lock;
    pm_memo_entry entries[PM_MEMO_ENTRIES];
    size_t next; /* the oldest */
} pm_memo;

/* As pm_choose_route(), with no forced route. `key` names the job's format. */
pm_choice pm_memo_choose(pm_memo *memo, const pm_device *device, const pm_plan_key *key,
                         const pm_job *job, pm_request request);

/* Runs the route on a small product like the job. A wrong answer is a finding, and no failure. The
 * planner cannot run products, so its owner supplies this. */
typedef pm_status (*pm_self_check_fn)(void *user, const pm_plan_key *key, const pm_job *job,
                                      const pm_route *route, pm_finding *finding, pm_error *error);

typedef struct pm_invariant_order pm_invariant_order;

typedef struct pm_planner {
    const pm_device *device;
    pthread_mutex_t lock; /* of `tuned` and `orders` */
    pm_plan_list tuned;
    pm_invariant_order *orders;
    pthread_mutex_t check_lock; /* held during a self-check */
    pm_self_check_fn self_check;
    void *self_check_user;
    pm_trust trust;
    pm_corrections corrections;
    pm_memo memo;
    pm_cache cache;
} pm_planner;

/* A cache that cannot be read costs a warning. `cache` is as in pm_context_options. */
void pm_planner_open(pm_planner *planner, const pm_device *device, const char *cache,
                     bool load_plans, pm_self_check_fn self_check, void *user);
void pm_planner_close(pm_planner *planner);

/* Uses the plans from now on, and saves them. */
pm_status pm_planner_adopt(pm_planner *planner, const pm_plan_list *plans, pm_error *error);

/* The product that a job is part of. */
typedef struct pm_plan_query {
    pm_plan_key key;
    uint64_t n;
    uint64_t flags; /* pm_product_flag bits */
} pm_plan_query;

/* It fails only for want of memory, or if a self-check loses the device. */
pm_status pm_plan_job(pm_planner *planner, const pm_plan_query *query, const pm_job *job,
                      pm_request request, pm_choice *choice, pm_error *error);

#endif
