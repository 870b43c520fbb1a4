#include "order.h"

static bool is_leaf(const ggml_tensor *tensor) { return op_of(tensor) == OP_NONE; }

/* The nodes that stay together: a product and, if it has them, its scale's MUL and its bias's ADD.
 */
static int product_length(const ggml_cgraph *graph, int index) {
    int end = index + 1;
    for (; end < graph->n_nodes; end++) {
        const ggml_tensor *next = graph->nodes[end];
        bool is_scale = op_of(next) == OP_MUL && nelements(next->src[1]) == 1;
        bool is_bias = op_of(next) == OP_ADD || op_of(next) == OP_ADD_ID;
        if (!(is_scale || is_bias) || next->src[0] != graph->nodes[end - 1] ||
            !is_leaf(next->src[1]) || next->src[2] != graph->nodes[index]->src[2])
            break;
    }
    return end - index;
}

/* What an op changes in place is seen by later nodes with no edge in the graph to say so. */
static bool may_change_an_input(const ggml_tensor *node) {
    return !is_empty_op(node) && node->view_src;
}

static void move_back(ggml_cgraph *graph, int from, int to) {
    ggml_tensor *node = graph->nodes[from];
    for (int i = from; i > to; i--) graph->nodes[i] = graph->nodes[i - 1];
    graph->nodes[to] = node;
}

int gather_siblings(ggml_cgraph *graph, int index) {
    enum { REACH = 32 }; /* nodes; less than a layer, so that results do not live much longer */
    const ggml_tensor *first = graph->nodes[index];
    int end = index + product_length(graph, index);
    for (int i = end; i < graph->n_nodes && i < index + REACH; i++) {
        const ggml_tensor *node = graph->nodes[i];
        /* The lookup of the experts' scales must stay next to its product. */
        if (may_change_an_input(node) ||
            (op_of(first) == OP_MUL_MAT_ID && op_of(node) == OP_REPEAT))
            break;
        if (op_of(node) != op_of(first) || !is_leaf(node->src[0]) ||
            node->src[1] != first->src[1] || node->src[2] != first->src[2])
            continue;
        int length = product_length(graph, i);
        for (int j = 0; j < length; j++) move_back(graph, i + j, end++);
        i += length - 1;
    }
    return end;
}
