#include "core/devices.h"

#include "core/handle.h"
#include "core/settings.h"

#include <stdlib.h>
#include <string.h>

struct pm_device_list {
    size_t count;
    pm_description devices[];
};

static pm_status find_vulkan(const pm_backend **backend, pm_error *error) {
#ifdef PM_HAVE_VULKAN
    (void)error;
    *backend = &pm_vulkan_backend;
    return PM_OK;
#else
    (void)backend;
    return PM_FAIL(error, PM_ERROR_NO_DEVICE, "this packmul was built without Vulkan");
#endif
}

/* One back end's devices. */
typedef struct listing {
    const pm_backend *backend;
    pm_description *devices;
    size_t count;
} listing;

static pm_status list_vulkan(const pm_settings *settings, listing *gpus, pm_error *error) {
    *gpus = (listing){0};
    listing found = {0};
    PM_TRY(find_vulkan(&found.backend, error));
    PM_TRY(found.backend->list(settings, &found.devices, &found.count, error));
    *gpus = found;
    return PM_OK;
}

/* For callers that can do without a GPU. */
static listing list_any_gpus(const pm_settings *settings) {
    listing gpus;
    pm_error reason;
    pm_status status = list_vulkan(settings, &gpus, &reason);
    if (status != PM_OK)
        pm_log(&settings->log, status == PM_ERROR_NO_DEVICE ? PM_LOG_INFO : PM_LOG_WARNING,
               "no Vulkan device: %s", reason.message);
    return gpus;
}

/* Only on a Mac is its absence worth a word. */
static listing list_any_metal(const pm_settings *settings) {
    listing found = {.backend = &pm_metal_backend};
    pm_error reason;
    if (found.backend->list(settings, &found.devices, &found.count, &reason) == PM_OK) return found;
#ifdef __APPLE__
    pm_log(&settings->log, PM_LOG_INFO, "no Metal device: %s", reason.message);
#endif
    return (listing){0};
}

static int rank(const pm_description *device, bool software_too) {
    if (!device->usable) return 0;
    if (device->kind == PM_DEVICE_DISCRETE_GPU) return 3;
    if (device->kind == PM_DEVICE_INTEGRATED_GPU) return 2;
    return software_too;
}

size_t pm_best_device(const pm_description *devices, size_t count, bool software_too) {
    size_t best = count;
    for (size_t i = 0; i < count; i++) {
        int mine = rank(&devices[i], software_too);
        if (mine == 0) continue;
        int lead = best == count ? 1 : mine - rank(&devices[best], software_too);
        if (lead > 0 || (lead == 0 && devices[i].memory_bytes > devices[best].memory_bytes))
            best = i;
    }
    return best;
}

void pm_device_tell_fault(const pm_settings *settings, const pm_description *device,
                          const char *consequence, const pm_error *fault) {
    pm_log(&settings->log, PM_LOG_WARNING,
           "%s failed its self-check, so %s. For a bug report: packmul %s; %s; driver %s; features "
           "%s; %s",
           device->id, consequence, pm_version(), device->name, device->driver,
           device->features[0] ? device->features : "none", fault->message);
}

static pm_status open_metal_or_cpu(const pm_settings *settings, const pm_description *gpu,
                                   pm_device **device, pm_error *error) {
    pm_error fault;
    if (pm_metal_backend.open(settings, 0, NULL, device, &fault) == PM_OK) return PM_OK;
    pm_device_tell_fault(settings, gpu, PM_CPU_TAKES_OVER, &fault);
    return pm_cpu_backend.open(settings, 0, NULL, device, error);
}

static pm_status open_vulkan_or_cpu(const pm_settings *settings, pm_device **device,
                                    pm_error *error) {
    listing gpus = list_any_gpus(settings);
    pm_status status = PM_ERROR_NO_DEVICE;
    while (status != PM_OK) {
        size_t best = pm_best_device(gpus.devices, gpus.count, false);
        if (best >= gpus.count) break;
        pm_error reason;
        status = gpus.backend->open(settings, best, NULL, device, &reason);
        if (status != PM_OK)
            pm_log(&settings->log, PM_LOG_WARNING, "passing over %s (%s): %s",
                   gpus.devices[best].id, gpus.devices[best].name, reason.message);
        gpus.devices[best].usable = false;
    }
    free(gpus.devices);
    return status == PM_OK ? PM_OK : pm_cpu_backend.open(settings, 0, NULL, device, error);
}

static pm_status open_auto(const pm_settings *settings, pm_device **device, pm_error *error) {
    listing metal = list_any_metal(settings);
    pm_status status = metal.count && metal.devices->usable
                           ? open_metal_or_cpu(settings, metal.devices, device, error)
                           : open_vulkan_or_cpu(settings, device, error);
    free(metal.devices);
    return status;
}

static pm_status check_usable(const pm_description *gpu, pm_error *error) {
    if (gpu->usable) return PM_OK;
    return PM_FAIL(error, PM_ERROR_NO_DEVICE, "%s (%s) is not usable: %s", gpu->id, gpu->name,
                   gpu->note);
}

static pm_status open_metal(const pm_settings *settings, pm_device **device, pm_error *error) {
    listing metal;
    PM_TRY(pm_metal_backend.list(settings, &metal.devices, &metal.count, error));
    pm_status status = check_usable(metal.devices, error);
    free(metal.devices);
    return status == PM_OK ? pm_metal_backend.open(settings, 0, NULL, device, error) : status;
}

