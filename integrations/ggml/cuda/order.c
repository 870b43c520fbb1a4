#include "order.h"

static bool is_leaf(const ggml_tensor *tensor) { return op_of(tensor) == OP_NONE; }

/* The nodes that stay together: a product and, if it has them, its scale's MUL and its bias's ADD,
 * which may come after a reshape. */
static int product_length(const ggml_cgraph *graph, int index) {
    int end = index + 1;
    for (int i = end; i < graph->n_nodes && graph->nodes[i]->src[0] == graph->nodes[i - 1]; i++) {
        const ggml_tensor *next = graph->nodes[i];
        if (op_of(next) == OP_RESHAPE) continue;
        bool is_scale = op_of(next) == OP_MUL && nelements(next->src[1]) == 1;
        bool is_bias = op_of(next) == OP_ADD || op_of(next) == OP_ADD_ID;
        if (!(is_scale || is_bias) || !is_leaf(next->src[1]) ||
            next->src[2] != graph->nodes[index]->src[2])
            break;
        end = i + 1;
    }
    return end - index;
}

/* What an op changes in place is seen by later nodes with no edge in the graph to say so. */
static bool changes_a_source(const ggml_tensor *writer, const ggml_tensor *reader) {
    for (int i = 0; i < MAX_OP_SRC && !is_empty_op(writer) && writer->view_src; i++) {
        if (reader->src[i] && owner_of(reader->src[i]) == writer->view_src) return true;
    }
    return false;
}

static bool can_move_back(const ggml_cgraph *graph, int from, int length, int to) {
    for (int passed = to; passed < from; passed++) {
        for (int moved = from; moved < from + length; moved++) {
            if (changes_a_source(graph->nodes[passed], graph->nodes[moved])) return false;
        }
    }
    return true;
}

static void move_back(ggml_cgraph *graph, int from, int to) {
    ggml_tensor *node = graph->nodes[from];
    for (int i = from; i > to; i--) graph->nodes[i] = graph->nodes[i - 1];
    graph->nodes[to] = node;
}

int gather_siblings(ggml_cgraph *graph, int index) {
    enum { REACH = 64 }; /* nodes; about a layer, so that results do not live much longer */
    const ggml_tensor *first = graph->nodes[index];
    int end = index + product_length(graph, index);
    for (int i = end; i < graph->n_nodes && i < index + REACH; i++) {
        const ggml_tensor *node = graph->nodes[i];
        /* The lookup of the experts' scales must stay next to its product. */
        if (op_of(first) == OP_MUL_MAT_ID && op_of(node) == OP_REPEAT) break;
        /* A product of plain floats shares no launch, and would part a gate from its GLU. */
        if (op_of(node) != op_of(first) || !is_leaf(node->src[0]) || !is_quantized(node->src[0]) ||
            node->src[1] != first->src[1] || node->src[2] != first->src[2])
            continue;
        int length = product_length(graph, i);
        if (!can_move_back(graph, i, length, end)) continue;
        for (int j = 0; j < length; j++) move_back(graph, i + j, end++);
        i += length - 1;
    }
    return end;
}
