/* Whether a run of nodes that forms a pattern may be fused. */
#include "fusion.h"

#include "program.h"

bool is_inside(const fusion *self, const gg_tensor *tensor) {
    for (size_t i = 0; i < self->count; i++) {
        if (self->members[i] == origin_of(tensor)) return true;
    }
    return false;
}

static bool is_output(const fusion *self, const gg_tensor *tensor) {
    return origin_of(tensor) == self->result || origin_of(tensor) == self->second_result;
}

int count_uses(const gg_graph *graph, const gg_tensor *tensor) {
    if (!graph->use_counts || graph->visited_hash_set.size == 0) return -1;
    size_t slot = ((uintptr_t)tensor >> 4) % graph->visited_hash_set.size;
    for (size_t tried = 0; tried < graph->visited_hash_set.size;
         tried++, slot = (slot + 1) % graph->visited_hash_set.size) {
        if (!(graph->visited_hash_set.used[slot / 32] >> slot % 32 & 1)) break;
        if (graph->visited_hash_set.keys[slot] == tensor) return graph->use_counts[slot];
    }
    return -1;
}

enum { MOST_INNER = 4 * MOST_MEMBERS };

/* The members that are not written, and the views of them, with their uses inside the fusion. */
typedef struct inner_uses {
    const gg_tensor *tensors[MOST_INNER];
    int uses[MOST_INNER];
    size_t count;
} inner_uses;

/* False if there is no room. A view counts as one use of what it shows. */
static bool note_use(inner_uses *inner, const gg_tensor *tensor) {
    for (;; tensor = tensor->src[0]) {
        for (size_t i = 0; i < inner->count; i++) {
            if (inner->tensors[i] == tensor) return ++inner->uses[i];
        }
        if (inner->count == MOST_INNER) return false;
        inner->tensors[inner->count] = tensor;
        inner->uses[inner->count++] = 1;
        if (!is_passive(tensor)) return true;
    }
}

static bool hides_nothing_needed(const gg_graph *graph, const fusion *self) {
    inner_uses inner;
    inner.count = 0;
    for (size_t m = 0; m < self->count; m++) {
        const gg_tensor *member = self->members[m];
        /* It would change a tensor in place, which others may go on to read. */
        if (!is_output(self, member) && !is_inside(self, owner_of(member))) return false;
        for (int i = 0; i < FIRST_PIN; i++) {
            const gg_tensor *source = member->src[i];
            if (source && is_inside(self, source) && !is_output(self, source) &&
                !note_use(&inner, source))
                return false;
        }
    }
    for (size_t i = 0; i < inner.count; i++) {
        const gg_tensor *tensor = inner.tensors[i];
        if ((tensor->flags & GG_FLAG_OUTPUT) || count_uses(graph, tensor) != inner.uses[i])
            return false;
    }
    return true;
}

/* ggml hands an input's memory on as soon as its reader has run, perhaps to a later member. */
static bool spares_inputs(const fusion *self, const gg_tensor *output) {
    for (size_t m = 0; m < self->count && output && output->data; m++) {
        for (int i = 0; i < FIRST_PIN; i++) {
            const gg_tensor *source = self->members[m]->src[i];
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

static bool is_sound(const gg_graph *graph, const fusion *self) {
    return hides_nothing_needed(graph, self) && spares_inputs(self, self->result) &&
           spares_inputs(self, self->second_result);
}

fusion fuse(device *own, const gg_graph *graph, int index) {
    const gg_tensor *first = graph->nodes[index];
    fusion run = {.members = {first}, .main = first, .input = first->src[0]};
    int ends[MOST_MEMBERS] = {0};
    size_t available = 1, longest = own->gpu->fuses ? longest_pattern(first) : 1;
    for (int i = index + 1; i < graph->n_nodes && available < longest; i++) {
        if (!has_work(graph->nodes[i])) continue;
        if (!op_has_kernel(own, graph->nodes[i])) break;
        ends[available] = i + 1;
        run.members[available++] = graph->nodes[i];
    }
    for (size_t count = available; count > 1; count--) {
        fusion tried = run;
        tried.count = count;
        tried.end = ends[count - 1];
        tried.result = tried.members[count - 1];
        if (match_pattern(own, &tried) && is_sound(graph, &tried)) return tried;
    }
    run.count = 1;
    run.end = index + 1;
    run.result = first;
    run.product = (product){.node = first, .result = first};
    return run;
}
