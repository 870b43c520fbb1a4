#include "runtime/block.h"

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

pm_block pm_block_permutation(const pm_block *product) {
    pm_region_size size = pm_block_region(product, PM_ROLE_X);
    /* Matrices that share an x may each want it in another order. */
    if (product->matrices > 1) size.batches = product->batch;
    pm_block block =
        pm_block_of_rows(PM_JOB_PERMUTE, product->regions[PM_ROLE_X], (pm_region){0}, size);
    block.weight = product->weight;
    block.matrices = product->matrices;
    block.first_matrix = product->first_matrix;
    block.matrix_step = product->matrix_step;
    if (product->matrices > 1) block.regions[PM_ROLE_IDS] = product->regions[PM_ROLE_IDS];
    return block;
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
    if (!block->weight->shape.matrix_scales) return (pm_operand){0};
    uint64_t list = pm_appendix_offset(block->weight, part);
    if (block->kind == PM_JOB_GATHER) list += block->weight->appendix.exact_factors;
    return (pm_operand){.memory = part->memory,
                        .offset = list + block->first_matrix * PM_FACTOR_BYTES,
                        .row_stride = block->matrix_step * PM_FACTOR_BYTES / sizeof(float),
                        .type = PM_F32};
}

static pm_matrices packed_matrices(const pm_block *block) {
    const pm_weight *weight = block->weight;
    const pm_part *part = &weight->parts[block->first_row / weight->part_rows];
    uint64_t band = (block->first_row - part->first_row) / PM_TILE_ROWS;
    pm_scheme scheme = pm_shape_scheme(&weight->shape, block->first_matrix);
    return (pm_matrices){
        .memory = part->memory,
        .offset = part->offset + (block->first_matrix * part->bands + band) * weight->band_bytes,
        .matrix_bytes = block->matrix_step * part->bands * weight->band_bytes,
        .count = block->matrices,
        .scheme = block->kind == PM_JOB_GATHER ? scheme : pm_scheme_multiplying(scheme),
        .packed = true,
        .factors = listed_factors(block, part),
    };
}

static pm_matrices column_orders(const pm_block *block) {
    const pm_weight *weight = block->weight;
    uint64_t first = pm_appendix_offset(weight, weight->parts) + weight->appendix.column_order;
    uint64_t bytes = block->k * sizeof(uint32_t);
    return (pm_matrices){.memory = weight->parts->memory,
                         .offset = first + block->first_matrix * bytes,
                         .matrix_bytes = block->matrix_step * bytes,
                         .count = block->matrices};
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
        .glu = block->glu,
        .rounding = {block->rounding, block->rounding_scale, block->rounding_zero_point},
        .x_rounded = block->x_rounded,
    };
    job.bias.row_stride = job.bias.batch_stride;
    job.bias.batch_stride = 0;
    if (block->regions[PM_ROLE_UNPACKED].buffer) job.w = unpacked_matrices(block);
    if (block->kind == PM_JOB_PERMUTE || block->kind == PM_JOB_UNPERMUTE) {
        job.w = column_orders(block);
        /* The ids of a gather count rows. */
        if (block->kind == PM_JOB_UNPERMUTE) job.repeat = block->weight->shape.m;
    } else if (block->weight) {
        job.w = packed_matrices(block);
        job.gather.first_row = block->first_row;
        job.gather.rows = block->weight->shape.m;
    }
    return job;
}

/* ---- From a product's axes to blocks ---- */

/* A product has five axes: tokens, and the repeats and matrices of two batch axes. A block has
 * tokens and one batch. Axes are merged where strides allow, and looped over where not. */

enum { MOST_AXES = 5 };

typedef struct axis {
    uint64_t length;
    uint64_t matrix_step; /* 0 if one matrix serves all along it */
    uint64_t strides[PM_ROLES];
} axis;

typedef struct axes {
    axis all[MOST_AXES];
    size_t count;
} axes;

static const pm_view *view_in(const pm_product *product, pm_role role) {
    switch (role) {
    case PM_ROLE_X: return &product->x;
    case PM_ROLE_Y: return &product->y;
    case PM_ROLE_EXTRA: return &product->residual;
    case PM_ROLE_UNPACKED: return &product->unpacked;
    case PM_ROLE_BIAS: return &product->bias;
    default: return &product->gate_bias;
    }
}

