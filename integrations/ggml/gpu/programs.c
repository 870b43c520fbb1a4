/* The recorded graphs of a device. llama.cpp runs the same graph for up to 256 tokens in a row, and
 * a server goes back and forth between a few. */
#include "program.h"

enum {
    MOST_PROGRAMS = 512, /* a model with ops that we decline comes in a few parts for each layer */
    MOST_SCRATCH_BYTES = 48 << 20
};

typedef struct tensor_facts {
    const void *data;
    int64_t type, ne[GG_AXES];
    size_t nb[GG_AXES];
} tensor_facts;

/* It has no padding, so that it can be compared as bytes. It is followed by its sources' facts. */
typedef struct node_facts {
    tensor_facts own;
    int32_t op, flags, uses, sources, op_params[GG_PARAMETERS];
} node_facts;

static tensor_facts facts_of(const gg_tensor *tensor) {
    tensor_facts facts = {.data = tensor->data, .type = tensor->type};
    memcpy(facts.ne, tensor->ne, sizeof facts.ne);
    memcpy(facts.nb, tensor->nb, sizeof facts.nb);
    return facts;
}

static char *append_node(char *end, const gg_graph *graph, const gg_tensor *node) {
    node_facts facts = {facts_of(node), node->op, node->flags, count_uses(graph, node), 0, {0}};
    memcpy(facts.op_params, node->op_params, sizeof facts.op_params);
    char *next = end + sizeof facts;
    for (int i = 0; i < FIRST_PIN && !is_passive(node); i++) {
        if (!node->src[i]) continue;
        tensor_facts source = facts_of(node->src[i]);
        memcpy(next, &source, sizeof source);
        next += sizeof source;
        facts.sources |= 1 << i;
    }
    memcpy(end, &facts, sizeof facts);
    return next;
}

static pm_status sign(const gg_graph *graph, signature *made, pm_error *error) {
    size_t largest_node = sizeof(node_facts) + FIRST_PIN * sizeof(tensor_facts);
    char *bytes = malloc((size_t)graph->n_nodes * largest_node + 1), *end = bytes;
    if (!bytes) return NO_MEMORY(error, "a graph's signature");
    for (int i = 0; i < graph->n_nodes; i++) end = append_node(end, graph, graph->nodes[i]);
    *made = (signature){bytes, (size_t)(end - bytes)};
    return PM_OK;
}

/* Takes a program out of the list. With no signature, it goes by the uid and first node. */
static program *take(gpu *self, uint64_t uid, int first, const signature *wanted) {
    for (program **link = &self->programs; *link; link = &(*link)->next) {
        program *entry = *link;
        bool is_same = wanted ? entry->signature.size == wanted->size &&
                                    memcmp(entry->signature.bytes, wanted->bytes, wanted->size) == 0
                              : uid != 0 && entry->uid == uid && entry->first == first;
        if (!is_same || entry->is_single_use) continue;
        *link = entry->next;
        return entry;
    }
    return NULL;
}

/* Keeps the last used, as far as they fit. */
static void evict(gpu *self, size_t most) {
    uint64_t kept = 0, scratch = 0;
    for (program **link = &self->programs; *link;) {
        program *entry = *link;
        if (kept < most && scratch + entry->scratch_bytes <= MOST_SCRATCH_BYTES &&
            !entry->is_single_use) {
            kept++;
            scratch += entry->scratch_bytes;
            link = &entry->next;
        } else {
            *link = entry->next;
            program_destroy(entry);
        }
    }
}

void programs_forget(device *own) { evict(own->gpu, 0); }

static pm_status find_by_signature(device *own, const gg_graph *graph, program **found,
                                   pm_error *error) {
    signature wanted;
    TRY(sign(graph, &wanted, error));
    *found = take(own->gpu, 0, 0, &wanted);
    program *made = *found ? NULL : calloc(1, sizeof *made);
    if (!made) {
        free(wanted.bytes);
        return *found ? PM_OK : NO_MEMORY(error, "a recorded graph");
    }
    made->signature = wanted;
    evict(own->gpu, MOST_PROGRAMS);
    pm_status status = program_record(made, own, graph, error);
    if (status == PM_OK) *found = made;
    if (status != PM_OK) program_destroy(made);
    return status;
}

static bool any_has_work(const gg_graph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        if (has_work(graph->nodes[i])) return true;
    }
    return false;
}

pm_status programs_find(device *own, const gg_graph *graph, int *next, program **found,
                        pm_error *error) {
    int first = *next;
    *found = take(own->gpu, graph->uid, first, NULL);
    if (*found) {
        *next = (*found)->end;
    } else {
        gg_graph part = nodes_with_kernels(own, op_has_kernel, graph, first);
        *next += part.n_nodes;
        if (!any_has_work(&part)) return PM_OK;
        TRY(find_by_signature(own, &part, found, error));
    }
    (*found)->uid = graph->uid;
    (*found)->first = first;
    (*found)->end = *next;
    (*found)->next = own->gpu->programs;
    own->gpu->programs = *found;
    return PM_OK;
}
