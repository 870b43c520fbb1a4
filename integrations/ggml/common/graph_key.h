/* All of a graph that its recorded or captured work depends on. */
#ifndef PLUGIN_GRAPH_KEY_H
#define PLUGIN_GRAPH_KEY_H

#include "tensor.h"

typedef struct graph_key {
    void *bytes; /* which the caller frees */
    size_t size;
} graph_key;

pm_status make_key(const ggml_cgraph *graph, graph_key *made, pm_error *error);

static inline bool is_same_key(const graph_key *a, const graph_key *b) {
    return a->size == b->size && memcmp(a->bytes, b->bytes, a->size) == 0;
}

#endif
