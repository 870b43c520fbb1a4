/* The last stage of lowering: a job for each part of the weight, each with its route, and cut in
 * halves while it would take too long or need too much scratch. */
#include "core/lower.h"

#include "core/numbers.h"

#include <stdio.h>
#include <stdlib.h>

/* A cut that saves less than this only adds the fixed cost of another job. */
static const double WORTHWHILE = 0.75;

pm_split pm_split_in_half(const pm_block *block, pm_cut cut) {
    enum { WHOLE_TILES = 128 }; /* so that the first half ends with no partial tile */
    uint64_t length = pm_block_length(block, cut), grain = pm_block_grain(block, cut);
    if (cut != PM_CUT_BATCH && length >= (uint64_t)4 * WHOLE_TILES) grain = WHOLE_TILES;
    return (pm_split){cut, length > grain ? pm_round_up(length / 2, grain) : 0};
}

static pm_plan_key key_of(const pm_lowering *lowering, const pm_block *block) {
    static const char *const type_names[] = {"f32", "f16", "bf16"};
    const pm_block *whole = &lowering->whole;
    const pm_weight *weight = block->weight ? block->weight : whole->weight;
    pm_plan_key key = {.m = whole->m,
                       .k = whole->k,
                       .matrices = whole->matrices,
                       .batch = whole->batch,
                       .kind = !weight                              ? PM_PLAN_UNPACKED
                               : whole->regions[PM_ROLE_IDS].buffer ? PM_PLAN_EXPERTS
                                                                    : PM_PLAN_PACKED,
                       .precision = lowering->request.precision};
    snprintf(key.format, sizeof key.format, "%s",
             weight ? weight->shape.format.name
                    : type_names[whole->regions[PM_ROLE_UNPACKED].type]);
    return key;
}

/* Each job counts as the part of a product that it computes. */
static pm_profile_entry profile_entry(const pm_lowering *lowering, const pm_block *block,
                                      const pm_route *route) {
    static const char *const chores[] = {
        [PM_JOB_GATHER] = "(gather)", [PM_JOB_ROUND] = "(round x)", [PM_JOB_COPY] = "(copy)"};
    const pm_block *whole = &lowering->whole;
    pm_plan_key key = key_of(lowering, block);
    double size = (double)whole->m * (double)whole->n * (double)whole->batch;
    double share = (double)block->m * (double)block->n * (double)block->batch / size;
    return (pm_profile_entry){pm_profile_row_for(lowering->list->profile, &key, whole->n,
                                                 route ? route->name : chores[block->kind]),
                              block->kind == whole->kind ? share : 1, 0};
}

pm_status pm_job_list_append(pm_job_list *list, const pm_job *job, pm_error *error) {
    if (list->count == list->capacity) {
        size_t capacity = pm_max(2 * list->capacity, 4);
        pm_job *jobs =
            capacity <= SIZE_MAX / sizeof *job ? realloc(list->jobs, capacity * sizeof *job) : NULL;
        if (!jobs) return PM_NO_MEMORY(error, "a recording's jobs");
        list->jobs = jobs;
        list->capacity = capacity;
    }
    list->jobs[list->count++] = *job;
    return PM_OK;
}

static pm_status append(pm_lowering *lowering, const pm_block *block, pm_choice choice,
                        pm_error *error) {
    pm_summary *summary = &lowering->summary;
    summary->job_count++;
    summary->seconds += choice.seconds;
    summary->scratch_bytes = pm_max(summary->scratch_bytes, choice.scratch_bytes);
    if (choice.route && (!summary->costliest.route || choice.seconds > summary->costliest.seconds))
        summary->costliest = choice;
    if (lowering->dry) return PM_OK;

    pm_job_list *list = lowering->list;
    pm_job job = pm_block_job(block);
    job.waits = lowering->waits;
    job.call = list->call;
    job.route = choice.route;
    job.estimated_seconds = choice.seconds;
    if (list->profile) job.profile = profile_entry(lowering, block, choice.route);
    lowering->waits = false;
    return pm_job_list_append(list, &job, error);
}

/* Merged axes may be longer, and their strides wider, than a job's may be. */
static pm_split split_by_size(const pm_block *block) {
    bool wide_batches = false;
    for (pm_role role = 0; role < PM_ROLES; role++) {
        const pm_region *region = &block->regions[role];
        wide_batches |=
            region->batch_stride >= PM_STRIDE_LIMIT && pm_block_region(block, role).batches > 1;
    }
    bool too_many = block->n * block->batch >= PM_SIZE_LIMIT;
    if (block->batch > 1 && (too_many || wide_batches))
        return pm_split_in_half(block, PM_CUT_BATCH);
    return too_many ? pm_split_in_half(block, PM_CUT_TOKENS) : (pm_split){0};
}

