/* A back end of stock's, whose graphs we run: our steps in a stream of our own, and the pieces
 * between them in stock's. Only events order the two, since stock does not show its stream. */
#ifndef PLUGIN_CUDA_WRAPPER_H
#define PLUGIN_CUDA_WRAPPER_H

#include "card.h"

/* Takes `stock` over. If that fails, it is freed. */
ggml_backend *wrap_backend(card *own, ggml_backend *stock);

#endif
