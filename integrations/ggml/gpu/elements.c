/* Ops with a thread for every few elements: arithmetic, copies, rows by ids, and mixing experts. */
#include "dispatch.h"

enum { ELEMENT_THREADS = 256 };

/* Returns the count of threads that have work. */
static uint32_t spread(dispatch *self, const gg_tensor *covered, uint32_t width) {
    uint64_t count = (uint64_t)element_count(covered) / width;
    self->kernel.constants[WIDTH] = width;
    set_grid(self, divide_up(count, self->kernel.constants[THREADS]));
    return (uint32_t)count;
}

/* ---- Arithmetic ---- */

uint32_t map_variant(const gg_tensor *node) {
    static const struct {
        const char *name;
        uint32_t variant;
    } variants[] = {{"ADD", ADD},     {"SUB", SUBTRACT},   {"MUL", MULTIPLY}, {"DIV", DIVIDE},
                    {"SCALE", SCALE}, {"CLAMP", CLAMP},    {"RELU", RELU},    {"REGLU", RELU},
                    {"SILU", SILU},   {"SWIGLU", SILU},    {"GELU", GELU},    {"GEGLU", GELU},
                    {"TANH", TANH},   {"SIGMOID", SIGMOID}};
    for (size_t i = 0; i < COUNT(variants); i++) {
        if (strcmp(ggml.op_desc(node), variants[i].name) == 0) return variants[i].variant;
    }
    return ABSENT;
}

bool map_supports(const gg_tensor *node) {
    const gg_tensor *b = node->src[1];
    return map_variant(node) != ABSENT && is_float(node) && is_float(node->src[0]) &&
           (!b || is_float(b)) && has_at_most(node, 2, 2);
}

/* A GLU with one source finds its gate in the first half of each row, or else in the second. */
static gg_tensor half_of_rows(const gg_tensor *node, bool is_gate) {
    bool is_swapped = node->op_params[1];
    gg_tensor half = *node->src[0];
    half.ne[0] = node->ne[0];
    if (is_gate == is_swapped) half.data += (size_t)half.ne[0] * half.nb[0];
    return half;
}

dispatch map_dispatch(const capabilities *can, const gg_tensor *node) {
    const gg_tensor *a = node->src[0], *b = node->src[1];
    gg_tensor halves[2];
    if (op_of(node) == OP_GLU && !b) {
        halves[0] = half_of_rows(node, true);
        halves[1] = half_of_rows(node, false);
        a = &halves[0];
        b = &halves[1];
    }
    dispatch self = start_dispatch(can, ggml.op_desc(node), SHADER_MAP, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = map_variant(node);
    constants[Y_TYPE] = type_of(node);
    constants[A_TYPE] = type_of(a);
    constants[B_TYPE] = type_of(b);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(node, a, b);
    arguments->first = float_parameter(node, 0);
    arguments->second = float_parameter(node, 1);
    arguments->count =
        spread(&self, node, goes_in_fours(node) && goes_in_fours(a) && goes_in_fours(b) ? 4 : 1);
    return self;
}

/* ---- Copies, and rows by ids ---- */

bool move_supports(const gg_tensor *node) {
    const gg_tensor *a = node->src[0];
    if (!has_at_most(node, op_of(node) == OP_SET_ROWS ? 3 : 2, 0)) return false;
    if (a->type == GG_I32 && node->type == GG_I32) return true;
    if (has_cache_blocks(node)) return is_float(a) && a->ne[0] % BLOCK_LENGTH == 0;
    return is_float(node) && (is_float(a) || has_cache_blocks(a));
}

/* Integers move as the bits of floats. */
static uint32_t moved_type(const gg_tensor *tensor) {
    return tensor->type == GG_I32 ? F32 : type_of(tensor);
}

dispatch move_dispatch(const capabilities *can, const gg_tensor *node) {
    const gg_tensor *a = node->src[0];
    uint32_t variant = op_of(node) == OP_GET_ROWS   ? GATHER
                       : op_of(node) == OP_SET_ROWS ? SCATTER
                       : have_same_shape(node, a)   ? COPY
                                                    : RESHAPING_COPY;
    const gg_tensor *ids = variant >= GATHER ? node->src[1] : NULL;
    const gg_tensor *covered = variant == SCATTER ? a : node;
    dispatch self = start_dispatch(can, ggml.op_desc(node), SHADER_MOVE, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = variant;
    constants[Y_TYPE] = moved_type(node);
    constants[A_TYPE] = moved_type(a);
    constants[IDS_TYPE] = type_of(ids);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(node, a, ids);
    copy_shape(arguments->shape, covered);
    if (!ids) copy_shape(arguments->other_shape, a);
    arguments->id_limit = (uint32_t)(variant == GATHER ? a : node)->ne[1];
    uint32_t width = is_quantized(node)                        ? BLOCK_LENGTH
                     : goes_in_fours(node) && goes_in_fours(a) ? 4
                                                               : 1;
    arguments->count = spread(&self, covered, width);
    return self;
}

/* ---- Experts ---- */

dispatch mix_dispatch(const capabilities *can, const fusion *fused) {
    const gg_tensor *y = fused->result, *experts = fused->input, *residual = fused->residual;
    dispatch self = start_dispatch(can, "mix of experts", SHADER_MIX, ELEMENT_THREADS);
    self.kernel.constants[OTHER_LENGTH] = (uint32_t)experts->ne[1];
    self.kernel.constants[B_TYPE] = type_of(residual);
    bool in_fours = goes_in_fours(y) && goes_in_fours(experts) && goes_in_fours(residual);
    self.arguments.mix = (MixArguments){.y = operand_of(y),
                                        .experts = operand_of(experts),
                                        .weights = operand_of(fused->scale),
                                        .residual = operand_of(residual),
                                        .columns = (uint32_t)y->ne[0],
                                        .count = spread(&self, y, in_fours ? 4 : 1)};
    return self;
}
