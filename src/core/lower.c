/* The first stage of lowering: rounding x and gating, each through a temporary. */
#include "core/lower.h"

#include "core/numbers.h"

#include <inttypes.h>

/* Larger pieces would gain nothing, and take memory from the model. */
enum { LARGEST_TEMPORARY = 1 << 30 };

void pm_job_list_init(pm_job_list *list) {
    *list = (pm_job_list){0};
    for (size_t i = 0; i < PM_TEMPORARIES; i++) {
        pm_temporary *temporary = &list->temporaries[i];
        temporary->piece = &temporary->stand_in;
        temporary->buffer.piece_bytes = UINT64_MAX;
        temporary->buffer.pieces = &temporary->piece;
    }
}

pm_lowering pm_lowering_start(const pm_context *context, pm_job_list *list, bool dry) {
    list->call++;
    /* What the planner learns on the way is no part of the context's value. */
    return (pm_lowering){.context = (pm_context *)context,
                         .device = context->device,
                         .list = list,
                         .dry = dry,
                         .waits = true};
}

uint64_t pm_lowering_cap(const pm_lowering *lowering) {
    return pm_min(lowering->device->limits.allocation, LARGEST_TEMPORARY);
}

pm_region pm_lowering_claim(pm_lowering *lowering, size_t temporary, pm_region_size size,
                            pm_dtype type) {
    uint64_t *need = &lowering->list->temporaries[temporary].stand_in.size;
    *need = pm_max(*need, size.batches * size.rows * size.length * pm_dtype_size(type));
    lowering->waits = true;
    /* The same operand x, or the same ids, are about to hold other values. */
    if (temporary == PM_ROLE_X || temporary == PM_ROLE_IDS || temporary == PM_TEMPORARY_ROUNDED)
        lowering->list->call++;
    return (pm_region){.buffer = &lowering->list->temporaries[temporary].buffer,
                       .row_stride = size.length,
                       .batch_stride = size.batches > 1 ? size.rows * size.length : 0,
                       .type = type};
}

pm_status pm_row_too_long(const pm_lowering *lowering, uint64_t bytes, pm_error *error) {
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                   "this needs a temporary of %" PRIu64
                   " bytes that cannot be cut further, and the limit is %" PRIu64,
                   bytes, pm_lowering_cap(lowering));
}

/* Cuts a block so that the f32 rows of one role fit in a temporary. */
static pm_status fit_temporary(const pm_lowering *lowering, const pm_block *block, pm_role role,
                               pm_split *split, pm_error *error) {
    pm_region_size size = pm_block_region(block, role);
    uint64_t room = pm_lowering_cap(lowering) / sizeof(float) / size.length;
    *split = (pm_split){0};
    if (size.batches * size.rows <= room) return PM_OK;
    *split = pm_split_in_half(block, size.batches > 1 ? PM_CUT_BATCH : PM_CUT_TOKENS);
    if (!split->length && role == PM_ROLE_Y) *split = pm_split_in_half(block, PM_CUT_ROWS);
    return split->length ? PM_OK : pm_row_too_long(lowering, size.length * sizeof(float), error);
}

static pm_status lower_gate(pm_lowering *lowering, pm_block block, pm_error *error) {
    if (!block.gate) return pm_lower_regions(lowering, block, error);
    /* An f32 y holds the gate's result until the product replaces it. */
    pm_region held = block.regions[PM_ROLE_Y];
    pm_split split = {0};
    if (held.type != PM_F32) PM_TRY(fit_temporary(lowering, &block, PM_ROLE_Y, &split, error));
    if (split.length) {
        PM_TRY(lower_gate(lowering, pm_block_take(&block, split.cut, split.length), error));
        return lower_gate(lowering, block, error);
    }
    if (held.type != PM_F32)
        held = pm_lowering_claim(lowering, PM_TEMPORARY_GATE, pm_block_region(&block, PM_ROLE_Y),
                                 PM_F32);
    pm_block gate = block;
    gate.weight = block.gate;
    gate.regions[PM_ROLE_BIAS] = block.regions[PM_ROLE_GATE_BIAS];
    gate.regions[PM_ROLE_Y] = block.regions[PM_ROLE_EXTRA] = held;
    gate.regions[PM_ROLE_GATE_BIAS] = block.regions[PM_ROLE_GATE_BIAS] = (pm_region){0};
    gate.gate = block.gate = NULL;
    PM_TRY(pm_lower_regions(lowering, gate, error));
    lowering->waits = true;
    block.epilogue = PM_EPILOGUE_SILU_GATE;
    return pm_lower_regions(lowering, block, error);
}

static bool same_rounding(const pm_block *a, const pm_block *b) {
    const pm_region *x = &a->regions[PM_ROLE_X], *other = &b->regions[PM_ROLE_X];
    return a->n == b->n && a->k == b->k && a->batch == b->batch && a->rounding == b->rounding &&
           a->rounding_scale == b->rounding_scale &&
           a->rounding_zero_point == b->rounding_zero_point && x->buffer == other->buffer &&
           x->offset == other->offset && x->type == other->type &&
           x->row_stride == other->row_stride && x->batch_stride == other->batch_stride;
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
        rounding.regions[PM_ROLE_Y] =
            pm_lowering_claim(lowering, PM_TEMPORARY_ROUNDED, size, PM_F32);
        PM_TRY(pm_lower_regions(lowering, rounding, error));
        lowering->waits = true;
        lowering->rounded = rounding;
    }
    if (block->regions[PM_ROLE_X].type == PM_F32) block->x_rounded = block->rounding;
    block->regions[PM_ROLE_X] = lowering->rounded.regions[PM_ROLE_Y];
    block->rounding = PM_INPUT_AS_IS;
    return PM_OK;
}

static pm_status lower_block(pm_lowering *lowering, pm_block block, pm_error *error) {
    if (block.rounding == PM_INPUT_AS_IS) return lower_gate(lowering, block, error);
    pm_split split;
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
    return pm_lower_regions(lowering, block, error);
}
