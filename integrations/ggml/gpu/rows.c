/* Ops with a team of threads for each row: norms, sums, softmax, sorting and routing. */
#include "dispatch.h"

/* Sorting takes the square of a row's length. This many experts are the most that llama.cpp has. */
enum { LONGEST_SORTED_ROW = 1024 };

bool rows_supports(const gg_tensor *node) {
    const gg_tensor *a = node->src[0], *mask = node->src[1];
    if (a->type != GG_F32 || a->ne[0] == 0) return false;
    if (op_of(node) == OP_ARGSORT)
        return has_at_most(node, 1, 1) && a->ne[0] <= LONGEST_SORTED_ROW && has_dense_rows(a);
    if (node->type != GG_F32) return false;
    /* ALiBi is a second parameter, and attention sinks are a third source. */
    if (op_of(node) == OP_SOFT_MAX) return has_at_most(node, 2, 1) && (!mask || is_float(mask));
    return has_at_most(node, 1, 1);
}

static dispatch sort_dispatch(const capabilities *can, const fusion *fused) {
    const gg_tensor *order = fused->main, *weights = fused->second_result ? fused->result : NULL;
    dispatch self = start_dispatch(can, weights ? "routing" : "ARGSORT", SHADER_SORT,
                                   smaller((uint64_t)order->ne[0], 256));
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = !weights       ? (uint32_t)order->op_params[0]
                         : fused->clamp ? ROUTE_AND_NORMALIZE
                                        : ROUTE;
    constants[LENGTH] = (uint32_t)order->ne[0];
    if (weights) constants[OTHER_LENGTH] = (uint32_t)(element_count(weights) / row_count(order));
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(order, fused->input, weights);
    arguments->count = (uint32_t)row_count(order);
    if (fused->clamp) {
        arguments->first = float_parameter(fused->clamp, 0);
        arguments->second = float_parameter(fused->clamp, 1);
    }
    set_grid(&self, arguments->count);
    return self;
}

/* A few rows are done soonest with a thread for every load. Many rows fill the device anyway, and
 * then small teams wait less for each other. The sizes are few, since each is a pipeline. */
static dispatch start_teams(const capabilities *can, const char *name, shader which, uint64_t rows,
                            uint64_t loads) {
    enum { MANY_ROWS = 256, LOADS_OF_A_BUSY_THREAD = 8, SMALL_TEAM = 256, LARGE_TEAM = 1024 };
    uint64_t wanted = rows < MANY_ROWS ? loads : divide_up(loads, LOADS_OF_A_BUSY_THREAD);
    dispatch self = start_dispatch(can, name, which, wanted > SMALL_TEAM ? LARGE_TEAM : SMALL_TEAM);
    uint32_t *constants = self.kernel.constants;
    if (wanted <= can->lanes) constants[TEAM] = can->lanes;
    set_grid(&self, divide_up(rows, constants[THREADS] / constants[TEAM]));
    return self;
}

dispatch rows_dispatch(const capabilities *can, const fusion *fused) {
    const gg_tensor *node = fused->main, *y = fused->result, *a = fused->input;
    op kind = op_of(node);
    if (kind == OP_ARGSORT) return sort_dispatch(can, fused);
    const gg_tensor *b = kind == OP_SOFT_MAX ? node->src[1] : fused->scale;
    uint32_t width =
        goes_in_fours(a) && goes_in_fours(b) && (kind == OP_SUM_ROWS || goes_in_fours(y)) ? 4 : 1;
    dispatch self =
        start_teams(can, ggml.op_desc(node), kind == OP_SOFT_MAX ? SHADER_SOFTMAX : SHADER_NORM,
                    (uint64_t)row_count(a), (uint64_t)a->ne[0] / width);
    uint32_t *constants = self.kernel.constants;
    constants[VARIANT] = kind == OP_SUM_ROWS ? SUM
                         : kind == OP_NORM   ? STANDARD_SCORE
                                             : ROOT_MEAN_SQUARE;
    constants[WIDTH] = width;
    constants[B_TYPE] = type_of(b);
    Arguments *arguments = &self.arguments.common;
    *arguments = arguments_of(y, a, b);
    copy_shape(arguments->shape, a);
    arguments->count = (uint32_t)row_count(a);
    arguments->first = float_parameter(node, 0);
    return self;
}
