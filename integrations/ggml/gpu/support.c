#include "support.h"

#include "samples.h"
#include "self_check.h"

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
    if (op_of(node) != OP_FLASH_ATTN_EXT && !op_is_supported(node)) return false;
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
