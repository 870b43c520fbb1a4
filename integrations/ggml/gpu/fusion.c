#include "fusion.h"

#include "support.h"

#include <math.h>

/* The node that computes what a view shows, or the leaf that holds it. */
static const ggml_tensor *origin_of(const ggml_tensor *tensor) {
    while (is_empty_op(tensor) && op_of(tensor) != OP_NONE) tensor = tensor->src[0];
    return tensor;
}

bool is_inside(const fusion *self, const ggml_tensor *tensor) {
    for (size_t i = 0; i < self->count; i++) {
        if (self->members[i] == origin_of(tensor)) return true;
    }
    return false;
}

/* ---- Patterns that llama.cpp builds. Each of their members alone is an op that we support. ----
 */

/* The members in turn. */
typedef struct reader {
    const fusion *fusion;
    size_t taken;
} reader;

/* The next member if it has this op, or else NULL. */
static const ggml_tensor *take(reader *self, op wanted) {
    if (self->taken == self->fusion->count) return NULL;
    const ggml_tensor *next = self->fusion->members[self->taken];
    return op_of(next) == wanted ? self->fusion->members[self->taken++] : NULL;
}

static bool is_done(const reader *self) { return self->taken == self->fusion->count; }

/* Whether a view shows all elements of a tensor, in their order. */
static bool is_reshape_of(const ggml_tensor *view, const ggml_tensor *tensor) {
    return origin_of(view) == tensor && view->view_offs == tensor->view_offs &&
           nelements(view) == nelements(tensor) && is_contiguous(view) && is_contiguous(tensor);
}

/* What an ADD or a MUL combines with `tensor`, into f32 of that shape; or NULL. */
static const ggml_tensor *other_operand(const fusion *self, const ggml_tensor *node,
                                        const ggml_tensor *tensor) {
    if (!node || node->type != GGML_TYPE_F32 || !same_shape(node, tensor) || !fits_a_view(node))
        return NULL;
    const ggml_tensor *other = node->src[0] == tensor   ? node->src[1]
                               : node->src[1] == tensor ? node->src[0]
                                                        : NULL;
    return other && !is_inside(self, other) && other->ne[0] == tensor->ne[0] && fits_a_view(other)
               ? other
               : NULL;
}

static bool is_one_row(const ggml_tensor *tensor) { return tensor && nrows(tensor) == 1; }

/* ---- Products ---- */

/* Takes the ADD of one row, or the ADD_ID of a row for each expert, that follows a product. */
static product take_bias(reader *next, const ggml_tensor *node) {
    reader ahead = *next;
    bool has_experts = op_of(node) == OP_MUL_MAT_ID;
    const ggml_tensor *add = take(&ahead, has_experts ? OP_ADD_ID : OP_ADD);
    const ggml_tensor *bias = other_operand(next->fusion, add, node);
    bool fits = bias && op_of(bias) == OP_NONE &&
                (has_experts ? add->src[0] == node && add->src[2] == node->src[2] &&
                                   bias->ne[1] == node->src[0]->ne[2] && nrows(bias) == bias->ne[1]
                             : is_one_row(bias));
    if (!fits) return (product){.node = node, .result = node};
    *next = ahead;
    return (product){.node = node, .bias = bias, .result = add};
}

/* In ggml a limit or an alpha of 0 means just that, whereas the library takes it for none. */
static bool set_glu(product *fused, const ggml_tensor *glu) {
    enum { ALPHA = 2, LIMIT = 3 };
    switch (elementwise_variant(glu)) {
    case SWIGLU: fused->glu = PM_GLU_SWIGLU; return true;
    case GEGLU: fused->glu = PM_GLU_GEGLU; return true;
    case GEGLU_ERF: fused->glu = PM_GLU_GEGLU_ERF; return true;
    case GEGLU_QUICK: fused->glu = PM_GLU_GEGLU_QUICK; return true;
    case REGLU: fused->glu = PM_GLU_REGLU; return true;
    case SWIGLU_CLAMP: fused->glu_limit = op_param_f32(glu, LIMIT); return fused->glu_limit > 0;
    case SWIGLU_OAI:
        fused->glu = PM_GLU_SWIGLU_OAI;
        fused->glu_limit = op_param_f32(glu, LIMIT);
        fused->glu_alpha = op_param_f32(glu, ALPHA);
        return fused->glu_limit > 0 && fused->glu_alpha > 0 && isfinite(fused->glu_alpha);
    default: return false;
    }
}

