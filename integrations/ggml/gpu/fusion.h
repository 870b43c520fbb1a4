/* Finds the consecutive nodes that one kernel or one product can compute, and reorders graphs so
 * that there are more of them. */
#ifndef PLUGIN_FUSION_H
#define PLUGIN_FUSION_H

#include "ops.h"

/* The longest fusion that starts at this node, which has work and a kernel. Once the nodes have
 * memory, it also makes sure that no output lies on an input. */
fusion fuse(device *own, const ggml_cgraph *graph, int index);

/* How many nodes of the whole graph read the tensor, also beyond our part of it; -1 if unknown. */
int count_uses(const ggml_cgraph *graph, const ggml_tensor *tensor);

/* Whether a tensor is a member, or a view of one. */
bool is_inside(const fusion *self, const ggml_tensor *tensor);

/* ggml calls this before it gives the nodes memory. */
void graph_optimize(ggml_backend *backend, ggml_cgraph *graph);

#endif
