#include "fusion.h"

#include <math.h>

const ggml_tensor *origin_of(const ggml_tensor *tensor) {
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

const ggml_tensor *take(reader *self, op wanted) {
    if (self->taken == self->fusion->count) return NULL;
    const ggml_tensor *next = self->fusion->members[self->taken];
    return op_of(next) == wanted ? self->fusion->members[self->taken++] : NULL;
}

bool is_done(const reader *self) { return self->taken == self->fusion->count; }

bool is_reshape_of(const ggml_tensor *view, const ggml_tensor *tensor) {
    return origin_of(view) == tensor && view->view_offs == tensor->view_offs &&
           nelements(view) == nelements(tensor) && is_contiguous(view) && is_contiguous(tensor);
}

const ggml_tensor *other_operand(const fusion *self, const ggml_tensor *node,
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

bool is_one_row(const ggml_tensor *tensor) { return tensor && nrows(tensor) == 1; }

/* ---- Products ---- */

/* llama.cpp repeats the experts' scales for each token, and then looks up those of its slots. */
static const ggml_tensor *take_experts_scales(reader *next, const ggml_tensor *node) {
    const ggml_tensor *repeated = take(next, OP_REPEAT), *picked = take(next, OP_GET_ROWS);
    const ggml_tensor *scaled = take(next, OP_MUL);
    if (!repeated || !picked || !scaled) return NULL;
    const ggml_tensor *column = repeated->src[0], *scales = origin_of(column);
    bool fits = is_reshape_of(column, scales) && column->ne[1] == nelements(column) &&
                repeated->ne[0] == 1 && repeated->ne[1] == column->ne[1] &&
                picked->src[0] == repeated && picked->src[1] == node->src[2] &&
                scaled->src[0] == node && scaled->src[1] == picked;
    return fits ? scales : NULL;
}

/* Takes the MUL by a weight's side scales, if the library can apply them. */
static product take_scales(device *own, reader *next, const ggml_tensor *node) {
    reader ahead = *next;
    const ggml_tensor *weight = node->src[0], *scales = NULL;
    if (op_of(node) == OP_MUL_MAT_ID) {
        scales = take_experts_scales(&ahead, node);
    } else {
        const ggml_tensor *scaled = take(&ahead, OP_MUL);
        if (scaled && scaled->src[0] == node && nrows(weight) == weight->ne[1])
            scales = scaled->src[1];
    }
    const ggml_tensor *result = ahead.fusion->members[ahead.taken - 1];
    bool fits = scales && fits_a_view(result) && op_of(scales) == OP_NONE &&
                scales->type == GGML_TYPE_F32 && nelements(scales) == weight->ne[2];
    storage *home = fits ? storage_of(own, weight) : NULL;
    bool is_scaled = home && storage_scale(home, weight, scales);
    /* While the nodes have no memory, the weight may not be packed yet, and nothing is computed. */
    if (!is_scaled && (!fits || node->data)) return (product){.node = node, .result = node};
    *next = ahead;
    return (product){.node = node, .is_scaled = is_scaled, .result = result};
}

/* Takes a product's scales, and then the ADD of one row or the ADD_ID of a row for each expert. */
static product take_scales_and_bias(device *own, reader *next, const ggml_tensor *node) {
    product taken = take_scales(own, next, node);
    reader ahead = *next;
    bool has_experts = op_of(node) == OP_MUL_MAT_ID;
    const ggml_tensor *add = take(&ahead, has_experts ? OP_ADD_ID : OP_ADD);
    if (!add) return taken;
    /* A delta net divides its tokens into sequences before it adds. */
    bool is_divided = is_reshape_of(add->src[0], taken.result) && add->ne[0] == node->ne[0] &&
                      is_contiguous(add) && !has_experts;
    const ggml_tensor *bias =
        other_operand(next->fusion, add, is_divided ? add->src[0] : taken.result);
    bool fits = bias && op_of(bias) == OP_NONE &&
                (has_experts ? add->src[0] == taken.result && add->src[2] == node->src[2] &&
                                   bias->ne[1] == owner_of(node->src[0])->ne[2] &&
                                   nrows(bias) == bias->ne[1]
                             : is_one_row(bias));
    if (!fits) return taken;
    *next = ahead;
    taken.bias = bias;
    taken.result = add;
    return taken;
}

/* In ggml a limit or an alpha of 0 means just that, whereas the library takes it for none. */
static bool set_glu(product *fused, const ggml_tensor *glu) {
    enum { ALPHA = 2, LIMIT = 3 };
    static const struct {
        const char *name;
        pm_glu glu;
    } kinds[] = {{"SWIGLU", PM_GLU_SWIGLU},
                 {"GEGLU", PM_GLU_GEGLU},
                 {"GEGLU_ERF", PM_GLU_GEGLU_ERF},
                 {"GEGLU_QUICK", PM_GLU_GEGLU_QUICK},
                 {"REGLU", PM_GLU_REGLU}};
    const char *name = ggml.op_desc(glu);
    for (size_t i = 0; i < COUNT(kinds); i++) {
        fused->glu = kinds[i].glu;
        if (strcmp(name, kinds[i].name) == 0) return true;
    }
    bool is_oai = strcmp(name, "SWIGLU_OAI") == 0;
    fused->glu = is_oai ? PM_GLU_SWIGLU_OAI : PM_GLU_SWIGLU;
    fused->glu_limit = op_param_f32(glu, LIMIT);
    fused->glu_alpha = is_oai ? op_param_f32(glu, ALPHA) : 0;
    return fused->glu_limit > 0 && (is_oai ? fused->glu_alpha > 0 && isfinite(fused->glu_alpha)
                                           : strcmp(name, "SWIGLU_CLAMP") == 0);
}

/* While the nodes have no memory, the weights may not be packed yet. */
static bool can_share_x(device *own, const ggml_tensor *up, const ggml_tensor *gate) {
    bool are_packed_alike = reads_packed(own, up) && reads_packed(own, gate) &&
                            second_part_row(own, up) == second_part_row(own, gate);
    return up->src[1] == gate->src[1] && up->src[2] == gate->src[2] &&
           memcmp(up->op_params, gate->op_params, sizeof up->op_params) == 0 &&
           same_shape(up->src[0], gate->src[0]) && (are_packed_alike || !up->data);
}

/* The gate and its up may come in either order. */
static bool match_gate(device *own, fusion *self, reader *next, const ggml_tensor *node) {
    product first = self->product, second = take_scales_and_bias(own, next, node);
    const ggml_tensor *glu = take(next, OP_GLU);
    if (!glu || !is_done(next) || !fits_a_view(glu) || !same_shape(glu, node)) return false;
    bool gate_is_first = glu->src[0] == first.result;
    product gate = gate_is_first ? first : second, up = gate_is_first ? second : first;
    self->product = (product){.node = up.node,
                              .bias = up.bias,
                              .gate = gate.node,
                              .gate_bias = gate.bias,
                              .is_scaled = up.is_scaled,
                              .gate_is_scaled = gate.is_scaled,
                              .result = glu};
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
    self->product.residual = term;
    self->may_replace_inputs = true;
    self->product.result = add;
    return term && same_shape(term, add) && same_shape(add, self->main);
}

static bool match_product(device *own, fusion *self) {
    reader next = {self, 1};
    self->product = take_scales_and_bias(own, &next, self->main);
    if (is_done(&next)) return true;
    const ggml_tensor *second = take(&next, op_of(self->main));
    if (second) return match_gate(own, self, &next, second);
    const ggml_tensor *cont = take(&next, OP_CONT);
    if (cont)
        return is_done(&next) && self->product.result == self->main && match_reshape(self, cont);
    return op_of(self->main) == OP_MUL_MAT && match_residual(self, take(&next, OP_ADD)) &&
           is_done(&next);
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
            bool is_replaced = self->may_replace_inputs && coincide(source, output) &&
                               !is_product(self->members[m]);
            if (!is_target && !is_replaced && ranges_overlap(range_of(source), range_of(output)))
                return false;
        }
    }
    return true;
}

