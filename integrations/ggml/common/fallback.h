/* Nodes that reach us although we have no kernel for them. ggml's CPU back end computes each one on
 * copies of its tensors.
 *
 *  Declining an op does not always keep it away. The client of ggml-rpc-server never asks, the meta
 * device adds nodes of its own, and the scheduler cannot move a node that works in place. */
#ifndef PLUGIN_FALLBACK_H
#define PLUGIN_FALLBACK_H

#include "device.h"

/* The nodes from `first` up to the next that needs the fallback: one that fails `has_kernel`, or
 * has a tensor out of the device's reach. There may be none. */
ggml_cgraph nodes_with_kernels(device *own, bool (*has_kernel)(device *, const ggml_tensor *node),
                               const ggml_cgraph *graph, int first);
bool fallback_supports(const ggml_tensor *node);
pm_status fallback_compute(stream *self, const ggml_tensor *node, pm_error *error);

#endif
