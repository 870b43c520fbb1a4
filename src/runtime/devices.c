#include "runtime/devices.h"

#include "backends/table.h"
#include "runtime/self_check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct pm_device_list {
    size_t count;
    pm_description devices[];
};

/* One back end's devices. */
typedef struct listing {
    pm_description *devices;
    size_t count;
} listing;

/* For callers that can do without this back end. */
static listing list_any(const pm_backend *backend, const pm_settings *settings) {
    listing found;
    pm_error reason;
    pm_status status = backend->list(settings, &found.devices, &found.count, &reason);
    if (status == PM_OK) return found;
    if (status != PM_ERROR_NO_DEVICE || !backend->is_foreign)
        pm_log(&settings->log, status == PM_ERROR_NO_DEVICE ? PM_LOG_INFO : PM_LOG_WARNING,
               "no %s device: %s", backend->title, reason.message);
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

static const char CPU_TAKES_OVER[] = "the CPU is used instead";

/* Warns that a device cannot be relied on, with all that a bug report needs. */
static void tell_fault(const pm_settings *settings, const pm_description *device,
                       const char *consequence, const pm_error *fault) {
    pm_log(&settings->log, PM_LOG_WARNING,
           "%s failed its self-check, so %s. For a bug report: packmul %s; %s; driver %s; features "
           "%s; %s",
           device->id, consequence, pm_version(), device->name, device->driver,
           device->features[0] ? device->features : "none", fault->message);
}

/* Returns the best of the back end's GPUs that opens, or NULL. If an unproven back end fails, the
 * fault is likely ours, so the warning asks for a report and the search ends. */
static pm_device *open_any_gpu(const pm_backend *backend, const pm_settings *settings,
                               bool *gave_up) {
    listing gpus = list_any(backend, settings);
    pm_device *device = NULL;
    for (const pm_description *gpu = gpus.devices; gpu < gpus.devices + gpus.count; gpu++) {
        if (!gpu->usable)
            pm_log(&settings->log, PM_LOG_INFO, "passing over %s (%s): %s", gpu->id, gpu->name,
                   gpu->note);
    }
    while (!*gave_up) {
        size_t best = pm_best_device(gpus.devices, gpus.count, false);
        pm_error reason;
        if (best >= gpus.count || backend->open(settings, best, &device, &reason) == PM_OK) break;
        pm_description *gpu = &gpus.devices[best];
        gpu->usable = false;
        *gave_up = backend->is_unproven;
        if (*gave_up)
            tell_fault(settings, gpu, CPU_TAKES_OVER, &reason);
        else
            pm_log(&settings->log, PM_LOG_WARNING, "passing over %s (%s): %s", gpu->id, gpu->name,
                   reason.message);
    }
    free(gpus.devices);
    return device;
}

static pm_status open_auto(const pm_settings *settings, pm_device **device, pm_error *error) {
    bool gave_up = false;
    for (size_t i = 0; i < PM_BACKENDS && !gave_up; i++) {
        if (pm_backends[i] == &pm_cpu_backend) continue;
        *device = open_any_gpu(pm_backends[i], settings, &gave_up);
        if (*device) return PM_OK;
    }
    return pm_cpu_backend.open(settings, 0, device, error);
}

/* `number` is the text after the colon of an id, or NULL for the best device. */
static pm_status pick_gpu(const pm_backend *backend, const listing *gpus, const char *number,
                          size_t *index, pm_error *error) {
    if (gpus->count == 0)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "%s lists no device", backend->title);
    *index = number ? strtoull(number, NULL, 10) : pm_best_device(gpus->devices, gpus->count, true);
    if (number && *index >= gpus->count)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "there is no device %s:%.24s; the last one is %s",
                       backend->name, number, gpus->devices[gpus->count - 1].id);
    /* If none is usable, the first one's note says why. */
    if (*index >= gpus->count) *index = 0;
    const pm_description *gpu = &gpus->devices[*index];
    if (gpu->usable) return PM_OK;
    return PM_FAIL(error, PM_ERROR_NO_DEVICE, "%s (%s) is not usable: %s", gpu->id, gpu->name,
                   gpu->note);
}

static pm_status open_named(const pm_backend *backend, const char *number,
                            const pm_settings *settings, pm_device **device, pm_error *error) {
    if (backend == &pm_cpu_backend) return backend->open(settings, 0, device, error);
    listing gpus;
    PM_TRY(backend->list(settings, &gpus.devices, &gpus.count, error));
    size_t index;
    pm_status status = pick_gpu(backend, &gpus, number, &index, error);
    free(gpus.devices);
    return status == PM_OK ? backend->open(settings, index, device, error) : status;
}

static pm_status refuse_name(const char *name, pm_error *error) {
    char valid[128] = "auto";
    for (size_t i = 0; i < PM_BACKENDS; i++) {
        const pm_backend *backend = pm_backends[i];
        size_t used = strlen(valid);
        snprintf(valid + used, sizeof valid - used, ", %s%s", backend->name,
                 backend->is_numbered ? "[:N]" : "");
    }
    return PM_FAIL(error, PM_ERROR_ARGUMENT, "unknown device \"%.64s\"%s; valid are %s", name,
                   name == getenv("PACKMUL_DEVICE") ? " in PACKMUL_DEVICE" : "", valid);
}

