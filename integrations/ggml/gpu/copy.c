/* Copies, rows by ids, and CONCAT. */
#include "ops.h"

static bool is_conversion_of_integers(const ggml_tensor *node) {
    int from = node->src[0]->type, to = node->type;
    return op_of(node) == OP_CPY && ((from == GGML_TYPE_F32 && to == GGML_TYPE_I32) ||
                                     (from == GGML_TYPE_I32 && to == GGML_TYPE_F32));
}

static bool copy_supports(const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0];
    if (!has_at_most(node, op_of(node) == OP_SET_ROWS ? 3 : 2, 0)) return false;
    if (a->type == GGML_TYPE_I32 && node->type == GGML_TYPE_I32) return true;
    if (is_conversion_of_integers(node)) return true;
    if (has_cache_blocks(node)) return is_float(a) && a->ne[0] % BLOCK_SIZE == 0;
    return is_float(node) && (is_float(a) || has_cache_blocks(a));
}

static dispatch copy_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *a = node->src[0];
    uint32_t variant = op_of(node) == OP_GET_ROWS   ? GET_ROWS
                       : op_of(node) == OP_SET_ROWS ? SET_ROWS
                       : same_shape(node, a)        ? COPY
                                                    : RESHAPING_COPY;
    const ggml_tensor *ids = variant >= GET_ROWS ? node->src[1] : NULL;
    const ggml_tensor *covered = variant == SET_ROWS ? a : node;
    dispatch self = start_dispatch(caps, ggml.op_desc(node), SHADER_COPY, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = variant;
    constants[Y_TYPE] = node->type == a->type ? moved_type_of(node) : type_of(node);
    constants[A_TYPE] = node->type == a->type ? moved_type_of(a) : type_of(a);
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

const op_family copy_family = {copy_supports, copy_dispatch};

static bool concat_supports(const ggml_tensor *node) {
    return has_at_most(node, 2, 1) && (is_float(node) || node->type == GGML_TYPE_I32);
}

/* Recurrent layers append a prompt's transposed projections to their saved columns. */
static bool is_worth_transposing(const ggml_tensor *b) {
    enum { MIN_SIDE = 8 };
    return b->nb[1] < b->nb[0] && b->ne[0] >= MIN_SIDE && b->ne[1] >= MIN_SIDE;
}

static dispatch concat_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *a = node->src[0], *b = node->src[1];
    dispatch self = start_dispatch(caps, "CONCAT", SHADER_CONCAT, ELEMENT_THREADS);
    self.kernel.constants[Y_TYPE] = moved_type_of(node);
    ConcatArguments *arguments = &self.arguments.concat;
    *arguments = (ConcatArguments){.y = operand_of(node), .a = operand_of(a), .b = operand_of(b)};
    copy_shape(arguments->shape, node);
    int axis = node->op_params[0];
    arguments->b_origin[axis] = (uint32_t)a->ne[axis];
    if (is_worth_transposing(b)) {
        self.kernel.constants[FLAGS] = TRANSPOSES;
        arguments->count = (uint32_t)(divide_up((uint64_t)node->ne[0], TRANSPOSED_TILE) *
                                      divide_up((uint64_t)node->ne[1], TRANSPOSED_TILE) *
                                      (uint64_t)(node->ne[2] * node->ne[3]));
        set_grid(&self, arguments->count);
    } else {
        arguments->count =
            cover_elements(&self, node, fits_vec4(node) && fits_vec4(a) && fits_vec4(b) ? 4 : 1);
    }
    return self;
}

const op_family concat_family = {concat_supports, concat_dispatch};
