/* A block goes through three stages, each of which may cut it and hands the pieces to the next.
 *
 * 1. Rounding x, gating and permuting columns become blocks of their own, whose results go through
 *    temporaries.
 * 2. A region that crosses from one allocation of a buffer into the next is cut at the boundary,
 *    and what lies right on the boundary is copied to a temporary.
 * 3. Each part of the weight becomes a job with a route, which is cut in halves while it would take
 *    too long or need too much scratch.
 *
 * The stages stand below in reverse, since each calls the next. */
#include "runtime/lower.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Larger pieces would gain nothing, and take memory from the model. */
enum { LARGEST_TEMPORARY = 1 << 30 };

void pm_job_list_init(pm_job_list *list) {
    *list = (pm_job_list){0};
    for (size_t i = 0; i < PM_TEMPORARIES; i++) {
        pm_temporary *temporary = &list->temporaries[i];
        temporary->stand_in.binding = (uint32_t)(PM_BINDING_TEMPORARIES + i);
        temporary->piece = &temporary->stand_in;
        temporary->buffer.piece_bytes = UINT64_MAX;
        temporary->buffer.pieces = &temporary->piece;
    }
}

pm_status pm_job_list_append(pm_job_list *list, const pm_job *job, pm_error *error) {
    if (list->count == list->capacity) {
        size_t capacity = pm_max(2 * list->capacity, 4);
        pm_job *jobs =
            capacity <= SIZE_MAX / sizeof *job ? realloc(list->jobs, capacity * sizeof *job) : NULL;
        if (!jobs) return PM_NO_MEMORY(error, "the list of jobs");
        list->jobs = jobs;
        list->capacity = capacity;
    }
    list->jobs[list->count++] = *job;
    return PM_OK;
}

pm_lowering pm_lowering_start(const pm_context *context, pm_job_list *list, bool dry) {
    list->call++;
    /* What the planner learns on the way is no part of the context's value. */
    return (pm_lowering){.planner = (pm_planner *)&context->planner,
                         .device = context->device,
                         .list = list,
                         .dry = dry,
                         .waits = true};
}

/* The size of the largest temporary or scratch area. */
static uint64_t largest_temporary(const pm_lowering *lowering) {
    return pm_min(lowering->device->limits.allocation, LARGEST_TEMPORARY);
}

/* Room for dense rows in a temporary. The next job waits, as earlier ones may still use it. */
static pm_region claim_temporary(pm_lowering *lowering, size_t temporary, pm_region_size size,
                                 pm_dtype type) {
    uint64_t *need = &lowering->list->temporaries[temporary].stand_in.size;
    *need = pm_max(*need, size.batches * size.rows * size.length * pm_dtype_size(type));
    lowering->waits = true;
    /* The same operand x, or the same ids, are about to hold other values. */
    if (temporary == PM_ROLE_X || temporary == PM_ROLE_IDS || temporary == PM_TEMPORARY_ROUNDED ||
        temporary == PM_TEMPORARY_PERMUTED)
        lowering->list->call++;
    return (pm_region){.buffer = &lowering->list->temporaries[temporary].buffer,
                       .row_stride = size.length,
                       .batch_stride = size.batches > 1 ? size.rows * size.length : 0,
                       .type = type};
}

static pm_status row_too_long(const pm_lowering *lowering, uint64_t bytes, pm_error *error) {
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                   "this needs a temporary of %" PRIu64
                   " bytes that cannot be cut further, and the limit is %" PRIu64,
                   bytes, largest_temporary(lowering));
}

/* A stage's test of a block: where to cut it first, or a length of 0 to leave it whole. */
typedef struct split_point {
    pm_cut cut;
    uint64_t length;
} split_point;

/* Near the middle of an axis; a length of 0 if it cannot be cut. */
static split_point split_in_half(const pm_block *block, pm_cut cut) {
    enum { WHOLE_TILES = 128 }; /* so that the first half ends with no partial tile */
    uint64_t length = pm_block_length(block, cut), grain = pm_block_grain(block, cut);
    if (cut != PM_CUT_BATCH && length >= (uint64_t)4 * WHOLE_TILES) grain = WHOLE_TILES;
    return (split_point){cut, length > grain ? pm_round_up(length / 2, grain) : 0};
}

/* ---- Stage 3: jobs, each with its route ---- */