/* `number` is the text after "vulkan:", or NULL for the best device. */
static pm_status pick_gpu(const listing *gpus, const char *number, size_t *index, pm_error *error) {
    if (gpus->count == 0) return PM_FAIL(error, PM_ERROR_NO_DEVICE, "Vulkan lists no device");
    *index = number ? strtoull(number, NULL, 10) : pm_best_device(gpus->devices, gpus->count, true);
    if (number && *index >= gpus->count)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE,
                       "there is no device vulkan:%.24s; the last one is vulkan:%zu", number,
                       gpus->count - 1);
    /* If none is usable, the first one's note says why. */
    if (*index >= gpus->count) *index = 0;
    return check_usable(&gpus->devices[*index], error);
}

static pm_status open_vulkan(const pm_settings *settings, const char *number, pm_device **device,
                             pm_error *error) {
    listing gpus;
    PM_TRY(list_vulkan(settings, &gpus, error));
    size_t index;
    pm_status status = pick_gpu(&gpus, number, &index, error);
    free(gpus.devices);
    return status == PM_OK ? gpus.backend->open(settings, index, NULL, device, error) : status;
}

static pm_status open_engine(const pm_settings *settings, const pm_vulkan_device *theirs,
                             pm_device **device, pm_error *error) {
    pm_vulkan_device vulkan;
    PM_TRY(PM_READ_STRUCT(pm_vulkan_device, &vulkan, theirs, error));
    PM_REQUIRE(vulkan.get_instance_proc_addr, error);
    PM_REQUIRE(vulkan.instance, error);
    PM_REQUIRE(vulkan.physical_device, error);
    PM_REQUIRE(vulkan.device, error);
    PM_REQUIRE(vulkan.queue, error);
    if (!vulkan.lock_queue != !vulkan.unlock_queue)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "set both of vulkan.lock_queue and vulkan.unlock_queue, or neither");
    const pm_backend *backend;
    PM_TRY(find_vulkan(&backend, error));
    return backend->open(settings, 0, &vulkan, device, error);
}

static bool is_number(const char *text) { return *text && !text[strspn(text, "0123456789")]; }

pm_status pm_device_open(const pm_context_options *options, const pm_settings *settings,
                         pm_device **device, pm_error *error) {
    if (options->vulkan) return open_engine(settings, options->vulkan, device, error);
    const char *name = options->device;
    size_t prefix = strlen("vulkan:");
    if (!strcmp(name, "auto")) return open_auto(settings, device, error);
    if (!strcmp(name, "cpu")) return pm_cpu_backend.open(settings, 0, NULL, device, error);
    if (!strcmp(name, "vulkan")) return open_vulkan(settings, NULL, device, error);
    if (!strncmp(name, "vulkan:", prefix) && is_number(name + prefix))
        return open_vulkan(settings, name + prefix, device, error);
    if (!strcmp(name, "metal")) return open_metal(settings, device, error);
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "unknown device \"%.64s\"%s; valid are auto, cpu, vulkan, vulkan:N and metal",
                   name, name == getenv("PACKMUL_DEVICE") ? " in PACKMUL_DEVICE" : "");
}

pm_status pm_device_report(const pm_description *description, pm_device_info *info,
                           pm_error *error) {
    pm_device_info ours = {
        .id = description->id,
        .backend = description->backend,
        .name = description->name,
        .driver = description->driver,
        .features = description->features,
        .note = description->note,
        .memory_bytes = description->memory_bytes,
        .kind = description->kind,
        .subgroup_size = description->subgroup_size,
        .usable = description->usable,
        .bus_id = description->bus_id,
        .vendor_id = description->vendor_id,
    };
    return PM_WRITE_STRUCT(pm_device_info, info, &ours, error);
}

static void append(pm_device_list *list, const listing *more) {
    for (size_t i = 0; i < more->count; i++) list->devices[list->count++] = more->devices[i];
}

pm_status pm_device_list_create(const pm_context_options *options, pm_device_list **list,
                                pm_error *error) {
    PM_REQUIRE(list, error);
    *list = NULL;
    pm_context_options ours;
    pm_settings settings;
    PM_TRY(pm_settings_read(options, &ours, &settings, error));
    listing cpus = {0};
    PM_TRY(pm_cpu_backend.list(&settings, &cpus.devices, &cpus.count, error));
    listing gpus = list_any_gpus(&settings);
    listing metal = list_any_metal(&settings);
    size_t count = cpus.count + metal.count + gpus.count;
    *list = calloc(1, sizeof **list + count * sizeof(pm_description));
    if (*list) {
        append(*list, &cpus);
        append(*list, &metal);
        append(*list, &gpus);
    }
    free(cpus.devices);
    free(metal.devices);
    free(gpus.devices);
    return *list ? PM_OK : PM_NO_MEMORY(error, "the list of devices");
}

size_t pm_device_list_count(const pm_device_list *list) { return list ? list->count : 0; }

pm_status pm_device_list_get(const pm_device_list *list, size_t index, pm_device_info *info,
                             pm_error *error) {
    PM_REQUIRE(list, error);
    if (index >= list->count)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "index is %zu; the list has %zu devices", index,
                       list->count);
    return pm_device_report(&list->devices[index], info, error);
}

void pm_device_list_release(pm_device_list *list) { free(list); }
