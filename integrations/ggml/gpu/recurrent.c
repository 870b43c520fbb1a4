/* The ops of recurrent layers: the short convolution, Mamba's scan and the gated delta net. */
#include "ops.h"

/* Whether the result is contiguous f32, and so many sources are f32 with dense rows. */
static bool has_f32_rows(const ggml_tensor *node, int sources) {
    for (int i = 0; i < sources; i++) {
        const ggml_tensor *source = node->src[i];
        if (!source || source->type != GGML_TYPE_F32 || !has_contiguous_rows(source)) return false;
    }
    return node->type == GGML_TYPE_F32 && is_contiguous(node);
}

/* ---- SSM_CONV ---- */

static bool ssm_conv_supports(const ggml_tensor *node) {
    enum { MAX_TAPS = 32 }; /* that a thread keeps in registers */
    return has_at_most(node, 2, 0) && has_f32_rows(node, 2) && node->src[1]->ne[0] > 0 &&
           node->src[1]->ne[0] <= MAX_TAPS;
}

static dispatch ssm_conv_dispatch(const capabilities *caps, const fusion *fused) {
    enum { FEW_TOKENS = 4, TILE_SIDE = 32 };
    const ggml_tensor *y = fused->result, *x = fused->input, *taps = fused->main->src[1];
    dispatch self = start_dispatch(caps, "SSM_CONV", SHADER_SSM_CONV, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    bool is_tiled = y->ne[1] > FEW_TOKENS;
    constants[TAPS] = (uint32_t)taps->ne[0];
    constants[TOKEN_TILE] = is_tiled ? TILE_SIDE : 1;
    constants[CHANNEL_TILE] =
        is_tiled ? (uint32_t)min_u64(caps->subgroup_size, TILE_SIDE) : constants[THREADS];
    constants[FLAGS] = (fused->residual ? HAS_RESIDUAL : 0) | (fused->count > 1 ? HAS_SILU : 0);
    ConvolutionArguments *arguments = &self.arguments.convolution;
    *arguments = (ConvolutionArguments){.y = operand_of(y),
                                        .a = operand_of(x),
                                        .taps = operand_of(taps),
                                        .bias = address_of(fused->residual)};
    copy_shape(arguments->shape, y);
    arguments->count =
        (uint32_t)(divide_up((uint64_t)y->ne[0], constants[CHANNEL_TILE]) *
                   divide_up((uint64_t)y->ne[1], constants[TOKEN_TILE]) * (uint64_t)y->ne[2]);
    set_grid(&self, arguments->count);
    return self;
}

const op_family ssm_conv_family = {ssm_conv_supports, ssm_conv_dispatch};

/* ---- Recurrences, which keep each row of their state in registers ---- */

enum { MAX_STATE_ROW = 256 };

/* ggml 0.12 has no such parameter, and gives one state. */
static int64_t snapshots_of(const ggml_tensor *node) {
    return node->op_params[0] > 1 ? node->op_params[0] : 1;
}

/* Whether the result is an output for each row and token of `x`, and then the snapshots. */
static bool has_outputs_and_states(const ggml_tensor *node, const ggml_tensor *x, int64_t length) {
    int64_t rows = x->ne[0] * x->ne[1] * x->ne[3];
    return length > 0 && length <= MAX_STATE_ROW && x->ne[2] > 0 &&
           nelements(node) == nelements(x) + snapshots_of(node) * rows * length;
}

/* Eight lanes load 128 adjacent bytes of a row, and add it up in three shuffles. More lanes would
 * lengthen the chain from token to token, so only rows that would fill the registers get them. */
static dispatch start_recurrence(const capabilities *caps, const ggml_tensor *node, shader which,
                                 const ggml_tensor *x, int64_t length, bool is_vec4) {
    enum { WORKGROUP = 128, LANES = 8, MAX_FLOATS_OF_A_LANE = 16 };
    dispatch self = start_dispatch(caps, ggml.op_desc(node), which, WORKGROUP);
    uint32_t *constants = self.kernel.constants;
    constants[VEC_SIZE] = is_vec4 && nelements(x) % 4 == 0 && is_aligned(node, 16) ? 4 : 1;
    uint64_t lanes = 1, most = min_u64(max_u64(LANES, (uint64_t)length / MAX_FLOATS_OF_A_LANE),
                                       caps->subgroup_size);
    while (2 * lanes <= most && (uint64_t)length % (2 * lanes * constants[VEC_SIZE]) == 0)
        lanes *= 2;
    constants[THREADS_PER_ROW] = (uint32_t)lanes;
    constants[ROW_LENGTH] = (uint32_t)length;
    constants[FLAGS] = snapshots_of(node) > 1 ? KEEPS_SNAPSHOTS : 0;
    set_grid(&self,
             divide_up((uint64_t)(x->ne[0] * x->ne[1] * x->ne[3]) * lanes, constants[THREADS]));
    self.operations = 8.0 * (double)nelements(x) * (double)length;
    return self;
}

static Recurrence recurrence_of(const ggml_tensor *node, const ggml_tensor *x) {
    return (Recurrence){.y = address_of(node),
                        .head_rows = (uint32_t)x->ne[0],
                        .heads = (uint32_t)x->ne[1],
                        .tokens = (uint32_t)x->ne[2],
                        .sequences = (uint32_t)x->ne[3],
                        .snapshots = (uint32_t)snapshots_of(node)};
}

/* ---- GATED_DELTA_NET ---- */

enum { NET_Q, NET_K, NET_V, NET_GATE, NET_BETA, NET_STATE, NET_SOURCES };

/* ggml 0.12 asks for snapshots with a larger state, and orders them the other way. */
static bool delta_net_supports(const ggml_tensor *node) {
    if (!has_at_most(node, NET_SOURCES, 1) || !has_f32_rows(node, NET_SOURCES)) return false;
    const ggml_tensor *q = node->src[NET_Q], *v = node->src[NET_V], *gate = node->src[NET_GATE],
                      *beta = node->src[NET_BETA], *state = node->src[NET_STATE];
    int64_t length = v->ne[0];
    return has_outputs_and_states(node, v, length) && same_shape(q, node->src[NET_K]) &&
           nelements(q) > 0 && q->ne[0] == length && v->ne[3] % q->ne[3] == 0 &&
           is_contiguous(gate) && nrows(gate) == nrows(v) && is_contiguous(beta) &&
           nelements(beta) == nrows(v) && is_contiguous(state) &&
           nelements(state) == length * length * v->ne[1] * v->ne[3];
}

static dispatch delta_net_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *q = node->src[NET_Q], *k = node->src[NET_K],
                      *v = node->src[NET_V], *gate = node->src[NET_GATE],
                      *state = node->src[NET_STATE];
    bool has_channel_gates = gate->ne[0] > 1;
    dispatch self = start_recurrence(caps, node, SHADER_DELTA_NET, v, v->ne[0],
                                     fits_vec4(q) && fits_vec4(k) && fits_vec4(state) &&
                                         (!has_channel_gates || fits_vec4(gate)));
    if (has_channel_gates) self.kernel.constants[FLAGS] |= DECAYS_BY_COLUMN;
    DeltaNetArguments *arguments = &self.arguments.delta_net;
    *arguments = (DeltaNetArguments){.recurrence = recurrence_of(node, v),
                                     .q = address_of(q),
                                     .k = address_of(k),
                                     .v = address_of(v),
                                     .gate = address_of(gate),
                                     .beta = address_of(node->src[NET_BETA]),
                                     .state = address_of(state),
                                     .key_heads = (uint32_t)q->ne[1],
                                     .sequences_per_key = (uint32_t)(v->ne[3] / q->ne[3])};
    copy_strides(arguments->q_stride, q);
    copy_strides(arguments->k_stride, k);
    copy_strides(arguments->v_stride, v);
    return self;
}

