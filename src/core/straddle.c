/* The second stage of lowering: regions that cross from one allocation of a buffer into the next.
 * The block is cut at the boundary, and what lies right on it goes through a temporary. */
#include "core/lower.h"

#include "core/numbers.h"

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
static pm_split split_at_boundary(const pm_block *block, pm_role role) {
    const pm_region *region = &block->regions[role];
    pm_region_size size = pm_block_region(block, role);
    bool by_matrix = role >= PM_ROLE_UNPACKED;
    /* Any token may name any expert, so their biases must stay together. */
    if (by_matrix && block->regions[PM_ROLE_IDS].buffer) return (pm_split){0};
    uint64_t row_stride = size.rows > 1 ? region->row_stride : 0;
    if (size.batches > 1 && region->batch_stride >= row_stride) {
        size.batches = 1;
        uint64_t grain = pm_block_grain(block, PM_CUT_BATCH);
        uint64_t steps =
            steps_before_boundary(region, region->batch_stride, pm_region_span(region, size));
        return (pm_split){PM_CUT_BATCH, pm_max(by_matrix ? steps : steps / grain, 1) * grain};
    }
    if (row_stride > 0) {
        size.rows = 1;
        return (pm_split){by_matrix ? PM_CUT_ROWS : PM_CUT_TOKENS,
                          steps_before_boundary(region, row_stride, pm_region_span(region, size))};
    }
    if (block->kind == PM_JOB_COPY) return (pm_split){PM_CUT_COLUMNS, room_in_elements(region)};
    return (pm_split){0};
}

/* Tokens with a stride of 0 all read one row. */
static pm_region_size distinct_rows(const pm_block *block, pm_role role) {
    pm_region_size size = pm_block_region(block, role);
    if (block->regions[role].row_stride == 0) size.rows = 1;
    return size;
}

static pm_status copy(pm_lowering *lowering, pm_region from, pm_region to, pm_region_size size,
                      pm_error *error) {
    return pm_lower_regions(lowering, pm_block_of_rows(PM_JOB_COPY, from, to, size), error);
}

static pm_status bounce(pm_lowering *lowering, pm_block block, pm_role role, pm_error *error) {
    pm_region_size size = distinct_rows(&block, role);
    pm_region original = block.regions[role];
    pm_region temporary = pm_lowering_claim(lowering, role, size, original.type);
    block.regions[role] = temporary;
    if (size.rows < pm_block_region(&block, role).rows) block.regions[role].row_stride = 0;
    if (role == PM_ROLE_Y) {
        PM_TRY(pm_lower_regions(lowering, block, error));
        lowering->waits = true;
        return copy(lowering, temporary, original, size, error);
    }
    PM_TRY(copy(lowering, original, temporary, size, error));
    lowering->waits = true;
    return pm_lower_regions(lowering, block, error);
}

/* Cuts the rows of a product if what it must bounce is too large for a temporary. */
static pm_status fit_bounce(const pm_lowering *lowering, const pm_block *block, pm_role role,
                            pm_split *split, pm_error *error) {
    pm_region_size size = distinct_rows(block, role);
    uint64_t bytes =
        size.batches * size.rows * size.length * pm_dtype_size(block->regions[role].type);
    if (bytes <= pm_lowering_cap(lowering)) return PM_OK;
    if (block->kind == PM_JOB_PRODUCT && role != PM_ROLE_X && role != PM_ROLE_UNPACKED)
        *split = pm_split_in_half(block, PM_CUT_ROWS);
    return split->length ? PM_OK : pm_row_too_long(lowering, bytes, error);
}

pm_status pm_lower_regions(pm_lowering *lowering, pm_block block, pm_error *error) {
    for (;;) {
        pm_role role = 0;
        while (role < PM_ROLES && !crosses(&block, role)) role++;
        if (role == PM_ROLES) return pm_lower_jobs(lowering, block, error);
        pm_split split = split_at_boundary(&block, role);
        if (!split.length) PM_TRY(fit_bounce(lowering, &block, role, &split, error));
        if (!split.length) return bounce(lowering, block, role, error);
        PM_TRY(pm_lower_regions(lowering, pm_block_take(&block, split.cut, split.length), error));
    }
}
