/* An open Vulkan device, and what the back end's files ask of each other. */
#ifndef PM_VULKAN_DEVICE_H
#define PM_VULKAN_DEVICE_H

#include "backends/gpu/pack.h"
#include "backends/gpu/tracing.h"
#include "backends/vulkan/fragment_order.h"
#include "backends/vulkan/kernels.h"
#include "backends/vulkan/physical.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct pm_vk_memory {
    pm_memory base;
    VkBuffer buffer;
    VkDeviceMemory allocation; /* none if the buffer is an engine's */
    uint64_t offset;           /* in the buffer */
} pm_vk_memory;

/* Host-visible memory through which transfers go. Two take turns, so that the host fills one while
 * the device empties the other. */
typedef struct pm_vk_stage {
    pm_vk_memory memory;
    void *mapped;
    VkCommandBuffer commands;
    VkFence fence;
    bool running;
} pm_vk_stage;

typedef struct pm_vk_pipeline pm_vk_pipeline;
typedef struct pm_vk_tile pm_vk_tile;
typedef struct pm_vk_codebook pm_vk_codebook;

enum { PM_VK_PIPELINE_BUCKETS = 256 };

typedef struct pm_vk_device {
    pm_device base;
    pm_vk_api vk;
    pm_vk_physical physical;
    pm_vk_fragment_order order; /* with PM_FEATURE_MATRIX */
    pm_vulkan_device engine;    /* all zeros if the device is our own */
    VkDevice handle;
    atomic_uint allocations;

    pthread_mutex_t queue_lock;
    VkQueue queue;

    pthread_mutex_t transfer_lock;
    VkCommandPool transfer_pool;
    pm_vk_stage stages[2];

    pthread_mutex_t pipeline_lock;
    pthread_cond_t pipeline_compiled;
    VkPipelineLayout pipeline_layout;
    pm_vk_pipeline *pipelines[PM_VK_PIPELINE_BUCKETS];

    pm_route *routes;
    pm_vk_tile *tiles;
    pm_pack_table *_Atomic pack_tables;
    pm_vk_codebook *_Atomic codebooks;
} pm_vk_device;

static inline bool pm_vk_has(const pm_vk_device *device, pm_feature feature) {
    return device->physical.features & feature;
}

/* queue.c */
void pm_vk_lock_queue(void *user);
void pm_vk_unlock_queue(void *user);
pm_status pm_vk_create_pool(pm_vk_device *device, VkCommandPool *pool, pm_error *error);
pm_status pm_vk_create_commands(pm_vk_device *device, VkCommandPool pool, VkCommandBuffer *commands,
                                pm_error *error);
pm_status pm_vk_create_fence(pm_vk_device *device, VkFence *fence, pm_error *error);
pm_status pm_vk_begin(pm_vk_device *device, VkCommandBuffer commands, pm_error *error);
/* Each is a submission of its own, and the last signals `fence`. After a failure none still runs.
 */
pm_status pm_vk_submit(pm_vk_device *device, const VkCommandBuffer *commands, size_t count,
                       VkFence fence, pm_error *error);
/* `expected_at` is when the work should end, by pm_now(). It fails only if the device is lost. */
pm_status pm_vk_wait(pm_vk_device *device, VkFence fence, double expected_at, pm_error *error);
/* Orders what follows after all earlier shaders and transfers, and shows their writes to the host.
 */
void pm_vk_full_barrier(const pm_vk_device *device, VkCommandBuffer commands);
/* The same between dispatches alone. */
void pm_vk_compute_barrier(const pm_vk_device *device, VkCommandBuffer commands);

/* memory.c */
pm_status pm_vk_memory_create(pm_vk_device *device, uint64_t size, bool for_host,
                              pm_vk_memory *memory, pm_error *error);
