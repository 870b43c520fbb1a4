/* What follows the products of a mixture of experts: their biases, and their weighted sum. */
#include "ops.h"

static bool add_id_supports(const ggml_tensor *node) {
    return has_at_most(node, 3, 0) && node->type == GGML_TYPE_F32 &&
           node->src[0]->type == GGML_TYPE_F32 && is_float(node->src[1]) && node->ne[3] == 1;
}

static dispatch add_id_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->main, *a = y->src[0], *biases = y->src[1];
    dispatch self = start_dispatch(caps, "ADD_ID", SHADER_ADD_ID, ELEMENT_THREADS);
    self.kernel.constants[B_TYPE] = type_of(biases);
    bool is_vec4 = fits_vec4(y) && fits_vec4(a) && fits_vec4(biases);
    self.arguments.add_id = (AddIdArguments){.y = operand_of(y),
                                             .a = operand_of(a),
                                             .biases = operand_of(biases),
                                             .ids = operand_of(y->src[2]),
                                             .id_limit = (uint32_t)biases->ne[1],
                                             .count = cover_elements(&self, y, is_vec4 ? 4 : 1)};
    copy_shape(self.arguments.add_id.shape, y);
    return self;
}

const op_family add_id_family = {add_id_supports, add_id_dispatch};

dispatch expert_sum_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->result, *experts = fused->input, *residual = fused->residual;
    dispatch self = start_dispatch(caps, "mix of experts", SHADER_EXPERT_SUM, ELEMENT_THREADS);
    self.kernel.constants[N_EXPERT_USED] = (uint32_t)experts->ne[1];
    self.kernel.constants[B_TYPE] = type_of(residual);
    self.kernel.constants[FLAGS] =
        (fused->shared ? HAS_SHARED_EXPERT : 0) | (fused->gate ? HAS_GATE : 0);
    bool is_vec4 =
        fits_vec4(y) && fits_vec4(experts) && fits_vec4(residual) && fits_vec4(fused->shared);
    self.arguments.expert_sum =
        (ExpertSumArguments){.y = operand_of(y),
                             .experts = operand_of(experts),
                             .weights = operand_of(fused->scale),
                             .residual = operand_of(residual),
                             .shared_expert = address_of(fused->shared),
                             .gates = address_of(fused->gate),
                             .columns = (uint32_t)y->ne[0],
                             .count = cover_elements(&self, y, is_vec4 ? 4 : 1)};
    return self;
}
