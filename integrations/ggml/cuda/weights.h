/* The weights that we pack in place in stock's buffers. To everybody else they keep ggml's layout:
 * a read turns rows back, and a weight that is changed, or that stock must read, is left to stock
 * for good. */
#ifndef PLUGIN_CUDA_WEIGHTS_H
#define PLUGIN_CUDA_WEIGHTS_H

#include "card.h"

/* Makes room for packing in stock's buffers, and passes their reads and writes through us. */
void wrap_buffer_type(card *self);
/* The same for a back end's asynchronous ones. */
void wrap_transfers(ggml_backend *backend);

/* The lock must be held for the rest. */

storage *find_storage(device *own, const ggml_tensor *tensor);
/* For so many tokens, stock gives a matrix of f32 with few rows, such as the experts' router, only
 * a few blocks, and takes three times as long as we do. We read such a weight as it is. */
enum { LEAST_THIN_TOKENS = 4, MOST_THIN_TOKENS = 16 };
/* Whether the node is such a product, whatever its tokens. */
bool is_thin_product(card *self, const ggml_tensor *node);
/* Whether the node is a product or a lookup that we compute. A quantized weight is then packed, or
 * will be by prepare_weights(). */
bool takes_node(card *self, const ggml_tensor *node);
/* Packs the weights of those nodes, and turns back any that stock reads in this graph. The user's
 * stream must be open. */
pm_status prepare_weights(wrapped_backend *user, const ggml_cgraph *graph, pm_error *error);

#endif
