/* Modules and launches. A module has the one function `run`, and their handles are the same. */
#include "driver.h"

#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHARED_WITHOUT_OPT_IN = 48 << 10 };

typedef struct module {
    object head;
    const emulated_kernel *kernel; /* NULL for a real cubin, whose launches do nothing */
    unsigned architecture, most_shared_bytes;
    bool is_specific;
    char path[4096];
} module;

static int read_image(module *self, const char *image) {
    unsigned long long signature;
    char target[24], *end;
    if (strncmp(image, ELFMAG, SELFMAG) == 0) return 0;
    if (sscanf(image, IMAGE_SCAN_FORMAT, &signature, target, self->path) != 3 || // NOLINT
        signature != EMULATOR_SIGNATURE || !strchr(target, '_'))
        return CUDA_ERROR_INVALID_IMAGE;
    self->architecture = (unsigned)strtoul(strchr(target, '_') + 1, &end, 10);
    self->is_specific = *end == 'a';
    unsigned has = card_at(current_context()->device)->architecture;
    bool is_ptx = target[0] == 'c';
    if (has < self->architecture || (self->is_specific && has != self->architecture) ||
        (!is_ptx && has / 10 != self->architecture / 10))
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    void *loaded = dlopen(self->path, RTLD_NOW | RTLD_NODELETE);
    if (!loaded) return CUDA_ERROR_INVALID_IMAGE;
    self->kernel = dlsym(loaded, "emulated");
    dlclose(loaded);
    return 0;
}

EXPORT(cuModuleLoadData, module **made, const void *image) {
    ENTER_CONTEXT();
    check_capture_mode();
    module *self = object_new(OBJECT_MODULE, sizeof *self);
    self->most_shared_bytes = SHARED_WITHOUT_OPT_IN;
    int result = read_image(self, image);
    if (result)
        object_end(self);
    else
        *made = self;
    return result;
}

EXPORT(cuModuleUnload, module *self) {
    ENTER_TO_FINISH();
    check_capture_mode();
    finish_all_streams();
    object_end(object_at(self, OBJECT_MODULE));
    return entered;
}

EXPORT(cuModuleGetFunction, module **function, module *self, const char *name) {
    ENTER_CONTEXT();
    *function = object_at(self, OBJECT_MODULE);
    return strcmp(name, "run") == 0 ? 0 : CUDA_ERROR_NOT_FOUND;
}

EXPORT(cuFuncGetAttribute, int *value, int attribute, module *self) {
    enum { STATIC_SHARED_BYTES = 1, LOCAL_BYTES = 3, REGISTERS = 4 };
    ENTER_CONTEXT();
    object_at(self, OBJECT_MODULE);
    RULE(attribute == STATIC_SHARED_BYTES || attribute == LOCAL_BYTES || attribute == REGISTERS,
         "the attribute %d is not emulated", attribute);
    *value = 0;
    return 0;
}

EXPORT(cuFuncSetAttribute, module *self, int attribute, int value) {
    enum { MOST_DYNAMIC_SHARED_BYTES = 8, CARVEOUT = 9 };
    ENTER_CONTEXT();
    object_at(self, OBJECT_MODULE);
    if (attribute == CARVEOUT) {
        RULE(value >= -1 && value <= 100, "%d is no percentage", value);
        return 0;
    }
    RULE(attribute == MOST_DYNAMIC_SHARED_BYTES, "the attribute %d is not emulated", attribute);
    RULE((unsigned)value <= card_at(current_context()->device)->shared_per_block,
         "the card has no %d bytes of shared memory for a block", value);
    self->most_shared_bytes = (unsigned)value;
    return 0;
}

typedef struct launch_attribute {
    unsigned id;
    _Alignas(8) unsigned values[16];
} launch_attribute;

typedef struct launch_config {
    unsigned grid[3], block[3], shared_bytes;
    stream *queue;
    const launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;

static unsigned cluster_of(const launch_config *config) {
    enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
    bool is_hopper = card_at(current_context()->device)->architecture >= 90;
    unsigned cluster = 1;
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const launch_attribute *each = &config->attributes[i];
        if (each->id == PROGRAMMATIC_STREAM_SERIALIZATION) {
            RULE(is_hopper || !each->values[0], "the card has no programmatic dependent launch");
            continue;
        }
        RULE(each->id == CLUSTER_DIMENSION, "the attribute %u is not emulated", each->id);
        RULE(is_hopper, "the card has no clusters");
        RULE(each->values[1] == 1 && each->values[2] == 1, "only one axis is emulated");
        cluster = each->values[0];
    }
    RULE(cluster >= 1 && cluster <= CLUSTER_BLOCKS && config->grid[0] % cluster == 0,
         "%u blocks cannot form clusters of %u", config->grid[0], cluster);
    return cluster;
}

EXPORT(cuLaunchKernelEx, const launch_config *config, module *function, void **parameters,
       void **extra) {
    ENTER_CONTEXT();
    object_at(function, OBJECT_MODULE);
    stream *queue = stream_at(config->queue);
    const emulated_kernel *kernel = function->kernel;
    unsigned blocks = config->grid[0], threads = config->block[0], cluster = cluster_of(config);
    RULE(config->grid[1] == 1 && config->grid[2] == 1 && config->block[1] == 1 &&
             config->block[2] == 1 && threads % WARP_LANES == 0 && !extra,
         "only one axis, whole warps and a list of parameters are emulated");
    RULE(blocks >= 1 && blocks <= longest_grid(), "a grid of %u blocks", blocks);
    RULE(threads >= 1 && threads <= BLOCK_THREADS && (!kernel || threads <= kernel->most_threads),
         "%u threads are beyond the launch bounds of %s", threads, function->path);
    RULE(config->shared_bytes <= function->most_shared_bytes,
         "the function has not opted in to %u bytes of shared memory", config->shared_bytes);
    if (!kernel) return 0;
    launch *work = aligned_alloc(_Alignof(launch), sizeof *work);
    REQUIRE(work, "out of memory");
    *work = (launch){.kernel = kernel,
                     .name = function->path,
                     .context = current_context(),
                     .architecture = function->architecture,
                     .is_specific = function->is_specific,
                     .blocks = blocks,
                     .threads = threads,
                     .cluster = cluster,
                     .shared_bytes = config->shared_bytes};
    for (size_t i = 0; i < EMULATED_PARAMETERS && kernel->parameter_bytes[i]; i++) {
        RULE(kernel->parameter_bytes[i] <= PARAMETER_BYTES, "a parameter is too large");
        memcpy(work->parameters[i], parameters[i], kernel->parameter_bytes[i]);
    }
    stream_add(queue, (operation){.kind = DO_LAUNCH, .work = work, .module = function});
    /* The host may free its own memory as soon as the call returns. */
    if (emulator_number("HOST_MEMORY", 0) && !stream_is_capturing(queue)) stream_finish(queue);
    return 0;
}

void launch_run(const operation *queued) {
    object_in_any_context(queued->module, OBJECT_MODULE);
    machine_run(queued->work);
}