static bool can_share_x(device *own, const ggml_tensor *up, const ggml_tensor *gate) {
    return up->src[1] == gate->src[1] && up->src[2] == gate->src[2] &&
           memcmp(up->op_params, gate->op_params, sizeof up->op_params) == 0 &&
           same_shape(up->src[0], gate->src[0]) && reads_packed(own, up) &&
           reads_packed(own, gate) && second_part_row(own, up) == second_part_row(own, gate);
}

/* The gate and its up may come in either order. */
static bool match_gate(device *own, fusion *self, reader *next, const ggml_tensor *node) {
    product first = self->product, second = take_bias(next, node);
    const ggml_tensor *glu = take(next, OP_GLU);
    if (!glu || !is_done(next) || !fits_a_view(glu)) return false;
    bool gate_is_first = glu->src[0] == first.result;
    product gate = gate_is_first ? first : second, up = gate_is_first ? second : first;
    self->product = (product){
        .node = up.node, .bias = up.bias, .gate = gate.node, .gate_bias = gate.bias, .result = glu};
    return glu->src[0] == gate.result && glu->src[1] == up.result && set_glu(&self->product, glu) &&
           can_share_x(own, up.node, gate.node);
}

/* For one token, the CONT that puts attention's heads side by side moves nothing. */
static bool match_reshape(fusion *self, const ggml_tensor *cont) {
    self->product.result = cont;
    return is_reshape_of(cont->src[0], self->main);
}

static bool match_residual(fusion *self, const ggml_tensor *add) {
    const ggml_tensor *term = other_operand(self, add, self->product.result);
    self->product.residual = self->replaceable = term;
    self->product.result = add;
    return term && same_shape(term, add);
}

static bool match_product(device *own, fusion *self) {
    reader next = {self, 1};
    self->product = take_bias(&next, self->main);
    if (is_done(&next)) return true;
    const ggml_tensor *second = take(&next, op_of(self->main));
    if (second) return match_gate(own, self, &next, second);
    const ggml_tensor *cont = take(&next, OP_CONT);
    if (cont) return is_done(&next) && !self->product.bias && match_reshape(self, cont);
    return op_of(self->main) == OP_MUL_MAT && match_residual(self, take(&next, OP_ADD)) &&
           is_done(&next);
}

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

/* The most members that a pattern from this node on can have. */
static size_t longest_pattern(const ggml_tensor *first) {
    static const size_t lengths[OP_COUNT] = {
        [OP_MUL_MAT] = 5,  [OP_MUL_MAT_ID] = 5, [OP_NORM] = 2,
        [OP_RMS_NORM] = 4, [OP_ROPE] = 2,       [OP_SOFT_MAX] = 6};
    if (op_of(first) == OP_MUL) return min_u64((uint64_t)first->ne[1] + 1, MAX_MEMBERS);
    return lengths[op_of(first)];
}

/* Fills in a fusion of all of its members, if they form a pattern. */
static bool match_pattern(device *own, fusion *self) {
    switch (op_of(self->main)) {
    case OP_MUL_MAT:
    case OP_MUL_MAT_ID: return match_product(own, self);
    case OP_NORM:
    case OP_RMS_NORM:
    case OP_ROPE: return match_norm_and_rope(self);
    case OP_SOFT_MAX: return match_routing(self);
    case OP_MUL: return match_expert_sum(self);
    default: return false;
    }
}

/* ---- Whether a pattern may be fused ---- */

static bool is_output(const fusion *self, const ggml_tensor *tensor) {
    return origin_of(tensor) == self->result || origin_of(tensor) == self->second_result;
}

