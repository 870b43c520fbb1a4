#include "kept_pipelines.h"

#include "backends/vulkan/kernels.h"

#include <string.h>

typedef struct kept_pipeline {
    VkDevice device;
    size_t code_size;
    uint32_t constants[CONSTANT_COUNT];
    VkPipelineLayout layout; /* like the context's, which it outlives */
    VkPipeline handle;
} kept_pipeline;

static kept_pipeline kept[64];
static size_t kept_count;

static VkResult compile(VkComputePipelineCreateInfo info, kept_pipeline *made) {
    VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(pm_vk_arguments)};
    VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                         .pushConstantRangeCount = 1,
                                         .pPushConstantRanges = &range};
    VkResult result = driver.real.CreatePipelineLayout(made->device, &layout, NULL, &made->layout);
    if (result != VK_SUCCESS) return result;
    info.layout = made->layout;
    return driver.real.CreateComputePipelines(made->device, VK_NULL_HANDLE, 1, &info, NULL,
                                              &made->handle);
}

VkResult kept_pipeline_for(VkDevice device, VkComputePipelineCreateInfo info, size_t code_size,
                           VkPipeline *pipeline) {
    if (kept_count == PM_COUNT(kept)) return VK_ERROR_TOO_MANY_OBJECTS;
    kept_pipeline *wanted = &kept[kept_count], *found = kept;
    *wanted = (kept_pipeline){device, .code_size = code_size};
    memcpy(wanted->constants, info.stage.pSpecializationInfo->pData, sizeof wanted->constants);
    while (found->device != device || found->code_size != code_size ||
           memcmp(found->constants, wanted->constants, sizeof found->constants) != 0)
        found++;
    VkResult result = found == wanted ? compile(info, found) : VK_SUCCESS;
    kept_count += found == wanted && result == VK_SUCCESS;
    *pipeline = found->handle;
    return result;
}

void kept_pipelines_destroy(VkDevice device) {
    for (size_t i = kept_count; i-- > 0;) {
        if (kept[i].device != device) continue;
        driver.real.DestroyPipeline(device, kept[i].handle, NULL);
        driver.real.DestroyPipelineLayout(device, kept[i].layout, NULL);
        kept[i] = kept[--kept_count];
    }
}