void pm_vk_memory_destroy(pm_vk_device *device, pm_vk_memory *memory);
pm_status pm_vk_allocate(pm_device *base, uint64_t size, pm_memory **memory, pm_error *error);
void pm_vk_free(pm_device *base, pm_memory *memory);
pm_status pm_vk_import_memory(pm_device *base, pm_native_memory native, uint64_t size,
                              pm_memory **memory, pm_error *error);
pm_native_memory pm_vk_export_memory(const pm_memory *memory);

/* transfer.c */
pm_status pm_vk_transfers_open(pm_vk_device *device, pm_error *error);
void pm_vk_transfers_close(pm_vk_device *device);
pm_status pm_vk_write(pm_device *base, pm_memory *memory, uint64_t offset, const void *data,
                      uint64_t size, pm_error *error);
pm_status pm_vk_read(pm_device *base, const pm_memory *memory, uint64_t offset, void *data,
                     uint64_t size, pm_error *error);

/* pipelines.c */
pm_status pm_vk_pipelines_open(pm_vk_device *device, pm_error *error);
void pm_vk_pipelines_close(pm_vk_device *device);
pm_status pm_vk_create_shader(pm_device *base, const uint32_t *code, size_t size, uint64_t *handle,
                              pm_error *error);
/* Compiles on first use. `purpose` names the kernel in messages. */
pm_status pm_vk_pipeline_for(pm_vk_device *device, const pm_vk_kernel *kernel, const char *purpose,
                             VkPipeline *pipeline, pm_error *error);

typedef struct pm_vk_request {
    const pm_vk_kernel *kernel; /* NULL if none is needed */
    const char *purpose;
    VkPipeline pipeline;
} pm_vk_request;

/* Fills in the pipelines, and compiles the missing ones on all threads. */
pm_status pm_vk_pipelines_for(pm_vk_device *device, pm_vk_request *requests, size_t count,
                              pm_error *error);
/* In as many pieces as the device's limit on workgroups needs. */
void pm_vk_encode_dispatch(const pm_vk_device *device, VkCommandBuffer commands,
                           VkPipeline pipeline, const pm_vk_arguments *arguments,
                           const uint32_t grid[3]);

/* probe.c. Finds device->order, or else turns PM_FEATURE_MATRIX off. */
pm_status pm_vk_probe(pm_vk_device *device, pm_error *error);
/* Runs one workgroup and waits, with the commands and fence of a stage that nobody else uses. */
pm_status pm_vk_run_workgroup(pm_vk_device *device, pm_vk_stage *stage, const pm_vk_kernel *kernel,
                              const pm_vk_arguments *arguments, pm_error *error);
/* Refuses a device that reads a subnormal f16 as zero. */
pm_status pm_vk_probe_subnormals(pm_vk_device *device, pm_error *error);

/* codebooks.c. Gives the dispatch the address of the scheme's codebook, if it has one. */
pm_status pm_vk_bind_codebook(pm_vk_device *device, const pm_scheme *scheme,
                              pm_vk_dispatch *dispatch, pm_error *error);
void pm_vk_codebooks_close(pm_vk_device *device);

/* packer.c */
pm_status pm_vk_enqueue_packing(pm_device *base, const pm_device_packing *work,
                                void *command_buffer, pm_error *error);

/* routes.c. Sets the rates too. */
pm_status pm_vk_routes_open(pm_vk_device *device, pm_error *error);

/* program.c */
pm_status pm_vk_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                        pm_error *error);
pm_status pm_vk_enqueue(pm_device *base, const pm_program *program, const pm_location *bindings,
                        void *command_buffer, pm_error *error);
void pm_vk_discard(pm_device *base, pm_program *compiled);
pm_status pm_vk_capture(pm_device *base, const pm_program *program, const pm_location *bindings,
                        pm_replay **captured, pm_error *error);
pm_status pm_vk_replay_submit(pm_device *base, pm_replay *replay, pm_error *error);
pm_status pm_vk_replay_wait(pm_device *base, pm_replay *replay, double *seconds, pm_error *error);
void pm_vk_replay_discard(pm_device *base, pm_replay *replay);

#endif
