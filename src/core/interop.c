/* Sharing a Vulkan device, buffers and command buffers with an engine. */
#include "backends/vulkan/interop.h"
#include "core/recording.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { WRAP_ALIGNMENT = 16 };

/* A table, so that a build without Vulkan compiles the same checks and links none of these. */
typedef struct interop {
    const pm_backend *backend;
    void (*export_device)(pm_device *, pm_vulkan_device *);
    pm_status (*wrap_buffer)(pm_device *, uint64_t, uint64_t, uint64_t, pm_memory **, pm_error *);
    void (*export_buffer)(const pm_memory *, uint64_t *, uint64_t *, uint64_t *);
    void (*encode)(pm_device *, const pm_program *, void *);
} interop;

#ifdef PM_HAVE_VULKAN
static const interop vulkan = {&pm_vulkan_backend, pm_vk_export_device, pm_vk_wrap_buffer,
                               pm_vk_export_buffer, pm_vk_encode};
#else
static const interop vulkan = {0};
#endif

static pm_status check_vulkan(const pm_context *context, pm_error *error) {
    PM_REQUIRE(context, error);
    if (vulkan.backend && context->device->backend == vulkan.backend)
        return pm_context_check(context, error);
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "the context's device is %s, not a Vulkan device",
                   context->device->description.id);
}

pm_status pm_vulkan_get_device(const pm_context *context, pm_vulkan_device *device,
                               pm_error *error) {
    PM_TRY(check_vulkan(context, error));
    pm_vulkan_device handles = PM_INIT(pm_vulkan_device);
    vulkan.export_device(context->device, &handles);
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
    if (size == 0) return pm_buffer_create(context, 0, buffer, error);
    pm_memory *memory;
    PM_TRY(vulkan.wrap_buffer(context->device, vk_buffer, offset, size, &memory, error));
    uint64_t address;
    vulkan.export_buffer(memory, &vk_buffer, &offset, &address);
    return pm_buffer_adopt(context, memory, size, address, buffer, error);
}

pm_status pm_vulkan_get_buffer(const pm_buffer *buffer, uint64_t *vk_buffer, uint64_t *offset,
                               uint64_t *address, pm_error *error) {
    PM_REQUIRE(buffer, error);
    PM_TRY(check_vulkan(buffer->context, error));
    if (buffer->piece_count != 1)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "the buffer's %" PRIu64 " bytes lie in %zu allocations; only a buffer of 1 "
                       "to %" PRIu64 " bytes is one VkBuffer",
                       buffer->size, buffer->piece_count,
                       buffer->context->device->limits.allocation);
    uint64_t unwanted[3];
    vulkan.export_buffer(buffer->pieces[0], vk_buffer ? vk_buffer : &unwanted[0],
                         offset ? offset : &unwanted[1], address ? address : &unwanted[2]);
    return PM_OK;
}

pm_status pm_vulkan_encode(pm_recording *recording, void *command_buffer, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(check_vulkan(recording->context, error));
    PM_REQUIRE(command_buffer, error);
    PM_TRY(pm_recording_prepare(recording, error));
    if (recording->program)
        vulkan.encode(recording->context->device, recording->program, command_buffer);
    return PM_OK;
}

static pm_profile_entry profile_entry(pm_profile *profile, const char *name) {
    if (!profile || !name) return (pm_profile_entry){0};
    pm_plan_key key = {0};
    snprintf(key.format, sizeof key.format, "%s", name);
    return (pm_profile_entry){.row = pm_profile_row_for(profile, &key, 0, "(the engine's)"),
                              .products = 1};
}

pm_status pm_vulkan_record_dispatches(pm_recording *recording,
                                      const pm_vulkan_dispatches *dispatches, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(check_vulkan(recording->context, error));
    pm_vulkan_dispatches ours;
    PM_TRY(PM_READ_STRUCT(pm_vulkan_dispatches, &ours, dispatches, error));
    if (!ours.write) return PM_FAIL(error, PM_ERROR_ARGUMENT, "dispatches->write is NULL");
    if (!isfinite(ours.estimated_seconds) || ours.estimated_seconds < 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "estimated_seconds is %g; it must be finite and not negative",
                       ours.estimated_seconds);
    PM_TRY(pm_recording_settle(recording, error));
    pm_job_list *list = &recording->list;
    pm_job job = {.waits = true,
                  .call = ++list->call,
                  .estimated_seconds =
                      ours.estimated_seconds + recording->context->device->rates.pass_seconds,
                  .profile = profile_entry(list->profile, ours.name),
                  .engine = {ours.write, ours.user}};
    PM_TRY(pm_job_list_append(list, &job, error));
    pm_recording_discard_program(recording);
    return PM_OK;
}
