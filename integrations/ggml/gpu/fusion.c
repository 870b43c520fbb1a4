#include "fusion.h"

#include "common/sent.h"
#include "order.h"
#include "support.h"

/* As other_operand(), if that is f32 and each of its axes is whole or has one element. */
static const ggml_tensor *broadcast_operand(const fusion *self, const ggml_tensor *node,
                                            const ggml_tensor *tensor) {
    const ggml_tensor *other = tensor ? other_operand(self, node, tensor) : NULL;
    for (int axis = 1; other && axis < GGML_MAX_DIMS; axis++) {
        if (other->ne[axis] != 1 && other->ne[axis] != tensor->ne[axis]) return NULL;
    }
    return other && other->type == GGML_TYPE_F32 ? other : NULL;
}

/* ---- Functions, and the convolution ---- */

static bool match_scaled_function(fusion *self) {
    reader next = {self, 1};
    self->may_replace_inputs = true;
    self->scale = other_operand(self, take(&next, OP_MUL), self->main);
    return self->scale && self->main->type == GGML_TYPE_F32;
}

static bool match_convolution(fusion *self) {
    reader next = {self, 1};
    const ggml_tensor *sum = take(&next, OP_ADD), *function = take(&next, OP_UNARY);
    self->residual = broadcast_operand(self, sum, self->main);
    return function && is_done(&next) && elementwise_variant(function) == SILU &&
           function->src[0] == (sum ? sum : self->main) && (!sum || is_one_row(self->residual));
}

/* ---- Norms and RoPE ---- */

/* Each token's heads, side by side, become one row of the cache. */
static bool writes_cache(const ggml_tensor *set, const ggml_tensor *rope) {
    const ggml_tensor *rows = set->src[0];
    return is_reshape_of(rows, rope) && rows->ne[0] == rope->ne[0] * rope->ne[1] &&
           rows->ne[1] == rope->ne[2] && is_float(set) && has_contiguous_rows(set->src[1]);
}

/* A scaled norm may be multiplied by a gate, or get a residual or a bias. */
static bool match_end_of_norm(fusion *self, reader *next, const ggml_tensor *scaled) {
    self->gate = broadcast_operand(self, take(next, OP_MUL), scaled);
    self->residual = broadcast_operand(self, take(next, OP_ADD), scaled);
    return self->count == (self->gate || self->residual ? 3 : 2);
}

static bool match_norm_and_rope(fusion *self) {
    enum { BIAS = 1 };
    reader next = {self, 0};
    const ggml_tensor *norm = take(&next, OP_RMS_NORM), *scaled = NULL;
    if (!norm) norm = take(&next, OP_NORM);
    self->may_replace_inputs = self->works_in_place = true;
    if (norm) {
        /* This is how llama.cpp gives the delta net's q and k the length 1. */
        const ggml_tensor *factor = take(&next, OP_SCALE);
        if (factor) return is_done(&next) && factor->src[0] == norm && !factor->op_params[BIAS];
        scaled = take(&next, OP_MUL);
        self->scale = broadcast_operand(self, scaled, norm);
        if (!self->scale) return false;
    }
    const ggml_tensor *rope = take(&next, OP_ROPE);
    if (!rope) return match_end_of_norm(self, &next, scaled);
    if (norm && (rope->src[0] != scaled || op_of(norm) != OP_RMS_NORM || !is_one_row(self->scale)))
        return false;
    self->main = rope;
    self->norm = norm;
    const ggml_tensor *set = take(&next, OP_SET_ROWS);
    return is_done(&next) && (!set || writes_cache(set, rope));
}

/* ---- Experts ---- */

/* The scores of the first few in each token's order. */
static bool is_top_k(const ggml_tensor *picked, const ggml_tensor *order) {
    const ggml_tensor *scores = order->src[0], *table = picked->src[0], *ids = picked->src[1];
    return order->op_params[0] == DESCENDING && is_reshape_of(table, scores) && table->ne[0] == 1 &&
           table->ne[1] == scores->ne[0] && origin_of(ids) == order && ids->view_offs == 0 &&
           ids->ne[0] <= order->ne[0] && ids->ne[1] == nrows(order) && ids->ne[2] == 1 &&
           ids->nb[1] == order->nb[1] && has_contiguous_rows(ids) && picked->type == GGML_TYPE_F32;
}

static bool is_plain_softmax(const ggml_tensor *node) {
    return has_at_most(node, 1, 1) && op_param_f32(node, 0) == 1;
}

/* gpt-oss chooses its experts first, and takes the softmax of those alone. */
static bool match_late_softmax(fusion *self) {
    reader next = {self, 1};
    const ggml_tensor *picked = take(&next, OP_GET_ROWS), *softmax = take(&next, OP_SOFT_MAX);
    self->second_result = self->main;
    return picked && softmax && is_top_k(picked, self->main) && is_plain_softmax(softmax) &&
           is_reshape_of(softmax->src[0], picked) && softmax->ne[0] == picked->ne[1];
}

