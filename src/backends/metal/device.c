/* A Mac's GPU as a device, and its memory. */
#include "backends/metal/device.h"

#include "backends/gpu/pack.h"
#include "backends/host_memory.h"
#include "backends/table.h"
#include "core/handle.h"
#include "core/numbers.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_THREADS = 1024,
    /* Metal states no limit, but a thread's position along an axis must fit in 32 bits. */
    MOST_GROUPS = 1 << 21,
    /* macOS ends a command buffer that keeps the display waiting. */
    SUBMIT_MICROSECONDS = 100000
};

static uint64_t features_of(const pm_mtl_facts *facts, const pm_settings *settings) {
    uint64_t features = (facts->has_simd_sums ? PM_FEATURE_SUBGROUP : 0) |
                        (facts->has_simd_matrices ? PM_FEATURE_MATRIX : 0);
    return features & ~settings->disabled;
}

static void describe(const pm_mtl_facts *facts, const pm_settings *settings,
                     pm_description *description) {
    *description = (pm_description){.id = "metal",
                                    .backend = pm_metal_backend.name,
                                    .memory_bytes = facts->memory_bytes,
                                    .kind = PM_DEVICE_INTEGRATED_GPU,
                                    .subgroup_size = facts->is_apple_silicon ? SIMD_LANES : 0,
                                    .usable = facts->is_recent && facts->is_apple_silicon};
    snprintf(description->name, sizeof description->name, "%s", facts->name);
    snprintf(description->driver, sizeof description->driver, "macOS %s%s%s", facts->system,
             facts->architecture[0] ? ", " : "", facts->architecture);
    snprintf(description->architecture, sizeof description->architecture, "apple-g%u",
             pm_mtl_chip_of(facts->architecture).generation);
    pm_features_print(features_of(facts, settings), description->features,
                      sizeof description->features);
    snprintf(description->note, sizeof description->note, "%s",
             !facts->is_recent ? "packmul needs macOS 14 or later for Metal"
             : !facts->is_apple_silicon
                 ? "packmul's Metal kernels are for Apple silicon"
                 : "this back end is tested under emulation and has not yet run on Apple hardware");
}

static pm_status list_devices(const pm_settings *settings, pm_description **devices, size_t *count,
                              pm_error *error) {
    pm_mtl_driver driver;
    pm_mtl_facts facts;
    PM_TRY(pm_mtl_driver_open(&driver, &facts, error));
    pm_mtl_driver_close(&driver);
    *devices = malloc(sizeof **devices);
    if (!*devices) return PM_NO_MEMORY(error, "the list of devices");
    describe(&facts, settings, *devices);
    *count = 1;
    return PM_OK;
}

static pm_status allocate(pm_device *base, uint64_t size, pm_memory **memory, pm_error *error) {
    pm_mtl_memory *made = malloc(sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a buffer");
    made->head = (pm_memory){.size = size};
    pm_status status = pm_mtl_new_buffer(&((pm_mtl_device *)base)->driver, size, &made->buffer,
                                         &made->head.host, error);
    if (status == PM_OK)
        *memory = &made->head;
    else
        free(made);
    return status;
}

static void free_memory(pm_device *base, pm_memory *memory) {
    pm_mtl_release(&((pm_mtl_device *)base)->driver, ((pm_mtl_memory *)memory)->buffer);
    free(memory);
}

static void close_device(pm_device *base) {
    pm_mtl_device *device = (pm_mtl_device *)base;
    if (device->unused) free_memory(base, device->unused);
    pm_mtl_pipelines_close(device);
    pm_mtl_release(&device->driver, device->queue);
    pm_mtl_driver_close(&device->driver);
    pthread_mutex_destroy(&device->lock);
    free(device);
}

static pm_limits limits_of(const pm_mtl_facts *facts, const pm_limits *wanted) {
    return (pm_limits){.allocation = pm_min(wanted->allocation, facts->buffer_bytes),
                       .shared = pm_min(wanted->shared, facts->local_bytes),
                       .workgroups = pm_min(wanted->workgroups, MOST_GROUPS),
                       .threads = pm_min(wanted->threads, MOST_THREADS),
                       .submit_microseconds =
                           pm_min(wanted->submit_microseconds, SUBMIT_MICROSECONDS)};
}

static pm_status set_up(pm_mtl_device *device, pm_error *error) {
    pm_device *base = &device->base;
    pm_mtl_facts facts;
    PM_TRY(pm_mtl_driver_open(&device->driver, &facts, error));
    describe(&facts, base->settings, &base->description);
    device->chip = pm_mtl_chip_of(facts.architecture);
    device->features = features_of(&facts, base->settings);
    base->limits = limits_of(&facts, &base->settings->limits);
    base->rates = pm_mtl_rates(device->chip);
    PM_TRY(pm_mtl_routes_open(device, error));
    PM_TRY(pm_mtl_new_queue(&device->driver, &device->queue, error));
    PM_TRY(allocate(base, sizeof(uint32_t), &device->unused, error));
    return pm_mtl_pipelines_open(device, error);
}

static pm_status open_device(const pm_settings *settings, size_t index, pm_device **opened,
                             pm_error *error) {
    (void)index;
    pm_mtl_device *device = calloc(1, sizeof *device);
    if (!device) return PM_NO_MEMORY(error, "a device");
    device->base = (pm_device){.backend = &pm_metal_backend, .settings = settings};
    device->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pm_status status = set_up(device, error);
    if (status == PM_OK)
        *opened = &device->base;
    else
        close_device(&device->base);
    return status;
}

const pm_backend pm_metal_backend = {
    .name = "metal",
    .title = "Metal",
    .layout = &pm_gpu_layout,
#ifndef __APPLE__
    .is_foreign = true,
#endif
    .is_unproven = true,
    .lacks_addresses = true,
    .list = list_devices,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .free = free_memory,
    .write = pm_host_memory_write,
    .read = pm_host_memory_read,
    .compile = pm_mtl_compile,
    .enqueue = pm_mtl_enqueue,
    .discard = pm_mtl_discard,
    .capture = pm_mtl_capture,
    .submit = pm_mtl_submit,
    .wait = pm_mtl_wait,
    .discard_replay = pm_mtl_discard_replay,
};
