/* Which family of kernels each of ggml's ops belongs to. */
#include "program.h"

typedef enum family { FAMILY_NONE, FAMILY_MAP, FAMILY_MOVE, FAMILY_ROWS, FAMILY_ROPE } family;

static const family families[OP_COUNT] = {
    [OP_ADD] = FAMILY_MAP,       [OP_SUB] = FAMILY_MAP,       [OP_MUL] = FAMILY_MAP,
    [OP_DIV] = FAMILY_MAP,       [OP_SCALE] = FAMILY_MAP,     [OP_CLAMP] = FAMILY_MAP,
    [OP_UNARY] = FAMILY_MAP,     [OP_GLU] = FAMILY_MAP,       [OP_DUP] = FAMILY_MOVE,
    [OP_CPY] = FAMILY_MOVE,      [OP_CONT] = FAMILY_MOVE,     [OP_GET_ROWS] = FAMILY_MOVE,
    [OP_SET_ROWS] = FAMILY_MOVE, [OP_NORM] = FAMILY_ROWS,     [OP_RMS_NORM] = FAMILY_ROWS,
    [OP_SUM_ROWS] = FAMILY_ROWS, [OP_SOFT_MAX] = FAMILY_ROWS, [OP_ARGSORT] = FAMILY_ROWS,
    [OP_ROPE] = FAMILY_ROPE};

static bool supports_attention(device *own, const gg_tensor *node) {
    if (!device_enter(own)) return false;
    bool supported = attention_supports(&own->gpu->can, node);
    device_leave(own);
    return supported;
}

/* A model's quantized weights are packed, and only the library reads them so. Unpacking one for
 * every graph would take longer than the CPU does with a copy. */
static bool reads_a_packed_weight(const gg_tensor *node) {
    for (int i = 0; i < FIRST_PIN; i++) {
        const gg_tensor *source = node->src[i];
        const gg_buffer *buffer = source ? owner_of(source)->buffer : NULL;
        if (buffer && is_quantized(source) && fields_of(buffer)->usage == GG_USAGE_WEIGHTS)
            return true;
    }
    return false;
}

bool op_has_kernel(device *own, const gg_tensor *node) {
    if (is_product(node)) return product_is_supported(own, node);
    if (op_of(node) == OP_GET_ROWS && is_quantized(node->src[0]) && gather_is_supported(node))
        return true;
    for (int i = -1; i < FIRST_PIN; i++) {
        if (!is_addressable(i < 0 ? node : node->src[i])) return false;
    }
    if (reads_a_packed_weight(node)) return false;
    switch (families[op_of(node)]) {
    case FAMILY_MAP: return map_supports(node);
    case FAMILY_MOVE: return move_supports(node);
    case FAMILY_ROWS: return rows_supports(node);
    case FAMILY_ROPE: return rope_supports(node);
    default: return op_of(node) == OP_FLASH_ATTN_EXT && supports_attention(own, node);
    }
}

/* ggml's scheduler sends most declined nodes to the CPU with fewer copies than our fallback makes,
 * and llama.cpp has other ways to compute a declined flash attention. These are the exceptions:
 * - The scheduler cannot move a node that works in place, and aborts.
 * - The meta device cannot take back a split tensor that the CPU has computed, and aborts.
 * - In place of a declined delta net, build 9222 computes other values for Kimi's models. */
bool op_must_be_accepted(device *own, const gg_tensor *node) {
    return node->view_src || own->is_in_meta_device || op_of(node) == OP_GATED_DELTA_NET;
}

dispatch op_dispatch(const capabilities *can, const fusion *fused) {
    switch (families[op_of(fused->main)]) {
    case FAMILY_MOVE: return move_dispatch(can, fused->main);
    case FAMILY_ROWS: return rows_dispatch(can, fused);
    case FAMILY_ROPE: return rope_dispatch(can, fused);
    default: return fused->count > 1 ? mix_dispatch(can, fused) : map_dispatch(can, fused->main);
    }
}
