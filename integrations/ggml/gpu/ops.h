/* The families of kernels for ggml's ops, and their dispatches. */
#ifndef PLUGIN_OPS_H
#define PLUGIN_OPS_H

#include "common/product.h"
#include "dispatch.h"

enum { MAX_MEMBERS = 24 }; /* the sum of 22 experts and a residual */

/* The nodes that one dispatch or one product computes, which may be a single one. */
typedef struct fusion {
    /* Consecutive among the nodes that have work. Only the outputs are written to memory. */
    const ggml_tensor *members[MAX_MEMBERS];
    size_t count;
    int end; /* the index of the node after them */

    const ggml_tensor *main;  /* the member whose op chooses the kernel */
    const ggml_tensor *input; /* what the first member starts from */
    const ggml_tensor *result, *second_result;
    /* An input whose memory `result` may have, element on element. */
    const ggml_tensor *replaceable;

    product product;             /* if `main` is one */
    const ggml_tensor *norm;     /* a member before a ROPE */
    const ggml_tensor *scale;    /* that a norm, or each expert, is multiplied by */
    const ggml_tensor *residual; /* that is added to the experts' sum */
    const ggml_tensor *clamp;    /* a member, if the chosen experts' weights are normalized */
} fusion;

/* The ops that share a kernel, or a few alike. */
typedef struct op_family {
    /* It is asked only about nodes whose tensors are all addressable. */
    bool (*supports)(const ggml_tensor *node);
    dispatch (*dispatch)(const capabilities *caps, const fusion *fused);
} op_family;

extern const op_family elementwise_family, plain_family, copy_family, concat_family, add_id_family,
    norm_family, softmax_family, sort_family, scan_family, rope_family, ssm_conv_family,
    ssm_scan_family, delta_net_family, indexer_family, top_k_mask_family;

/* Both are for anything but a product, a weight's rows or attention. */
bool op_is_supported(const ggml_tensor *node);
dispatch op_dispatch(const capabilities *caps, const fusion *fused);
/* The VARIANT of elementwise.comp that computes the node, or ABSENT. */
uint32_t elementwise_variant(const ggml_tensor *node);
dispatch expert_sum_dispatch(const capabilities *caps, const fusion *fused);

#endif
