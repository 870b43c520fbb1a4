/* llama.cpp lists its nodes depth first, so most depend on the one before, and for one token a
 * barrier takes longer than most kernels. Here the nodes form chains, which a fusion may cover, and
 * each chain moves to the earliest wave after those that it needs. A wave has either products or
 * our own dispatches, because the library puts a barrier between the two kinds.
 *
 * ggml reuses the memory layout of a model's largest graph for its others, by the index of each
 * node. So the order may depend on ops and edges, but never on sizes, or on which nodes have work.
 */
#include "order.h"

enum { NONE = -1 };
/* A chain moves back by at most this many waves, or its results would hold memory for too long. */
enum { REACH = 12 };

/* A chain is known by the index of its first node. */
typedef struct place {
    int wave, chain, index;
    ggml_tensor *node;
} place;

/* A tensor that some node writes, itself or through a view. */
typedef struct written {
    const ggml_tensor *owner;
    int writer;    /* the last chain, or NONE */
    int read_wave; /* the latest, or NONE */
} written;

typedef struct ordering {
    place *places;
    written *tensors; /* sorted by address */
    size_t tensor_count;
    bool *has_products; /* for each wave */
    int wave_count;
    int last_chain; /* that of the last node which is no view, or NONE */
} ordering;

static int compare_tensors(const void *a, const void *b) {
    uintptr_t one = (uintptr_t)((const written *)a)->owner;
    uintptr_t other = (uintptr_t)((const written *)b)->owner;
    return (one > other) - (one < other);
}

static int compare_places(const void *a, const void *b) {
    const place *one = a, *other = b;
    return one->wave != other->wave     ? one->wave - other->wave
           : one->chain != other->chain ? one->chain - other->chain
                                        : one->index - other->index;
}

/* A tensor with several writers is listed for each, and the search always finds the same entry. */
static written *find(const ordering *self, const ggml_tensor *tensor) {
    if (!tensor) return NULL;
    written key = {.owner = owner_of(tensor)};
    return bsearch(&key, self->tensors, self->tensor_count, sizeof key, compare_tensors);
}

/* What a node must come after: a wave, and the only chain there that it needs, or else NONE. */
typedef struct needs {
    int wave, chain;
} needs;

static void add_need(needs *self, int wave, int chain) {
    if (wave == self->wave && chain != self->chain) self->chain = NONE;
    if (wave > self->wave) *self = (needs){wave, chain};
}

static needs needs_of(const ordering *self, const ggml_tensor *node) {
    needs found = {NONE, NONE};
    for (int i = -1; i < GGML_MAX_SRC; i++) {
        const written *tensor = find(self, i < 0 ? node : node->src[i]);
        if (!tensor) continue;
        if (tensor->writer != NONE)
            add_need(&found, self->places[tensor->writer].wave, tensor->writer);
        if (i < 0) add_need(&found, tensor->read_wave, NONE);
    }
    return found;
}

/* Whether a fusion that starts with a product, or one that does not, may go on with this op. */
static bool may_follow(op next, bool after_product) {
    switch (next) {
    case OP_ADD:
    case OP_MUL:
    case OP_GET_ROWS: return true;
    case OP_ADD_ID:
    case OP_GLU:
    case OP_CONT: return after_product;
    case OP_UNARY:
    case OP_SCALE:
    case OP_DIV:
    case OP_CLAMP:
    case OP_SUM_ROWS:
    case OP_SOFT_MAX:
    case OP_ARGSORT:
    case OP_ROPE:
    case OP_SET_ROWS: return !after_product;
    default: return false;
    }
}

/* The chain that the node goes on with, or NONE. */
static int chain_for(const ordering *self, const ggml_tensor *node, needs after) {
    const place *last = self->last_chain == NONE ? NULL : &self->places[self->last_chain];
    /* These need nothing of their chain: a gate's up, and the start of the experts' side scales. */
    if (last && is_product(last->node) && after.wave < last->wave &&
        (is_product(node) ? node->src[1] == last->node->src[1]
                          : op_of(node) == OP_REPEAT && op_of(last->node) == OP_MUL_MAT_ID))
        return last->chain;
    if (after.chain == NONE) return NONE;
    bool after_product = self->has_products[after.wave];
    if (after_product && after.chain != self->last_chain) return NONE;
    return may_follow(op_of(node), after_product) ? after.chain : NONE;
}

