/* The plug-in's side of the library's Vulkan device: its functions, its capabilities, and the
 * pipelines of our shaders. */
#ifndef PLUGIN_VULKAN_H
#define PLUGIN_VULKAN_H

#include "common/storage.h"
#include "shaders/interface.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

/* clang-format off */
#define VULKAN_FUNCTIONS(X) \
    X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties2) \
    X(GetPhysicalDeviceMemoryProperties2) X(QueueSubmit) \
    X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
    X(BeginCommandBuffer) X(EndCommandBuffer) \
    X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) X(GetFenceStatus) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(BindBufferMemory) \
    X(AllocateMemory) X(FreeMemory) X(MapMemory) \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) \
    X(CmdUpdateBuffer) X(CmdFillBuffer) X(CmdCopyBuffer)
#define DECLARE_FUNCTION(name) PFN_vk##name name;
typedef struct vulkan_functions { VULKAN_FUNCTIONS(DECLARE_FUNCTION) } vulkan_functions;

#define DECLARE_INDEX(id, name) name = (id),
enum { CONSTANTS(DECLARE_INDEX) };
/* clang-format on */

typedef enum shader {
    SHADER_ELEMENTWISE,
    SHADER_COPY,
    SHADER_NORM,
    SHADER_SOFTMAX,
    SHADER_ROPE,
    SHADER_ARGSORT,
    SHADER_EXPERT_SUM,
    SHADER_PLAIN,
    SHADER_CONCAT,
    SHADER_ADD_ID,
    SHADER_SCAN,
    SHADER_SSM_CONV,
    SHADER_SSM_SCAN,
    SHADER_DELTA_NET,
    SHADER_INDEXER,
    SHADER_TOP_K_MASK,
    SHADER_ATTENTION_SCALAR,
    SHADER_ATTENTION_COOPMAT,
    SHADER_ATTENTION_REDUCE,
    SHADER_COUNT
} shader;

typedef union any_arguments {
    Arguments common;
    NormArguments norm;
    ConvolutionArguments convolution;
    ExpertSumArguments expert_sum;
    PlainArguments plain;
    ConcatArguments concat;
    AddIdArguments add_id;
    SoftmaxArguments softmax;
    ScanArguments scan;
    RopeArguments rope;
    SsmScanArguments ssm_scan;
    DeltaNetArguments delta_net;
    IndexerArguments indexer;
    TopKMaskArguments top_k_mask;
    AttentionArguments attention;
    ReduceArguments reduce;
} any_arguments;

_Static_assert(sizeof(any_arguments) <= 128, "Vulkan promises no more push constants");

typedef struct kernel {
    shader shader;
    uint32_t constants[CONSTANT_COUNT];
} kernel;

/* The device's properties that decide the shapes of kernels. */
typedef struct capabilities {
    uint32_t subgroup_size, max_threads, shared_bytes, workspace_bytes;
    uint32_t mma_m, mma_n, mma_k; /* 0 without matrix units */
} capabilities;

typedef struct batches batches;
typedef struct pinned pinned;
typedef struct transfers transfers;
typedef struct pipeline pipeline;
typedef struct program program;
typedef struct verdict verdict;

typedef struct gpu {
    pm_context *context;
    pm_vulkan_device handles;
    vulkan_functions vk;
    capabilities caps;
    bool reports_budget, is_software;
    bool has_new_graph;     /* ggml's scheduler has split one since we last computed */
    char declined_ops[256]; /* that the user has been told of */
    VkPipelineLayout layout;
    pipeline *pipelines;
    verdict *verdicts; /* of the self-check */
    batches *batches;
    transfers *transfers;
    pinned *pinned;
    program *programs; /* the last used first */
    /* Graphs take turns, so all recordings and attention's splits share it. It is NULL until the
     * first graph. */
    storage *workspace;
} gpu;

pm_status vulkan_status(VkResult result, const char *action, pm_error *error);
#define VULKAN_TRY(call, action) TRY(vulkan_status(call, action, error))

/* Fills in the device's `gpu`, which starts as zeros. Close it even after a failure. */
pm_status vulkan_open(device *own, pm_error *error);
void vulkan_close(gpu *self);
uint64_t vulkan_free_bytes(device *own);
/* A pipeline is compiled on first use, and kept until the device closes. */
pm_status pipeline_for(gpu *self, const kernel *wanted, VkPipeline *found, pm_error *error);

#endif
