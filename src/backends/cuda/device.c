/* NVIDIA's cards as devices: listing, opening and sharing them. */
#include "backends/cuda/device.h"

#include "backends/table.h"
#include "core/handle.h"
#include "core/numbers.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    NVIDIA = 0x10de,
    AMPERE = 80,
    HOPPER = 90,
    /* Older drivers cannot capture a dependent launch in a graph. */
    DEPENDENT_LAUNCH_VERSION = 12030,
    /* A card that drives a display ends a kernel that keeps it waiting. */
    WATCHDOG_MICROSECONDS = 100000
};

/* What the driver tells of a card without a context. */
typedef struct card_facts {
    char name[256];
    size_t memory_bytes;
    int major, minor, is_integrated, has_watchdog, domain, bus, slot;
    int multiprocessors, threads_per_multiprocessor, shared_per_multiprocessor;
    int most_threads, most_blocks, most_shared_bytes;
    int clock_kilohertz, memory_kilohertz, memory_bits;
} card_facts;

static pm_status read_facts(const pm_cu_driver *cu, int handle, card_facts *facts,
                            pm_error *error) {
    const struct {
        int attribute, *value;
    } wanted[] = {
        {PM_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &facts->major},
        {PM_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &facts->minor},
        {PM_CU_DEVICE_ATTRIBUTE_INTEGRATED, &facts->is_integrated},
        {PM_CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, &facts->has_watchdog},
        {PM_CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, &facts->domain},
        {PM_CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, &facts->bus},
        {PM_CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, &facts->slot},
        {PM_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &facts->multiprocessors},
        {PM_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, &facts->threads_per_multiprocessor},
        {PM_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
         &facts->shared_per_multiprocessor},
        {PM_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, &facts->most_threads},
        {PM_CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, &facts->most_blocks},
        {PM_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &facts->most_shared_bytes},
        {PM_CU_DEVICE_ATTRIBUTE_CLOCK_RATE, &facts->clock_kilohertz},
        {PM_CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, &facts->memory_kilohertz},
        {PM_CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, &facts->memory_bits},
    };
    for (size_t i = 0; i < PM_COUNT(wanted); i++)
        PM_CU_TRY(DeviceGetAttribute(wanted[i].value, wanted[i].attribute, handle),
                  "describe a card");
    PM_CU_TRY(DeviceGetName(facts->name, sizeof facts->name, handle), "describe a card");
    return PM_CU_CALL(DeviceTotalMem(&facts->memory_bytes, handle), "describe a card");
}

static uint32_t architecture_of(const card_facts *facts) {
    return (uint32_t)(facts->major * 10 + facts->minor);
}

static uint64_t features_of(const pm_cu_driver *cu, const card_facts *facts,
                            const pm_settings *settings) {
    uint32_t architecture = architecture_of(facts);
    uint64_t features = architecture >= AMPERE ? PM_FEATURE_MATRIX : 0;
    if (architecture == HOPPER && !(settings->disabled & PM_FEATURE_MATRIX))
        features |= PM_FEATURE_WGMMA;
    if (architecture >= HOPPER) features |= PM_FEATURE_CLUSTERS;
    if (architecture >= HOPPER && cu->version >= DEPENDENT_LAUNCH_VERSION)
        features |= PM_FEATURE_DEPENDENT_LAUNCH;
    return features & ~settings->disabled;
}

/* `no_nvrtc` says why there is none, or is NULL. */
static void describe(const pm_cu_driver *cu, int ordinal, const card_facts *facts,
                     const pm_settings *settings, const char *no_nvrtc, pm_description *card) {
    bool is_recent = architecture_of(facts) >= AMPERE;
    *card = (pm_description){.backend = pm_cuda_backend.name,
                             .memory_bytes = facts->memory_bytes,
                             .kind = facts->is_integrated ? PM_DEVICE_INTEGRATED_GPU
                                                          : PM_DEVICE_DISCRETE_GPU,
                             .subgroup_size = LANES,
                             .vendor_id = NVIDIA,
                             .usable = is_recent && !no_nvrtc};
    snprintf(card->id, sizeof card->id, "cuda:%d", ordinal);
    snprintf(card->name, sizeof card->name, "%s", facts->name);
    snprintf(card->driver, sizeof card->driver, "CUDA %d.%d", cu->version / 1000,
             cu->version % 1000 / 10);
    snprintf(card->architecture, sizeof card->architecture, "nvidia-sm%u", architecture_of(facts));
    snprintf(card->bus_id, sizeof card->bus_id, "%04x:%02x:%02x.0", (uint16_t)facts->domain,
             (uint8_t)facts->bus, (uint8_t)facts->slot);
    pm_features_print(features_of(cu, facts, settings), card->features, sizeof card->features);
    if (!is_recent)
        snprintf(card->note, sizeof card->note,
                 "its compute capability is %d.%d, and packmul's CUDA kernels need 8.0; Vulkan "
                 "serves this card",
                 facts->major, facts->minor);
    else if (no_nvrtc)
        snprintf(card->note, sizeof card->note, "%.500s", no_nvrtc);
    else if (architecture_of(facts) >= HOPPER && cu->version < DEPENDENT_LAUNCH_VERSION)
        snprintf(card->note, sizeof card->note, "dependent_launch needs driver 545 or later");
}

