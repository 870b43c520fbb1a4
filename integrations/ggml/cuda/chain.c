#include "chain.h"

typedef struct edge {
    CUgraphNode source; /* NULL if there is none */
    CUgraphEdgeData data;
} edge;

/* Says whether the node depends on `previous`, and gives its other edge. */
static pm_status read_edges(CUgraphNode node, CUgraphNode previous, bool *follows, edge *other,
                            pm_error *error) {
    enum { STREAMS = 2 };
    CUgraphNode sources[STREAMS] = {0};
    CUgraphEdgeData data[STREAMS] = {0};
    size_t count = STREAMS;
    CU_TRY(GraphNodeGetDependencies(node, sources, data, &count), "read a graph");
    size_t index = sources[0] == previous;
    *follows = sources[1 - index] == previous;
    *other = (edge){sources[index], data[index]};
    return PM_OK;
}

/* The driver promises no order of the nodes. But if each depends on the one before it in the list,
 * that orders them all, and no other edge is needed. */
static pm_status remove_implied_edges(CUgraph graph, size_t count, CUgraphNode *nodes, edge *others,
                                      pm_error *error) {
    CU_TRY(GraphGetNodes(graph, nodes, &count), "read a graph");
    bool is_chain = true;
    for (size_t i = 1; i < count && is_chain; i++)
        TRY(read_edges(nodes[i], nodes[i - 1], &is_chain, &others[i], error));
    for (size_t i = 1; i < count && is_chain; i++) {
        if (others[i].source)
            CU_TRY(GraphRemoveDependencies(graph, &others[i].source, &nodes[i], &others[i].data, 1),
                   "simplify a graph");
    }
    return PM_OK;
}

pm_status reduce_to_chain(CUgraph graph, pm_error *error) {
    if (!cu.GraphNodeGetDependencies || !cu.GraphRemoveDependencies) return PM_OK;
    size_t count = 0;
    CU_TRY(GraphGetNodes(graph, NULL, &count), "read a graph");
    if (count == 0) return PM_OK;
    CUgraphNode *nodes = calloc(count, sizeof(CUgraphNode));
    edge *others = calloc(count, sizeof *others);
    pm_status status = nodes && others ? remove_implied_edges(graph, count, nodes, others, error)
                                       : NO_MEMORY(error, "a graph's nodes");
    free((void *)nodes);
    free(others);
    return status;
}
