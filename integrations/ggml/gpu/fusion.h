/* The patterns of nodes that one of the plug-in's own kernels computes. */
#ifndef PLUGIN_GPU_FUSION_H
#define PLUGIN_GPU_FUSION_H

#include "ops.h"

extern const fusion_rules gpu_fusions;

void graph_optimize(ggml_backend *backend, ggml_cgraph *graph, void *parameters);

#endif
