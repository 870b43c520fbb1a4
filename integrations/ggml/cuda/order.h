/* Brings products of one x together, and keeps all other nodes in the order that stock's own
 * fusions expect. ggml reuses the memory layout of a model's largest graph for its others, so the
 * order never depends on the tokens, or on which nodes have work. */
#ifndef PLUGIN_CUDA_ORDER_H
#define PLUGIN_CUDA_ORDER_H

#include "common/tensor.h"

/* llama.cpp finishes Q, with its norm and RoPE, before it starts on K and V, and it spreads the
 * four products of a delta net over its layer. This moves the later ones behind the product at
 * `index`, and returns the index after them. */
int gather_siblings(ggml_cgraph *graph, int index);

#endif
