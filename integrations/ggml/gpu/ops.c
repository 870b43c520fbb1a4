#include "ops.h"

#include "samples.h"
#include "self_check.h"

static const op_family *family_of(const ggml_tensor *node) {
    static const op_family *const families[OP_COUNT] = {[OP_DUP] = &copy_family,
                                                        [OP_CPY] = &copy_family,
                                                        [OP_CONT] = &copy_family,
                                                        [OP_GET_ROWS] = &copy_family,
                                                        [OP_SET_ROWS] = &copy_family,
                                                        [OP_CONCAT] = &concat_family,
                                                        [OP_ADD_ID] = &add_id_family,
                                                        [OP_NORM] = &norm_family,
                                                        [OP_RMS_NORM] = &norm_family,
                                                        [OP_L2_NORM] = &norm_family,
                                                        [OP_SUM_ROWS] = &norm_family,
                                                        [OP_MEAN] = &norm_family,
                                                        [OP_SOFT_MAX] = &softmax_family,
                                                        [OP_ARGSORT] = &sort_family,
                                                        [OP_CUMSUM] = &scan_family,
                                                        [OP_ARGMAX] = &scan_family,
                                                        [OP_TOP_K] = &scan_family,
                                                        [OP_ROPE] = &rope_family,
                                                        [OP_ROPE_BACK] = &rope_family,
                                                        [OP_SSM_CONV] = &ssm_conv_family,
                                                        [OP_SSM_SCAN] = &ssm_scan_family,
                                                        [OP_GATED_DELTA_NET] = &delta_net_family,
                                                        [OP_LIGHTNING_INDEXER] = &indexer_family,
                                                        [OP_TOP_K_MASK] = &top_k_mask_family};
    if (families[op_of(node)]) return families[op_of(node)];
    return elementwise_variant(node) != ABSENT ? &elementwise_family : &plain_family;
}

static bool has_trusted_kernel(device *own, const ggml_tensor *node) {
    if (!device_enter(own)) return false;
    capabilities caps = own->gpu->caps;
    bool is_trusted = op_of(node) == OP_FLASH_ATTN_EXT ? self_check_attention(own, node, &caps)
                                                       : self_check_passes(own, &caps, node);
    device_leave(own);
    return is_trusted;
}

/* A model's quantized weights are packed, and only the library reads them so. Unpacking one for
 * every graph would take longer than the CPU does with a copy. */
static bool reads_a_packed_weight(const ggml_tensor *node) {
    for (int i = 0; i < MAX_OP_SRC; i++) {
        const ggml_tensor *source = node->src[i];
        const ggml_backend_buffer *buffer = source ? owner_of(source)->buffer : NULL;
        if (buffer && is_quantized(source) &&
            fields_of(buffer)->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
            return true;
    }
    return false;
}

bool op_has_kernel(device *own, const ggml_tensor *node) {
    if (is_product(node)) return product_is_supported(own, node);
    if (op_of(node) == OP_GET_ROWS && is_quantized(node->src[0]) && gather_is_supported(node))
        return true;
    for (int i = -1; i < MAX_OP_SRC; i++) {
        if (!is_addressable(i < 0 ? node : node->src[i])) return false;
    }
    if (reads_a_packed_weight(node)) return false;
    if (op_of(node) != OP_FLASH_ATTN_EXT && !family_of(node)->supports(node)) return false;
    return !has_samples(node) || has_trusted_kernel(own, node);
}

/* ggml's scheduler sends most declined nodes to the CPU with fewer copies than our fallback makes,
 * and llama.cpp has other ways to compute a declined flash attention. These are the exceptions:
 * - The scheduler cannot move a node that works in place, and aborts.
 * - The meta device cannot take back a split tensor that the CPU has computed, and aborts.
 * - In place of a declined delta net, build 9222 computes other values for Kimi's models. */
bool op_must_be_accepted(device *own, const ggml_tensor *node) {
    return node->view_src || own->is_in_meta_device || op_of(node) == OP_GATED_DELTA_NET;
}

dispatch op_dispatch(const capabilities *caps, const fusion *fused) {
    if (op_of(fused->main) == OP_MUL && fused->count > 1) return expert_sum_dispatch(caps, fused);
    return family_of(fused->main)->dispatch(caps, fused);
}
