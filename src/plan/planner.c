#include "plan/planner.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- The route with the least estimated time ---- */

static pm_choice try_route(const pm_device *device, const pm_route *route, const pm_job *job,
                           pm_request request, const pm_neighbors *neighbors) {
    pm_choice choice = {.route = route};
    pm_work work = {0};
    if (route->precision > request.precision)
        choice.declined = "it is less precise than the product asks for";
    else if (request.summation && route->summation != request.summation)
        choice.declined = "it sums in another order than this weight's batch-invariant routes";
    else if (request.trust && pm_family_miscomputes(request.trust, route->family))
        choice.declined = "its family failed the self-check";
    else
        choice.declined = route->assess(device, route, job, &work);
    if (!choice.declined && work.scratch_bytes > request.scratch_bytes)
        choice.declined = "its scratch memory would not fit in one allocation";
    if (choice.declined) return choice;
    choice.modelled_seconds = pm_estimate_seconds(&device->rates, &work);
    choice.seconds =
        choice.modelled_seconds * pm_correction(neighbors, (size_t)(route - device->routes));
    choice.scratch_bytes = work.scratch_bytes;
    return choice;
}

pm_choice pm_choose_route(const pm_device *device, const pm_job *job, pm_request request) {
    pm_neighbors neighbors = pm_neighbors_of(request.corrections, job);
    if (request.forced) return try_route(device, request.forced, job, request, &neighbors);
    pm_choice best = {.declined = "no route applies"};
    for (size_t i = 0; i < device->route_count; i++) {
        pm_choice choice = try_route(device, &device->routes[i], job, request, &neighbors);
        if (!choice.declined && (best.declined || choice.seconds < best.seconds)) best = choice;
    }
    return best;
}

static void list_routes(const pm_device *device, char *list, size_t size) {
    size_t used = 0, longest = sizeof device->routes->name + sizeof ", , ...";
    list[0] = '\0';
    for (size_t i = 0; i < device->route_count; i++) {
        bool full = size - used < longest;
        used += (size_t)snprintf(list + used, size - used, "%s%s", i ? ", " : "",
                                 full ? "..." : device->routes[i].name);
        if (full) return;
    }
}

pm_status pm_find_route(const pm_device *device, const char *name, const pm_route **route,
                        pm_error *error) {
    for (size_t i = 0; i < device->route_count; i++) {
        *route = &device->routes[i];
        if (strcmp((*route)->name, name) == 0) return PM_OK;
    }
    char list[800];
    list_routes(device, list, sizeof list);
    return PM_FAIL(error, PM_ERROR_NOT_FOUND, "%s has no route \"%.64s\"; it has %s",
                   device->description.id, name, list);
}

/* ---- The memo of recent choices ---- */

#define OPERAND_FACTS(operand)                                                                     \
    (operand).memory ? 1 + (operand).offset % PM_ROUTE_ALIGNMENT : 0, (operand).row_stride,        \
        (operand).batch_stride, (operand).type

/* All that a choice depends on. Findings are only ever added, so their count stands for them. */
static pm_memo_entry describe(const pm_plan_key *key, const pm_job *job, pm_request request) {
    /* clang-format off */
    return (pm_memo_entry){*key, .facts = {
        job->m, job->n, job->k, job->batch, job->repeat, job->epilogue, job->x_rounded,
        job->fused, pm_job_rows(job), pm_job_is_gated(job),
        job->w.offset % PM_ROUTE_ALIGNMENT, job->w.matrix_bytes, job->w.row_bytes, job->w.count,
        job->w.packed, job->w.scheme.code,
        OPERAND_FACTS(job->x), OPERAND_FACTS(job->y), OPERAND_FACTS(job->bias),
        OPERAND_FACTS(job->extra), OPERAND_FACTS(job->ids),
        request.precision, request.scratch_bytes, request.summation,
        request.trust ? atomic_load(&request.trust->count) : 0}};
    /* clang-format on */
}

static bool recall(pm_memo *memo, pm_memo_entry *wanted) {
    bool found = false;
    pthread_mutex_lock(&memo->lock);
    for (size_t i = 0; i < PM_MEMO_ENTRIES && !found; i++) {
        const pm_memo_entry *entry = &memo->entries[i];
        found = memcmp(entry->facts, wanted->facts, sizeof entry->facts) == 0 &&
                pm_plan_keys_equal(&entry->key, &wanted->key);
        if (found) wanted->choice = entry->choice;
    }
    pthread_mutex_unlock(&memo->lock);
    return found;
}

