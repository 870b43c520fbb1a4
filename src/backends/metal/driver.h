/* All calls into Metal. driver.c decides nothing, so what uses it is the same on every system. */
#ifndef PM_METAL_DRIVER_H
#define PM_METAL_DRIVER_H

#include "backends/metal/kernels/interface.h"
#include "core/error.h"

/* An Objective-C object. Those that the functions here give out need pm_mtl_release(). */
typedef struct pm_mtl_object pm_mtl_object;

/* Metal with one GPU. It may be used by many threads at once. */
typedef struct pm_mtl_driver {
    void (*send)(void);
    void *(*selector)(const char *name);
    pm_mtl_object *(*find_class)(const char *name);
    void *(*push_pool)(void);
    void (*pop_pool)(void *pool);
    pm_mtl_object *gpu;
} pm_mtl_driver;

typedef struct pm_mtl_facts {
    char name[128], architecture[48], system[96];
    bool is_recent; /* macOS 14 or later; `architecture` is empty otherwise */
    bool is_apple_silicon, has_simd_sums, has_simd_matrices;
    uint64_t memory_bytes, buffer_bytes, local_bytes;
} pm_mtl_facts;

typedef struct pm_mtl_pipeline {
    pm_mtl_object *state;
    uint64_t most_threads, simd_lanes, own_local_bytes;
} pm_mtl_pipeline;

typedef struct pm_mtl_command {
    pm_mtl_object *pipeline, *buffers[OPERAND_COUNT];
    Arguments arguments;
    uint32_t local_bytes[LOCAL_COUNT], grid[3], threads;
    bool waits; /* for all earlier commands */
} pm_mtl_command;

/* Takes the first GPU. Fails with PM_ERROR_NO_DEVICE where there is no Metal or no GPU. */
pm_status pm_mtl_driver_open(pm_mtl_driver *driver, pm_mtl_facts *facts, pm_error *error);
void pm_mtl_driver_close(pm_mtl_driver *driver);
/* `object` may be NULL. */
void pm_mtl_release(const pm_mtl_driver *driver, pm_mtl_object *object);

pm_status pm_mtl_new_queue(const pm_mtl_driver *driver, pm_mtl_object **queue, pm_error *error);
/* In shared storage, which the host reaches at `host`. */
pm_status pm_mtl_new_buffer(const pm_mtl_driver *driver, uint64_t size, pm_mtl_object **buffer,
                            void **host, pm_error *error);
pm_status pm_mtl_new_library(const pm_mtl_driver *driver, const char *source,
                             pm_mtl_object **library, pm_error *error);
pm_status pm_mtl_new_pipeline(const pm_mtl_driver *driver, pm_mtl_object *library, const char *name,
                              const uint32_t constants[CONSTANT_COUNT], pm_mtl_pipeline *pipeline,
                              pm_error *error);

/* Commands that are made one at a time, so that they need no memory. */
typedef struct pm_mtl_commands {
    size_t first, end;
    pm_mtl_command (*at)(const void *user, size_t index);
    const void *user;
} pm_mtl_commands;

pm_status pm_mtl_new_command_buffer(const pm_mtl_driver *driver, pm_mtl_object *queue,
                                    pm_mtl_object **buffer, pm_error *error);
/* Adds one encoder with the commands to a command buffer. */
pm_status pm_mtl_encode(const pm_mtl_driver *driver, pm_mtl_object *buffer,
                        pm_mtl_commands commands, pm_error *error);
void pm_mtl_commit(const pm_mtl_driver *driver, pm_mtl_object *buffer);
/* Waits for a command buffer and releases it. `times` are its start and end on the GPU's clock. */
pm_status pm_mtl_finish(const pm_mtl_driver *driver, pm_mtl_object *running, double times[2],
                        pm_error *error);

#endif