/* A cut that saves less than this only adds the fixed cost of another job. */
static const double WORTHWHILE = 0.75;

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
    static const char *const chores[] = {[PM_JOB_GATHER] = "(gather)",
                                         [PM_JOB_ROUND] = "(round x)",
                                         [PM_JOB_COPY] = "(copy)",
                                         [PM_JOB_PERMUTE] = "(permute x)",
                                         [PM_JOB_UNPERMUTE] = "(permute y)"};
    const pm_block *whole = &lowering->whole;
    pm_plan_key key = key_of(lowering, block);
    double size = (double)whole->m * (double)whole->n * (double)whole->batch;
    double share = (double)block->m * (double)block->n * (double)block->batch / size;
    return (pm_profile_entry){pm_profile_row_for(lowering->list->profile, &key, whole->n,
                                                 route ? route->name : chores[block->kind]),
                              block->kind == whole->kind ? share : 1, 0};
}

/* The jobs before this one that now share its launch have changed with it. */
static void replace_fused(const pm_lowering *lowering) {
    const pm_fusion *fusion = &lowering->fusion;
    pm_job_list *list = lowering->list;
    for (size_t i = 0; i < fusion->count; i++) {
        pm_job *job = &list->jobs[list->count - fusion->count + i];
        *job = fusion->jobs[i];
        if (list->profile)
            job->profile.row = pm_profile_row_for(list->profile, &fusion->queries[i].key,
                                                  fusion->queries[i].n, job->route->name);
    }
}

/* Only a product has a `query`. */
static pm_status append(pm_lowering *lowering, const pm_block *block, const pm_plan_query *query,
                        pm_choice choice, pm_error *error) {
    pm_job_list *list = lowering->list;
    pm_job job = pm_block_job(block);
    job.waits = lowering->waits;
    job.call = list->call;
    job.route = choice.route;
    job.estimated_seconds = choice.seconds;
    if (list->profile) job.profile = profile_entry(lowering, block, choice.route);
    lowering->waits = false;
    pm_request request = lowering->request;
    request.scratch_bytes = largest_temporary(lowering);
    if (query && lowering->device->backend->fuses)
        PM_TRY(pm_fusion_add(&lowering->fusion, lowering->planner, query, &job, request, &choice,
                             error));
    else
        lowering->fusion.count = 0;

    pm_summary *summary = &lowering->summary;
    bool is_fused = lowering->fusion.count > 1;
    summary->job_count++;
    summary->seconds += choice.seconds;
    summary->modelled_seconds += choice.modelled_seconds;
    summary->scratch_bytes = pm_max(summary->scratch_bytes, choice.scratch_bytes);
    if (choice.route &&
        (is_fused || !summary->costliest.route || choice.seconds > summary->costliest.seconds))
        summary->costliest = choice;
    if (lowering->dry) return PM_OK;
    PM_TRY(pm_job_list_append(list, &job, error));
    if (is_fused) replace_fused(lowering);
    return PM_OK;
}

/* Merged axes may be longer, and their strides wider, than a job's may be. */
static split_point split_by_size(const pm_block *block) {
    bool wide_batches = false;
    for (pm_role role = 0; role < PM_ROLES; role++) {
        const pm_region *region = &block->regions[role];
        wide_batches |=
            region->batch_stride >= PM_STRIDE_LIMIT && pm_block_region(block, role).batches > 1;
    }
    bool too_many = block->n * block->batch >= PM_SIZE_LIMIT;
    if (block->batch > 1 && (too_many || wide_batches)) return split_in_half(block, PM_CUT_BATCH);
    return too_many ? split_in_half(block, PM_CUT_TOKENS) : (split_point){0};
}

/* The first axis along which halving brings down what is over its limit. */
static split_point split_by_cost(const pm_lowering *lowering, const pm_block *block,
                                 pm_choice whole) {
    bool too_large = whole.scratch_bytes > largest_temporary(lowering);
    bool too_slow = whole.seconds * 1e6 > (double)lowering->device->limits.submit_microseconds;
    pm_request same_route = lowering->request;
    same_route.forced = whole.route;
    for (pm_cut cut = PM_CUT_BATCH; cut <= PM_CUT_ROWS && (too_large || too_slow); cut++) {
        split_point split = split_in_half(block, cut);
        if (!split.length) continue;
        pm_block rest = *block, head = pm_block_take(&rest, cut, split.length);
        pm_job job = pm_block_job(&head);
        pm_choice half = pm_choose_route(lowering->device, &job, same_route);
        if (half.declined) continue;
        if (too_large && half.scratch_bytes < whole.scratch_bytes) return split;
        if (too_slow && half.modelled_seconds <= WORTHWHILE * whole.modelled_seconds) return split;
    }
    return (split_point){0};
}

