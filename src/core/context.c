#include "core/context.h"

#include "backends/table.h"
#include "core/devices.h"
#include "core/settings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void destroy_context(void *object) {
    pm_context *context = object;
    pm_profile_close(context->profile, context->device->description.name);
    pm_planner_close(&context->planner);
    context->device->backend->close(context->device);
    free(context);
}

static void start_planner(pm_context *context, const pm_context_options *options) {
    const pm_description *description = &context->device->description;
    atomic_init(&context->lost, false);
    pm_log(&context->settings.log, PM_LOG_INFO, "opened %s (%s), with %zu host threads",
           description->id, description->name, context->settings.threads);
    pm_planner_open(context, options->cache, !(options->flags & PM_CONTEXT_UNTUNED));
}

/* A device that was asked for by name is kept, so that its faults can be looked into. */
static pm_status vet_device(pm_context *context, const pm_context_options *options,
                            pm_error *error) {
    pm_error fault;
    pm_device *gpu = context->device;
    if (!gpu->backend->is_unproven || pm_vet_routes(context, &fault) == PM_OK) return PM_OK;
    bool is_kept = strcmp(options->device, "auto") != 0;
    pm_device_tell_fault(&context->settings, &gpu->description,
                         is_kept ? "some routes run only if forced" : PM_CPU_TAKES_OVER, &fault);
    if (is_kept) return pm_context_check(context, error);
    PM_TRY(pm_cpu_backend.open(&context->settings, 0, &context->device, error));
    pm_planner_close(&context->planner);
    gpu->backend->close(gpu);
    memset(&context->planner, 0, sizeof context->planner);
    start_planner(context, options);
    return PM_OK;
}

pm_status pm_context_open(const pm_context_options *options, pm_context **context,
                          pm_error *error) {
    PM_REQUIRE(context, error);
    *context = NULL;
    pm_context *opened = calloc(1, sizeof *opened);
    if (!opened) return PM_NO_MEMORY(error, "a context");
    pm_context_options ours;
    pm_status status = pm_settings_read(options, &ours, &opened->settings, error);
    if (status == PM_OK) pm_settings_fit_threads(&opened->settings);
    if (status == PM_OK) status = pm_device_open(&ours, &opened->settings, &opened->device, error);
    if (status != PM_OK) {
        free(opened);
        return status;
    }
    pm_handle_init(&opened->handle, destroy_context);
    start_planner(opened, &ours);
    status = vet_device(opened, &ours, error);
    if (status != PM_OK) {
        pm_release(opened);
        return status;
    }
    if (pm_environment_flag("PACKMUL_PROFILE")) opened->profile = pm_profile_open();
    *context = opened;
    return PM_OK;
}

pm_status pm_context_device(const pm_context *context, pm_device_info *info, pm_error *error) {
    PM_REQUIRE(context, error);
    return pm_device_report(&context->device->description, info, error);
}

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
