/* The runs of nodes that llama.cpp builds and that we have one kernel or one product for. Each
 * member alone is an op that we support. */
#include "dispatch.h"

/* The members in turn. */
typedef struct reader {
    const fusion *fusion;
    size_t taken;
} reader;

/* The next member if it has this op, or else NULL. */
static const gg_tensor *take(reader *self, op wanted) {
    if (self->taken == self->fusion->count) return NULL;
    const gg_tensor *next = self->fusion->members[self->taken];
    return op_of(next) == wanted ? self->fusion->members[self->taken++] : NULL;
}

static bool is_done(const reader *self) { return self->taken == self->fusion->count; }

/* Whether a view shows all elements of a tensor, in their order. */
static bool shows_all_of(const gg_tensor *view, const gg_tensor *tensor) {
    return origin_of(view) == tensor && view->view_offs == tensor->view_offs &&
           element_count(view) == element_count(tensor) && is_contiguous(view) &&
           is_contiguous(tensor);
}

/* What an ADD or a MUL combines with `tensor`, into f32 of that shape; or NULL. */
static const gg_tensor *partner_in(const fusion *self, const gg_tensor *node,
                                   const gg_tensor *tensor) {
    if (!node || node->type != GG_F32 || !have_same_shape(node, tensor) || !fits_a_view(node))
        return NULL;
    const gg_tensor *other = node->src[0] == tensor   ? node->src[1]
                             : node->src[1] == tensor ? node->src[0]
                                                      : NULL;
    return other && !is_inside(self, other) && other->ne[0] == tensor->ne[0] && fits_a_view(other)
               ? other
               : NULL;
}

static bool is_one_row(const gg_tensor *tensor) { return tensor && row_count(tensor) == 1; }

/* ---- Products ---- */

static bool match_gate(device *own, fusion *self, reader *next) {
    const gg_tensor *first = self->main, *second = take(next, op_of(first)),
                    *glu = take(next, OP_GLU);
    if (!second || !glu || !is_done(next) || map_variant(glu) != SILU || !fits_a_view(glu))
        return false;
    const gg_tensor *gate = glu->src[0], *up = glu->src[1];
    self->product = (product){.node = up, .gate = gate, .result = glu};
    return ((gate == first && up == second) || (gate == second && up == first)) &&
           up->src[1] == gate->src[1] && up->src[2] == gate->src[2] &&
           memcmp(up->op_params, gate->op_params, sizeof up->op_params) == 0 &&
           have_same_shape(up->src[0], gate->src[0]) && reads_packed(own, up) &&
           reads_packed(own, gate) && second_part_row(own, up) == second_part_row(own, gate);
}

/* For one token, the CONT that puts attention's heads side by side moves nothing. */
static bool match_relabelling(fusion *self, const gg_tensor *cont) {
    self->product.result = cont;
    return shows_all_of(cont->src[0], self->main);
}

static bool match_additions(fusion *self, reader *next) {
    product *fused = &self->product;
    for (const gg_tensor *add; !fused->residual && (add = take(next, OP_ADD));
         fused->result = add) {
        const gg_tensor *term = partner_in(self, add, fused->result);
        if (is_one_row(term) && op_of(term) == OP_NONE && !fused->bias)
            fused->bias = term;
        else if (term && have_same_shape(term, add))
            fused->residual = self->replaceable = term;
        else
            return false;
    }
    return is_done(next);
}

static bool match_product(device *own, fusion *self) {
    reader next = {self, 1};
    self->product = (product){.node = self->main, .result = self->main};
    if (op_of(self->members[1]) == op_of(self->main)) return match_gate(own, self, &next);
    const gg_tensor *cont = take(&next, OP_CONT);
    if (cont) return is_done(&next) && match_relabelling(self, cont);
    return op_of(self->main) == OP_MUL_MAT && match_additions(self, &next);
}

/* ---- Norms and RoPE ---- */

/* Each token's heads, side by side, become one row of the cache. */
static bool writes_cache(const gg_tensor *set, const gg_tensor *rope) {
    const gg_tensor *rows = set->src[0];
    return shows_all_of(rows, rope) && rows->ne[0] == rope->ne[0] * rope->ne[1] &&
           rows->ne[1] == rope->ne[2] && is_float(set) && has_dense_rows(set->src[1]);
}

