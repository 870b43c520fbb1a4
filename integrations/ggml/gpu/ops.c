#include "ops.h"

#include "attention.h"

#include <math.h>

enum { ELEMENT_THREADS = 256 };

/* It gives each thread vec_size elements, and returns the count of threads that have work. */
static uint32_t cover_elements(dispatch *self, const ggml_tensor *covered, uint32_t vec_size) {
    uint64_t count = (uint64_t)nelements(covered) / vec_size;
    self->kernel.constants[VEC_SIZE] = vec_size;
    set_grid(self, divide_up(count, self->kernel.constants[THREADS]));
    return (uint32_t)count;
}

/* ---- Arithmetic ---- */

uint32_t elementwise_variant(const ggml_tensor *node) {
    static const struct {
        const char *name;
        uint32_t variant;
    } variants[] = {{"ADD", ADD},     {"SUB", SUB},        {"MUL", MUL},   {"DIV", DIV},
                    {"SCALE", SCALE}, {"CLAMP", CLAMP},    {"RELU", RELU}, {"REGLU", RELU},
                    {"SILU", SILU},   {"SWIGLU", SILU},    {"GELU", GELU}, {"GEGLU", GELU},
                    {"TANH", TANH},   {"SIGMOID", SIGMOID}};
    for (size_t i = 0; i < COUNT(variants); i++) {
        if (strcmp(ggml.op_desc(node), variants[i].name) == 0) return variants[i].variant;
    }
    return ABSENT;
}

static bool elementwise_supports(const ggml_tensor *node) {
    const ggml_tensor *b = node->src[1];
    return elementwise_variant(node) != ABSENT && is_float(node) && is_float(node->src[0]) &&
           (!b || is_float(b)) && has_at_most(node, 2, 2);
}

/* A GLU with one source finds its gate in the first half of each row, or else in the second. */
static ggml_tensor half_of_rows(const ggml_tensor *node, bool is_gate) {
    bool is_swapped = node->op_params[1];
    ggml_tensor half = *node->src[0];
    half.ne[0] = node->ne[0];
    if (is_gate == is_swapped) half.data += (size_t)half.ne[0] * half.nb[0];
    return half;
}

static dispatch elementwise_dispatch(const capabilities *caps, const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0], *b = node->src[1];
    ggml_tensor halves[2];
    if (op_of(node) == OP_GLU && !b) {
        halves[0] = half_of_rows(node, true);
        halves[1] = half_of_rows(node, false);
        a = &halves[0];
        b = &halves[1];
    }
    dispatch self = start_dispatch(caps, ggml.op_desc(node), SHADER_ELEMENTWISE, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = elementwise_variant(node);
    constants[Y_TYPE] = type_of(node);
    constants[A_TYPE] = type_of(a);
    constants[B_TYPE] = type_of(b);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(node, a, b);
    arguments->param0 = op_param_f32(node, 0);
    arguments->param1 = op_param_f32(node, 1);
    arguments->count =
        cover_elements(&self, node, fits_vec4(node) && fits_vec4(a) && fits_vec4(b) ? 4 : 1);
    return self;
}

/* ---- Copies, and rows by ids ---- */

static bool copy_supports(const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0];
    if (!has_at_most(node, op_of(node) == OP_SET_ROWS ? 3 : 2, 0)) return false;
    if (a->type == GGML_TYPE_I32 && node->type == GGML_TYPE_I32) return true;
    if (has_cache_blocks(node)) return is_float(a) && a->ne[0] % BLOCK_SIZE == 0;
    return is_float(node) && (is_float(a) || has_cache_blocks(a));
}

/* Integers move as the bits of floats. */
static uint32_t copied_type(const ggml_tensor *tensor) {
    return tensor->type == GGML_TYPE_I32 ? F32 : type_of(tensor);
}

static dispatch copy_dispatch(const capabilities *caps, const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0];
    uint32_t variant = op_of(node) == OP_GET_ROWS   ? GET_ROWS
                       : op_of(node) == OP_SET_ROWS ? SET_ROWS
                       : same_shape(node, a)        ? COPY
                                                    : RESHAPING_COPY;
    const ggml_tensor *ids = variant >= GET_ROWS ? node->src[1] : NULL;
    const ggml_tensor *covered = variant == SET_ROWS ? a : node;
    dispatch self = start_dispatch(caps, ggml.op_desc(node), SHADER_COPY, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = variant;
    constants[Y_TYPE] = copied_type(node);
    constants[A_TYPE] = copied_type(a);
    constants[IDS_TYPE] = type_of(ids);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(node, a, ids);
    copy_shape(arguments->shape, covered);
    if (!ids) copy_shape(arguments->b_shape, a);
    arguments->id_limit = (uint32_t)(variant == GET_ROWS ? a : node)->ne[1];
    uint32_t vec_size = is_quantized(node) ? BLOCK_SIZE : fits_vec4(node) && fits_vec4(a) ? 4 : 1;
    arguments->count = cover_elements(&self, covered, vec_size);
    return self;
}

