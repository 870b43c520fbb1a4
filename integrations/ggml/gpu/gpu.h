/* The plug-in's own side of a Vulkan device, which the library has created. */
#ifndef PLUGIN_GPU_H
#define PLUGIN_GPU_H

#include "shaders/interface.h"
#include "storage.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

/* clang-format off */
#define VULKAN_FUNCTIONS(X) \
    X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties2) \
    X(GetPhysicalDeviceMemoryProperties2) X(QueueSubmit) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
    X(BeginCommandBuffer) X(EndCommandBuffer) \
    X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) \
    X(CmdUpdateBuffer) X(CmdFillBuffer)
#define DECLARE_FUNCTION(name) PFN_vk##name name;
typedef struct vulkan_functions { VULKAN_FUNCTIONS(DECLARE_FUNCTION) } vulkan_functions;

#define DECLARE_INDEX(id, name) name = (id),
enum { CONSTANTS(DECLARE_INDEX) };
/* clang-format on */

typedef enum shader {
    SHADER_MAP,
    SHADER_MOVE,
    SHADER_NORM,
    SHADER_SOFTMAX,
    SHADER_ROPE,
    SHADER_SORT,
    SHADER_MIX,
    SHADER_ATTENTION_PLAIN,
    SHADER_ATTENTION_MATRIX,
    SHADER_ATTENTION_JOIN,
    SHADER_COUNT
} shader;

typedef struct kernel {
    shader shader;
    uint32_t constants[CONSTANT_COUNT];
} kernel;

/* What kernels are shaped by. */
typedef struct capabilities {
    uint32_t lanes, most_threads, shared_bytes;
    uint32_t fragment_rows, fragment_columns, fragment_depth; /* 0 without matrix units */
} capabilities;

/* Small writes, gathered in one command buffer. */
typedef struct uploads {
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkFence fence;
    bool is_open, is_running;
    uint64_t bytes;
} uploads;

typedef struct pipeline pipeline;
typedef struct program program;

typedef struct gpu {
    pm_vulkan_device handles;
    vulkan_functions vk;
    capabilities can;
    bool reports_budget, fuses;
    VkPipelineLayout layout;
    pipeline *pipelines;
    uploads uploads;
    program *programs; /* the last used first */
    storage *partials; /* for attention's splits; NULL until it is needed */
} gpu;

/* vulkan.c */
pm_status vulkan_status(VkResult result, const char *action, pm_error *error);
#define VULKAN_TRY(call, action) TRY(vulkan_status(call, action, error))
/* Fills in the gpu's handles, functions and capabilities. */
pm_status vulkan_examine(device *own, pm_error *error);
uint64_t vulkan_free_bytes(device *own);

/* pipelines.c */
pm_status pipelines_open(gpu *self, pm_error *error);
void pipelines_close(gpu *self);
/* Compiles on first use. */
pm_status pipeline_for(gpu *self, const kernel *wanted, VkPipeline *found, pm_error *error);

/* uploads.c */
pm_status uploads_open(gpu *self, pm_error *error);
void uploads_close(gpu *self);
bool uploads_add(storage *target, uint64_t offset, const void *data, uint8_t value, uint64_t size);
/* Whatever is submitted afterwards sees the writes. */
pm_status uploads_submit(gpu *self, pm_error *error);
pm_status uploads_finish(device *own, pm_error *error);

/* arrange.c */
void arrange_graph(gg_backend *theirs, gg_graph *graph);

#endif
