/* Questions about one of ggml's tensors. */
#ifndef PLUGIN_TENSOR_H
#define PLUGIN_TENSOR_H

#include "host.h"

static inline op op_of(const ggml_tensor *tensor) {
    return (unsigned)tensor->op < MAX_GGML_OPS ? ggml.ops[tensor->op] : OP_UNKNOWN;
}

/* Like ggml_op_is_empty(): the node is a leaf or a view, and computes nothing. */
static inline bool is_empty_op(const ggml_tensor *tensor) {
    return op_of(tensor) >= OP_NONE && op_of(tensor) <= OP_TRANSPOSE;
}

static inline bool is_product(const ggml_tensor *tensor) {
    return op_of(tensor) == OP_MUL_MAT || op_of(tensor) == OP_MUL_MAT_ID;
}

static inline const ggml_tensor *owner_of(const ggml_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

static inline int64_t nrows(const ggml_tensor *tensor) {
    return tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

static inline int64_t nelements(const ggml_tensor *tensor) { return tensor->ne[0] * nrows(tensor); }

/* Whether a node of a graph has anything to do. */
static inline bool has_work(const ggml_tensor *node) {
    const ggml_tensor *written = op_of(node) == OP_SET_ROWS && node->src[0] ? node->src[0] : node;
    return !is_empty_op(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) && nelements(written) > 0;
}

static inline bool is_float(const ggml_tensor *tensor) {
    return tensor->type == GGML_TYPE_F32 || tensor->type == GGML_TYPE_F16 ||
           tensor->type == GGML_TYPE_BF16;
}

static inline bool is_quantized(const ggml_tensor *tensor) {
    return ggml.blck_size(tensor->type) > 1;
}

static inline size_t row_bytes(const ggml_tensor *tensor) {
    return ggml.type_size(tensor->type) * (size_t)(tensor->ne[0] / ggml.blck_size(tensor->type));
}

static inline bool has_contiguous_rows(const ggml_tensor *tensor) {
    return tensor->nb[0] == ggml.type_size(tensor->type) || tensor->ne[0] == 1;
}

static inline bool is_contiguous(const ggml_tensor *tensor) {
    size_t stride = row_bytes(tensor);
    for (int axis = 1; axis < GGML_MAX_DIMS; stride *= (size_t)tensor->ne[axis++]) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] != stride) return false;
    }
    return has_contiguous_rows(tensor);
}

static inline bool same_shape(const ggml_tensor *a, const ggml_tensor *b) {
    return memcmp(a->ne, b->ne, sizeof a->ne) == 0;
}

/* Whether each element of one lies exactly on the same element of the other. */
static inline bool coincide(const ggml_tensor *a, const ggml_tensor *b) {
    return a->data == b->data && a->type == b->type && same_shape(a, b) &&
           memcmp(a->nb, b->nb, sizeof a->nb) == 0;
}

static inline range range_of(const ggml_tensor *tensor) {
    return (range){tensor->data, tensor->data + ggml.nbytes(tensor)};
}

static inline float op_param_f32(const ggml_tensor *node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

/* No op that we have a kernel for has more sources. The slots from here on hold the tensors that
 * keep_alive() in fusion.c adds. */
enum { MAX_OP_SRC = 7 };

/* Newer versions of ggml give old ops new sources and parameters, which are absent by default. A
 * node that has one beyond those we know of means something that we would get wrong. */
static inline bool has_at_most(const ggml_tensor *node, int sources, int parameters) {
    for (int i = sources; i < MAX_OP_SRC; i++) {
        if (node->src[i]) return false;
    }
    for (int i = parameters; i < OP_PARAM_COUNT; i++) {
        if (node->op_params[i]) return false;
    }
    return true;
}

#endif