/* ---- Experts ---- */

static dispatch expert_sum_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->result, *experts = fused->input, *residual = fused->residual;
    dispatch self = start_dispatch(caps, "mix of experts", SHADER_EXPERT_SUM, ELEMENT_THREADS);
    self.kernel.constants[N_EXPERT_USED] = (uint32_t)experts->ne[1];
    self.kernel.constants[B_TYPE] = type_of(residual);
    bool is_vec4 = fits_vec4(y) && fits_vec4(experts) && fits_vec4(residual);
    self.arguments.expert_sum =
        (ExpertSumArguments){.y = operand_of(y),
                             .experts = operand_of(experts),
                             .weights = operand_of(fused->scale),
                             .residual = operand_of(residual),
                             .columns = (uint32_t)y->ne[0],
                             .count = cover_elements(&self, y, is_vec4 ? 4 : 1)};
    return self;
}

/* ---- Ops on rows: norms, sums, softmax, sorting and routing ---- */

/* Sorting takes the square of a row's length. This many experts are the most that llama.cpp has. */
enum { MAX_SORTED_ROW = 1024 };

static bool rows_supports(const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0], *mask = node->src[1];
    if (a->type != GGML_TYPE_F32 || a->ne[0] == 0) return false;
    if (op_of(node) == OP_ARGSORT)
        return has_at_most(node, 1, 1) && a->ne[0] <= MAX_SORTED_ROW && has_contiguous_rows(a);
    if (node->type != GGML_TYPE_F32) return false;
    /* ALiBi is a second parameter, and attention sinks are a third source. */
    if (op_of(node) == OP_SOFT_MAX) return has_at_most(node, 2, 1) && (!mask || is_float(mask));
    return has_at_most(node, 1, 1);
}

static dispatch sort_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *order = fused->main, *weights = fused->second_result ? fused->result : NULL;
    dispatch self = start_dispatch(caps, weights ? "routing" : "ARGSORT", SHADER_ARGSORT,
                                   min_u64((uint64_t)order->ne[0], 256));
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = !weights       ? (uint32_t)order->op_params[0]
                         : fused->clamp ? TOP_K_NORMALIZED
                                        : TOP_K;
    constants[ROW_LENGTH] = (uint32_t)order->ne[0];
    if (weights) constants[N_EXPERT_USED] = (uint32_t)(nelements(weights) / nrows(order));
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(order, fused->input, weights);
    arguments->count = (uint32_t)nrows(order);
    if (fused->clamp) {
        arguments->param0 = op_param_f32(fused->clamp, 0);
        arguments->param1 = op_param_f32(fused->clamp, 1);
    }
    set_grid(&self, arguments->count);
    return self;
}

/* A few rows are done soonest with a thread for every load. Many rows fill the device anyway, and
 * then fewer threads on each row wait less for each other. The sizes are few, since each is a
 * pipeline. */
static dispatch start_row_dispatch(const capabilities *caps, const char *name, shader which,
                                   uint64_t rows, uint64_t loads) {
    enum {
        MANY_ROWS = 256,
        LOADS_OF_A_BUSY_THREAD = 8,
        SMALL_WORKGROUP = 256,
        LARGE_WORKGROUP = 1024
    };
    uint64_t wanted = rows < MANY_ROWS ? loads : divide_up(loads, LOADS_OF_A_BUSY_THREAD);
    dispatch self = start_dispatch(caps, name, which,
                                   wanted > SMALL_WORKGROUP ? LARGE_WORKGROUP : SMALL_WORKGROUP);
    uint32_t *constants = self.kernel.constants;
    if (wanted <= caps->subgroup_size) constants[THREADS_PER_ROW] = caps->subgroup_size;
    set_grid(&self, divide_up(rows, constants[THREADS] / constants[THREADS_PER_ROW]));
    return self;
}

static dispatch rows_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *y = fused->result, *a = fused->input;
    op kind = op_of(node);
    if (kind == OP_ARGSORT) return sort_dispatch(caps, fused);
    const ggml_tensor *b = kind == OP_SOFT_MAX ? node->src[1] : fused->scale;
    uint32_t vec_size =
        fits_vec4(a) && fits_vec4(b) && (kind == OP_SUM_ROWS || fits_vec4(y)) ? 4 : 1;
    dispatch self = start_row_dispatch(caps, ggml.op_desc(node),
                                       kind == OP_SOFT_MAX ? SHADER_SOFTMAX : SHADER_NORM,
                                       (uint64_t)nrows(a), (uint64_t)a->ne[0] / vec_size);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = kind == OP_SUM_ROWS ? SUM_ROWS : kind == OP_NORM ? LAYER_NORM : RMS_NORM;
    constants[VEC_SIZE] = vec_size;
    constants[B_TYPE] = type_of(b);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(y, a, b);
    copy_shape(arguments->shape, a);
    arguments->count = (uint32_t)nrows(a);
    arguments->param0 = op_param_f32(node, 0);
    return self;
}