static bool match_routing(fusion *self) {
    reader next = {self, 1};
    const ggml_tensor *softmax = self->main, *order = take(&next, OP_ARGSORT);
    const ggml_tensor *picked = take(&next, OP_GET_ROWS);
    if (!order || !picked || !is_plain_softmax(softmax) || order->src[0] != softmax ||
        !is_top_k(picked, order))
        return false;
    self->main = self->second_result = order;
    if (is_done(&next)) return true;
    const ggml_tensor *sum = take(&next, OP_SUM_ROWS), *clamp = take(&next, OP_CLAMP);
    const ggml_tensor *share = take(&next, OP_DIV);
    self->clamp = clamp;
    return sum && clamp && share && is_done(&next) && is_reshape_of(sum->src[0], picked) &&
           sum->src[0]->ne[0] == picked->ne[1] && clamp->src[0] == sum &&
           share->src[0] == sum->src[0] && share->src[1] == clamp;
}

static bool is_view_of_slot(const ggml_tensor *view, const ggml_tensor *weighted, size_t slot) {
    return origin_of(view) == weighted && view->view_offs == slot * weighted->nb[1] &&
           view->ne[0] == weighted->ne[0] && view->ne[1] == weighted->ne[2] &&
           nrows(view) == view->ne[1] && has_contiguous_rows(view) &&
           view->nb[1] == weighted->nb[2];
}

/* The shared expert's result, which may have a gate for each token, is added to `sum`. Returns the
 * new sum, or NULL. */
static const ggml_tensor *take_shared_expert(fusion *self, reader *next, const ggml_tensor *sum) {
    const ggml_tensor *gated = take(next, OP_MUL), *add = take(next, OP_ADD);
    if (!add || add->src[0] != sum || add->type != GGML_TYPE_F32 || (gated && add->src[1] != gated))
        return NULL;
    const ggml_tensor *shared = self->shared = gated ? gated->src[0] : add->src[1];
    const ggml_tensor *gate = self->gate = gated ? gated->src[1] : NULL;
    bool gate_fits =
        !gate || (gate->type == GGML_TYPE_F32 && is_contiguous(gate) && gate->ne[0] == 1 &&
                  gate->ne[1] == sum->ne[1] && !is_inside(self, gate));
    return gate_fits && shared->type == GGML_TYPE_F32 && is_contiguous(shared) &&
                   same_shape(shared, sum) && !is_inside(self, shared)
               ? add
               : NULL;
}

static bool match_expert_sum(fusion *self) {
    reader next = {self, 1};
    const ggml_tensor *weighted = self->main, *weights = weighted->src[1], *sum = NULL;
    if (weighted->type != GGML_TYPE_F32 || self->input->type != GGML_TYPE_F32 ||
        weights->type != GGML_TYPE_F32 || weighted->view_src || weighted->ne[3] != 1 ||
        weights->ne[0] != 1 || nrows(weights) != nrows(weighted))
        return false;
    for (size_t slot = 1; slot < (size_t)weighted->ne[1]; slot++) {
        const ggml_tensor *add = take(&next, OP_ADD);
        if (!add || add->type != GGML_TYPE_F32 || !is_view_of_slot(add->src[1], weighted, slot) ||
            !(sum ? add->src[0] == sum : is_view_of_slot(add->src[0], weighted, 0)))
            return false;
        sum = add;
    }
    self->scale = weights;
    if (!sum || is_done(&next)) return sum;
    self->may_replace_inputs = true;
    if (next.taken + 1 < self->count) sum = take_shared_expert(self, &next, sum);
    if (!sum || is_done(&next)) return sum;
    self->residual = other_operand(self, take(&next, OP_ADD), sum);
    return self->residual && same_shape(self->residual, sum) && is_done(&next);
}

static size_t longest_pattern(const ggml_tensor *first) {
    static const size_t lengths[OP_COUNT] = {
        [OP_UNARY] = 2, [OP_SSM_CONV] = 3, [OP_NORM] = 3,   [OP_RMS_NORM] = 4,
        [OP_ROPE] = 2,  [OP_SOFT_MAX] = 6, [OP_ARGSORT] = 3};
    if (op_of(first) == OP_MUL) return min_u64((uint64_t)first->ne[1] + 3, MAX_MEMBERS);
    return lengths[op_of(first)];
}

static bool match_pattern(fusion *self) {
    switch (op_of(self->main)) {
    case OP_UNARY: return match_scaled_function(self);
    case OP_SSM_CONV: return match_convolution(self);
    case OP_ARGSORT: return match_late_softmax(self);
    case OP_NORM:
    case OP_RMS_NORM:
    case OP_ROPE: return match_norm_and_rope(self);
    case OP_SOFT_MAX: return match_routing(self);
    case OP_MUL: return match_expert_sum(self);
    default: return false;
    }
}

const fusion_rules gpu_fusions = {op_has_kernel, longest_pattern, match_pattern};

void graph_optimize(ggml_backend *backend, ggml_cgraph *graph, void *parameters) {
    (void)parameters;
    device *own = ((stream *)backend)->device;
    if (!device_enter(own)) return;
    own->gpu->has_new_graph = true;
    mark_sent_weights(own, graph);
    pm_error error;
    if (own->fuses) device_note(own, order_in_waves(graph, &error), &error);
    protect_fusions(own, &gpu_fusions, graph);
    device_leave(own);
}
