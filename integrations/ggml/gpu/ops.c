#include "ops.h"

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

bool op_is_supported(const ggml_tensor *node) { return family_of(node)->supports(node); }

dispatch op_dispatch(const capabilities *caps, const fusion *fused) {
    if (op_of(fused->main) == OP_MUL && fused->count > 1) return expert_sum_dispatch(caps, fused);
    return family_of(fused->main)->dispatch(caps, fused);
}
