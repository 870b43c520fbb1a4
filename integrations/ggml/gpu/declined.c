#include "declined.h"

#include "support.h"

/* The embedding, and the layers that the user keeps off the GPU, are on the CPU with stock too. */
static bool reads_a_weight_elsewhere(device *own, const ggml_tensor *node) {
    return (is_product(node) || op_of(node) == OP_GET_ROWS) && !is_on(own, node->src[0]) &&
           op_of(owner_of(node->src[0])) == OP_NONE;
}

/* Each name in the list has a space before it and a comma after it. */
static void note_if_declined(device *own, const ggml_tensor *node) {
    if (!has_work(node) || reads_a_weight_elsewhere(own, node) || op_has_kernel(own, node)) return;
    char *list = own->gpu->declined_ops, entry[64];
    size_t used = strlen(list);
    snprintf(entry, sizeof entry, " %s,", ggml.op_desc(node));
    if (!strstr(list, entry) && used + strlen(entry) < sizeof own->gpu->declined_ops)
        memcpy(list + used, entry, strlen(entry) + 1);
}

/* supports_op cannot tell, since llama.cpp also asks about ops that it then does without. The line
 * goes to stderr, since llama-bench and llama-server hide most of ggml's log. */
void report_declined_ops(device *own, const ggml_cgraph *graph, bool is_scheduled) {
    const char *list = own->gpu->declined_ops;
    size_t reported = strlen(list);
    for (int i = 0; i < graph->n_nodes && !is_scheduled; i++)
        note_if_declined(own, graph->nodes[i]);
    /* A part shares the set of tensors with the whole graph. */
    for (size_t slot = 0; slot < graph->visited_hash_set.size && is_scheduled; slot++) {
        if (graph->visited_hash_set.used[slot / 32] >> slot % 32 & 1)
            note_if_declined(own, graph->visited_hash_set.keys[slot]);
    }
    if (strlen(list) > reported)
        fprintf(stderr,
                "packmul: %s leaves%.*s to the CPU, so stock llama.cpp may be faster here\n",
                own->name, (int)strlen(list) - 1, list);
}