static pm_status describe_all(const pm_cu_driver *cu, const pm_settings *settings,
                              pm_description *cards, int count, pm_error *error) {
    pm_path path;
    pm_error reason;
    const char *no_nvrtc = pm_nvrtc_find(cu->version, &path, &reason) ? reason.message : NULL;
    for (int i = 0; i < count; i++) {
        int handle;
        card_facts facts;
        PM_CU_TRY(DeviceGet(&handle, i), "find a card");
        PM_TRY(read_facts(cu, handle, &facts, error));
        describe(cu, i, &facts, settings, no_nvrtc, &cards[i]);
    }
    return PM_OK;
}

static pm_status list_devices(const pm_settings *settings, pm_description **devices, size_t *count,
                              pm_error *error) {
    pm_cu_driver driver, *cu = &driver;
    int found;
    PM_TRY(pm_cu_driver_open(cu, error));
    PM_CU_TRY(DeviceGetCount(&found), "count its cards");
    if (found <= 0) return PM_FAIL(error, PM_ERROR_NO_DEVICE, "NVIDIA's driver finds no card");
    *count = (size_t)found;
    *devices = calloc(*count, sizeof **devices);
    if (!*devices) return PM_NO_MEMORY(error, "the list of devices");
    pm_status status = describe_all(cu, settings, *devices, found, error);
    if (status != PM_OK) free(*devices);
    return status;
}

static void close_device(pm_device *device) {
    pm_cuda_card *card = (pm_cuda_card *)device;
    const pm_cu_driver *cu = &card->driver;
    int mode;
    bool has_entered = card->context && pm_cu_enter(cu, card->context, &mode, NULL) == PM_OK;
    pm_pack_tables_free(device, card->pack_tables);
    pm_cuda_modules_close(card);
    if (card->queue) cu->StreamDestroy(card->queue);
    if (card->transfers) cu->StreamDestroy(card->transfers);
    if (has_entered) pm_cu_leave(cu, mode);
    if (card->retains_context) cu->DevicePrimaryCtxRelease(card->handle);
    pm_cuda_routes_close(&card->gpu);
    pthread_mutex_destroy(&card->queue_lock);
    pthread_mutex_destroy(&card->modules.lock);
    pthread_mutex_destroy(&card->modules.nvrtc_lock);
    pthread_cond_destroy(&card->modules.settled);
    free(card);
}

static void adopt_facts(pm_cuda_card *card, const card_facts *facts) {
    pm_cuda_gpu *gpu = &card->gpu;
    const pm_limits *wanted = &gpu->base.settings->limits;
    gpu->base.limits = (pm_limits){
        .allocation = pm_min(wanted->allocation, facts->memory_bytes),
        .shared = pm_min(wanted->shared, (uint64_t)facts->most_shared_bytes),
        .workgroups = pm_min(wanted->workgroups, (uint64_t)facts->most_blocks),
        .threads = pm_min(wanted->threads, (uint64_t)facts->most_threads),
        .submit_microseconds = pm_min(wanted->submit_microseconds,
                                      facts->has_watchdog ? WATCHDOG_MICROSECONDS : UINT64_MAX)};
    gpu->architecture = architecture_of(facts);
    gpu->multiprocessors = (uint32_t)facts->multiprocessors;
    gpu->threads_per_multiprocessor = (uint32_t)facts->threads_per_multiprocessor;
    gpu->shared_per_multiprocessor = (uint32_t)facts->shared_per_multiprocessor;
    gpu->clock_hertz = facts->clock_kilohertz * 1e3;
    /* Memory moves data on both edges of its clock. */
    gpu->memory_bytes_per_second = 2e3 * facts->memory_kilohertz * facts->memory_bits / 8;
    gpu->features = features_of(&card->driver, facts, gpu->base.settings);
    card->most_shared_bytes = (uint32_t)facts->most_shared_bytes;
}

/* A CUdevice is opaque, so its ordinal has to be searched for. */
static pm_status find_engines_card(pm_cuda_card *card, int *ordinal, pm_error *error) {
    const pm_cu_driver *cu = &card->driver;
    int mode;
    PM_TRY(pm_cu_enter(cu, card->context, &mode, error));
    pm_status status = PM_CU_CALL(CtxGetDevice(&card->handle), "find the context's card");
    pm_cu_leave(cu, mode);
    for (*ordinal = 0; status == PM_OK; ++*ordinal) {
        int handle;
        PM_CU_TRY(DeviceGet(&handle, *ordinal), "find the context's card");
        if (handle == card->handle) break;
    }
    return status;
}

