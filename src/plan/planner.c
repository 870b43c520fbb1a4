#include "plan/cache.h"

#include "core/numbers.h"

#include <stdlib.h>

void pm_planner_open(pm_context *context, const char *cache, bool load_plans) {
    pm_planner *planner = &context->planner;
    planner->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    planner->check_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    planner->memo.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pm_cache_locate(cache, &planner->cache);
    pm_cache_load(context, load_plans);
    for (size_t i = 0; i < atomic_load(&planner->trust.count); i++)
        pm_self_check_warn(context, planner->trust.findings[i].family);
}

void pm_planner_close(pm_planner *planner) {
    pthread_mutex_destroy(&planner->lock);
    pthread_mutex_destroy(&planner->check_lock);
    pthread_mutex_destroy(&planner->memo.lock);
    pm_invariant_orders_free(planner->orders);
    free(planner->tuned.plans);
}

bool pm_plan_replaces(const pm_plan *plan, const pm_plan *older) {
    return plan->n.first <= older->n.first && plan->n.last >= older->n.last &&
           pm_plan_keys_equal(&plan->key, &older->key);
}

static pm_status reserve(pm_plan_list *list, size_t more, pm_error *error) {
    if (list->capacity - list->count >= more) return PM_OK;
    size_t capacity = 2 * list->capacity + more;
    pm_plan *plans = realloc(list->plans, capacity * sizeof *plans);
    if (!plans) return PM_NO_MEMORY(error, "plans");
    list->plans = plans;
    list->capacity = capacity;
    return PM_OK;
}

pm_status pm_plan_list_add(pm_plan_list *list, const pm_plan *plan, pm_error *error) {
    PM_TRY(reserve(list, 1, error));
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (pm_plan_replaces(plan, &list->plans[i])) continue;
        if (kept != i) list->plans[kept] = list->plans[i];
        kept++;
    }
    list->plans[kept] = *plan;
    list->count = kept + 1;
    return PM_OK;
}

pm_status pm_planner_adopt(pm_context *context, const pm_plan_list *plans, pm_error *error) {
    if (plans->count == 0) return PM_OK;
    pm_planner *planner = &context->planner;
    pthread_mutex_lock(&planner->lock);
    pm_status status = reserve(&planner->tuned, plans->count, error);
    for (size_t i = 0; i < plans->count && status == PM_OK; i++)
        status = pm_plan_list_add(&planner->tuned, &plans->plans[i], error);
    pthread_mutex_unlock(&planner->lock);
    if (status == PM_OK) pm_cache_save(context, &(pm_news){.plans = *plans});
    return status;
}

static bool find_plan(pm_planner *planner, const pm_plan_query *query, pm_plan *found) {
    bool exists = false;
    pthread_mutex_lock(&planner->lock);
    for (size_t i = planner->tuned.count; !exists && i-- > 0;) {
        const pm_plan *plan = &planner->tuned.plans[i];
        exists = query->n >= plan->n.first && query->n <= plan->n.last &&
                 pm_plan_keys_equal(&plan->key, &query->key);
        if (exists) *found = *plan;
    }
    pthread_mutex_unlock(&planner->lock);
    return exists;
}

static pm_choice choose(pm_context *context, const pm_plan_query *query, const pm_job *job,
                        pm_request request) {
    pm_plan plan;
    bool may_use_plans = !(query->flags & (PM_PRODUCT_BATCH_INVARIANT | PM_PRODUCT_UNTUNED));
    if (may_use_plans && find_plan(&context->planner, query, &plan)) {
        pm_request planned = request;
        planned.forced = plan.route;
        pm_choice choice = pm_choose_route(context->device, job, planned);
        choice.basis = PM_BASIS_PLAN;
        choice.planned = plan.n;
        if (!choice.declined) return choice;
    }
    pm_choice choice =
        pm_memo_choose(&context->planner.memo, context->device, &query->key, job, request);
    choice.basis = request.summation ? PM_BASIS_INVARIANT : PM_BASIS_ESTIMATE;
    return choice;
}

pm_status pm_plan_job(pm_context *context, const pm_plan_query *query, const pm_job *job,
                      pm_request request, pm_choice *choice, pm_error *error) {
    if (query->flags & PM_PRODUCT_BATCH_INVARIANT) {
        PM_TRY(pm_invariant_summation(context, &query->key, job, &request.summation, error));
        *choice = (pm_choice){.route = request.forced,
                              .declined = "no route keeps one order of summation for every n"};
        if (!request.summation) return PM_OK;
    }
    if (request.forced) {
        *choice = pm_choose_route(context->device, job, request);
        return PM_OK;
    }
    const pm_trust *trust = request.trust = &context->planner.trust;
    do {
        *choice = choose(context, query, job, request);
        if (choice->declined) break;
        PM_TRY(pm_self_check(context, &query->key, job, choice->route, error));
    } while (pm_family_miscomputes(trust, choice->route->family));

    request.trust = NULL;
    if (choice->declined && !pm_choose_route(context->device, job, request).declined)
        choice->declined = "the driver miscomputes every route that applies; leave a feature "
                           "unused, as with PACKMUL_DISABLE=subgroup, or use another device";
    return PM_OK;
}
