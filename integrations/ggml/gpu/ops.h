/* The families of kernels for ggml's ops, and their dispatches. */
#ifndef PLUGIN_OPS_H
#define PLUGIN_OPS_H

#include "common/fusion.h"
#include "dispatch.h"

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
