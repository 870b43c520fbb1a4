/* Tiny kernels that show, when a device opens, what its driver does not say. */
#include "backends/vulkan/device.h"

#include "core/clock.h"

#include <stdio.h>

pm_status pm_vk_run_workgroup(pm_vk_device *device, pm_vk_stage *stage, const pm_vk_kernel *kernel,
                              const pm_vk_arguments *arguments, pm_error *error) {
    VkPipeline pipeline;
    PM_TRY(pm_vk_pipeline_for(device, kernel, "the probe", &pipeline, error));
    PM_TRY(pm_vk_begin(device, stage->commands, error));
    pm_vk_full_barrier(device, stage->commands);
    pm_vk_encode_dispatch(device, stage->commands, pipeline, arguments, (uint32_t[]){1, 1, 1});
    pm_vk_full_barrier(device, stage->commands);
    PM_VK_TRY(device->vk.EndCommandBuffer(stage->commands), "record the probe");
    PM_TRY(pm_vk_submit(device, &stage->commands, 1, stage->fence, error));
    return pm_vk_wait(device, stage->fence, pm_now(), error);
}

/* This rounds a subnormal f16 to multiples of the smallest one. It comes back unchanged unless the
 * kernels' conversion to f32 flushes it. */
pm_status pm_vk_probe_subnormals(pm_vk_device *device, pm_error *error) {
    const float step = 0x1p-24F;
    pm_vk_stage *stage = &device->stages[0];
    struct sample {
        float y;
        uint16_t x;
    } *sample = stage->mapped;
    *sample = (struct sample){.x = 3};
    pm_vk_kernel kernel = {
        .shader = PM_VK_ROUND,
        .constants = {[THREADS] = 1, [X_TYPE] = TYPE_F16, [ROUNDING] = PM_INPUT_INT8_STATIC}};
    pm_vk_arguments arguments = {.x = stage->memory.base.address + offsetof(struct sample, x),
                                 .y = stage->memory.base.address,
                                 .k = 1,
                                 .rounding_qparams = pm_vk_rounding_qparams(step, 0)};
    PM_TRY(pm_vk_run_workgroup(device, stage, &kernel, &arguments, error));
    if (sample->y == 3 * step) return PM_OK;
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                   "cannot use %s: its driver flushes subnormal f16 to zero, which would lose the "
                   "scales of quantized weights",
                   device->physical.description.name);
}

static pm_status run_probe(pm_vk_device *device, pm_vk_stage *stage, pm_error *error) {
    pm_vk_fragment_shape shape = device->physical.fragment;
    uint32_t lanes = device->physical.description.subgroup_size;
    pm_vk_kernel kernel = {.shader = PM_VK_PROBE,
                           .constants = {[THREADS] = lanes,
                                         [FRAGMENT_ROWS] = shape.rows,
                                         [FRAGMENT_TOKENS] = shape.tokens,
                                         [FRAGMENT_DEPTH] = shape.depth}};
    return pm_vk_run_workgroup(device, stage, &kernel,
                               &(pm_vk_arguments){.y = stage->memory.base.address}, error);
}

static void log_order(const pm_vk_device *device, const char *name,
                      const pm_vk_operand_order *order) {
    char places[4 * MOST_ELEMENTS + 1] = "";
    for (size_t e = 0; e < (size_t)order->lines * device->order.columns; e++)
        snprintf(places + 3 * e, sizeof places - 3 * e, " %2u", order->places[e]);
    pm_log(&device->base.settings->log, PM_LOG_DEBUG,
           "a lane holds %u x %u of a fragment of %s, with periods %u and %u, in the order%s",
           order->lines, device->order.columns, name, order->line_period, order->column_period,
           places);
}

pm_status pm_vk_probe(pm_vk_device *device, pm_error *error) {
    pm_vk_stage *stage = &device->stages[0];
    pm_vk_physical *physical = &device->physical;
    pm_status status = run_probe(device, stage, error);
    if (status != PM_OK && status != PM_ERROR_DRIVER) return status;
    const char *problem =
        status == PM_ERROR_DRIVER
            ? "matrix is off: the driver cannot compile a matrix product"
            : pm_vk_fragment_order_read(physical->fragment, physical->description.subgroup_size,
                                        stage->mapped, &device->order);
    if (problem) {
        pm_vk_physical_drop(physical, PM_FEATURE_MATRIX, problem);
        return PM_OK;
    }
    log_order(device, "weights", &device->order.weights);
    log_order(device, "tokens", &device->order.tokens);
    if (device->order.unfused_f16)
        pm_log(&device->base.settings->log, PM_LOG_DEBUG,
               "the driver's multiply-add of f16 rounds twice, so weights are decoded in f32");
    return PM_OK;
}
