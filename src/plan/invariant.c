/* Batch invariance: one order of summation for each weight, whatever product it is used in. */
#include "core/context.h"
#include "core/numbers.h"

#include <math.h>
#include <stdlib.h>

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
                  .w = {memory, 0, matrix_bytes, row_bytes, key->matrices, *scheme, packed},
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
static pm_status check_families(pm_context *context, const pm_plan_key *key, const ladder *rungs,
                                uint64_t summation, bool *sound, pm_error *error) {
    pm_request request = rungs->request;
    request.summation = summation;
    *sound = true;
    for (size_t i = 0; i < RUNGS && *sound; i++) {
        pm_choice choice = pm_choose_route(context->device, &rungs->jobs[i], request);
        if (!choice.declined)
            PM_TRY(pm_self_check(context, key, &rungs->jobs[i], choice.route, error));
        *sound = !choice.declined && !pm_family_miscomputes(request.trust, choice.route->family);
    }
    return PM_OK;
}

static pm_status pick(pm_context *context, const pm_plan_key *key, const pm_scheme *scheme,
                      uint64_t *summation, pm_error *error) {
    pm_memory stand_in = {0};
    ladder rungs = {.request = {.precision = key->precision, .scratch_bytes = UINT64_MAX}};
    for (size_t i = 0; i < RUNGS; i++) {
        rungs.jobs[i] = plain_job(context->device, key, scheme, &stand_in, LADDER[i]);
        rungs.fastest[i] = pm_choose_route(context->device, &rungs.jobs[i], rungs.request).seconds;
    }
    rungs.request.trust = &context->planner.trust;
    for (bool sound = false; !sound;) {
        *summation = best_summation(context->device, &rungs);
        if (!*summation) break;
        PM_TRY(check_families(context, key, &rungs, *summation, &sound, error));
    }
    return PM_OK;
}

pm_status pm_invariant_summation(pm_context *context, const pm_plan_key *key, const pm_job *job,
                                 uint64_t *summation, pm_error *error) {
    pm_planner *planner = &context->planner;
    pm_invariant_order order = {.key = weight_key(*key)};
    pthread_mutex_lock(&planner->lock);
    const pm_invariant_order *known = planner->orders;
    pthread_mutex_unlock(&planner->lock);
    while (known && !pm_plan_keys_equal(&known->key, &order.key)) known = known->next;
    if (known) {
        *summation = known->summation;
        return PM_OK;
    }
    PM_TRY(pick(context, &order.key, &job->w.scheme, &order.summation, error));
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

void pm_invariant_orders_free(pm_invariant_order *orders) {
    for (pm_invariant_order *next; orders; orders = next) {
        next = orders->next;
        free(orders);
    }
}
