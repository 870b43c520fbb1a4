/* The small cases of the self-check: a node with made-up sources, and its result in float64. */
#ifndef PLUGIN_SAMPLES_H
#define PLUGIN_SAMPLES_H

#include "ops.h"

enum { MAX_SAMPLE_TENSORS = 8, MAX_SAMPLE_ELEMENTS = 1 << 19 };

/* What decides a sample. Nodes that agree in this share one. It has no padding. */
typedef struct sample_kind {
    int32_t op; /* as ggml numbers it */
    /* The rest is for attention, whose kernels take their shape from it. */
    uint32_t key_size, value_size, is_f16, has_few_queries, uses_matrix_units;
} sample_kind;

/* All tensors are contiguous, and each has four bytes for every element in one buffer. Their
 * view_offs are their places there. */
typedef struct sample {
    ggml_tensor tensors[MAX_SAMPLE_TENSORS];
    double *values[MAX_SAMPLE_TENSORS]; /* for a result, those that are expected */
    size_t count, used;
    fusion fused;
    const ggml_tensor *partials; /* NULL, or the memory for attention's splits */
    double tolerance;            /* as a part of the largest element of a result */
    uint32_t seed;
    double elements[MAX_SAMPLE_ELEMENTS];
} sample;

/* Whether the op has samples. These are the ones whose threads work together in subgroups. */
bool has_samples(const ggml_tensor *node);
/* `self` starts as zeros. */
void sample_make(sample *self, const sample_kind *kind);

#endif
