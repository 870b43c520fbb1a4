/* Ops on whole rows: norms, sums, softmax, sorting, routing and selection. */
#include "ops.h"

static bool reads_f32_rows(const ggml_tensor *node) {
    return node->src[0]->type == GGML_TYPE_F32 && node->src[0]->ne[0] > 0;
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

/* ---- Norms and sums ---- */

static bool norm_supports(const ggml_tensor *node) {
    return reads_f32_rows(node) && node->type == GGML_TYPE_F32 && has_at_most(node, 1, 1);
}

static dispatch norm_dispatch(const capabilities *caps, const fusion *fused) {
    static const uint32_t variants[OP_COUNT] = {[OP_RMS_NORM] = RMS_NORM,
                                                [OP_NORM] = LAYER_NORM,
                                                [OP_L2_NORM] = L2_NORM,
                                                [OP_SUM_ROWS] = SUM_ROWS,
                                                [OP_MEAN] = MEAN};
    const ggml_tensor *node = fused->main, *y = fused->result, *a = fused->input, *b = fused->scale;
    const ggml_tensor *last = fused->gate ? fused->gate : fused->residual;
    uint32_t variant = variants[op_of(node)];
    uint32_t vec_size =
        fits_vec4(a) && fits_vec4(b) && fits_vec4(last) && (variant >= SUM_ROWS || fits_vec4(y))
            ? 4
            : 1;
    dispatch self = start_row_dispatch(caps, ggml.op_desc(node), SHADER_NORM, (uint64_t)nrows(a),
                                       (uint64_t)a->ne[0] / vec_size);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = variant;
    constants[VEC_SIZE] = vec_size;
    constants[B_TYPE] = type_of(b);
    constants[FLAGS] = fused->gate ? HAS_GATE : fused->residual ? HAS_RESIDUAL : 0;
    self.arguments.norm = (NormArguments){.y = operand_of(y),
                                          .a = operand_of(a),
                                          .scale = operand_of(b),
                                          .last = operand_of(last),
                                          .count = (uint32_t)nrows(a),
                                          .epsilon = op_param_f32(node, 0),
                                          .factor = op_of(y) == OP_SCALE ? op_param_f32(y, 0) : 1};
    copy_shape(self.arguments.norm.shape, a);
    return self;
}

const op_family norm_family = {norm_supports, norm_dispatch};

/* ---- Softmax ---- */

static bool softmax_supports(const ggml_tensor *node) {
    const ggml_tensor *mask = node->src[1], *sinks = node->src[2];
    return reads_f32_rows(node) && node->type == GGML_TYPE_F32 && has_at_most(node, 3, 2) &&
           (!mask || is_float(mask)) && (!sinks || has_contiguous_rows(sinks));
}

static dispatch softmax_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->main, *a = y->src[0], *mask = y->src[1], *sinks = y->src[2];
    uint32_t vec_size = fits_vec4(a) && fits_vec4(mask) && fits_vec4(y) ? 4 : 1;
    dispatch self = start_row_dispatch(caps, "SOFT_MAX", SHADER_SOFTMAX, (uint64_t)nrows(a),
                                       (uint64_t)a->ne[0] / vec_size);
    SoftmaxArguments *arguments = &self.arguments.softmax;
    *arguments = (SoftmaxArguments){.y = operand_of(y),
                                    .a = operand_of(a),
                                    .mask = operand_of(mask),
                                    .sinks = address_of(sinks),
                                    .count = (uint32_t)nrows(a),
                                    .scale = op_param_f32(y, 0),
                                    .max_bias = op_param_f32(y, 1)};
    copy_shape(arguments->shape, a);
    copy_shape(arguments->mask_shape, mask);
    uint32_t *constants = self.kernel.constants;
    constants[VEC_SIZE] = vec_size;
    constants[B_TYPE] = type_of(mask);
    constants[FLAGS] = (sinks ? HAS_SINKS : 0) | (arguments->max_bias > 0 ? HAS_ALIBI : 0);
    return self;
}

const op_family softmax_family = {softmax_supports, softmax_dispatch};

/* ---- Sorting and routing ---- */

static bool sort_supports(const ggml_tensor *node) {
    /* Sorting takes the square of a row's length. This many experts are the most that llama.cpp
     * has. */
    enum { MAX_SORTED_ROW = 1024 };
    const ggml_tensor *a = node->src[0];
    return reads_f32_rows(node) && has_at_most(node, 1, 1) && a->ne[0] <= MAX_SORTED_ROW &&
           has_contiguous_rows(a);
}

static dispatch sort_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *order = fused->main, *weights = fused->second_result ? fused->result : NULL;
    dispatch self = start_dispatch(caps, weights ? "routing" : "ARGSORT", SHADER_ARGSORT,
                                   min_u64((uint64_t)order->ne[0], 256));
    uint32_t *constants = self.kernel.constants;
    bool is_normalized = fused->clamp || (weights && op_of(weights) == OP_SOFT_MAX);
    constants[VARIANT] = !weights        ? (uint32_t)order->op_params[0]
                         : is_normalized ? ROUTING_NORMALIZED
                                         : ROUTING;
    constants[ROW_LENGTH] = (uint32_t)order->ne[0];
    if (weights) constants[N_EXPERT_USED] = (uint32_t)(nelements(weights) / nrows(order));
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(order, fused->input, weights);
    arguments->count = (uint32_t)nrows(order);
    arguments->params[0] = fused->clamp ? op_param_f32(fused->clamp, 0) : 0;
    arguments->params[1] = fused->clamp ? op_param_f32(fused->clamp, 1) : 1;
    set_grid(&self, arguments->count);
    return self;
}

const op_family sort_family = {sort_supports, sort_dispatch};

/* ---- CUMSUM, ARGMAX and TOP_K ---- */

static bool scan_supports(const ggml_tensor *node) {
    enum { MAX_EXACT_COUNT = 1 << 24 }; /* in the floats that the kernel counts columns with */
    const ggml_tensor *a = node->src[0];
    return reads_f32_rows(node) && has_at_most(node, 1, 0) && a->ne[0] <= MAX_EXACT_COUNT &&
           has_contiguous_rows(a) && is_contiguous(node);
}

static dispatch scan_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->main, *a = y->src[0];
    dispatch self =
        start_dispatch(caps, ggml.op_desc(y), SHADER_SCAN, a->ne[0] > 1024 ? 1024 : 256);
    self.kernel.constants[VARIANT] = op_of(y) == OP_CUMSUM   ? CUMSUM
                                     : op_of(y) == OP_ARGMAX ? ARGMAX
                                                             : TOP_K;
    ScanArguments *arguments = &self.arguments.scan;
    *arguments = (ScanArguments){.y = address_of(y),
                                 .a = operand_of(a),
                                 .count = (uint32_t)nrows(a),
                                 .results = (uint32_t)(nelements(y) / nrows(a))};
    copy_shape(arguments->shape, a);
    set_grid(&self, arguments->count);
    return self;
}

const op_family scan_family = {scan_supports, scan_dispatch};
