/* The CPU as a device, and its memory. */
#include "backends/cpu/device.h"

#include "backends/host_memory.h"
#include "backends/table.h"
#include "core/handle.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct host_memory {
    pm_memory head;
    bool owned;
} host_memory;

#ifdef __APPLE__
#include <sys/sysctl.h>

static void read_model_name(char *name, size_t size) {
    size_t length = size;
    if (sysctlbyname("machdep.cpu.brand_string", name, &length, NULL, 0) != 0)
        snprintf(name, size, "CPU");
}
#else
static void read_model_name(char *name, size_t size) {
    snprintf(name, size, "CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    for (char line[256]; fgets(line, sizeof line, file);) {
        const char *colon = strstr(line, ": ");
        if (!colon || strncmp(line, "model name", strlen("model name")) != 0) continue;
        snprintf(name, size, "%.*s", (int)strcspn(colon + 2, "\n"), colon + 2);
        break;
    }
    fclose(file);
}
#endif

static void describe(const pm_settings *settings, pm_description *description,
                     pm_cpu_kernels *kernels) {
    *description = (pm_description){
        .id = "cpu", .backend = pm_cpu_backend.name, .kind = PM_DEVICE_CPU, .usable = true};
    read_model_name(description->name, sizeof description->name);
    snprintf(description->driver, sizeof description->driver, "packmul %s, %zu thread%s",
             pm_version(), settings->threads, settings->threads == 1 ? "" : "s");
    pm_features_print(pm_cpu_choose_kernels(settings->disabled, kernels), description->features,
                      sizeof description->features);
    long pages = sysconf(_SC_PHYS_PAGES), page_size = sysconf(_SC_PAGESIZE);
    if (pages > 0 && page_size > 0)
        description->memory_bytes = (uint64_t)pages * (uint64_t)page_size;
}

static pm_status list_devices(const pm_settings *settings, pm_description **devices, size_t *count,
                              pm_error *error) {
    *devices = malloc(sizeof **devices);
    if (!*devices) return PM_NO_MEMORY(error, "the list of devices");
    describe(settings, *devices, &(pm_cpu_kernels){0});
    *count = 1;
    return PM_OK;
}

/* Round figures for an ordinary core, with the threads counted as one that is so much faster. They
 * thus divide all estimates alike, and change neither the choice of route nor a result's bits. */
static pm_rates guess_rates(size_t threads) {
    double speed = (double)threads;
    return (pm_rates){.cores = 1,
                      .memory_bytes = 1e10 * speed,
                      .cache_bytes = 3e10 * speed,
                      .lane_ops = 5e9 * speed,
                      .pass_seconds = 2e-6 / speed};
}

static pm_status open_device(const pm_settings *settings, size_t index, pm_device **device,
                             pm_error *error) {
    (void)index;
    pm_cpu_device *made = calloc(1, sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a device");
    pm_device *cpu = &made->head;
    *cpu = (pm_device){.backend = &pm_cpu_backend,
                       .settings = settings,
                       .kernel_signature = PM_CPU_SIGNATURE,
                       .limits = settings->limits,
                       .rates = guess_rates(settings->threads)};
    describe(settings, &cpu->description, &made->kernels);
    pm_cpu_list_routes(cpu);
    /* The system may promise more than it has, and then ends the process when it is used. */
    uint64_t installed = cpu->description.memory_bytes;
    cpu->limits.allocation = pm_min(cpu->limits.allocation, installed ? installed : PTRDIFF_MAX);
    *device = cpu;
    return PM_OK;
}

static void close_device(pm_device *device) { free(device); }

static pm_status wrap(pm_device *device, void *host, uint64_t size, pm_memory **memory,
                      pm_error *error) {
    (void)device;
    host_memory *made = malloc(sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a buffer");
    *made = (host_memory){.head = {.size = size, .host = host, .address = (uintptr_t)host}};
    *memory = &made->head;
    return PM_OK;
}

/* Huge pages spare the streaming kernels a page walk for every 4 KiB. */
static void *allocate_pages(uint64_t size) {
    enum { HUGE_PAGE = 2 << 20 };
    void *host;
    if (posix_memalign(&host, size >= HUGE_PAGE ? HUGE_PAGE : PM_WEIGHT_ALIGNMENT, size) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(host, size, MADV_HUGEPAGE);
#endif
    return host;
}

static pm_status allocate(pm_device *device, uint64_t size, pm_memory **memory, pm_error *error) {
    void *host = allocate_pages(size);
    if (!host)
        return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY,
                       "cannot allocate %" PRIu64 " bytes on the CPU", size);
    pm_status status = wrap(device, host, size, memory, error);
    if (status == PM_OK)
        ((host_memory *)*memory)->owned = true;
    else
        free(host);
    return status;
}

static void free_memory(pm_device *device, pm_memory *memory) {
    (void)device;
    if (((host_memory *)memory)->owned) free(memory->host);
    free(memory);
}

const pm_backend pm_cpu_backend = {
    .name = "cpu",
    .keeps_scratch = true,
    .title = "CPU",
    .layout = &pm_cpu_layout,
    .list = list_devices,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .wrap = wrap,
    .free = free_memory,
    .write = pm_host_memory_write,
    .read = pm_host_memory_read,
    .compile = pm_cpu_compile,
    .enqueue = pm_cpu_enqueue,
    .discard = pm_cpu_discard,
};