/* ---- RoPE, with the norm before it and the write to the KV cache after it ---- */

/* The indices of op_params. After them come the sections of images, and an offset. */
enum {
    PARAM_N_DIMS = 1,
    PARAM_MODE,
    PARAM_NO_TRUNC,
    PARAM_N_CTX_ORIG,
    PARAM_FREQ_BASE,
    PARAM_FREQ_SCALE,
    PARAM_EXT_FACTOR,
    PARAM_ATTN_FACTOR,
    PARAM_BETA_FAST,
    PARAM_BETA_SLOW,
    KNOWN_PARAMETERS
};
enum { GGML_ROPE_TYPE_NORMAL = 0, GGML_ROPE_TYPE_NEOX = 2 };

static bool rope_supports(const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0];
    int32_t mode = node->op_params[PARAM_MODE];
    return (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX) &&
           has_at_most(node, 3, KNOWN_PARAMETERS) && is_float(node) && is_float(a) &&
           has_contiguous_rows(node) && has_contiguous_rows(a) && a->ne[0] % 2 == 0 &&
           has_contiguous_rows(node->src[1]);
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
    constants[VARIANT] =
        node->op_params[PARAM_MODE] == GGML_ROPE_TYPE_NEOX ? ROPE_NEOX : ROPE_NORMAL;
    constants[Y_TYPE] = type_of(y);
    constants[A_TYPE] = type_of(fused->input);
    constants[IDS_TYPE] = type_of(ids);
    constants[ROW_LENGTH] = (uint32_t)node->ne[0];
    constants[N_DIMS] = (uint32_t)node->op_params[PARAM_N_DIMS];
    constants[FLAGS] = (node->src[2] ? HAS_FREQ_FACTORS : 0) | (fused->norm ? HAS_NORM : 0);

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
        .log2_theta_scale =
            (float)(-2 * log2((double)op_param_f32(node, PARAM_FREQ_BASE)) / constants[N_DIMS]),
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

/* ---- From an op to its family of kernels ---- */

typedef enum family {
    FAMILY_NONE,
    FAMILY_ELEMENTWISE,
    FAMILY_COPY,
    FAMILY_ROWS,
    FAMILY_ROPE
} family;

static const family families[OP_COUNT] = {
    [OP_ADD] = FAMILY_ELEMENTWISE,   [OP_SUB] = FAMILY_ELEMENTWISE,
    [OP_MUL] = FAMILY_ELEMENTWISE,   [OP_DIV] = FAMILY_ELEMENTWISE,
    [OP_SCALE] = FAMILY_ELEMENTWISE, [OP_CLAMP] = FAMILY_ELEMENTWISE,
    [OP_UNARY] = FAMILY_ELEMENTWISE, [OP_GLU] = FAMILY_ELEMENTWISE,
    [OP_DUP] = FAMILY_COPY,          [OP_CPY] = FAMILY_COPY,
    [OP_CONT] = FAMILY_COPY,         [OP_GET_ROWS] = FAMILY_COPY,
    [OP_SET_ROWS] = FAMILY_COPY,     [OP_NORM] = FAMILY_ROWS,
    [OP_RMS_NORM] = FAMILY_ROWS,     [OP_SUM_ROWS] = FAMILY_ROWS,
    [OP_SOFT_MAX] = FAMILY_ROWS,     [OP_ARGSORT] = FAMILY_ROWS,
    [OP_ROPE] = FAMILY_ROPE};

static bool supports_attention(device *own, const ggml_tensor *node) {
    if (!device_enter(own)) return false;
    bool supported = attention_supports(&own->gpu->caps, node);
    device_leave(own);
    return supported;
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
    switch (families[op_of(node)]) {
    case FAMILY_ELEMENTWISE: return elementwise_supports(node);
    case FAMILY_COPY: return copy_supports(node);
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
bool op_must_be_accepted(device *own, const ggml_tensor *node) {
    return node->view_src || own->is_in_meta_device || op_of(node) == OP_GATED_DELTA_NET;
}

dispatch op_dispatch(const capabilities *caps, const fusion *fused) {
    switch (families[op_of(fused->main)]) {
    case FAMILY_COPY: return copy_dispatch(caps, fused->main);
    case FAMILY_ROWS: return rows_dispatch(caps, fused);
    case FAMILY_ROPE: return rope_dispatch(caps, fused);
    default:
        return fused->count > 1 ? expert_sum_dispatch(caps, fused)
                                : elementwise_dispatch(caps, fused->main);
    }
}
