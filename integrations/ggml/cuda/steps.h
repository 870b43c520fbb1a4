/* Cuts a graph into steps: products that the library runs together, and the pieces between them,
 * which are stock's. The card's lock must be held. */
#ifndef PLUGIN_CUDA_STEPS_H
#define PLUGIN_CUDA_STEPS_H

#include "card.h"

typedef struct step {
    int first, end;              /* its nodes */
    const pm_prepared *prepared; /* NULL if they are stock's */
    pm_span *spans;
    size_t span_count;
    bool may_wait; /* Stock may wait for its stream in this piece, so it cannot be captured. */
} step;

typedef struct steps {
    step *list;
    size_t count, our_count;
    uint64_t workspace_bytes;
} steps;

/* The prepared products of one back end. Weights are stand-ins in them, so all layers of a shape
 * share one, and a graph with a new count of tokens is planned in a few calls. It starts as zeros.
 */
typedef struct catalog {
    pm_buffer *placeholders[PM_MAX_PLACEHOLDERS];
    struct stand_in *stand_ins;
    struct entry *entries;
    size_t entry_count;
    /* The calls that compile_ahead() has seen. With weights on the host, each layer comes as a
     * graph of its own, and would plan the same calls again. */
    struct call *compiled;
    size_t compiled_count;
} catalog;

/* Drops the prepared products, which may refer to weights that have changed. No step from them may
 * be left, and none may still run. */
void catalog_forget_products(catalog *self);
/* The same, and it frees the rest too. */
void catalog_clear(catalog *self);

/* The steps start as zeros, and must be freed even after a failure. */
pm_status steps_create(card *own, catalog *known, const ggml_cgraph *graph, steps *made,
                       pm_error *error);
void steps_free(steps *self);

/* Reorders a graph that has no memory yet, so that more of its nodes share a step. */
void optimize_for_steps(card *own, ggml_cgraph *graph);
/* Compiles the kernels for that graph, and for the same with any count of tokens up to its own or
 * up to `tokens`. */
pm_status compile_ahead(card *own, catalog *known, const ggml_cgraph *graph, uint64_t tokens,
                        pm_error *error);

#endif
