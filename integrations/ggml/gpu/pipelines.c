/* The embedded shaders, and their pipelines, which are kept until the device closes. */
#include "dispatch.h"

/* clang-format off */
static const uint32_t map[] =
#include "plugin_map.spv.inc"
, move[] =
#include "plugin_move.spv.inc"
, norm[] =
#include "plugin_norm.spv.inc"
, softmax[] =
#include "plugin_softmax.spv.inc"
, rope[] =
#include "plugin_rope.spv.inc"
, sort[] =
#include "plugin_sort.spv.inc"
, mix[] =
#include "plugin_mix.spv.inc"
, attention_plain[] =
#include "plugin_attention_plain.spv.inc"
, attention_matrix[] =
#include "plugin_attention_matrix.spv.inc"
, attention_join[] =
#include "plugin_attention_join.spv.inc"
;

#define MODULE(code) {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, NULL, 0, sizeof(code), code}
/* clang-format on */

static const VkShaderModuleCreateInfo modules[SHADER_COUNT] = {
    [SHADER_MAP] = MODULE(map),
    [SHADER_MOVE] = MODULE(move),
    [SHADER_NORM] = MODULE(norm),
    [SHADER_SOFTMAX] = MODULE(softmax),
    [SHADER_ROPE] = MODULE(rope),
    [SHADER_SORT] = MODULE(sort),
    [SHADER_MIX] = MODULE(mix),
    [SHADER_ATTENTION_PLAIN] = MODULE(attention_plain),
    [SHADER_ATTENTION_MATRIX] = MODULE(attention_matrix),
    [SHADER_ATTENTION_JOIN] = MODULE(attention_join)};

/* A model needs a few dozen, so a list will do. */
struct pipeline {
    pipeline *next;
    kernel kernel;
    VkPipeline handle;
};

pm_status pipelines_open(gpu *self, pm_error *error) {
    VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(any_arguments)};
    VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &constants};
    VkPipelineLayout layout;
    VULKAN_TRY(self->vk.CreatePipelineLayout(self->handles.device, &info, NULL, &layout),
               "create a pipeline layout");
    self->layout = layout;
    return PM_OK;
}

void pipelines_close(gpu *self) {
    for (pipeline *entry = self->pipelines, *next; entry; entry = next) {
        next = entry->next;
        self->vk.DestroyPipeline(self->handles.device, entry->handle, NULL);
        free(entry);
    }
    if (self->layout) self->vk.DestroyPipelineLayout(self->handles.device, self->layout, NULL);
}

static VkResult compile(const gpu *self, pipeline *entry) {
    VkDevice handle = self->handles.device;
    VkShaderModule module;
    VkResult result =
        self->vk.CreateShaderModule(handle, &modules[entry->kernel.shader], NULL, &module);
    if (result != VK_SUCCESS) return result;
    VkSpecializationMapEntry places[CONSTANT_COUNT];
    for (uint32_t id = 0; id < CONSTANT_COUNT; id++)
        places[id] = (VkSpecializationMapEntry){id, id * sizeof(uint32_t), sizeof(uint32_t)};
    VkSpecializationInfo constants = {CONSTANT_COUNT, places, sizeof entry->kernel.constants,
                                      entry->kernel.constants};
    /* With this flag, subgroups are whole and of the size that the device reports. */
    VkPipelineShaderStageCreateInfo stage = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
        .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
        .stage = VK_SHADER_STAGE_COMPUTE_BIT,
        .module = module,
        .pName = "main",
        .pSpecializationInfo = &constants};
    VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = stage,
                                        .layout = self->layout};
    result =
        self->vk.CreateComputePipelines(handle, VK_NULL_HANDLE, 1, &info, NULL, &entry->handle);
    self->vk.DestroyShaderModule(handle, module, NULL);
    return result;
}

pm_status pipeline_for(gpu *self, const kernel *wanted, VkPipeline *found, pm_error *error) {
    pipeline *entry = self->pipelines;
    while (entry && memcmp(&entry->kernel, wanted, sizeof *wanted) != 0) entry = entry->next;
    if (!entry) {
        entry = malloc(sizeof *entry);
        if (!entry) return NO_MEMORY(error, "a pipeline");
        *entry = (pipeline){.next = self->pipelines, .kernel = *wanted};
        VkResult result = compile(self, entry);
        if (result < VK_SUCCESS) {
            free(entry);
            return vulkan_status(result, "compile a kernel", error);
        }
        self->pipelines = entry;
    }
    *found = entry->handle;
    return PM_OK;
}