/* A chain that needs nothing recent, such as the lookup of a layer's state, would otherwise go as
 * far back as it may. Two waves of its kind leave room for its next step before the layer starts.
 */
static int wave_for(ordering *self, bool products, int after) {
    int wave = after + 1;
    if (after == NONE || after < self->wave_count - REACH) {
        wave = self->wave_count;
        for (int passed = 0; passed < 2 && wave > after + 1 && wave > self->wave_count - REACH;)
            passed += self->has_products[--wave] == products;
    }
    while (wave < self->wave_count && self->has_products[wave] != products) wave++;
    if (wave == self->wave_count) self->has_products[self->wave_count++] = products;
    return wave;
}

static void place_node(ordering *self, place *own) {
    const ggml_tensor *node = own->node;
    needs after = needs_of(self, node);
    own->chain = chain_for(self, node, after);
    if (own->chain == NONE) {
        own->chain = own->index;
        own->wave = wave_for(self, is_product(node), after.wave);
    } else {
        own->wave = self->places[own->chain].wave;
    }
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        written *source = find(self, node->src[i]);
        if (source && source->read_wave < own->wave) source->read_wave = own->wave;
    }
    find(self, node)->writer = self->last_chain = own->chain;
}

/* A view stays behind the last writer of what it shows, and so before all of its readers. */
static void place_view(const ordering *self, place *own) {
    const written *shown = find(self, own->node);
    own->chain = shown && shown->writer != NONE ? shown->writer : 0;
    own->wave = self->places[own->chain].wave;
}

static void reorder(ordering *self, ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        self->places[i] = (place){.index = i, .node = graph->nodes[i]};
        if (!is_empty_op(graph->nodes[i]))
            self->tensors[self->tensor_count++] = (written){owner_of(graph->nodes[i]), NONE, NONE};
    }
    qsort(self->tensors, self->tensor_count, sizeof *self->tensors, compare_tensors);
    for (place *each = self->places; each < self->places + graph->n_nodes; each++) {
        if (is_empty_op(each->node))
            place_view(self, each);
        else
            place_node(self, each);
    }
    qsort(self->places, (size_t)graph->n_nodes, sizeof *self->places, compare_places);
    for (int i = 0; i < graph->n_nodes; i++) graph->nodes[i] = self->places[i].node;
}

/* ggml would hand what one chain has last read to a later chain of the same wave, which would then
 * have to wait. So such a tensor becomes a further source of a node near the wave's end, which
 * keeps it alive. Each node takes only one, since the fusions need the other places. */
static void keep_waves_apart(const ordering *self, int count) {
    for (int i = count - 1, end = i; i >= 0; i--) {
        const place *own = &self->places[i];
        if (own->wave != self->places[end].wave) end = i;
        if (is_empty_op(own->node) || own->chain == self->places[end].chain) continue;
        for (int s = 0; s < MAX_OP_SRC; s++) {
            const written *source = find(self, own->node->src[s]);
            bool dies = source && !source->owner->data && source->read_wave == own->wave &&
                        source->writer != own->chain;
            for (int later = end; dies && later > i; later--) {
                ggml_tensor *node = self->places[later].node;
                if (!is_empty_op(node) && !node->src[MAX_OP_SRC])
                    node->src[MAX_OP_SRC] = own->node->src[s];
                dies = node->src[MAX_OP_SRC] != own->node->src[s];
            }
        }
    }
}

pm_status order_in_waves(ggml_cgraph *graph, pm_error *error) {
    size_t count = (size_t)graph->n_nodes + 1;
    ordering self = {.places = calloc(count, sizeof(place)),
                     .tensors = calloc(count, sizeof(written)),
                     .has_products = calloc(count, sizeof(bool)),
                     .last_chain = NONE};
    bool has_memory = self.places && self.tensors && self.has_products;
    if (has_memory) {
        reorder(&self, graph);
        keep_waves_apart(&self, graph->n_nodes);
    }
    free(self.places);
    free(self.tensors);
    free(self.has_products);
    return has_memory ? PM_OK : NO_MEMORY(error, "a graph's order");
}