static pm_status create_stream(const pm_cuda_card *card, pm_cu_stream *stream, pm_error *error) {
    const pm_cu_driver *cu = &card->driver;
    pm_cu_stream made;
    int mode;
    PM_TRY(pm_cu_enter(cu, card->context, &mode, error));
    pm_status status =
        PM_CU_CALL(StreamCreate(&made, PM_CU_STREAM_NON_BLOCKING), "create a stream");
    if (status == PM_OK) *stream = made;
    pm_cu_leave(cu, mode);
    return status;
}

/* If `engines` is a context, its card takes the place of `ordinal`. */
static pm_status set_up(pm_cuda_card *card, int ordinal, pm_cu_context engines, pm_error *error) {
    pm_cu_driver *cu = &card->driver;
    pm_description *description = &card->gpu.base.description;
    PM_TRY(pm_cu_driver_open(cu, error));
    card->context = engines;
    PM_TRY(engines ? find_engines_card(card, &ordinal, error)
                   : PM_CU_CALL(DeviceGet(&card->handle, ordinal), "find a card"));
    card_facts facts;
    pm_error reason;
    PM_TRY(read_facts(cu, card->handle, &facts, error));
    bool has_nvrtc = pm_nvrtc_find(cu->version, &card->modules.nvrtc_path, &reason) == PM_OK;
    describe(cu, ordinal, &facts, card->gpu.base.settings, has_nvrtc ? NULL : reason.message,
             description);
    if (!description->usable)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "%s (%s) is not usable: %s", description->id,
                       description->name, description->note);
    adopt_facts(card, &facts);
    PM_TRY(pm_cuda_routes_open(&card->gpu, error));
    PM_TRY(pm_cuda_modules_open(card, error));
    if (!engines) {
        pm_cu_context primary;
        PM_CU_TRY(DevicePrimaryCtxRetain(&primary, card->handle), "create a context");
        card->context = primary;
        card->retains_context = true;
    }
    PM_TRY(create_stream(card, &card->queue, error));
    return create_stream(card, &card->transfers, error);
}

static pm_status open_card(const pm_settings *settings, int ordinal, pm_cu_context engines,
                           pm_device **device, pm_error *error) {
    pm_cuda_card *card = calloc(1, sizeof *card);
    if (!card) return PM_NO_MEMORY(error, "a device");
    card->gpu.base = (pm_device){.backend = &pm_cuda_backend, .settings = settings};
    card->queue_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    card->modules.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    card->modules.nvrtc_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    card->modules.settled = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pm_status status = set_up(card, ordinal, engines, error);
    if (status == PM_OK)
        *device = &card->gpu.base;
    else
        close_device(&card->gpu.base);
    return status;
}

static pm_status open_device(const pm_settings *settings, size_t index, pm_device **device,
                             pm_error *error) {
    return open_card(settings, (int)index, NULL, device, error);
}

static pm_status import_device(const pm_settings *settings, const pm_context_options *options,
                               pm_device **device, pm_error *error) {
    if (!options->cuda) return PM_OK;
    if (options->vulkan)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "the options have both vulkan and cuda");
    pm_cuda_device engine;
    PM_TRY(PM_READ_STRUCT(pm_cuda_device, &engine, options->cuda, error));
    if (!engine.context) return PM_FAIL(error, PM_ERROR_ARGUMENT, "cuda.context is NULL");
    return open_card(settings, 0, engine.context, device, error);
}

static void export_device(pm_device *device, void *handles) {
    ((pm_cuda_device *)handles)->context = ((pm_cuda_card *)device)->context;
}

const pm_backend pm_cuda_backend = {
    .name = "cuda",
    .title = "CUDA",
    .layout = &pm_cuda_layout,
    .is_numbered = true,
    .fuses = true,
    .keeps_scratch = true,
#ifdef __APPLE__
    .is_foreign = true,
#endif
    .list = list_devices,
    .open = open_device,
    .close = close_device,
    .allocate = pm_cuda_allocate,
    .free = pm_cuda_free,
    .write = pm_cuda_write,
    .read = pm_cuda_read,
    .pin = pm_cuda_pin,
    .unpin = pm_cuda_unpin,
    .compile = pm_cuda_compile,
    .enqueue = pm_cuda_enqueue_program,
    .discard = pm_cuda_discard,
    .capture = pm_cuda_capture,
    .submit = pm_cuda_submit,
    .wait = pm_cuda_wait,
    .discard_replay = pm_cuda_discard_replay,
    .import_device = import_device,
    .export_device = export_device,
    .import_memory = pm_cuda_import_memory,
    .export_memory = pm_cuda_export_memory,
    .enqueue_packing = pm_cuda_enqueue_packing,
};