/* An absent view, whatever its other fields hold, has no strides. */
static pm_view view_of(const pm_product *product, pm_role role) {
    pm_view view =
        role == PM_ROLE_IDS ? pm_view_of_ids(&product->experts) : *view_in(product, role);
    if (role == PM_ROLE_IDS) view.batch_stride[0] = 1;
    return view.buffer ? view : (pm_view){0};
}

static void add_axis(axes *list, axis added) {
    if (added.length > 1) list->all[list->count++] = added;
}

static axis remove_axis(axes *list, size_t index) {
    axis removed = list->all[index];
    list->count--;
    memmove(&list->all[index], &list->all[index + 1], (list->count - index) * sizeof removed);
    return removed;
}

static axis token_axis(const pm_product *product) {
    axis tokens = {.length = product->n};
    for (pm_role role = 0; role <= PM_ROLE_IDS; role++)
        tokens.strides[role] = view_of(product, role).row_stride;
    return tokens;
}

static axis batch_axis(const pm_product *product, size_t index, uint64_t length, uint64_t step) {
    axis batches = {.length = length};
    for (pm_role role = 0; role <= PM_ROLE_IDS; role++)
        batches.strides[role] = view_of(product, role).batch_stride[index] * step;
    return batches;
}

static void add_batch_axes(axes *list, const pm_product *product, size_t index) {
    uint64_t count = product->weight_batch[index], repeat = product->batch[index] / count;
    add_axis(list, batch_axis(product, index, repeat, 1));
    axis matrices = batch_axis(product, index, count, repeat);
    matrices.matrix_step = index == 0 ? 1 : product->weight_batch[0];
    matrices.strides[PM_ROLE_UNPACKED] = view_of(product, PM_ROLE_UNPACKED).batch_stride[index];
    for (pm_role role = PM_ROLE_BIAS; role < PM_ROLES; role++)
        matrices.strides[role] = view_of(product, role).row_stride * matrices.matrix_step;
    add_axis(list, matrices);
}

/* Whether one step along `outer` is all of `inner`, in the roles before `end`. */
static bool continues(const axis *inner, const axis *outer, pm_role end) {
    for (pm_role role = 0; role < end; role++) {
        if (outer->strides[role] != inner->length * inner->strides[role]) return false;
    }
    return true;
}

/* The merged axis takes the earlier place, so the product's own tokens stay first. */
static bool merge_one_pair(axes *list) {
    for (size_t i = 0; i < list->count; i++) {
        for (size_t j = 0; j < list->count; j++) {
            axis inner = list->all[i], outer = list->all[j];
            if (i == j || outer.matrix_step != inner.length * inner.matrix_step ||
                !continues(&inner, &outer, PM_ROLES))
                continue;
            inner.length *= outer.length;
            list->all[pm_min(i, j)] = inner;
            remove_axis(list, pm_max(i, j));
            return true;
        }
    }
    return false;
}

static void set_tokens(pm_block *block, const axis *tokens) {
    block->n = tokens->length;
    for (pm_role role = 0; role <= PM_ROLE_IDS; role++)
        block->regions[role].row_stride = tokens->strides[role];
}

/* Each step along `outer` is repeated along `inner`, which may be the same axis. */
static void set_batch(pm_block *block, const axis *outer, const axis *inner) {
    block->batch = outer->length * (inner == outer ? 1 : inner->length);
    for (pm_role role = 0; role < PM_ROLES; role++)
        block->regions[role].batch_stride = (role <= PM_ROLE_IDS ? inner : outer)->strides[role];
    if (outer->matrix_step == 0) return;
    block->matrices = outer->length;
    block->matrix_step = outer->matrix_step;
}

static void take_tokens(axes *list, pm_block *block) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->all[i].matrix_step != 0) continue;
        axis tokens = remove_axis(list, i);
        set_tokens(block, &tokens);
        return;
    }
}

