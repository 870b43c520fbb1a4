/* Makes a graph that two streams have captured in turn as fast as one from a single stream. */
#ifndef PLUGIN_CUDA_CHAIN_H
#define PLUGIN_CUDA_CHAIN_H

#include "driver.h"

/* After each turn, a node depends on the node before it, and also on the last one of its own
 * stream. The driver runs such a graph as branches, between which no kernel starts early. So this
 * removes the second kind of edge, which the first implies. */
pm_status reduce_to_chain(CUgraph graph, pm_error *error);

#endif
