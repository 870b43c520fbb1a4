/* A back end of stock's, whose graphs we run: our steps in a stream of our own, and the pieces
 * between them in stock's. Only events order the two, since stock does not show its stream. */
#ifndef PLUGIN_CUDA_WRAPPER_H
#define PLUGIN_CUDA_WRAPPER_H

#include "driver.h"
#include "steps.h"

typedef struct program program;

struct wrapper {
    ggml_backend backend; /* a copy of stock's, with its GUID and its context */
    ggml_backend *stock;
    card *card;
    wrapper *next; /* of the card's */

    CUstream stream;
    ggml_backend_event baton;
    bool has_baton; /* whether the last work is in our stream, rather than in stock's */
    pm_buffer *workspace;

    catalog catalog;
    program *programs; /* the last used comes first */
    uint64_t epoch;    /* the card's, when they were made */
    bool has_computed;

    /* A piece for stock: `marker`, and then some of a graph's nodes. */
    ggml_tensor marker, **nodes;
    size_t node_capacity;
};

/* Takes `stock` over. If that fails, it is freed. */
ggml_backend *wrap_backend(card *own, ggml_backend *stock);

/* Waits until no kernel of ours runs on the card. Its lock must be held. */
pm_status wait_for_products(card *own, pm_error *error);

#endif
