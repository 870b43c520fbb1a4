/* Maps a product's five axes (tokens, and the repeats and matrices of two batch axes) onto a
 * block's tokens and batch. Axes are merged where strides allow, and looped over where not. */
#include "core/block.h"

#include "core/numbers.h"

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