/* A batch-invariant product has no other order of summation to turn to, so it is cut instead. */
static pm_status decline(pm_lowering *lowering, const pm_block *block, pm_choice choice,
                         split_point *split, pm_error *error) {
    if (choice.basis == PM_BASIS_INVARIANT) {
        *split = split_in_half(block, block->batch > 1 ? PM_CUT_BATCH : PM_CUT_TOKENS);
        if (split->length) return PM_OK;
    }
    lowering->summary = (pm_summary){.costliest = choice};
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "%s%s cannot compute this product: %s",
                   choice.route ? "route " : "",
                   choice.route ? choice.route->name : lowering->device->description.id,
                   choice.declined);
}

/* Appends the block as one job, or says where to cut it. */
static pm_status try_job(pm_lowering *lowering, const pm_block *block, split_point *split,
                         pm_error *error) {
    const pm_device *device = lowering->device;
    pm_job job = pm_block_job(block);
    if (block->kind != PM_JOB_PRODUCT) {
        double moved = 2.0 * sizeof(float) * (double)(job.n * job.batch) * (double)job.k;
        pm_choice plain = {.seconds =
                               device->rates.pass_seconds + moved / device->rates.memory_bytes};
        plain.modelled_seconds = plain.seconds;
        return append(lowering, block, NULL, plain, error);
    }
    pm_plan_query query = {key_of(lowering, block), lowering->whole.n, lowering->flags};
    for (pm_request request = lowering->request;;) {
        pm_choice choice;
        PM_TRY(pm_plan_job(lowering->planner, &query, &job, request, &choice, error));
        if (choice.declined) return decline(lowering, block, choice, split, error);
        *split = split_by_cost(lowering, block, choice);
        if (split->length) return PM_OK;
        if (choice.scratch_bytes <= largest_temporary(lowering))
            return append(lowering, block, &query, choice, error);
        /* No cut shrinks this route's scratch, but one may shrink that of the next best. */
        request.scratch_bytes = choice.scratch_bytes - 1;
    }
}

static pm_status lower_in_one_part(pm_lowering *lowering, pm_block block, pm_error *error) {
    for (;;) {
        split_point split = split_by_size(&block);
        if (!split.length) PM_TRY(try_job(lowering, &block, &split, error));
        if (!split.length) return PM_OK;
        PM_TRY(lower_in_one_part(lowering, pm_block_take(&block, split.cut, split.length), error));
    }
}