int count_uses(const ggml_cgraph *graph, const ggml_tensor *tensor) {
    if (!graph->use_counts || graph->visited_hash_set.size == 0) return -1;
    size_t slot = ((uintptr_t)tensor >> 4) % graph->visited_hash_set.size;
    for (size_t tried = 0; tried < graph->visited_hash_set.size;
         tried++, slot = (slot + 1) % graph->visited_hash_set.size) {
        if (!(graph->visited_hash_set.used[slot / 32] >> slot % 32 & 1)) break;
        if (graph->visited_hash_set.keys[slot] == tensor) return graph->use_counts[slot];
    }
    return -1;
}

enum { MAX_INNER = 4 * MAX_MEMBERS };

/* The members that are not written, and the views of them, with their uses inside the fusion. */
typedef struct inner_uses {
    const ggml_tensor *tensors[MAX_INNER];
    int uses[MAX_INNER];
    size_t count;
} inner_uses;

/* False if there is no room. A view counts as one use of what it shows. */
static bool note_use(inner_uses *inner, const ggml_tensor *tensor) {
    for (;; tensor = tensor->src[0]) {
        for (size_t i = 0; i < inner->count; i++) {
            if (inner->tensors[i] == tensor) return ++inner->uses[i];
        }
        if (inner->count == MAX_INNER) return false;
        inner->tensors[inner->count] = tensor;
        inner->uses[inner->count++] = 1;
        if (!is_empty_op(tensor)) return true;
    }
}

static bool intermediates_are_private(const ggml_cgraph *graph, const fusion *self) {
    inner_uses inner;
    inner.count = 0;
    for (size_t m = 0; m < self->count; m++) {
        const ggml_tensor *member = self->members[m];
        /* It would change a tensor in place, which others may go on to read. */
        if (!is_output(self, member) && !is_inside(self, owner_of(member))) return false;
        for (int i = 0; i < MAX_OP_SRC; i++) {
            const ggml_tensor *source = member->src[i];
            if (source && is_inside(self, source) && !is_output(self, source) &&
                !note_use(&inner, source))
                return false;
        }
    }
    for (size_t i = 0; i < inner.count; i++) {
        const ggml_tensor *tensor = inner.tensors[i];
        if ((tensor->flags & GGML_TENSOR_FLAG_OUTPUT) || count_uses(graph, tensor) != inner.uses[i])
            return false;
    }
    return true;
}

/* ggml hands an input's memory on as soon as its reader has run, perhaps to a later member. */
static bool avoids_inputs(const fusion *self, const ggml_tensor *output) {
    for (size_t m = 0; m < self->count && output && output->data; m++) {
        for (int i = 0; i < MAX_OP_SRC; i++) {
            const ggml_tensor *source = self->members[m]->src[i];
            if (!source || is_inside(self, source)) continue;
            bool is_target = op_of(output) == OP_SET_ROWS && self->members[m] == output && i == 2;
            /* A residual may also be the product's x, all of which each element of y needs. */
            bool is_replaced = source == self->replaceable && coincide(source, output) &&
                               !is_product(self->members[m]);
            if (!is_target && !is_replaced && ranges_overlap(range_of(source), range_of(output)))
                return false;
        }
    }
    return true;
}

static bool is_sound(const ggml_cgraph *graph, const fusion *self) {
    return intermediates_are_private(graph, self) && avoids_inputs(self, self->result) &&
           avoids_inputs(self, self->second_result);
}

fusion fuse(device *own, const ggml_cgraph *graph, int index) {
    const ggml_tensor *first = graph->nodes[index];
    fusion candidate = {.members = {first}, .main = first, .input = first->src[0]};
    int ends[MAX_MEMBERS] = {0};
    size_t available = 1, longest = own->gpu->fuses ? longest_pattern(first) : 1;
    for (int i = index + 1; i < graph->n_nodes && available < longest; i++) {
        if (!has_work(graph->nodes[i])) continue;
        if (!op_has_kernel(own, graph->nodes[i])) break;
        ends[available] = i + 1;
        candidate.members[available++] = graph->nodes[i];
    }
    for (size_t count = available; count > 1; count--) {
        fusion tried = candidate;
        tried.count = count;
        tried.end = ends[count - 1];
        tried.result = tried.members[count - 1];
        if (match_pattern(own, &tried) && is_sound(graph, &tried)) return tried;
    }
    candidate.count = 1;
    candidate.end = index + 1;
    candidate.result = first;
    candidate.product = (product){.node = first, .result = first};
    return candidate;
}