pm_choice pm_memo_choose(pm_memo *memo, const pm_device *device, const pm_plan_key *key,
                         const pm_job *job, pm_request request) {
    pm_memo_entry entry = describe(key, job, request);
    if (recall(memo, &entry)) return entry.choice;
    entry.choice = pm_choose_route(device, job, request);
    pthread_mutex_lock(&memo->lock);
    memo->entries[memo->next] = entry;
    memo->next = (memo->next + 1) % PM_MEMO_ENTRIES;
    pthread_mutex_unlock(&memo->lock);
    return entry.choice;
}

/* ---- The self-check ---- */

/* Warns, once for a planner, if the family is known to miscompute. */
static void warn_if_wrong(pm_planner *planner, const char *family) {
    pm_trust *trust = &planner->trust;
    const pm_finding *finding = pm_trust_find(trust, family);
    if (!finding || !finding->wrong ||
        atomic_exchange(&trust->told[finding - trust->findings], true))
        return;
    const pm_description *device = &planner->device->description;
    pm_log(&planner->device->settings->log, PM_LOG_WARNING,
           "the driver miscomputes the %s routes, so they run only if forced. PACKMUL_DISABLE with "
           "one of the features may bring them back. For a bug report: packmul %s; %s; driver %s; "
           "subgroups of %u; features %s; %s",
           family, pm_version(), device->name, device->driver, device->subgroup_size,
           device->features[0] ? device->features : "none", finding->evidence);
}

static pm_status check_family(pm_planner *planner, const pm_plan_key *key, const pm_job *job,
                              const pm_route *route, pm_error *error) {
    pm_finding finding = {.wrong = false};
    snprintf(finding.family, sizeof finding.family, "%s", route->family);
    pm_error reason;
    pm_status status =
        planner->self_check(planner->self_check_user, key, job, route, &finding, &reason);
    /* Memory may be back for the next call, which must not find the family trusted unseen. */
    if (status == PM_ERROR_DEVICE_LOST || status == PM_ERROR_HOST_MEMORY ||
        status == PM_ERROR_DEVICE_MEMORY)
        return PM_FAIL(error, status, "%s", reason.message);
    /* A check that could not run is no evidence. The next context tries again. */
    pm_log(&planner->device->settings->log, PM_LOG_INFO, "self-check of %s: %s", route->name,
           status != PM_OK ? reason.message
           : finding.wrong ? "wrong"
                           : "right");
    pm_trust_add(&planner->trust, &finding);
    if (status == PM_OK) pm_cache_save(&planner->cache, &(pm_news){.finding = &finding});
    warn_if_wrong(planner, route->family);
    return PM_OK;
}

/* A family of routes proves itself on a small product before its first use. */
static pm_status check_once(pm_planner *planner, const pm_plan_key *key, const pm_job *job,
                            const pm_route *route, pm_error *error) {
    bool has_driver = planner->device->description.kind != PM_DEVICE_CPU;
    if (!has_driver || pm_trust_find(&planner->trust, route->family)) return PM_OK;
    pthread_mutex_lock(&planner->check_lock);
    pm_status status = PM_OK;
    if (!pm_trust_find(&planner->trust, route->family))
        status = check_family(planner, key, job, route, error);
    pthread_mutex_unlock(&planner->check_lock);
    return status;
}

/* ---- Batch invariance ---- */

/* Each weight has one order of summation, whatever product it is used in. */
struct pm_invariant_order {
    pm_invariant_order *next;
    pm_plan_key key;
    uint64_t summation;
};

static const uint64_t LADDER[] = {1, 2, 4, 8, 16, 32, 64, 128, 512, 2048};
enum { RUNGS = PM_COUNT(LADDER), USUAL_SLOTS = 8, USUAL_HEADS = 32, LONGEST_HEAD = 256 };

/* Nothing that the caller's batching decides may be left. An unpacked matrix with a short side is
 * taken for a head of attention, and those never come alone. */
static pm_plan_key weight_key(pm_plan_key key) {
    bool is_head = key.kind == PM_PLAN_UNPACKED && pm_min(key.m, key.k) <= LONGEST_HEAD;
    if (key.kind != PM_PLAN_EXPERTS) key.matrices = is_head ? USUAL_HEADS : 1;
    key.batch = is_head ? USUAL_HEADS : pm_min(key.matrices, USUAL_SLOTS);
    return key;
}