static bool is_number(const char *text) { return *text && !text[strspn(text, "0123456789")]; }

static pm_status open_device(const pm_context_options *options, const pm_settings *settings,
                             pm_device **device, pm_error *error) {
    *device = NULL;
    for (size_t i = 0; i < PM_BACKENDS; i++) {
        const pm_backend *backend = pm_backends[i];
        if (backend->import_device)
            PM_TRY(backend->import_device(settings, options, device, error));
        if (*device) return PM_OK;
    }
    const char *name = options->device;
    if (strcmp(name, "auto") == 0) return open_auto(settings, device, error);
    for (size_t i = 0; i < PM_BACKENDS; i++) {
        const pm_backend *backend = pm_backends[i];
        size_t length = strlen(backend->name);
        if (strncmp(name, backend->name, length) != 0) continue;
        const char *rest = name + length;
        if (!*rest) return open_named(backend, NULL, settings, device, error);
        if (backend->is_numbered && *rest == ':' && is_number(rest + 1))
            return open_named(backend, rest + 1, settings, device, error);
    }
    return refuse_name(name, error);
}

/* `info` is the caller's, and points into `description` afterwards. */
static pm_status report_device(const pm_description *description, pm_device_info *info,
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
        .architecture = description->architecture,
    };
    return PM_WRITE_STRUCT(pm_device_info, info, &ours, error);
}

/* ---- The list of devices ---- */

pm_status pm_device_list_create(const pm_context_options *options, pm_device_list **list,
                                pm_error *error) {
    PM_REQUIRE(list, error);
    *list = NULL;
    pm_context_options ours;
    pm_settings settings;
    PM_TRY(pm_settings_read(options, &ours, &settings, error));
    /* Only the CPU, which comes first, must be there. */
    listing found[PM_BACKENDS];
    PM_TRY(pm_backends[0]->list(&settings, &found[0].devices, &found[0].count, error));
    size_t count = found[0].count;
    for (size_t i = 1; i < PM_BACKENDS; i++) {
        found[i] = list_any(pm_backends[i], &settings);
        count += found[i].count;
    }
    *list = calloc(1, sizeof **list + count * sizeof(pm_description));
    for (size_t i = 0; i < PM_BACKENDS; i++) {
        for (size_t j = 0; *list && j < found[i].count; j++)
            (*list)->devices[(*list)->count++] = found[i].devices[j];
        free(found[i].devices);
    }
    return *list ? PM_OK : PM_NO_MEMORY(error, "the list of devices");
}

size_t pm_device_list_count(const pm_device_list *list) { return list ? list->count : 0; }

pm_status pm_device_list_get(const pm_device_list *list, size_t index, pm_device_info *info,
                             pm_error *error) {
    PM_REQUIRE(list, error);
    if (index >= list->count)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "index is %zu; the list has %zu devices", index,
                       list->count);
    return report_device(&list->devices[index], info, error);
}

void pm_device_list_release(pm_device_list *list) { free(list); }

/* ---- Opening a context ---- */

static void destroy_context(void *object) {
    pm_context *context = object;
    pm_profile_close(context->profile, context->device->description.name);
    pm_planner_close(&context->planner);
    pm_memory_free(context, context->spare_scratch);
    if (context->pinned) context->device->backend->unpin(context->device, context->pinned);
    context->device->backend->close(context->device);
    free(context);
}

static void start_planner(pm_context *context, const pm_context_options *options) {
    const pm_description *description = &context->device->description;
    atomic_init(&context->lost, false);
    pm_log(&context->settings.log, PM_LOG_INFO, "opened %s (%s), with %zu host threads",
           description->id, description->name, context->settings.threads);
    pm_planner_open(&context->planner, context->device, context->settings.cache,
                    !(options->flags & PM_CONTEXT_UNTUNED), pm_self_check, context);
}

/* A device that was asked for by name is kept, so that its faults can be looked into. */
static pm_status vet_device(pm_context *context, const pm_context_options *options,
                            pm_error *error) {
    pm_error fault;
    pm_device *gpu = context->device;
    if (!gpu->backend->is_unproven || pm_vet_routes(context, &fault) == PM_OK) return PM_OK;
    bool is_kept = strcmp(options->device, "auto") != 0;
    tell_fault(&context->settings, &gpu->description,
               is_kept ? "some routes run only if forced" : CPU_TAKES_OVER, &fault);
    if (is_kept) return pm_context_check(context, error);
    PM_TRY(pm_cpu_backend.open(&context->settings, 0, &context->device, error));
    pm_planner_close(&context->planner);
    gpu->backend->close(gpu);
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
    if (status == PM_OK) status = open_device(&ours, &opened->settings, &opened->device, error);
    if (status != PM_OK) {
        free(opened);
        return status;
    }
    pm_handle_init(&opened->handle, destroy_context);
    for (uint32_t i = 0; i < PM_MAX_PLACEHOLDERS; i++)
        opened->placeholders[i].binding = PM_BINDING_PLACEHOLDERS + i;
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
    return report_device(&context->device->description, info, error);
}
