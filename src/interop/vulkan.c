/* The public functions that share a Vulkan device, buffers and command buffers with an engine. They
 * reach the back end through its hooks alone, so a build without Vulkan has them too. */
#include "backends/table.h"
#include "interop/packing.h"
#include "runtime/recording.h"
#include "runtime/weight.h"

#include <inttypes.h>
#include <math.h>

enum { WRAP_ALIGNMENT = 16 };

static pm_status check_vulkan(const pm_context *context, pm_error *error) {
    PM_REQUIRE(context, error);
    if (context->device->backend == &pm_vulkan_backend) return pm_context_check(context, error);
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "the context's device is %s, not a Vulkan device",
                   context->device->description.id);
}

pm_status pm_vulkan_get_device(const pm_context *context, pm_vulkan_device *device,
                               pm_error *error) {
    PM_TRY(check_vulkan(context, error));
    pm_vulkan_device handles = PM_INIT(pm_vulkan_device);
    pm_vulkan_backend.export_device(context->device, &handles);
    return PM_WRITE_STRUCT(pm_vulkan_device, device, &handles, error);
}

pm_status pm_vulkan_wrap_buffer(pm_context *context, uint64_t vk_buffer, uint64_t offset,
                                uint64_t size, pm_buffer **buffer, pm_error *error) {
    PM_REQUIRE(buffer, error);
    *buffer = NULL;
    PM_TRY(check_vulkan(context, error));
    PM_REQUIRE(vk_buffer, error);
    if (offset % WRAP_ALIGNMENT != 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "offset is %" PRIu64 "; it must be a multiple of %d", offset,
                       WRAP_ALIGNMENT);
    if (offset > INT64_MAX || size > INT64_MAX - offset)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "size is %" PRIu64 "; it must be the number of bytes, not VK_WHOLE_SIZE",
                       size);
    pm_native_memory native = {.handle = vk_buffer, .offset = offset};
    return pm_buffer_import(context, native, size, buffer, error);
}

pm_status pm_vulkan_get_buffer(const pm_buffer *buffer, uint64_t *vk_buffer, uint64_t *offset,
                               uint64_t *address, pm_error *error) {
    PM_REQUIRE(buffer, error);
    PM_TRY(check_vulkan(buffer->context, error));
    PM_TRY(pm_buffer_check_one_piece(buffer, "is one VkBuffer", error));
    pm_native_memory native = pm_vulkan_backend.export_memory(buffer->pieces[0]);
    if (vk_buffer) *vk_buffer = native.handle;
    if (offset) *offset = native.offset;
    if (address) *address = native.address;
    return PM_OK;
}

pm_status pm_vulkan_encode(pm_recording *recording, void *command_buffer, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(check_vulkan(recording->operations.context, error));
    PM_REQUIRE(command_buffer, error);
    PM_TRY(pm_recording_prepare(recording, error));
    if (!recording->prepared) return PM_OK;
    pm_device *device = recording->operations.context->device;
    pm_vulkan_backend.barrier(device, command_buffer);
    PM_TRY(
        pm_operations_enqueue(&recording->operations, recording->bindings, command_buffer, error));
    pm_vulkan_backend.barrier(device, command_buffer);
    return PM_OK;
}

pm_status pm_vulkan_encode_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                 uint64_t source, void *command_buffer, pm_error *error) {
    PM_TRY(pm_weight_check_rows(weight, first_row, row_count, error));
    PM_TRY(check_vulkan(weight->context, error));
    if (row_count > 0) PM_REQUIRE(command_buffer, error);
    if (source % 4 != 0 || (row_count > 0 && !source))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "source is %#" PRIx64 "; it must be a device address, a multiple of 4",
                       source);
    return pm_weight_enqueue_write(weight, first_row, row_count, source, command_buffer, error);
}

pm_status pm_vulkan_create_shader(const pm_context *context, const uint32_t *code, size_t size,
                                  uint64_t *vk_shader_module, pm_error *error) {
    PM_TRY(check_vulkan(context, error));
    PM_REQUIRE(code, error);
    PM_REQUIRE(vk_shader_module, error);
    return pm_vulkan_backend.create_shader(context->device, code, size, vk_shader_module, error);
}

pm_status pm_vulkan_record_dispatches(pm_recording *recording,
                                      const pm_vulkan_dispatches *dispatches, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(check_vulkan(recording->operations.context, error));
    pm_vulkan_dispatches ours;
    PM_TRY(PM_READ_STRUCT(pm_vulkan_dispatches, &ours, dispatches, error));
    if (!ours.write) return PM_FAIL(error, PM_ERROR_ARGUMENT, "dispatches->write is NULL");
    if (!isfinite(ours.estimated_seconds) || ours.estimated_seconds < 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "estimated_seconds is %g; it must be finite and not negative",
                       ours.estimated_seconds);
    PM_TRY(pm_flags_check(ours.flags, PM_DISPATCHES_INDEPENDENT, "pm_dispatches_flag", error));
    return pm_record_engine_work(recording, ours.write, ours.user, ours.name,
                                 ours.estimated_seconds, ours.flags & PM_DISPATCHES_INDEPENDENT,
                                 error);
}