/* ---- Reordering a graph ---- */

static bool is_leaf(const ggml_tensor *tensor) { return op_of(tensor) == OP_NONE; }

/* The nodes that stay together: a product and, if it has one, the ADD of its bias. */
static int product_length(const ggml_cgraph *graph, int index) {
    const ggml_tensor *next = index + 1 < graph->n_nodes ? graph->nodes[index + 1] : NULL;
    return next && (op_of(next) == OP_ADD || op_of(next) == OP_ADD_ID) &&
                   next->src[0] == graph->nodes[index] && is_leaf(next->src[1]) &&
                   next->src[2] == graph->nodes[index]->src[2]
               ? 2
               : 1;
}

/* What an op changes in place is seen by later nodes with no edge in the graph to say so. */
static bool may_change_an_input(const ggml_tensor *node) {
    return has_work(node) && node->view_src;
}

static void move_back(ggml_cgraph *graph, int from, int to) {
    ggml_tensor *node = graph->nodes[from];
    for (int i = from; i > to; i--) graph->nodes[i] = graph->nodes[i - 1];
    graph->nodes[to] = node;
}

/* llama.cpp finishes Q, with its norm and RoPE, before it starts on K and V. Returns the index
 * after the products that it has brought together. */
static int gather_siblings(ggml_cgraph *graph, int index) {
    enum { REACH = 32 }; /* nodes; less than a layer, so that results do not live much longer */
    const ggml_tensor *first = graph->nodes[index];
    int end = index + product_length(graph, index);
    for (int i = end; i < graph->n_nodes && i < index + REACH; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (may_change_an_input(node)) break;
        if (op_of(node) != op_of(first) || !is_leaf(node->src[0]) ||
            node->src[1] != first->src[1] || node->src[2] != first->src[2])
            continue;
        int length = product_length(graph, i);
        for (int j = 0; j < length; j++) move_back(graph, i + j, end++);
        i += length - 1;
    }
    return end;
}

/* ggml frees a tensor after its last reader, and takes every source for a read. */
static void keep_alive(ggml_tensor *node, ggml_tensor *input) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node->src[i] == input) return;
        if (i >= MAX_OP_SRC && !node->src[i]) {
            node->src[i] = input;
            return;
        }
    }
}

/* Keeps the inputs until the last member, whose memory could otherwise be theirs. Norms and RoPE
 * work in place, and need none of this. */
static void keep_inputs_alive(ggml_cgraph *graph, const fusion *fused) {
    if (fused->replaceable == fused->input) return;
    for (size_t m = 0; m + 1 < fused->count; m++) {
        for (int i = 0; i < MAX_OP_SRC; i++) {
            ggml_tensor *source = fused->members[m]->src[i];
            if (source && !owner_of(source)->data && !is_inside(fused, source))
                keep_alive(graph->nodes[fused->end - 1], source);
        }
    }
}

void graph_optimize(ggml_backend *backend, ggml_cgraph *graph) {
    device *own = ((stream *)backend)->device;
    if (!device_enter(own)) return;
    own->gpu->has_new_graph = true;
    for (int i = 0; i < graph->n_nodes && own->gpu->fuses;)
        i = is_product(graph->nodes[i]) ? gather_siblings(graph, i) : i + 1;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i]) || !op_has_kernel(own, graph->nodes[i])) continue;
        fusion fused = fuse(own, graph, i);
        keep_inputs_alive(graph, &fused);
        i = fused.end - 1;
    }
    device_leave(own);
}