/* If only members read the second result, the last of them may have been given its memory. */
static bool results_lie_apart(const fusion *self) {
    return !self->second_result || !self->result->data ||
           !ranges_overlap(range_of(self->result), range_of(self->second_result));
}

static bool is_sound(const ggml_cgraph *graph, const fusion *self) {
    return intermediates_are_private(graph, self) && avoids_inputs(self, self->result) &&
           avoids_inputs(self, self->second_result) && results_lie_apart(self);
}

static size_t longest_pattern(const device *own, const fusion_rules *rules,
                              const ggml_tensor *first) {
    enum { GATE_AND_UP_WITH_BIASES = 5, WITH_SCALES_TOO = 11 };
    if (!own->fuses) return 1;
    if (is_product(first))
        return first->src[0]->type == GGML_TYPE_NVFP4 ? WITH_SCALES_TOO : GATE_AND_UP_WITH_BIASES;
    return rules->longest_pattern ? rules->longest_pattern(first) : 1;
}

fusion fuse(device *own, const fusion_rules *rules, const ggml_cgraph *graph, int index) {
    const ggml_tensor *first = graph->nodes[index];
    fusion candidate = {.members = {first}, .main = first, .input = first->src[0]};
    int ends[MAX_MEMBERS] = {0};
    size_t available = 1, longest = longest_pattern(own, rules, first);
    for (int i = index + 1; i < graph->n_nodes && available < longest; i++) {
        if (!has_work(graph->nodes[i])) continue;
        if (!rules->has_kernel(own, graph->nodes[i])) break;
        ends[available] = i + 1;
        candidate.members[available++] = graph->nodes[i];
    }
    for (size_t count = available; count > 1; count--) {
        fusion tried = candidate;
        tried.count = count;
        tried.end = ends[count - 1];
        tried.result = tried.members[count - 1];
        bool matches = is_product(first) ? match_product(own, &tried) : rules->match(&tried);
        if (matches && is_sound(graph, &tried)) return tried;
    }
    candidate.count = 1;
    candidate.end = index + 1;
    candidate.result = first;
    candidate.product = (product){.node = first, .result = first};
    return candidate;
}

