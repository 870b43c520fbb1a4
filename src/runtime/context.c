#include "runtime/context.h"

#include <inttypes.h>

pm_status pm_context_limits(const pm_context *context, pm_device_limits *limits, pm_error *error) {
    PM_REQUIRE(context, error);
    const pm_limits *own = &context->device->limits;
    pm_device_limits ours = {.allocation = own->allocation,
                             .shared = own->shared,
                             .workgroups = own->workgroups,
                             .threads = own->threads};
    return PM_WRITE_STRUCT(pm_device_limits, limits, &ours, error);
}

void pm_context_release(pm_context *context) { pm_release(context); }

pm_status pm_context_check(const pm_context *context, pm_error *error) {
    if (!atomic_load(&context->lost)) return PM_OK;
    return PM_FAIL(error, PM_ERROR_DEVICE_LOST,
                   "%s was lost earlier: release the context and open a new one",
                   context->device->description.id);
}

pm_status pm_context_note(pm_context *context, pm_status status) {
    if (status == PM_ERROR_DEVICE_LOST) atomic_store(&context->lost, true);
    return status;
}

pm_status pm_context_check_room(const pm_context *context, uint64_t size, pm_error *error) {
    const pm_description *description = &context->device->description;
    if (size <= context->device->limits.allocation || size <= description->memory_bytes)
        return PM_OK;
    return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY,
                   "%" PRIu64 " bytes are needed, and %s has %" PRIu64 " in all", size,
                   description->id, description->memory_bytes);
}

pm_status pm_memory_allocate(pm_context *context, uint64_t size, pm_memory **memory,
                             pm_error *error) {
    PM_TRY(pm_context_check(context, error));
    pm_device *device = context->device;
    pm_memory *allocated;
    PM_TRY(pm_context_note(context, device->backend->allocate(device, size, &allocated, error)));
    *memory = allocated;
    return PM_OK;
}

void pm_memory_free(pm_context *context, pm_memory *memory) {
    if (memory) context->device->backend->free(context->device, memory);
}

pm_status pm_memory_write(pm_context *context, pm_memory *memory, uint64_t offset, const void *data,
                          uint64_t size, pm_error *error) {
    PM_TRY(pm_context_check(context, error));
    pm_device *device = context->device;
    return pm_context_note(context,
                           device->backend->write(device, memory, offset, data, size, error));
}

pm_status pm_memory_read(pm_context *context, const pm_memory *memory, uint64_t offset, void *data,
                         uint64_t size, pm_error *error) {
    PM_TRY(pm_context_check(context, error));
    pm_device *device = context->device;
    return pm_context_note(context,
                           device->backend->read(device, memory, offset, data, size, error));
}