static pm_status lower_jobs(pm_lowering *lowering, pm_block block, pm_error *error) {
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

/* ---- Stage 2: regions that cross from one allocation into the next ---- */

static pm_status lower_regions(pm_lowering *lowering, pm_block block, pm_error *error);

static uint64_t room_in_elements(const pm_region *region) {
    return pm_buffer_room(region->buffer, region->offset) / pm_dtype_size(region->type);
}

static bool crosses(const pm_block *block, pm_role role) {
    const pm_region *region = &block->regions[role];
    return region->buffer && region->buffer->piece_count > 1 &&
           pm_region_span(region, pm_block_region(block, role)) > room_in_elements(region);
}

/* The steps of `stride` that stay before the boundary, each with `inner` elements; at least 1. */
static uint64_t steps_before_boundary(const pm_region *region, uint64_t stride, uint64_t inner) {
    uint64_t room = room_in_elements(region);
    return inner > room ? 1 : (room - inner) / stride + 1;
}

/* Cuts along the region's outermost axis. A length of 0 means that no cut would help. */
static split_point split_at_boundary(const pm_block *block, pm_role role) {
    const pm_region *region = &block->regions[role];
    pm_region_size size = pm_block_region(block, role);
    bool by_matrix = role >= PM_ROLE_UNPACKED;
    /* Any token may name any expert, so their biases must stay together. */
    if (by_matrix && block->regions[PM_ROLE_IDS].buffer) return (split_point){0};
    uint64_t row_stride = size.rows > 1 ? region->row_stride : 0;
    if (size.batches > 1 && region->batch_stride > 0 && region->batch_stride >= row_stride) {
        size.batches = 1;
        uint64_t grain = pm_block_grain(block, PM_CUT_BATCH);
        uint64_t steps =
            steps_before_boundary(region, region->batch_stride, pm_region_span(region, size));
        return (split_point){PM_CUT_BATCH, pm_max(by_matrix ? steps : steps / grain, 1) * grain};
    }
    if (row_stride > 0) {
        size.rows = 1;
        return (split_point){
            by_matrix ? PM_CUT_ROWS : PM_CUT_TOKENS,
            steps_before_boundary(region, row_stride, pm_region_span(region, size))};
    }
    if (block->kind == PM_JOB_COPY) return (split_point){PM_CUT_COLUMNS, room_in_elements(region)};
    return (split_point){0};
}

/* Tokens with a stride of 0 all read one row. */
static pm_region_size distinct_rows(const pm_block *block, pm_role role) {
    pm_region_size size = pm_block_region(block, role);
    if (block->regions[role].row_stride == 0) size.rows = 1;
    return size;
}

static pm_status copy(pm_lowering *lowering, pm_region from, pm_region to, pm_region_size size,
                      pm_error *error) {
    return lower_regions(lowering, pm_block_of_rows(PM_JOB_COPY, from, to, size), error);
}

static pm_status bounce(pm_lowering *lowering, pm_block block, pm_role role, pm_error *error) {
    pm_region_size size = distinct_rows(&block, role);
    pm_region original = block.regions[role];
    pm_region temporary = claim_temporary(lowering, role, size, original.type);
    block.regions[role] = temporary;
    if (size.rows < pm_block_region(&block, role).rows) block.regions[role].row_stride = 0;
    if (role == PM_ROLE_Y) {
        PM_TRY(lower_regions(lowering, block, error));
        lowering->waits = true;
        return copy(lowering, temporary, original, size, error);
    }
    PM_TRY(copy(lowering, original, temporary, size, error));
    lowering->waits = true;
    return lower_regions(lowering, block, error);
}

/* Cuts the rows of a product if what it must bounce is too large for a temporary. */
static pm_status fit_bounce(const pm_lowering *lowering, const pm_block *block, pm_role role,
                            split_point *split, pm_error *error) {
    pm_region_size size = distinct_rows(block, role);
    uint64_t bytes =
        size.batches * size.rows * size.length * pm_dtype_size(block->regions[role].type);
    if (bytes <= largest_temporary(lowering)) return PM_OK;
    if (block->kind == PM_JOB_PRODUCT && role != PM_ROLE_X && role != PM_ROLE_UNPACKED)
        *split = split_in_half(block, PM_CUT_ROWS);
    return split->length ? PM_OK : row_too_long(lowering, bytes, error);
}

static pm_status lower_regions(pm_lowering *lowering, pm_block block, pm_error *error) {
    for (;;) {
        pm_role role = 0;
        while (role < PM_ROLES && !crosses(&block, role)) role++;
        if (role == PM_ROLES) return lower_jobs(lowering, block, error);
        split_point split = split_at_boundary(&block, role);
        if (!split.length) PM_TRY(fit_bounce(lowering, &block, role, &split, error));
        if (!split.length) return bounce(lowering, block, role, error);
        PM_TRY(lower_regions(lowering, pm_block_take(&block, split.cut, split.length), error));
    }
}

/* ---- Stage 1: rounding x, gating and permuting ---- */

/* Cuts a block so that its f32 rows of this size fit in a temporary. */
static pm_status fit_rows(const pm_lowering *lowering, const pm_block *block, pm_region_size size,
                          bool are_outputs, split_point *split, pm_error *error) {
    uint64_t room = largest_temporary(lowering) / sizeof(float) / size.length;
    *split = (split_point){0};
    if (size.batches * size.rows <= room) return PM_OK;
    *split = split_in_half(block, size.batches > 1 ? PM_CUT_BATCH : PM_CUT_TOKENS);
    if (!split->length && are_outputs) *split = split_in_half(block, PM_CUT_ROWS);
    return split->length ? PM_OK : row_too_long(lowering, size.length * sizeof(float), error);
}

static pm_status fit_temporary(const pm_lowering *lowering, const pm_block *block, pm_role role,
                               split_point *split, pm_error *error) {
    bool are_outputs = role == PM_ROLE_Y && block->kind == PM_JOB_PRODUCT;
    return fit_rows(lowering, block, pm_block_region(block, role), are_outputs, split, error);
}

static bool same_region(const pm_region *a, const pm_region *b) {
    return a->buffer == b->buffer && a->offset == b->offset && a->type == b->type &&
           a->row_stride == b->row_stride && a->batch_stride == b->batch_stride;
}

static bool same_input(const pm_block *a, const pm_block *b) {
    return a->n == b->n && a->k == b->k && a->batch == b->batch &&
           same_region(&a->regions[PM_ROLE_X], &b->regions[PM_ROLE_X]);
}

static const uint32_t *order_of(const pm_block *block, uint64_t index) {
    uint64_t matrix = block->first_matrix + index * block->matrix_step;
    return block->weight->shape.column_order + matrix * block->k;
}

/* GPTQ sorts a layer's columns by its inputs, so Q, K and V usually have equal orders. */
static bool same_permutation(const pm_block *a, const pm_block *b) {
    bool same = same_input(a, b) && a->matrices == b->matrices &&
                same_region(&a->regions[PM_ROLE_IDS], &b->regions[PM_ROLE_IDS]);
    for (uint64_t i = 0; same && i < a->matrices; i++)
        same = memcmp(order_of(a, i), order_of(b, i), a->k * sizeof(uint32_t)) == 0;
    return same;
}

/* Gives a product its x in the order of its weight's packed columns. */
static pm_status lower_permuted(pm_lowering *lowering, pm_block block, pm_error *error) {
    if (!block.weight || !block.weight->shape.column_order)
        return lower_regions(lowering, block, error);
    pm_block permutation = pm_block_permutation(&block);
    pm_region_size size = {block.k, block.n, permutation.batch};
    split_point split;
    PM_TRY(fit_rows(lowering, &block, size, false, &split, error));
    if (split.length) {
        PM_TRY(lower_permuted(lowering, pm_block_take(&block, split.cut, split.length), error));
        return lower_permuted(lowering, block, error);
    }
    if (!same_permutation(&permutation, &lowering->permuted)) {
        permutation.regions[PM_ROLE_Y] =
            claim_temporary(lowering, PM_TEMPORARY_PERMUTED, size, block.regions[PM_ROLE_X].type);
        PM_TRY(lower_regions(lowering, permutation, error));
        lowering->waits = true;
        lowering->permuted = permutation;
    }
    block.regions[PM_ROLE_X] = lowering->permuted.regions[PM_ROLE_Y];
    block.x_rounded = PM_INPUT_AS_IS;
    return lower_regions(lowering, block, error);
}

static pm_status lower_gate(pm_lowering *lowering, pm_block block, pm_error *error) {
    if (!block.gate) return lower_permuted(lowering, block, error);
    /* An f32 y holds the gate's result until the product replaces it. */
    pm_region held = block.regions[PM_ROLE_Y];
    split_point split = {0};
    if (held.type != PM_F32) PM_TRY(fit_temporary(lowering, &block, PM_ROLE_Y, &split, error));
    if (split.length) {
        PM_TRY(lower_gate(lowering, pm_block_take(&block, split.cut, split.length), error));
        return lower_gate(lowering, block, error);
    }
    if (held.type != PM_F32)
        held = claim_temporary(lowering, PM_TEMPORARY_GATE, pm_block_region(&block, PM_ROLE_Y),
                               PM_F32);
    pm_block gate = block;
    gate.weight = block.gate;
    gate.regions[PM_ROLE_BIAS] = block.regions[PM_ROLE_GATE_BIAS];
    gate.regions[PM_ROLE_Y] = block.regions[PM_ROLE_EXTRA] = held;
    gate.regions[PM_ROLE_GATE_BIAS] = block.regions[PM_ROLE_GATE_BIAS] = (pm_region){0};
    gate.gate = block.gate = NULL;
    gate.glu = (pm_glu_params){0};
    PM_TRY(lower_permuted(lowering, gate, error));
    lowering->waits = true;
    block.epilogue = PM_EPILOGUE_GLU;
    return lower_permuted(lowering, block, error);
}

static bool same_rounding(const pm_block *a, const pm_block *b) {
    return same_input(a, b) && a->rounding == b->rounding &&
           a->rounding_scale == b->rounding_scale &&
           a->rounding_zero_point == b->rounding_zero_point;
}

/* Points the block at its rounded x, which an earlier product of the call may have left there. */
static pm_status round_input(pm_lowering *lowering, pm_block *block, pm_error *error) {
    pm_region_size size = pm_block_region(block, PM_ROLE_X);
    pm_block rounding =
        pm_block_of_rows(PM_JOB_ROUND, block->regions[PM_ROLE_X], (pm_region){0}, size);
    rounding.rounding = block->rounding;
    rounding.rounding_scale = block->rounding_scale;
    rounding.rounding_zero_point = block->rounding_zero_point;
    if (!same_rounding(&rounding, &lowering->rounded)) {
        rounding.regions[PM_ROLE_Y] = claim_temporary(lowering, PM_TEMPORARY_ROUNDED, size, PM_F32);
        PM_TRY(lower_regions(lowering, rounding, error));
        lowering->waits = true;
        lowering->rounded = rounding;
        lowering->permuted.n = 0; /* It may have been made from the earlier rounding. */
    }
    if (block->regions[PM_ROLE_X].type == PM_F32) block->x_rounded = block->rounding;
    block->regions[PM_ROLE_X] = lowering->rounded.regions[PM_ROLE_Y];
    block->rounding = PM_INPUT_AS_IS;
    return PM_OK;
}

static pm_status lower_block(pm_lowering *lowering, pm_block block, pm_error *error) {
    if (block.rounding == PM_INPUT_AS_IS) return lower_gate(lowering, block, error);
    split_point split;
    PM_TRY(fit_temporary(lowering, &block, PM_ROLE_X, &split, error));
    if (split.length) {
        PM_TRY(lower_block(lowering, pm_block_take(&block, split.cut, split.length), error));
        return lower_block(lowering, block, error);
    }
    PM_TRY(round_input(lowering, &block, error));
    return lower_gate(lowering, block, error);
}

static pm_status lower_whole(void *user, pm_block block, pm_error *error) {
    pm_lowering *lowering = user;
    lowering->whole = block;
    return lower_block(lowering, block, error);
}

pm_status pm_lower_product(pm_lowering *lowering, const pm_checked *checked, pm_error *error) {
    lowering->request = (pm_request){.precision = checked->product.precision,
                                     .scratch_bytes = UINT64_MAX,
                                     .forced = checked->route};
    lowering->flags = checked->product.flags;
    lowering->summary = (pm_summary){0};
    return pm_product_blocks(checked, lower_whole, lowering, error);
}

/* Gathers rows as they are packed, and then puts their columns in the true order. */
static pm_status lower_unpermuted(pm_lowering *lowering, pm_block block, pm_error *error) {
    split_point split;
    PM_TRY(fit_temporary(lowering, &block, PM_ROLE_Y, &split, error));
    if (split.length) {
        PM_TRY(lower_unpermuted(lowering, pm_block_take(&block, split.cut, split.length), error));
        return lower_unpermuted(lowering, block, error);
    }
    pm_block back = block;
    back.kind = PM_JOB_UNPERMUTE;
    back.m = 1;
    back.regions[PM_ROLE_X] = block.regions[PM_ROLE_Y] =
        claim_temporary(lowering, PM_TEMPORARY_PERMUTED, pm_block_region(&block, PM_ROLE_Y),
                        block.regions[PM_ROLE_Y].type);
    PM_TRY(lower_regions(lowering, block, error));
    lowering->waits = true;
    return lower_regions(lowering, back, error);
}

pm_status pm_lower_gather(pm_lowering *lowering, const pm_gather *gather, pm_error *error) {
    if (gather->n == 0) return PM_OK;
    const pm_shape *shape = &gather->weight->shape;
    pm_view ids = pm_view_of_ids(&gather->ids);
    pm_block block = {
        .kind = PM_JOB_GATHER,
        .m = shape->m,
        .n = gather->n,
        .k = shape->k,
        .batch = 1,
        .matrices = shape->count,
        .weight = gather->weight,
        .matrix_step = 1,
        .regions = {[PM_ROLE_Y] = pm_region_of(&gather->y), [PM_ROLE_IDS] = pm_region_of(&ids)},
    };
    lowering->whole = block;
    return (shape->column_order ? lower_unpermuted : lower_regions)(lowering, block, error);
}
