/* A case's products as ggml graphs, on the same bytes as ours. */
#ifndef CLI_BENCH_PEER_H
#define CLI_BENCH_PEER_H

#include "../../src/tune/timer.h"
#include "ggml.h"
#include "problem/verdict.h"

/* A sample has this many products, and so needs no more copies of a weight. */
enum { METHOD_PRODUCTS = 64 };

/* Copies of one weight. Start it as {0}. */
typedef struct peer_weights {
    ggml_context *context;
    ggml_buffer_type *place;
    ggml_tensor *tensors[METHOD_PRODUCTS];
    ggml_buffer *buffers[METHOD_PRODUCTS];
    size_t count;
} peer_weights;

/* Start it with the first two fields. */
typedef struct peer_run {
    const ggml_library *library;
    const inputs *data;
    ggml_context *context;
    ggml_graph *graph;
    ggml_tensor *y;
    ggml_buffer *x_buffer, *y_buffer, *id_buffers[METHOD_PRODUCTS];
} peer_run;

/* Brings the copies up to `count`. It fails with PM_ERROR_UNSUPPORTED for what ggml cannot do. */
pm_status peer_weights_grow(peer_weights *self, const ggml_library *library, const problem *task,
                            const matrices *host, size_t count, pm_error *error);
void peer_weights_release(peer_weights *self, const ggml_library *library);

/* Product i uses copy i % copies and the ids of turn i / copies, from `ids` [turns][n][slots]. */
pm_status peer_build(peer_run *self, const peer_weights *weights, size_t copies, const int32_t *ids,
                     size_t products, pm_error *error);
/* A timer's `run`, whose user pointer is a peer_run. */
pm_status peer_compute(const pm_timer *self, double *device_seconds, pm_error *error);
verdict peer_verdict(const peer_run *self, const reference *expected);
void peer_release(peer_run *self);

#endif
