#include "dispatch.h"

bool is_addressable(const gg_tensor *tensor) {
    for (int axis = 0; tensor && axis < GG_AXES; axis++) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] > UINT32_MAX) return false;
    }
    return !tensor || element_count(tensor) <= INT32_MAX;
}

bool has_cache_blocks(const gg_tensor *tensor) {
    int type = tensor->type;
    return (type == GG_Q4_0 || type == GG_Q4_1 || type == GG_Q5_0 || type == GG_Q5_1 ||
            type == GG_Q8_0 || type == GG_IQ4_NL) &&
           has_dense_rows(tensor);
}

/* A tensor that owns its memory starts at a multiple of PM_WEIGHT_ALIGNMENT. */
bool is_aligned(const gg_tensor *tensor, size_t bytes) {
    for (int axis = 1; axis < GG_AXES; axis++) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] % bytes != 0) return false;
    }
    return has_dense_rows(tensor) &&
           (tensor->data ? (uintptr_t)tensor->data : tensor->view_offs) % bytes == 0;
}

bool goes_in_fours(const gg_tensor *tensor) {
    return !tensor || is_quantized(tensor) ||
           (tensor->ne[0] % 4 == 0 && is_aligned(tensor, 4 * ggml.type_size(tensor->type)));
}

Operand operand_of(const gg_tensor *tensor) {
    Operand operand = {.address = address_of(tensor)};
    for (int axis = 0; tensor && axis < GG_AXES; axis++)
        operand.stride[axis] = tensor->ne[axis] > 1 ? (uint32_t)tensor->nb[axis] : 0;
    return operand;
}

void copy_shape(uint32_t shape[GG_AXES], const gg_tensor *tensor) {
    for (int axis = 0; axis < GG_AXES; axis++)
        shape[axis] = tensor ? (uint32_t)tensor->ne[axis] : 1;
}

Arguments arguments_of(const gg_tensor *y, const gg_tensor *a, const gg_tensor *b) {
    Arguments arguments = {.y = operand_of(y), .a = operand_of(a), .b = operand_of(b)};
    copy_shape(arguments.shape, y);
    copy_shape(arguments.other_shape, b);
    return arguments;
}

dispatch start_dispatch(const capabilities *can, const char *name, shader which, uint64_t threads) {
    /* Vulkan lets a device limit a workgroup's subgroups, but none allows fewer than this. */
    enum { MOST_SUBGROUPS = 32 };
    uint64_t subgroups = smaller(divide_up(threads, can->lanes),
                                 smaller(can->most_threads / can->lanes, MOST_SUBGROUPS));
    uint32_t size = (uint32_t)larger(subgroups, 1) * can->lanes;
    return (dispatch){.name = name,
                      .kernel = {which,
                                 {[THREADS] = size,
                                  [LANES] = can->lanes,
                                  [TEAM] = size,
                                  [WIDTH] = 1,
                                  [B_TYPE] = ABSENT,
                                  [IDS_TYPE] = ABSENT,
                                  [LENGTH] = 1,
                                  [OTHER_LENGTH] = 1}}};
}

void set_grid(dispatch *self, uint64_t workgroups) {
    self->grid[1] = (uint32_t)divide_up(workgroups, LONGEST_GRID);
    self->grid[0] = (uint32_t)divide_up(workgroups, self->grid[1]);
    self->grid[2] = 1;
}
