#include "dispatch.h"

bool is_addressable(const ggml_tensor *tensor) {
    for (int axis = 0; tensor && axis < GGML_MAX_DIMS; axis++) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] > UINT32_MAX) return false;
    }
    return !tensor || nelements(tensor) <= INT32_MAX;
}

bool has_cache_blocks(const ggml_tensor *tensor) {
    int type = tensor->type;
    return (type == GGML_TYPE_Q4_0 || type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_0 ||
            type == GGML_TYPE_Q5_1 || type == GGML_TYPE_Q8_0 || type == GGML_TYPE_IQ4_NL) &&
           has_contiguous_rows(tensor);
}

/* A tensor that owns its memory starts at a multiple of PM_WEIGHT_ALIGNMENT. */
bool is_aligned(const ggml_tensor *tensor, size_t bytes) {
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] % bytes != 0) return false;
    }
    return has_contiguous_rows(tensor) &&
           (tensor->data ? (uintptr_t)tensor->data : tensor->view_offs) % bytes == 0;
}

bool fits_vec4(const ggml_tensor *tensor) {
    return !tensor || is_quantized(tensor) ||
           (tensor->ne[0] % 4 == 0 && is_aligned(tensor, 4 * ggml.type_size(tensor->type)));
}

Operand operand_of(const ggml_tensor *tensor) {
    Operand operand = {.address = address_of(tensor)};
    for (int axis = 0; tensor && axis < GGML_MAX_DIMS; axis++)
        operand.stride[axis] = tensor->ne[axis] > 1 ? (uint32_t)tensor->nb[axis] : 0;
    return operand;
}

void copy_strides(uint32_t strides[3], const ggml_tensor *tensor) {
    memcpy(strides, operand_of(tensor).stride + 1, 3 * sizeof *strides);
}

void copy_shape(uint32_t shape[GGML_MAX_DIMS], const ggml_tensor *tensor) {
    for (int axis = 0; axis < GGML_MAX_DIMS; axis++)
        shape[axis] = tensor ? (uint32_t)tensor->ne[axis] : 1;
}

Arguments arguments_of(const ggml_tensor *y, const ggml_tensor *a, const ggml_tensor *b) {
    Arguments arguments = {.y = operand_of(y), .a = operand_of(a), .b = operand_of(b)};
    copy_shape(arguments.shape, y);
    copy_shape(arguments.b_shape, b);
    return arguments;
}

dispatch start_dispatch(const capabilities *caps, const char *name, shader which,
                        uint64_t threads) {
    /* Vulkan lets a device limit a workgroup's subgroups, but none allows fewer than this. */
    enum { MAX_SUBGROUPS = 32 };
    uint64_t subgroups = min_u64(divide_up(threads, caps->subgroup_size),
                                 min_u64(caps->max_threads / caps->subgroup_size, MAX_SUBGROUPS));
    uint32_t size = (uint32_t)max_u64(subgroups, 1) * caps->subgroup_size;
    return (dispatch){.name = name,
                      .kernel = {which,
                                 {[THREADS] = size,
                                  [SUBGROUP_SIZE] = caps->subgroup_size,
                                  [THREADS_PER_ROW] = size,
                                  [VEC_SIZE] = 1,
                                  [B_TYPE] = ABSENT,
                                  [IDS_TYPE] = ABSENT,
                                  [ROW_LENGTH] = 1,
                                  [SECOND_LENGTH] = 1}}};
}

void set_grid(dispatch *self, uint64_t workgroups) {
    self->grid[1] = (uint32_t)divide_up(workgroups, MAX_GRID);
    self->grid[0] = (uint32_t)divide_up(workgroups, self->grid[1]);
    self->grid[2] = 1;
}

uint32_t cover_elements(dispatch *self, const ggml_tensor *covered, uint32_t vec_size) {
    uint64_t count = (uint64_t)nelements(covered) / vec_size;
    self->kernel.constants[VEC_SIZE] = vec_size;
    set_grid(self, divide_up(count, self->kernel.constants[THREADS]));
    return (uint32_t)count;
}

static void write_launch(void *user, void *commands) {
    const launch *self = user;
    const vulkan_functions *vk = &self->gpu->vk;
    vk->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, self->pipeline);
    vk->CmdPushConstants(commands, self->gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                         sizeof self->arguments, &self->arguments);
    vk->CmdDispatch(commands, self->grid[0], self->grid[1], self->grid[2]);
}

pm_status launch_prepare(launch *self, gpu *own, const dispatch *step, pm_vulkan_dispatches *call,
                         pm_error *error) {
    *self = (launch){.gpu = own, .arguments = step->arguments};
    memcpy(self->grid, step->grid, sizeof self->grid);
    *call =
        (pm_vulkan_dispatches){.struct_size = sizeof *call, .write = write_launch, .user = self};
    return pipeline_for(own, &step->kernel, &self->pipeline, error);
}
