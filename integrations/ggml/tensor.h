/* Questions about one of ggml's tensors. */
#ifndef PLUGIN_TENSOR_H
#define PLUGIN_TENSOR_H

#include "host.h"

static inline op op_of(const gg_tensor *tensor) {
    return (unsigned)tensor->op < MOST_GGML_OPS ? ggml.ops[tensor->op] : OP_UNKNOWN;
}

/* Whether it only names memory, and computes nothing. */
static inline bool is_passive(const gg_tensor *tensor) {
    return op_of(tensor) >= OP_NONE && op_of(tensor) <= OP_TRANSPOSE;
}

static inline bool is_product(const gg_tensor *tensor) {
    return op_of(tensor) == OP_MUL_MAT || op_of(tensor) == OP_MUL_MAT_ID;
}

static inline const gg_tensor *owner_of(const gg_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

static inline int64_t row_count(const gg_tensor *tensor) {
    return tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

static inline int64_t element_count(const gg_tensor *tensor) {
    return tensor->ne[0] * row_count(tensor);
}

/* Whether a node of a graph has anything to do. */
static inline bool has_work(const gg_tensor *node) {
    const gg_tensor *written = op_of(node) == OP_SET_ROWS && node->src[0] ? node->src[0] : node;
    return !is_passive(node) && (node->flags & GG_FLAG_COMPUTE) && element_count(written) > 0;
}

static inline bool is_float(const gg_tensor *tensor) {
    return tensor->type == GG_F32 || tensor->type == GG_F16 || tensor->type == GG_BF16;
}

static inline bool is_quantized(const gg_tensor *tensor) {
    return ggml.blck_size(tensor->type) > 1;
}

static inline size_t row_bytes(const gg_tensor *tensor) {
    return ggml.type_size(tensor->type) * (size_t)(tensor->ne[0] / ggml.blck_size(tensor->type));
}

static inline bool has_dense_rows(const gg_tensor *tensor) {
    return tensor->nb[0] == ggml.type_size(tensor->type) || tensor->ne[0] == 1;
}

static inline bool is_contiguous(const gg_tensor *tensor) {
    size_t stride = row_bytes(tensor);
    for (int axis = 1; axis < GG_AXES; stride *= (size_t)tensor->ne[axis++]) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] != stride) return false;
    }
    return has_dense_rows(tensor);
}

static inline bool have_same_shape(const gg_tensor *a, const gg_tensor *b) {
    return memcmp(a->ne, b->ne, sizeof a->ne) == 0;
}

/* Whether each element of one lies exactly on the same element of the other. */
static inline bool coincide(const gg_tensor *a, const gg_tensor *b) {
    return a->data == b->data && a->type == b->type && have_same_shape(a, b) &&
           memcmp(a->nb, b->nb, sizeof a->nb) == 0;
}

static inline range range_of(const gg_tensor *tensor) {
    return (range){tensor->data, tensor->data + ggml.nbytes(tensor)};
}

static inline float float_parameter(const gg_tensor *node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

/* No op that we have a kernel for has this many sources. The slots from here on hold our own pins:
 * see gpu/arrange.c. */
enum { FIRST_PIN = 6 };

/* Newer versions of ggml give old ops new sources and parameters, which are absent by default. A
 * node that has one beyond those we know of means something that we would get wrong. */
static inline bool has_at_most(const gg_tensor *node, int sources, int parameters) {
    for (int i = sources; i < FIRST_PIN; i++) {
        if (node->src[i]) return false;
    }
    for (int i = parameters; i < GG_PARAMETERS; i++) {
        if (node->op_params[i]) return false;
    }
    return true;
}

#endif
