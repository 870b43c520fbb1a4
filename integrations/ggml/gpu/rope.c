/* RoPE, with the norm before it and the write to the KV cache after it. */
#include "rope.h"

#include "ops.h"

#include <math.h>

static bool has_sections(const ggml_tensor *node) {
    int32_t mode = node->op_params[PARAM_MODE];
    return mode == ROPE_SECTIONS || mode == ROPE_INTERLEAVED || mode == ROPE_VISION;
}

/* The mode for vision counts pairs where the others count columns. */
static int64_t rotated_columns(const ggml_tensor *node) {
    return (int64_t)node->op_params[PARAM_N_DIMS] *
           (node->op_params[PARAM_MODE] == ROPE_VISION ? 2 : 1);
}

/* In the mode for vision, ggml does not restart the frequencies after an empty section. */
static bool are_sections_usable(const ggml_tensor *node) {
    const int32_t *sections = node->op_params + PARAM_SECTIONS;
    bool is_vision = node->op_params[PARAM_MODE] == ROPE_VISION, has_any = false;
    for (int i = 0; i < SECTION_COUNT; i++) {
        if (sections[i] < 0 || (is_vision && i > 0 && sections[i] && !sections[i - 1]))
            return false;
        has_any |= sections[i] > 0;
    }
    return has_any && (!is_vision || rotated_columns(node) == node->ne[0]);
}

static bool rope_supports(const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0], *factors = node->src[2];
    int32_t mode = node->op_params[PARAM_MODE], offset = node->op_params[PARAM_OFFSET];
    return (has_sections(node) ? are_sections_usable(node)
                               : mode == ROPE_NORMAL || mode == ROPE_NEOX) &&
           has_at_most(node, 3, PARAM_OFFSET + 1) && is_float(node) && is_float(a) &&
           has_contiguous_rows(node) && has_contiguous_rows(a) && a->ne[0] % 2 == 0 &&
           offset % 2 == 0 && offset + rotated_columns(node) <= a->ne[0] &&
           has_contiguous_rows(node->src[1]) &&
           (!factors || 2 * factors->ne[0] >= rotated_columns(node));
}

/* The pair that makes so many rotations within the context that the model was trained on. */
static float yarn_corr_dim(const ggml_tensor *node, int parameter) {
    float angle = 2 * (float)M_PI * op_param_f32(node, parameter);
    return (float)node->op_params[PARAM_N_DIMS] / 2 *
           logf((float)node->op_params[PARAM_N_CTX_ORIG] / angle) /
           logf(op_param_f32(node, PARAM_FREQ_BASE));
}

static void set_yarn(const ggml_tensor *node, RopeArguments *arguments) {
    arguments->ext_factor = op_param_f32(node, PARAM_EXT_FACTOR);
    if (arguments->ext_factor == 0) return;
    float start = yarn_corr_dim(node, PARAM_BETA_FAST), end = yarn_corr_dim(node, PARAM_BETA_SLOW);
    if (!node->op_params[PARAM_NO_TRUNC]) {
        start = floorf(start);
        end = ceilf(end);
    }
    arguments->ramp_start = fmaxf(start, 0);
    end = fminf(end, (float)node->op_params[PARAM_N_DIMS] - 1);
    arguments->ramp_slope = 1 / fmaxf(end - arguments->ramp_start, 0.001F);
    arguments->attn_factor *= 1 - 0.1F * logf(arguments->freq_scale);
}

static dispatch rope_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *y = fused->result;
    const ggml_tensor *ids = op_of(y) == OP_SET_ROWS ? y->src[1] : NULL;
    dispatch self = start_dispatch(caps, "ROPE", SHADER_ROPE, 128);
    uint32_t *constants = self.kernel.constants;
    constants[THREADS_PER_ROW] = caps->subgroup_size;
    constants[VARIANT] = (uint32_t)node->op_params[PARAM_MODE];
    constants[Y_TYPE] = type_of(y);
    constants[A_TYPE] = type_of(fused->input);
    constants[IDS_TYPE] = type_of(ids);
    constants[ROW_LENGTH] = (uint32_t)node->ne[0];
    constants[N_DIMS] = (uint32_t)rotated_columns(node);
    constants[ROPE_OFFSET] = (uint32_t)node->op_params[PARAM_OFFSET];
    for (int i = 0; i < SECTION_COUNT && has_sections(node); i++)
        constants[SECTION_0 + i] = (uint32_t)node->op_params[PARAM_SECTIONS + i];
    constants[FLAGS] = (node->src[2] ? HAS_FREQ_FACTORS : 0) | (fused->norm ? HAS_NORM : 0) |
                       (op_of(node) == OP_ROPE_BACK ? TURNS_BACK : 0);

    RopeArguments *arguments = &self.arguments.rope;
    *arguments = (RopeArguments){
        .y = operand_of(y),
        .a = operand_of(fused->input),
        .positions = address_of(node->src[1]),
        .freq_factors = address_of(node->src[2]),
        .norm_scale = address_of(fused->scale),
        .ids = address_of(ids),
        .heads = (uint32_t)node->ne[1],
        .tokens = (uint32_t)node->ne[2],
        .count = (uint32_t)nrows(node),
        .id_limit = (uint32_t)y->ne[1],
        .log2_theta_scale = (float)(-2 * log2((double)op_param_f32(node, PARAM_FREQ_BASE)) /
                                    node->op_params[PARAM_N_DIMS]),
        .freq_scale = op_param_f32(node, PARAM_FREQ_SCALE),
        .attn_factor = op_param_f32(node, PARAM_ATTN_FACTOR),
        .epsilon = fused->norm ? op_param_f32(fused->norm, 0) : 0};
    set_yarn(node, arguments);
    if (ids) {
        /* The cache's rows take the place of the tokens, and hold the heads side by side. */
        arguments->y.stride[2] = (uint32_t)y->nb[1];
        arguments->y.stride[1] = (uint32_t)((size_t)node->ne[0] * ggml.type_size(y->type));
    }
    set_grid(&self, divide_up(arguments->count, constants[THREADS] / caps->subgroup_size));
    return self;
}

const op_family rope_family = {rope_supports, rope_dispatch};
