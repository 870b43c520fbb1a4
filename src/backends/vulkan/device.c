/* Listing, opening and closing devices. */
#include "backends/vulkan/device.h"
#include "backends/vulkan/layout.h"

#include "backends/table.h"
#include "core/handle.h"

#include <stdio.h>
#include <stdlib.h>

static pm_status examine_numbered(const pm_vk_api *api, const VkPhysicalDevice *handles,
                                  uint32_t index, const pm_settings *settings,
                                  pm_vk_physical *physical, pm_error *error) {
    PM_TRY(pm_vk_physical_examine(api, handles[index], settings, physical, error));
    snprintf(physical->description.id, sizeof physical->description.id, "vulkan:%u", index);
    return PM_OK;
}

static pm_status describe_all(const pm_vk_api *api, const VkPhysicalDevice *handles, uint32_t count,
                              const pm_settings *settings, pm_description **devices,
                              pm_error *error) {
    *devices = calloc(count, sizeof **devices);
    if (!*devices) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "list the devices", error);
    for (uint32_t i = 0; i < count; i++) {
        pm_vk_physical physical;
        PM_TRY(examine_numbered(api, handles, i, settings, &physical, error));
        (*devices)[i] = physical.description;
    }
    return PM_OK;
}

static pm_status list_devices(const pm_settings *settings, pm_description **devices, size_t *count,
                              pm_error *error) {
    pm_vk_api api;
    PM_TRY(pm_vk_api_open(&api, &settings->log, error));
    VkPhysicalDevice *handles = NULL;
    uint32_t found = 0;
    *devices = NULL;
    pm_status status = pm_vk_physical_list(&api, &handles, &found, error);
    if (status == PM_OK) status = describe_all(&api, handles, found, settings, devices, error);
    if (status != PM_OK) {
        free(*devices);
        *devices = NULL;
    }
    *count = status == PM_OK ? found : 0;
    free(handles);
    pm_vk_api_close(&api);
    return status;
}

static pm_status require_usable(const pm_description *description, pm_error *error) {
    if (description->usable) return PM_OK;
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "cannot use %s: %s", description->name,
                   description->note);
}

static pm_status create_own(pm_vk_device *device, size_t index, pm_error *error) {
    const pm_settings *settings = device->base.settings;
    PM_TRY(pm_vk_api_open(&device->vk, &settings->log, error));
    VkPhysicalDevice *handles;
    uint32_t count;
    PM_TRY(pm_vk_physical_list(&device->vk, &handles, &count, error));
    pm_status status = index < count ? examine_numbered(&device->vk, handles, (uint32_t)index,
                                                        settings, &device->physical, error)
                                     : PM_FAIL(error, PM_ERROR_NO_DEVICE,
                                               "there is no vulkan:%zu, only %u", index, count);
    free(handles);
    PM_TRY(status);
    PM_TRY(require_usable(&device->physical.description, error));
    PM_TRY(pm_vk_physical_create_device(&device->vk, &device->physical, &device->handle, error));
    PM_TRY(pm_vk_api_load_device(&device->vk, device->handle, error));
    device->vk.GetDeviceQueue(device->handle, device->physical.queue_family, 0, &device->queue);
    return PM_OK;
}

static pm_status adopt_engines(pm_vk_device *device, const pm_vulkan_device *engine,
                               pm_error *error) {
    uint64_t enabled = 0;
    PM_TRY(pm_features_parse(engine->features, &enabled, error));
    PM_TRY(pm_vk_api_adopt(&device->vk, engine, error));
    pm_vk_physical *physical = &device->physical;
    PM_TRY(pm_vk_physical_examine(&device->vk, engine->physical_device, device->base.settings,
                                  physical, error));
    PM_TRY(require_usable(&physical->description, error));
    if (physical->needs_wide_addresses && !(enabled & (PM_FEATURE_SUBGROUP | PM_FEATURE_MATRIX)))
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "cannot use %s without shaderInt64: turn on the feature \"subgroup\"",
                       physical->description.name);
    snprintf(physical->description.id, sizeof physical->description.id, "vulkan");
    pm_vk_physical_drop(physical, ~enabled, NULL);
    if (!pm_vk_physical_use_family(&device->vk, physical, engine->queue_family))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "pm_vulkan_device.queue_family is %u, which is no family that computes; %u "
                       "is one",
                       engine->queue_family, physical->queue_family);
    physical->has_statistics = false;
    device->engine = *engine;
    device->engine.features = NULL;
    device->handle = engine->device;
    PM_TRY(pm_vk_api_load_device(&device->vk, device->handle, error));
    device->queue = engine->queue;
    return PM_OK;
}

static pm_status start(pm_vk_device *device, pm_error *error) {
    pm_device *base = &device->base;
    base->limits = device->physical.limits;
    PM_TRY(pm_vk_transfers_open(device, error));
    PM_TRY(pm_vk_pipelines_open(device, error));
    if (!device->physical.float_modes.keeps_subnormals)
        PM_TRY(pm_vk_probe_subnormals(device, error));
    if (pm_vk_has(device, PM_FEATURE_MATRIX)) PM_TRY(pm_vk_probe(device, error));
    base->description = device->physical.description;
    if (base->description.note[0])
        pm_log(&base->settings->log, PM_LOG_WARNING, "%s: %s", base->description.name,
               base->description.note);
    return pm_vk_routes_open(device, error);
}