/* ---- Dependencies ---- */

void add_access(accesses *self, range bytes, bool writes) {
    self->list[self->count].bytes = bytes;
    self->list[self->count++].writes = writes;
}

/* No pattern has more than a few inputs. */
void find_accesses(const fusion *fused, accesses *found) {
    found->count = 0;
    add_access(found, range_of(fused->result), true);
    if (fused->second_result) add_access(found, range_of(fused->second_result), true);
    for (size_t m = 0; m < fused->count; m++) {
        for (int i = 0; i < MAX_OP_SRC; i++) {
            const ggml_tensor *source = fused->members[m]->src[i];
            if (source && !is_inside(fused, source)) add_access(found, range_of(source), false);
        }
    }
}

bool is_independent(accesses *earlier, const accesses *step) {
    bool joins = earlier->count > 0 && earlier->count + step->count <= MAX_ACCESSES;
    for (size_t i = 0; i < earlier->count && joins; i++) {
        for (size_t j = 0; j < step->count && joins; j++)
            joins = !(earlier->list[i].writes || step->list[j].writes) ||
                    !ranges_overlap(earlier->list[i].bytes, step->list[j].bytes);
    }
    if (!joins) earlier->count = 0;
    for (size_t j = 0; j < step->count; j++) earlier->list[earlier->count++] = step->list[j];
    return joins;
}

/* ---- Before the nodes have memory ---- */

/* ggml frees a tensor after its last reader, and takes every source for a read. */
static void keep_alive(ggml_tensor *node, ggml_tensor *input) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (i >= MAX_OP_SRC && !node->src[i]) node->src[i] = input;
        if (node->src[i] == input) return;
    }
}

/* Keeps the inputs and the second result until the last member, which could otherwise get their
 * memory. */
static void keep_operands_alive(ggml_cgraph *graph, const fusion *fused) {
    if (fused->works_in_place) return;
    if (fused->second_result)
        keep_alive(graph->nodes[fused->end - 1], (ggml_tensor *)fused->second_result);
    for (size_t m = 0; m + 1 < fused->count; m++) {
        for (int i = 0; i < MAX_OP_SRC; i++) {
            ggml_tensor *source = fused->members[m]->src[i];
            if (source && !owner_of(source)->data && !is_inside(fused, source))
                keep_alive(graph->nodes[fused->end - 1], source);
        }
    }
}

void protect_fusions(device *own, const fusion_rules *rules, ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i]) || !rules->has_kernel(own, graph->nodes[i])) continue;
        fusion fused = fuse(own, rules, graph, i);
        keep_operands_alive(graph, &fused);
        i = fused.end - 1;
    }
}