const op_family delta_net_family = {delta_net_supports, delta_net_dispatch};

/* ---- SSM_SCAN ---- */

enum { SCAN_STATES, SCAN_X, SCAN_DT, SCAN_A, SCAN_B, SCAN_C, SCAN_IDS, SCAN_SOURCES };

static bool ssm_scan_supports(const ggml_tensor *node) {
    if (!has_at_most(node, SCAN_SOURCES, 1) || !has_f32_rows(node, SCAN_IDS)) return false;
    const ggml_tensor *states = node->src[SCAN_STATES], *x = node->src[SCAN_X],
                      *b = node->src[SCAN_B];
    return has_outputs_and_states(node, x, states->ne[0]) && is_contiguous(states) &&
           nelements(states) > 0 && is_contiguous(node->src[SCAN_DT]) &&
           is_contiguous(node->src[SCAN_A]) && b->ne[1] > 0 && x->ne[1] % b->ne[1] == 0 &&
           has_contiguous_rows(node->src[SCAN_IDS]);
}

static dispatch ssm_scan_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *states = node->src[SCAN_STATES], *x = node->src[SCAN_X],
                      *a = node->src[SCAN_A], *b = node->src[SCAN_B], *c = node->src[SCAN_C];
    bool is_mamba_1 = a->ne[0] > 1;
    dispatch self = start_recurrence(caps, node, SHADER_SSM_SCAN, x, states->ne[0],
                                     fits_vec4(states) && fits_vec4(b) && fits_vec4(c) &&
                                         (!is_mamba_1 || fits_vec4(a)));
    if (is_mamba_1) self.kernel.constants[FLAGS] |= DECAYS_BY_COLUMN;
    SsmScanArguments *arguments = &self.arguments.ssm_scan;
    *arguments = (SsmScanArguments){.recurrence = recurrence_of(node, x),
                                    .states = address_of(states),
                                    .x = address_of(x),
                                    .dt = address_of(node->src[SCAN_DT]),
                                    .a = address_of(a),
                                    .b = address_of(b),
                                    .c = address_of(c),
                                    .ids = address_of(node->src[SCAN_IDS]),
                                    .heads_per_group = (uint32_t)(x->ne[1] / b->ne[1]),
                                    .last_id = (uint32_t)states->ne[3] - 1};
    memcpy(arguments->x_stride, operand_of(x).stride + 2, sizeof arguments->x_stride);
    memcpy(arguments->b_stride, operand_of(b).stride + 2, sizeof arguments->b_stride);
    memcpy(arguments->c_stride, operand_of(c).stride + 2, sizeof arguments->c_stride);
    return self;
}

const op_family ssm_scan_family = {ssm_scan_supports, ssm_scan_dispatch};