/* The longest batch leaves the fewest blocks. */
static void take_batch(axes *list, pm_block *block) {
    size_t best_outer = 0, best_inner = 0;
    uint64_t longest = 0;
    for (size_t i = 0; i < list->count; i++) {
        for (size_t j = 0; j < list->count; j++) {
            const axis *outer = &list->all[i], *inner = &list->all[j];
            bool repeats = outer->matrix_step != 0 && inner->matrix_step == 0 &&
                           continues(inner, outer, PM_ROLE_UNPACKED);
            uint64_t length = i == j ? outer->length : repeats ? outer->length * inner->length : 0;
            if (length <= longest) continue;
            longest = length;
            best_outer = i;
            best_inner = j;
        }
    }
    if (longest == 0) return;
    set_batch(block, &list->all[best_outer], &list->all[best_inner]);
    remove_axis(list, pm_max(best_outer, best_inner));
    if (best_inner != best_outer) remove_axis(list, pm_min(best_outer, best_inner));
}

/* The block at one combination of steps along the axes that are left. */
static pm_block block_at(const axes *list, pm_block block, uint64_t index) {
    for (const axis *along = list->all; along < list->all + list->count; along++) {
        uint64_t steps = index % along->length;
        index /= along->length;
        block.first_matrix += steps * along->matrix_step;
        for (pm_role role = 0; role < PM_ROLES; role++) {
            pm_region *region = &block.regions[role];
            region->offset += steps * along->strides[role] * pm_dtype_size(region->type);
        }
    }
    return block;
}

static pm_glu_params glu_of(const pm_product *product) {
    pm_glu_params glu = {product->glu, product->glu_limit, product->glu_alpha};
    if (glu.alpha == 0 && (glu.kind == PM_GLU_GEGLU_QUICK || glu.kind == PM_GLU_SWIGLU_OAI))
        glu.alpha = 1.702f;
    return glu;
}

/* One token, against the first matrix. */
static pm_block first_block(const pm_checked *checked) {
    const pm_product *product = &checked->product;
    pm_block block = {
        .kind = PM_JOB_PRODUCT,
        .m = checked->m,
        .n = 1,
        .k = checked->k,
        .batch = 1,
        .matrices = 1,
        .weight = product->weight,
        .gate = product->gate,
        .matrix_step = 1,
        .epilogue = product->residual.buffer ? PM_EPILOGUE_ADD : PM_EPILOGUE_NONE,
        .glu = glu_of(product),
        .rounding = product->input_rounding,
        .rounding_scale = product->input_scale,
        .rounding_zero_point = product->input_zero_point,
    };
    for (pm_role role = 0; role < PM_ROLES; role++) {
        pm_view view = view_of(product, role);
        block.regions[role] = pm_region_of(&view);
    }
    return block;
}

static pm_block expert_block(const pm_checked *checked) {
    const pm_product *product = &checked->product;
    pm_block block = first_block(checked);
    axis tokens = token_axis(product), slots = batch_axis(product, 0, product->batch[0], 1);
    set_tokens(&block, &tokens);
    set_batch(&block, &slots, &slots);
    block.matrices = product->weight->shape.count;
    for (pm_role role = PM_ROLE_BIAS; role < PM_ROLES; role++)
        block.regions[role].batch_stride = block.regions[role].row_stride;
    return block;
}

pm_status pm_product_blocks(const pm_checked *checked, pm_block_fn visit, void *user,
                            pm_error *error) {
    const pm_product *product = &checked->product;
    if (product->n == 0) return PM_OK;
    if (product->experts.buffer) return visit(user, expert_block(checked), error);
    axes list = {.count = 0};
    add_axis(&list, token_axis(product));
    for (size_t index = 0; index < 2; index++) add_batch_axes(&list, product, index);
    while (merge_one_pair(&list)) continue;
    pm_block block = first_block(checked);
    take_tokens(&list, &block);
    take_batch(&list, &block);
    uint64_t blocks = 1;
    for (size_t i = 0; i < list.count; i++) blocks *= list.all[i].length;
    for (uint64_t i = 0; i < blocks; i++) PM_TRY(visit(user, block_at(&list, block, i), error));
    return PM_OK;
}
