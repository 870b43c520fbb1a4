/* The Vulkan loader, opened at run time so that the library also works where there is none. */
#ifndef PM_VULKAN_API_H
#define PM_VULKAN_API_H

#include "core/error.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan.h>

/* clang-format off */
#define PM_VK_INSTANCE_FUNCTIONS(X) \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceQueueFamilyProperties) \
    X(CreateDevice) X(GetDeviceProcAddr)

/* NULL where the extension is missing. */
#define PM_VK_OPTIONAL_FUNCTIONS(X) \
    X(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) X(GetPipelineExecutableStatisticsKHR) \
    X(CreateDebugUtilsMessengerEXT) X(DestroyDebugUtilsMessengerEXT)

#define PM_VK_DEVICE_FUNCTIONS(X) \
    X(DestroyDevice) X(GetDeviceQueue) X(QueueSubmit) X(QueueWaitIdle) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) \
    X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
    X(BeginCommandBuffer) X(EndCommandBuffer) \
    X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) X(GetFenceStatus) \
    X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) \
    X(CmdCopyBuffer) X(CmdFillBuffer) X(CmdResetQueryPool) X(CmdWriteTimestamp)

#define PM_VK_DECLARE(name) PFN_vk##name name;

typedef struct pm_vk_api {
    void *library; /* NULL if the instance is an engine's */
    VkInstance instance;
    uint32_t version;
    VkDebugUtilsMessengerEXT messenger;
    PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
    PM_VK_INSTANCE_FUNCTIONS(PM_VK_DECLARE)
    PM_VK_OPTIONAL_FUNCTIONS(PM_VK_DECLARE)
    PM_VK_DEVICE_FUNCTIONS(PM_VK_DECLARE)
} pm_vk_api;
/* clang-format on */

/* With $PACKMUL_VULKAN_VALIDATE=1 it turns the validation layer on, whose findings go to `log` as
 * errors. `log` must outlive the instance. After a failure there is nothing to close. */
pm_status pm_vk_api_open(pm_vk_api *api, const pm_logger *log, pm_error *error);
pm_status pm_vk_api_adopt(pm_vk_api *api, const pm_vulkan_device *engine, pm_error *error);
pm_status pm_vk_api_load_device(pm_vk_api *api, VkDevice device, pm_error *error);
void pm_vk_api_close(pm_vk_api *api);

bool pm_vk_switch_is_on(const char *variable);

/* Our status for a result, with a message such as "cannot allocate memory: out of device memory".
 */
pm_status pm_vk_status(VkResult result, const char *action, pm_error *error);

#define PM_VK_TRY(call, action) PM_TRY(pm_vk_status(call, action, error))

#endif