/* The first axis along which halving brings down what is over its limit. */
static pm_split split_by_cost(const pm_lowering *lowering, const pm_block *block, pm_choice whole) {
    bool too_large = whole.scratch_bytes > pm_lowering_cap(lowering);
    bool too_slow = whole.seconds * 1e6 > (double)lowering->device->limits.submit_microseconds;
    pm_request same_route = lowering->request;
    same_route.forced = whole.route;
    for (pm_cut cut = PM_CUT_BATCH; cut <= PM_CUT_ROWS && (too_large || too_slow); cut++) {
        pm_split split = pm_split_in_half(block, cut);
        if (!split.length) continue;
        pm_block rest = *block, head = pm_block_take(&rest, cut, split.length);
        pm_job job = pm_block_job(&head);
        pm_choice half = pm_choose_route(lowering->device, &job, same_route);
        if (half.declined) continue;
        if (too_large && half.scratch_bytes < whole.scratch_bytes) return split;
        if (too_slow && half.seconds <= WORTHWHILE * whole.seconds) return split;
    }
    return (pm_split){0};
}

/* A batch-invariant product has no other order of summation to turn to, so it is cut instead. */
static pm_status decline(pm_lowering *lowering, const pm_block *block, pm_choice choice,
                         pm_split *split, pm_error *error) {
    if (choice.basis == PM_BASIS_INVARIANT) {
        *split = pm_split_in_half(block, block->batch > 1 ? PM_CUT_BATCH : PM_CUT_TOKENS);
        if (split->length) return PM_OK;
    }
    lowering->summary = (pm_summary){.costliest = choice};
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "%s%s cannot compute this product: %s",
                   choice.route ? "route " : "",
                   choice.route ? choice.route->name : lowering->device->description.id,
                   choice.declined);
}

/* Appends the block as one job, or says where to cut it. */
static pm_status try_job(pm_lowering *lowering, const pm_block *block, pm_split *split,
                         pm_error *error) {
    const pm_device *device = lowering->device;
    pm_job job = pm_block_job(block);
    if (block->kind != PM_JOB_PRODUCT) {
        double moved = 2.0 * sizeof(float) * (double)(job.n * job.batch) * (double)job.k;
        pm_choice plain = {.seconds =
                               device->rates.pass_seconds + moved / device->rates.memory_bytes};
        return append(lowering, block, plain, error);
    }
    pm_plan_query query = {key_of(lowering, block), lowering->whole.n, lowering->flags};
    for (pm_request request = lowering->request;;) {
        pm_choice choice;
        PM_TRY(pm_plan_job(lowering->context, &query, &job, request, &choice, error));
        if (choice.declined) return decline(lowering, block, choice, split, error);
        *split = split_by_cost(lowering, block, choice);
        if (split->length) return PM_OK;
        if (choice.scratch_bytes <= pm_lowering_cap(lowering))
            return append(lowering, block, choice, error);
        /* No cut shrinks this route's scratch, but one may shrink that of the next best. */
        request.scratch_bytes = choice.scratch_bytes - 1;
    }
}

static pm_status lower_in_one_part(pm_lowering *lowering, pm_block block, pm_error *error) {
    for (;;) {
        pm_split split = split_by_size(&block);
        if (!split.length) PM_TRY(try_job(lowering, &block, &split, error));
        if (!split.length) return PM_OK;
        PM_TRY(lower_in_one_part(lowering, pm_block_take(&block, split.cut, split.length), error));
    }
}

pm_status pm_lower_jobs(pm_lowering *lowering, pm_block block, pm_error *error) {
    while (block.weight) {
        uint64_t rows = block.weight->part_rows - block.first_row % block.weight->part_rows;
        if (rows >= block.m) break;
        pm_region y = block.regions[PM_ROLE_Y];
        PM_TRY(lower_in_one_part(lowering, pm_block_take(&block, PM_CUT_ROWS, rows), error));
        /* The parts of a gather each fill some whole rows of the same y. */
        if (block.kind == PM_JOB_GATHER) block.regions[PM_ROLE_Y] = y;
    }
    return lower_in_one_part(lowering, block, error);
}
