/* Weights that stay on the host are sent to the card for each long prompt, and that is most of its
 * time. The driver copies a mapped file into pinned memory on one thread. We do it on several, and
 * hand stock the pinned pieces. */
#ifndef PLUGIN_CUDA_UPLOADS_H
#define PLUGIN_CUDA_UPLOADS_H

#include "card.h"

/* Whether the host's memory is not pinned. An upload from there has read it when it returns. */
bool is_pageable(const void *data);
/* Has the effect of stock's set_tensor_async. */
void upload(wrapped_backend *user, ggml_tensor *tensor, const char *data, size_t offset,
            size_t size);
/* Waits for the uploads, and frees their memory. */
void uploads_close(wrapped_backend *user);

#endif