/* The plainest product with this weight, uncut. Its memory is a stand-in. */
static pm_job plain_job(const pm_device *device, const pm_plan_key *key, const pm_scheme *scheme,
                        pm_memory *memory, uint64_t n) {
    bool packed = key->kind != PM_PLAN_UNPACKED;
    uint64_t row_bytes = packed ? 0 : key->k * scheme->bits / 8;
    uint64_t matrix_bytes = packed ? pm_divide_up(key->m, PM_TILE_ROWS) *
                                         device->backend->layout->band_bytes(scheme, key->k)
                                   : key->m * row_bytes;
    pm_job job = {.m = key->m,
                  .n = n,
                  .k = key->k,
                  .batch = key->batch,
                  .repeat = 1,
                  .w = {.memory = memory,
                        .matrix_bytes = matrix_bytes,
                        .row_bytes = row_bytes,
                        .count = key->matrices,
                        .scheme = *scheme,
                        .packed = packed},
                  .x = {.memory = memory, .row_stride = key->k},
                  .y = {memory, 0, key->batch * key->m, key->batch > 1 ? key->m : 0, PM_F32}};
    if (key->kind == PM_PLAN_EXPERTS)
        job.ids = (pm_operand){memory, 0, key->batch, key->batch > 1, PM_F32};
    else if (key->batch > 1)
        job.x.batch_stride = n * key->k;
    return job;
}

typedef struct ladder {
    pm_job jobs[RUNGS];
    double fastest[RUNGS];
    pm_request request;
} ladder;

static double worst_ratio(const pm_device *device, const ladder *rungs, uint64_t summation) {
    pm_request request = rungs->request;
    request.summation = summation;
    double worst = 0;
    for (size_t i = 0; i < RUNGS; i++) {
        pm_choice choice = pm_choose_route(device, &rungs->jobs[i], request);
        if (choice.declined) return INFINITY;
        worst = fmax(worst, choice.seconds / rungs->fastest[i]);
    }
    return worst;
}

static uint64_t best_summation(const pm_device *device, const ladder *rungs) {
    uint64_t best = 0;
    double least = INFINITY;
    for (size_t i = 0; i < device->route_count; i++) {
        uint64_t summation = device->routes[i].summation;
        size_t first = 0;
        while (device->routes[first].summation != summation) first++;
        double ratio = summation && first == i ? worst_ratio(device, rungs, summation) : INFINITY;
        if (ratio < least) least = ratio, best = summation;
    }
    return best;
}

/* All families that an order needs are checked now. One that failed later, at another n, would
 * change the order in the middle of a run. */
static pm_status check_families(pm_planner *planner, const pm_plan_key *key, const ladder *rungs,
                                uint64_t summation, bool *sound, pm_error *error) {
    pm_request request = rungs->request;
    request.summation = summation;
    *sound = true;
    for (size_t i = 0; i < RUNGS && *sound; i++) {
        pm_choice choice = pm_choose_route(planner->device, &rungs->jobs[i], request);
        if (!choice.declined)
            PM_TRY(check_once(planner, key, &rungs->jobs[i], choice.route, error));
        *sound = !choice.declined && !pm_family_miscomputes(request.trust, choice.route->family);
    }
    return PM_OK;
}

static pm_status pick(pm_planner *planner, const pm_plan_key *key, const pm_scheme *scheme,
                      uint64_t *summation, pm_error *error) {
    pm_memory stand_in = {0};
    ladder rungs = {.request = {.precision = key->precision,
                                .scratch_bytes = UINT64_MAX,
                                .corrections = &planner->corrections}};
    for (size_t i = 0; i < RUNGS; i++) {
        rungs.jobs[i] = plain_job(planner->device, key, scheme, &stand_in, LADDER[i]);
        rungs.fastest[i] = pm_choose_route(planner->device, &rungs.jobs[i], rungs.request).seconds;
    }
    rungs.request.trust = &planner->trust;
    for (bool sound = false; !sound;) {
        *summation = best_summation(planner->device, &rungs);
        if (!*summation) break;
        PM_TRY(check_families(planner, key, &rungs, *summation, &sound, error));
    }
    return PM_OK;
}

/* The one order of summation for this weight and precision; 0 if there is none. */
static pm_status invariant_summation(pm_planner *planner, const pm_plan_key *key, const pm_job *job,
                                     uint64_t *summation, pm_error *error) {
    pm_invariant_order order = {.key = weight_key(*key)};
    pthread_mutex_lock(&planner->lock);
    const pm_invariant_order *known = planner->orders;
    pthread_mutex_unlock(&planner->lock);
    while (known && !pm_plan_keys_equal(&known->key, &order.key)) known = known->next;
    if (known) {
        *summation = known->summation;
        return PM_OK;
    }
    PM_TRY(pick(planner, &order.key, &job->w.scheme, &order.summation, error));
    *summation = order.summation;
    /* A cache's length changes with every token, and the list would grow without end. */
    pm_invariant_order *kept = key->kind == PM_PLAN_UNPACKED ? NULL : malloc(sizeof *kept);
    if (!kept) return PM_OK;
    pthread_mutex_lock(&planner->lock);
    order.next = planner->orders;
    *kept = order;
    planner->orders = kept;
    pthread_mutex_unlock(&planner->lock);
    return PM_OK;
}