static void close_device(pm_device *base) {
    pm_vk_device *device = (pm_vk_device *)base;
    if (device->queue) {
        pm_pack_tables_free(&device->base, device->pack_tables);
        pm_vk_codebooks_close(device);
        pm_vk_pipelines_close(device);
        pm_vk_transfers_close(device);
    }
    if (device->handle && !device->engine.device && device->vk.DestroyDevice)
        device->vk.DestroyDevice(device->handle, NULL);
    pm_vk_api_close(&device->vk);
    pthread_cond_destroy(&device->pipeline_compiled);
    pthread_mutex_destroy(&device->pipeline_lock);
    pthread_mutex_destroy(&device->transfer_lock);
    pthread_mutex_destroy(&device->queue_lock);
    free(device->routes);
    free(device->tiles);
    free(device);
}

/* Opens the engine's device or, if that is NULL, number `index`. */
static pm_status create_device(const pm_settings *settings, size_t index,
                               const pm_vulkan_device *engine, pm_device **opened,
                               pm_error *error) {
    pm_vk_device *device = malloc(sizeof *device);
    if (!device) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "open the device", error);
    *device = (pm_vk_device){.base = {.backend = &pm_vulkan_backend, .settings = settings},
                             .queue_lock = PTHREAD_MUTEX_INITIALIZER,
                             .transfer_lock = PTHREAD_MUTEX_INITIALIZER,
                             .pipeline_lock = PTHREAD_MUTEX_INITIALIZER,
                             .pipeline_compiled = PTHREAD_COND_INITIALIZER};
    pm_status status =
        engine ? adopt_engines(device, engine, error) : create_own(device, index, error);
    if (status == PM_OK) status = start(device, error);
    if (status == PM_OK) *opened = &device->base;
    if (status != PM_OK) close_device(&device->base);
    return status;
}

static pm_status open_device(const pm_settings *settings, size_t index, pm_device **opened,
                             pm_error *error) {
    return create_device(settings, index, NULL, opened, error);
}

static pm_status import_device(const pm_settings *settings, const pm_context_options *options,
                               pm_device **opened, pm_error *error) {
    if (!options->vulkan) return PM_OK;
    pm_vulkan_device vulkan;
    PM_TRY(PM_READ_STRUCT(pm_vulkan_device, &vulkan, options->vulkan, error));
    PM_REQUIRE(vulkan.get_instance_proc_addr, error);
    PM_REQUIRE(vulkan.instance, error);
    PM_REQUIRE(vulkan.physical_device, error);
    PM_REQUIRE(vulkan.device, error);
    PM_REQUIRE(vulkan.queue, error);
    if (!vulkan.lock_queue != !vulkan.unlock_queue)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "set both of vulkan.lock_queue and vulkan.unlock_queue, or neither");
    return create_device(settings, 0, &vulkan, opened, error);
}

static void export_device(pm_device *base, void *handles) {
    pm_vk_device *device = (pm_vk_device *)base;
    *(pm_vulkan_device *)handles =
        (pm_vulkan_device){.struct_size = sizeof(pm_vulkan_device),
                           .get_instance_proc_addr = (void (*)(void))device->vk.GetInstanceProcAddr,
                           .instance = device->vk.instance,
                           .physical_device = device->physical.handle,
                           .device = device->handle,
                           .queue = device->queue,
                           .queue_family = device->physical.queue_family,
                           .api_version = device->vk.version,
                           .features = base->description.features,
                           .lock_queue = pm_vk_lock_queue,
                           .unlock_queue = pm_vk_unlock_queue,
                           .queue_user = device};
}

static void barrier(pm_device *base, void *command_buffer) {
    pm_vk_full_barrier((pm_vk_device *)base, command_buffer);
}

const pm_backend pm_vulkan_backend = {.name = "vulkan",
                                      .title = "Vulkan",
                                      .layout = &pm_vk_layout,
                                      .is_numbered = true,
                                      .list = list_devices,
                                      .open = open_device,
                                      .close = close_device,
                                      .allocate = pm_vk_allocate,
                                      .free = pm_vk_free,
                                      .write = pm_vk_write,
                                      .read = pm_vk_read,
                                      .compile = pm_vk_compile,
                                      .enqueue = pm_vk_enqueue,
                                      .discard = pm_vk_discard,
                                      .capture = pm_vk_capture,
                                      .submit = pm_vk_replay_submit,
                                      .wait = pm_vk_replay_wait,
                                      .discard_replay = pm_vk_replay_discard,
                                      .import_device = import_device,
                                      .export_device = export_device,
                                      .import_memory = pm_vk_import_memory,
                                      .export_memory = pm_vk_export_memory,
                                      .barrier = barrier,
                                      .create_shader = pm_vk_create_shader,
                                      .enqueue_packing = pm_vk_enqueue_packing};
