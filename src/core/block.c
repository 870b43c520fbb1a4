#include "core/block.h"

#include "core/numbers.h"

static bool follows_matrices(pm_role role) { return role >= PM_ROLE_UNPACKED; }

static bool has_ids(const pm_block *block) { return block->regions[PM_ROLE_IDS].buffer != NULL; }

/* The batches in a row that use the same matrix. */
static uint64_t repeat(const pm_block *block) {
    return has_ids(block) ? 1 : block->batch / block->matrices;
}

pm_block pm_block_of_rows(pm_job_kind kind, pm_region x, pm_region y, pm_region_size size) {
    return (pm_block){.kind = kind,
                      .m = 1,
                      .n = size.rows,
                      .k = size.length,
                      .batch = size.batches,
                      .matrices = 1,
                      .regions = {[PM_ROLE_X] = x, [PM_ROLE_Y] = y}};
}

pm_region_size pm_block_region(const pm_block *block, pm_role role) {
    pm_region_size size = {block->m, block->n,
                           follows_matrices(role) ? block->matrices : block->batch};
    if (role == PM_ROLE_X || role == PM_ROLE_UNPACKED || block->kind != PM_JOB_PRODUCT)
        size.length = block->k;
    if (role == PM_ROLE_IDS) size.length = 1;
    if (follows_matrices(role)) size.rows = role == PM_ROLE_UNPACKED ? block->m : 1;
    if (block->regions[role].batch_stride == 0) size.batches = 1;
    return size;
}

uint64_t pm_region_span(const pm_region *region, pm_region_size size) {
    return (size.batches - 1) * region->batch_stride + (size.rows - 1) * region->row_stride +
           size.length;
}

uint64_t pm_block_length(const pm_block *block, pm_cut cut) {
    const uint64_t lengths[] = {block->batch, block->n, block->m, block->k};
    return lengths[cut];
}

uint64_t pm_block_grain(const pm_block *block, pm_cut cut) {
    if (cut == PM_CUT_BATCH && block->matrices > 1) return repeat(block);
    return cut == PM_CUT_ROWS && block->weight ? PM_TILE_ROWS : 1;
}

static void advance(pm_region *region, uint64_t elements) {
    region->offset += elements * pm_dtype_size(region->type);
}

static void cut_batch(pm_block *head, pm_block *tail, uint64_t length) {
    uint64_t matrices = 0;
    if (tail->matrices > 1 && !has_ids(tail)) head->matrices = matrices = length / repeat(tail);
    head->batch = length;
    tail->batch -= length;
    tail->matrices -= matrices;
    tail->first_matrix += matrices * tail->matrix_step;
    for (pm_role role = 0; role < PM_ROLES; role++) {
        pm_region *region = &tail->regions[role];
        advance(region, (follows_matrices(role) ? matrices : length) * region->batch_stride);
    }
}

static void cut_tokens(pm_block *head, pm_block *tail, uint64_t length) {
    head->n = length;
    tail->n -= length;
    for (pm_role role = 0; !follows_matrices(role); role++)
        advance(&tail->regions[role], length * tail->regions[role].row_stride);
}

static void cut_rows(pm_block *head, pm_block *tail, uint64_t length) {
    head->m = length;
    tail->m -= length;
    tail->first_row += length;
    for (pm_role role = 0; role < PM_ROLES; role++) {
        pm_region *region = &tail->regions[role];
        if (role != PM_ROLE_X && role != PM_ROLE_IDS)
            advance(region, role == PM_ROLE_UNPACKED ? length * region->row_stride : length);
    }
}

static void cut_columns(pm_block *head, pm_block *tail, uint64_t length) {
    head->k = length;
    tail->k -= length;
    advance(&tail->regions[PM_ROLE_X], length);
    advance(&tail->regions[PM_ROLE_Y], length);
}

pm_block pm_block_take(pm_block *block, pm_cut cut, uint64_t length) {
    pm_block head = *block;
    switch (cut) {
    case PM_CUT_BATCH: cut_batch(&head, block, length); break;
    case PM_CUT_TOKENS: cut_tokens(&head, block, length); break;
    case PM_CUT_ROWS: cut_rows(&head, block, length); break;
    case PM_CUT_COLUMNS: cut_columns(&head, block, length); break;
    }
    return head;
}

/* A stride that leads nowhere becomes 0, so that it cannot put a route off. */
static pm_operand operand(const pm_block *block, pm_role role) {
    const pm_region *region = &block->regions[role];
    if (!region->buffer) return (pm_operand){0};
    return (pm_operand){
        .memory = pm_buffer_piece(region->buffer, region->offset),
        .offset = region->offset % region->buffer->piece_bytes,
        .row_stride = region->row_stride,
        .batch_stride = pm_block_region(block, role).batches > 1 ? region->batch_stride : 0,
        .type = region->type,
    };
}

static pm_operand listed_factors(const pm_block *block, const pm_part *part) {
    if (!pm_lists_factors(&block->weight->shape)) return (pm_operand){0};
    uint64_t list = part->offset + pm_part_band_bytes(block->weight, part);
    return (pm_operand){.memory = part->memory,
                        .offset = list + block->first_matrix * PM_FACTOR_BYTES,
                        .row_stride = block->matrix_step * PM_FACTOR_BYTES / sizeof(float),
                        .type = PM_F32};
}

static pm_matrices packed_matrices(const pm_block *block) {
    const pm_weight *weight = block->weight;
    const pm_part *part = &weight->parts[block->first_row / weight->part_rows];
    uint64_t band = (block->first_row - part->first_row) / PM_TILE_ROWS;
    return (pm_matrices){
        .memory = part->memory,
        .offset = part->offset + (block->first_matrix * part->bands + band) * weight->band_bytes,
        .matrix_bytes = block->matrix_step * part->bands * weight->band_bytes,
        .count = block->matrices,
        .scheme = pm_shape_scheme(&weight->shape, block->first_matrix),
        .packed = true,
        .factors = listed_factors(block, part),
    };
}

static pm_matrices unpacked_matrices(const pm_block *block) {
    pm_operand w = operand(block, PM_ROLE_UNPACKED);
    return (pm_matrices){
        .memory = w.memory,
        .offset = w.offset,
        .matrix_bytes = w.batch_stride * pm_dtype_size(w.type),
        .row_bytes = w.row_stride * pm_dtype_size(w.type),
        .count = block->matrices,
        .scheme = pm_dense_scheme(w.type),
    };
}

pm_job pm_block_job(const pm_block *block) {
    pm_job job = {
        .kind = block->kind,
        .m = block->m,
        .n = block->n,
        .k = block->k,
        .batch = block->batch,
        .x = operand(block, PM_ROLE_X),
        .y = operand(block, PM_ROLE_Y),
        .bias = operand(block, PM_ROLE_BIAS),
        .extra = operand(block, PM_ROLE_EXTRA),
        .ids = operand(block, PM_ROLE_IDS),
        .repeat = repeat(block),
        .epilogue = block->epilogue,
        .rounding = {block->rounding, block->rounding_scale, block->rounding_zero_point},
        .x_rounded = block->x_rounded,
    };
    job.bias.row_stride = job.bias.batch_stride;
    job.bias.batch_stride = 0;
    if (block->regions[PM_ROLE_UNPACKED].buffer) job.w = unpacked_matrices(block);
    if (block->weight) {
        job.w = packed_matrices(block);
        job.gather.first_row = block->first_row;
        job.gather.rows = block->weight->shape.m;
    }
    return job;
}
