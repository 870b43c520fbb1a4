/* Changes to a graph before ggml gives its nodes memory, so that more can run at once or be fused.
 */
#include "program.h"

static bool is_leaf(const gg_tensor *tensor) { return op_of(tensor) == OP_NONE; }

/* The nodes that stay together: a product and, if it has one, the ADD of its bias. */
static int product_length(const gg_graph *graph, int index) {
    const gg_tensor *next = index + 1 < graph->n_nodes ? graph->nodes[index + 1] : NULL;
    return next && op_of(next) == OP_ADD && next->src[0] == graph->nodes[index] &&
                   is_leaf(next->src[1])
               ? 2
               : 1;
}

/* What an op changes in place is seen by later nodes with no edge in the graph to say so. */
static bool may_change_an_input(const gg_tensor *node) { return has_work(node) && node->view_src; }

static void move_back(gg_graph *graph, int from, int to) {
    gg_tensor *node = graph->nodes[from];
    for (int i = from; i > to; i--) graph->nodes[i] = graph->nodes[i - 1];
    graph->nodes[to] = node;
}

/* llama.cpp finishes Q, with its norm and RoPE, before it starts on K and V. Returns the index
 * after the products that it has brought together. */
static int gather_siblings(gg_graph *graph, int index) {
    enum { REACH = 32 }; /* nodes; less than a layer, so that results do not live much longer */
    const gg_tensor *first = graph->nodes[index];
    int end = index + product_length(graph, index);
    for (int i = end; i < graph->n_nodes && i < index + REACH; i++) {
        const gg_tensor *node = graph->nodes[i];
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
static void pin(gg_tensor *node, gg_tensor *input) {
    for (int i = 0; i < GG_SOURCES; i++) {
        if (node->src[i] == input) return;
        if (i >= FIRST_PIN && !node->src[i]) {
            node->src[i] = input;
            return;
        }
    }
}

/* Keeps the inputs until the last member, whose memory could otherwise be theirs. Norms and RoPE
 * work in place, and need no pins. */
static void pin_inputs(gg_graph *graph, const fusion *fused) {
    if (fused->replaceable == fused->input) return;
    for (size_t m = 0; m + 1 < fused->count; m++) {
        for (int i = 0; i < FIRST_PIN; i++) {
            gg_tensor *source = fused->members[m]->src[i];
            if (source && !owner_of(source)->data && !is_inside(fused, source))
                pin(graph->nodes[fused->end - 1], source);
        }
    }
}

void arrange_graph(gg_backend *theirs, gg_graph *graph) {
    device *own = ((stream *)theirs)->device;
    if (!device_enter(own)) return;
    for (int i = 0; i < graph->n_nodes && own->gpu->fuses;)
        i = is_product(graph->nodes[i]) ? gather_siblings(graph, i) : i + 1;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i]) || !op_has_kernel(own, graph->nodes[i])) continue;
        fusion fused = fuse(own, graph, i);
        pin_inputs(graph, &fused);
        i = fused.end - 1;
    }
    device_leave(own);
}