static void free_orders(pm_invariant_order *orders) {
    for (pm_invariant_order *next; orders; orders = next) {
        next = orders->next;
        free(orders);
    }
}

/* ---- The planner ---- */

void pm_planner_open(pm_planner *planner, const pm_device *device, const char *cache,
                     bool load_plans, pm_self_check_fn self_check, void *user) {
    memset(planner, 0, sizeof *planner);
    planner->device = device;
    planner->self_check = self_check;
    planner->self_check_user = user;
    planner->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    planner->check_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    planner->memo.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    const char *architecture = device->description.architecture;
    const pm_table *table = pm_table_for(pm_tables, device->backend->name, architecture);
    if (table)
        pm_log(&device->settings->log, PM_LOG_INFO, "estimates on %s follow the table of %s",
               architecture, table->architecture);
    pm_corrections_open(&planner->corrections, device, table);
    pm_cache_open(&planner->cache, device, cache);
    pm_cache_load(&planner->cache, load_plans ? &planner->tuned : NULL, &planner->trust);
    for (size_t i = 0; i < atomic_load(&planner->trust.count); i++)
        warn_if_wrong(planner, planner->trust.findings[i].family);
}

void pm_planner_close(pm_planner *planner) {
    pthread_mutex_destroy(&planner->lock);
    pthread_mutex_destroy(&planner->check_lock);
    pthread_mutex_destroy(&planner->memo.lock);
    free_orders(planner->orders);
    free(planner->tuned.plans);
}

pm_status pm_planner_adopt(pm_planner *planner, const pm_plan_list *plans, pm_error *error) {
    if (plans->count == 0) return PM_OK;
    pthread_mutex_lock(&planner->lock);
    pm_status status = pm_plan_list_reserve(&planner->tuned, plans->count, error);
    for (size_t i = 0; i < plans->count && status == PM_OK; i++)
        status = pm_plan_list_add(&planner->tuned, &plans->plans[i], error);
    pthread_mutex_unlock(&planner->lock);
    if (status == PM_OK) pm_cache_save(&planner->cache, &(pm_news){.plans = *plans});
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

static pm_choice choose(pm_planner *planner, const pm_plan_query *query, const pm_job *job,
                        pm_request request) {
    pm_plan plan;
    bool may_use_plans = !(query->flags & (PM_PRODUCT_BATCH_INVARIANT | PM_PRODUCT_UNTUNED));
    if (may_use_plans && find_plan(planner, query, &plan)) {
        pm_request planned = request;
        planned.forced = plan.route;
        pm_choice choice = pm_choose_route(planner->device, job, planned);
        choice.basis = PM_BASIS_PLAN;
        choice.planned = plan.n;
        if (!choice.declined) return choice;
    }
    pm_choice choice = pm_memo_choose(&planner->memo, planner->device, &query->key, job, request);
    choice.basis = request.summation ? PM_BASIS_INVARIANT : PM_BASIS_ESTIMATE;
    return choice;
}

pm_status pm_plan_job(pm_planner *planner, const pm_plan_query *query, const pm_job *job,
                      pm_request request, pm_choice *choice, pm_error *error) {
    request.corrections = &planner->corrections;
    if (query->flags & PM_PRODUCT_BATCH_INVARIANT) {
        PM_TRY(invariant_summation(planner, &query->key, job, &request.summation, error));
        *choice = (pm_choice){.route = request.forced,
                              .declined = "no route keeps one order of summation for every n"};
        if (!request.summation) return PM_OK;
    }
    if (request.forced) {
        *choice = pm_choose_route(planner->device, job, request);
        return PM_OK;
    }
    const pm_trust *trust = request.trust = &planner->trust;
    do {
        *choice = choose(planner, query, job, request);
        if (choice->declined) break;
        PM_TRY(check_once(planner, &query->key, job, choice->route, error));
    } while (pm_family_miscomputes(trust, choice->route->family));

    request.trust = NULL;
    if (choice->declined && !pm_choose_route(planner->device, job, request).declined)
        choice->declined = "the driver miscomputes every route that applies; leave a feature "
                           "unused, as with PACKMUL_DISABLE=subgroup, or use another device";
    return PM_OK;
}
