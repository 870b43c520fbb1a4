/* The ops in the two tables of shaders/interface.h, where each thread computes its own elements. */
#include "ops.h"

typedef struct listed_op {
    const char *name;
    uint32_t variant;
    int sources, parameters;
} listed_op;

#define AS_ROW(variant, name, sources, parameters) {#name, variant, sources, parameters},
static const listed_op elementwise_ops[] = {ELEMENTWISE_OPS(AS_ROW){0}};
static const listed_op plain_ops[] = {PLAIN_OPS(AS_ROW){0}};

static const listed_op *find_op(const listed_op *table, const ggml_tensor *node) {
    const char *name = ggml.op_desc(node);
    while (table->name && strcmp(table->name, name) != 0) table++;
    return table->name ? table : NULL;
}

static bool has_only_floats(const ggml_tensor *node) {
    return is_float(node) && (!node->src[0] || is_float(node->src[0])) &&
           (!node->src[1] || is_float(node->src[1]));
}

/* ---- Functions of the elements at the same place ---- */

uint32_t elementwise_variant(const ggml_tensor *node) {
    const listed_op *row = find_op(elementwise_ops, node);
    return row ? row->variant : ABSENT;
}

static bool elementwise_supports(const ggml_tensor *node) {
    const listed_op *row = find_op(elementwise_ops, node);
    return has_at_most(node, row->sources, row->parameters) &&
           (has_only_floats(node) || (row->variant == REPEAT && node->type == GGML_TYPE_I32));
}

/* A GLU with one source finds its gate in the first half of each row, or else in the second. */
static ggml_tensor half_of_rows(const ggml_tensor *node, bool is_gate) {
    bool is_swapped = node->op_params[1];
    ggml_tensor half = *node->src[0];
    half.ne[0] = node->ne[0];
    if (is_gate == is_swapped) half.data += (size_t)half.ne[0] * half.nb[0];
    return half;
}

static dispatch elementwise_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *y = fused->result, *a = node->src[0];
    const ggml_tensor *b = fused->scale ? fused->scale : node->src[1];
    uint32_t variant = elementwise_variant(node);
    ggml_tensor halves[2];
    if (op_of(node) == OP_GLU && !b) {
        halves[0] = half_of_rows(node, true);
        halves[1] = half_of_rows(node, false);
        a = &halves[0];
        b = &halves[1];
    }
    if (variant == REPEAT) b = a;
    if (variant == REPEAT || variant == FILL) a = NULL;
    dispatch self = start_dispatch(caps, ggml.op_desc(node), SHADER_ELEMENTWISE, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = variant;
    constants[FLAGS] = fused->scale ? HAS_GATE : 0;
    constants[Y_TYPE] = moved_type_of(y);
    constants[A_TYPE] = type_of(a);
    constants[B_TYPE] = moved_type_of(b);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(y, a, b);
    /* A UNARY's parameters start with its function, and a GLU's also with the order of its halves.
     */
    int first = op_of(node) == OP_GLU ? 2 : op_of(node) == OP_UNARY;
    memcpy(arguments->params, node->op_params + first, sizeof arguments->params);
    arguments->count =
        cover_elements(&self, y, fits_vec4(y) && fits_vec4(a) && fits_vec4(b) ? 4 : 1);
    return self;
}

const op_family elementwise_family = {elementwise_supports, elementwise_dispatch};

/* ---- Plain ops, which read their sources anywhere ---- */

static bool is_bilinear(const ggml_tensor *node) {
    const ggml_tensor *a = node->src[0];
    int32_t mode = node->op_params[0];
    return (mode == BILINEAR || mode == (BILINEAR | ALIGN_CORNERS) ||
            mode == (BILINEAR | ANTIALIAS)) &&
           a->ne[2] == node->ne[2] && a->ne[3] == node->ne[3];
}

static bool plain_supports(const ggml_tensor *node) {
    const listed_op *row = find_op(plain_ops, node);
    return row && has_at_most(node, row->sources, row->parameters) && has_only_floats(node) &&
           is_contiguous(node) && (row->variant != UPSCALE || is_bilinear(node));
}

static dispatch plain_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *node = fused->main, *a = node->src[0], *b = node->src[1];
    dispatch self = start_dispatch(caps, ggml.op_desc(node), SHADER_PLAIN, ELEMENT_THREADS);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = find_op(plain_ops, node)->variant;
    constants[Y_TYPE] = type_of(node);
    constants[A_TYPE] = type_of(a);
    constants[B_TYPE] = type_of(b);
    PlainArguments *arguments = &self.arguments.plain;
    *arguments =
        (PlainArguments){.y = address_of(node),
                         .a = operand_of(a),
                         .b = operand_of(b),
                         .b_shape = {b ? (uint32_t)b->ne[0] : 1, b ? (uint32_t)b->ne[1] : 1}};
    copy_shape(arguments->shape, node);
    copy_shape(arguments->a_shape, a);
    memcpy(arguments->params, node->op_params, sizeof arguments->params);
    cover_elements(&self, node, 1);
    return self;
}

const op_family plain_family = {plain_supports, plain_dispatch};
