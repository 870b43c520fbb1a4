#include "fusion.h"

#include "common/sent.h"
#include "support.h"

/* ---- Norms and RoPE ---- */

/* Each token's heads, side by side, become one row of the cache. */
static bool writes_cache(const ggml_tensor *set, const ggml_tensor *rope) {
    const ggml_tensor *rows = set->src[0];
    return is_reshape_of(rows, rope) && rows->ne[0] == rope->ne[0] * rope->ne[1] &&
           rows->ne[1] == rope->ne[2] && is_float(set) && has_contiguous_rows(set->src[1]);
}

static bool match_norm_and_rope(fusion *self) {
    reader next = {self, 0};
    const ggml_tensor *norm = take(&next, OP_RMS_NORM), *scaled = NULL;
    if (!norm) norm = take(&next, OP_NORM);
    if (norm) {
        scaled = take(&next, OP_MUL);
        self->scale = other_operand(self, scaled, norm);
        if (!self->scale) return false;
    }
    self->replaceable = self->input;
    const ggml_tensor *rope = take(&next, OP_ROPE);
    if (!rope) return is_done(&next);
    if (norm && (rope->src[0] != scaled || op_of(norm) != OP_RMS_NORM || !is_one_row(self->scale) ||
                 self->scale->type != GGML_TYPE_F32))
        return false;
    self->main = rope;
    self->norm = norm;
    const ggml_tensor *set = take(&next, OP_SET_ROWS);
    return is_done(&next) && (!set || writes_cache(set, rope));
}

/* ---- Experts ---- */

/* The probabilities of the first few in each token's order. */
static bool is_top_k(const ggml_tensor *picked, const ggml_tensor *softmax,
                     const ggml_tensor *order) {
    const ggml_tensor *table = picked->src[0], *ids = picked->src[1];
    return is_reshape_of(table, softmax) && table->ne[0] == 1 && table->ne[1] == softmax->ne[0] &&
           origin_of(ids) == order && ids->view_offs == 0 && ids->ne[0] <= order->ne[0] &&
           ids->ne[1] == nrows(order) && ids->ne[2] == 1 && ids->nb[1] == order->nb[1] &&
           has_contiguous_rows(ids) && picked->type == GGML_TYPE_F32;
}

static bool match_routing(fusion *self) {
    reader next = {self, 1};
    const ggml_tensor *softmax = self->main, *order = take(&next, OP_ARGSORT);
    const ggml_tensor *picked = take(&next, OP_GET_ROWS);
    if (!order || !picked || !has_at_most(softmax, 1, 1) || op_param_f32(softmax, 0) != 1 ||
        order->src[0] != softmax || order->op_params[0] != DESCENDING ||
        !is_top_k(picked, softmax, order))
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
    self->residual = self->replaceable = other_operand(self, take(&next, OP_ADD), sum);
    return self->residual && same_shape(self->residual, sum) && is_done(&next);
}

static size_t longest_pattern(const ggml_tensor *first) {
    static const size_t lengths[OP_COUNT] = {
        [OP_NORM] = 2, [OP_RMS_NORM] = 4, [OP_ROPE] = 2, [OP_SOFT_MAX] = 6};
    if (op_of(first) == OP_MUL) return min_u64((uint64_t)first->ne[1] + 1, MAX_MEMBERS);
    return lengths[op_of(first)];
}

static bool match_pattern(fusion *self) {
    switch (op_of(self->main)) {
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
    optimize_for_fusion(own, &gpu_fusions, graph);
    device_leave(own);
}
