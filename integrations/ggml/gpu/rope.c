/* Rotary position embedding, with the norm before it and the write to the cache after it. */
#include "dispatch.h"

#include <math.h>

/* The places of a node's parameters. After them come the sections of images, and an offset. */
enum {
    ROTATED_LENGTH = 1,
    MODE,
    HAS_EXACT_RAMP,
    TRAINED_LENGTH,
    BASE,
    FREQUENCY_SCALE,
    EXTRAPOLATION,
    MAGNITUDE,
    FAST_TURNS,
    SLOW_TURNS,
    KNOWN_PARAMETERS
};
enum { MODE_NORMAL = 0, MODE_NEOX = 2 };

bool rope_supports(const gg_tensor *node) {
    const gg_tensor *a = node->src[0];
    int32_t mode = node->op_params[MODE];
    return (mode == MODE_NORMAL || mode == MODE_NEOX) && has_at_most(node, 3, KNOWN_PARAMETERS) &&
           is_float(node) && is_float(a) && has_dense_rows(node) && has_dense_rows(a) &&
           a->ne[0] % 2 == 0 && has_dense_rows(node->src[1]);
}

/* The pair that turns so many times in the length that the model was trained on. */
static float pair_that_turns(const gg_tensor *node, int parameter) {
    float angle = 2 * (float)M_PI * float_parameter(node, parameter);
    return (float)node->op_params[ROTATED_LENGTH] / 2 *
           logf((float)node->op_params[TRAINED_LENGTH] / angle) / logf(float_parameter(node, BASE));
}

static void set_yarn(const gg_tensor *node, RopeArguments *arguments) {
    arguments->extrapolation = float_parameter(node, EXTRAPOLATION);
    if (arguments->extrapolation == 0) return;
    float start = pair_that_turns(node, FAST_TURNS), end = pair_that_turns(node, SLOW_TURNS);
    if (!node->op_params[HAS_EXACT_RAMP]) {
        start = floorf(start);
        end = ceilf(end);
    }
    arguments->ramp_start = fmaxf(start, 0);
    end = fminf(end, (float)node->op_params[ROTATED_LENGTH] - 1);
    arguments->ramp_slope = 1 / fmaxf(end - arguments->ramp_start, 0.001F);
    arguments->magnitude *= 1 - 0.1F * logf(arguments->frequency_scale);
}

dispatch rope_dispatch(const capabilities *can, const fusion *fused) {
    const gg_tensor *node = fused->main, *y = fused->result;
    const gg_tensor *ids = op_of(y) == OP_SET_ROWS ? y->src[1] : NULL;
    dispatch self = start_dispatch(can, "ROPE", SHADER_ROPE, 128);
    uint32_t *constants = self.kernel.constants;
    constants[TEAM] = can->lanes;
    constants[VARIANT] = node->op_params[MODE] == MODE_NEOX ? HALVES : NEIGHBOURS;
    constants[Y_TYPE] = type_of(y);
    constants[A_TYPE] = type_of(fused->input);
    constants[IDS_TYPE] = type_of(ids);
    constants[LENGTH] = (uint32_t)node->ne[0];
    constants[OTHER_LENGTH] = (uint32_t)node->op_params[ROTATED_LENGTH];
    constants[FLAGS] = (node->src[2] ? HAS_FACTORS : 0) | (fused->norm ? HAS_NORM : 0);

    RopeArguments *arguments = &self.arguments.rope;
    *arguments =
        (RopeArguments){.y = operand_of(y),
                        .a = operand_of(fused->input),
                        .positions = address_of(node->src[1]),
                        .factors = address_of(node->src[2]),
                        .norm_scale = address_of(fused->scale),
                        .ids = address_of(ids),
                        .heads = (uint32_t)node->ne[1],
                        .tokens = (uint32_t)node->ne[2],
                        .count = (uint32_t)row_count(node),
                        .id_limit = (uint32_t)y->ne[1],
                        .log2_ratio = (float)(-2 * log2((double)float_parameter(node, BASE)) /
                                              constants[OTHER_LENGTH]),
                        .frequency_scale = float_parameter(node, FREQUENCY_SCALE),
                        .magnitude = float_parameter(node, MAGNITUDE),
                        .epsilon = fused->norm ? float_parameter(fused->norm, 0) : 0};
    set_yarn(node, arguments);
    if (ids) {
        /* The cache's rows take the place of the tokens, and hold the heads side by side. */
        arguments->y.stride[2] = (uint32_t)y->nb[1];
        arguments->y.stride[1] = (uint32_t)((size_t)node->ne[0] * ggml.type_size(y->type));
    }
    set_grid(&self, divide_up(arguments->count, constants[THREADS] / can->lanes));
    return self;
}