static bool match_norm_and_rope(fusion *self) {
    reader next = {self, 0};
    const gg_tensor *norm = take(&next, OP_RMS_NORM), *scaled = NULL;
    if (!norm) norm = take(&next, OP_NORM);
    if (norm) {
        scaled = take(&next, OP_MUL);
        self->scale = partner_in(self, scaled, norm);
        if (!self->scale) return false;
    }
    self->replaceable = self->input;
    const gg_tensor *rope = take(&next, OP_ROPE);
    if (!rope) return is_done(&next);
    if (norm && (rope->src[0] != scaled || op_of(norm) != OP_RMS_NORM || !is_one_row(self->scale) ||
                 self->scale->type != GG_F32))
        return false;
    self->main = rope;
    self->norm = norm;
    const gg_tensor *set = take(&next, OP_SET_ROWS);
    return is_done(&next) && (!set || writes_cache(set, rope));
}

/* ---- Experts ---- */

/* The probabilities of the first few in each token's order. */
static bool picks_the_best(const gg_tensor *picked, const gg_tensor *softmax,
                           const gg_tensor *order) {
    const gg_tensor *table = picked->src[0], *ids = picked->src[1];
    return shows_all_of(table, softmax) && table->ne[0] == 1 && table->ne[1] == softmax->ne[0] &&
           origin_of(ids) == order && ids->view_offs == 0 && ids->ne[0] <= order->ne[0] &&
           ids->ne[1] == row_count(order) && ids->ne[2] == 1 && ids->nb[1] == order->nb[1] &&
           has_dense_rows(ids) && picked->type == GG_F32;
}

static bool match_routing(fusion *self) {
    reader next = {self, 1};
    const gg_tensor *softmax = self->main, *order = take(&next, OP_ARGSORT);
    const gg_tensor *picked = take(&next, OP_GET_ROWS);
    if (!order || !picked || softmax->src[1] || float_parameter(softmax, 0) != 1 ||
        order->src[0] != softmax || order->op_params[0] != DESCENDING ||
        !picks_the_best(picked, softmax, order))
        return false;
    self->main = self->second_result = order;
    if (is_done(&next)) return true;
    const gg_tensor *sum = take(&next, OP_SUM_ROWS), *clamp = take(&next, OP_CLAMP);
    const gg_tensor *share = take(&next, OP_DIV);
    self->clamp = clamp;
    return sum && clamp && share && is_done(&next) && shows_all_of(sum->src[0], picked) &&
           sum->src[0]->ne[0] == picked->ne[1] && clamp->src[0] == sum &&
           share->src[0] == sum->src[0] && share->src[1] == clamp;
}

static bool shows_slot(const gg_tensor *view, const gg_tensor *weighted, size_t slot) {
    return origin_of(view) == weighted && view->view_offs == slot * weighted->nb[1] &&
           view->ne[0] == weighted->ne[0] && view->ne[1] == weighted->ne[2] &&
           row_count(view) == view->ne[1] && has_dense_rows(view) && view->nb[1] == weighted->nb[2];
}

static bool match_mix(fusion *self) {
    reader next = {self, 1};
    const gg_tensor *weighted = self->main, *weights = weighted->src[1], *sum = NULL;
    if (weighted->type != GG_F32 || self->input->type != GG_F32 || weights->type != GG_F32 ||
        weighted->view_src || weighted->ne[3] != 1 || weights->ne[0] != 1 ||
        row_count(weights) != row_count(weighted))
        return false;
    for (size_t slot = 1; slot < (size_t)weighted->ne[1]; slot++) {
        const gg_tensor *add = take(&next, OP_ADD);
        if (!add || add->type != GG_F32 || !shows_slot(add->src[1], weighted, slot) ||
            !(sum ? add->src[0] == sum : shows_slot(add->src[0], weighted, 0)))
            return false;
        sum = add;
    }
    self->scale = weights;
    if (!sum || is_done(&next)) return sum;
    self->residual = self->replaceable = partner_in(self, take(&next, OP_ADD), sum);
    return self->residual && have_same_shape(self->residual, sum) && is_done(&next);
}

size_t longest_pattern(const gg_tensor *first) {
    static const size_t lengths[OP_COUNT] = {
        [OP_MUL_MAT] = 3,  [OP_MUL_MAT_ID] = 3, [OP_NORM] = 2,
        [OP_RMS_NORM] = 4, [OP_ROPE] = 2,       [OP_SOFT_MAX] = 6};
    if (op_of(first) == OP_MUL) return smaller((uint64_t)first->ne[1] + 1, MOST_MEMBERS);
    return lengths[op_of(first)];
}

bool match_pattern(device *own, fusion *self) {
    switch (op_of(self->main)) {
    case OP_MUL_MAT:
    case OP_MUL_MAT_ID: return match_product(own, self);
    case OP_NORM:
    case OP_RMS_NORM:
    case OP_ROPE: return match_norm_and_rope(self);
    case OP_SOFT_MAX: return match_routing(self);
    case OP_MUL: return match_mix(self);
    default: return false;
    }
}
