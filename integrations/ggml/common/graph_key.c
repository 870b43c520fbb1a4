#include "graph_key.h"

#include "fusion.h"
#include "sent.h"

typedef struct tensor_key {
    const void *data;
    int32_t type, is_sent;
    int64_t ne[GGML_MAX_DIMS];
    size_t nb[GGML_MAX_DIMS];
} tensor_key;

/* It has no padding, so that it can be compared as bytes. It is followed by its sources' facts. */
typedef struct node_key {
    tensor_key own;
    int32_t op, flags, uses, sources, op_params[OP_PARAM_COUNT];
} node_key;

static tensor_key key_of(const ggml_tensor *tensor) {
    tensor_key key = {.data = tensor->data, .type = tensor->type, .is_sent = is_sent(tensor)};
    memcpy(key.ne, tensor->ne, sizeof key.ne);
    memcpy(key.nb, tensor->nb, sizeof key.nb);
    return key;
}

static char *append_node(char *end, const ggml_cgraph *graph, const ggml_tensor *node) {
    node_key key = {key_of(node), node->op, node->flags, count_uses(graph, node), 0, {0}};
    memcpy(key.op_params, node->op_params, sizeof key.op_params);
    char *next = end + sizeof key;
    for (int i = 0; i < GGML_MAX_SRC && !is_empty_op(node); i++) {
        if (!node->src[i]) continue;
        tensor_key source = key_of(node->src[i]);
        memcpy(next, &source, sizeof source);
        next += sizeof source;
        key.sources |= 1 << i;
    }
    memcpy(end, &key, sizeof key);
    return next;
}

pm_status make_key(const ggml_cgraph *graph, graph_key *made, pm_error *error) {
    size_t largest_node = sizeof(node_key) + GGML_MAX_SRC * sizeof(tensor_key);
    char *bytes = malloc((size_t)graph->n_nodes * largest_node + 1), *end = bytes;
    if (!bytes) return NO_MEMORY(error, "a graph's signature");
    for (int i = 0; i < graph->n_nodes; i++) end = append_node(end, graph, graph->nodes[i]);
    size_t size = (size_t)(end - bytes);
    char *shortened = realloc(bytes, size + 1);
    *made = (graph_key){shortened ? shortened : bytes, size};
    return PM_OK;
}
