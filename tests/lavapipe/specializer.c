/* A Vulkan driver that is lavapipe, except that a compute shader is specialized and rid of its dead
 * code before lavapipe sees it. lavapipe inlines every call first and looks at the constants later,
 * which for one kernel takes seconds and a gigabyte. Layers sit above, and see the original.
 *
 * It links lavapipe, so the loader finds the other entry points there. */
#include <dlfcn.h>
#include <spirv-tools/libspirv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_icd.h>

/* From the SPIR-V specification. */
enum { HEADER_WORDS = 5, DECORATION_SPEC_ID = 1 };
enum { OP_SPEC_TRUE = 48, OP_SPEC_FALSE = 49, OP_SPEC_CONSTANT = 50, OP_DECORATE = 71 };

static const char *const PASSES[] = {"--freeze-spec-const", "--fold-spec-const-op-composite",
                                     "--eliminate-dead-branches", "--eliminate-dead-functions"};

/* What a VkShaderModule of this driver points to. */
typedef struct shader {
    size_t count;
    uint32_t words[];
} shader;

static _Atomic PFN_vkGetDeviceProcAddr lavapipe_device_function;
#define LAVAPIPE(device, name) ((PFN_##name)lavapipe_device_function(device, #name))

static shader *shader_of(const uint32_t *words, size_t count) {
    shader *self = malloc(sizeof *self + count * sizeof *words);
    if (!self) return NULL;
    self->count = count;
    memcpy(self->words, words, count * sizeof *words);
    return self;
}

static uint32_t opcode_of(const uint32_t *instruction) { return *instruction & 0xffff; }
static uint32_t length_of(const uint32_t *instruction) { return *instruction >> 16; }

/* NOLINTBEGIN(bugprone-macro-parentheses): `at` is declared here. */
#define EACH_INSTRUCTION(at, self)                                                                 \
    for (uint32_t *at = (self)->words + HEADER_WORDS; at < (self)->words + (self)->count;          \
         at += length_of(at))
/* NOLINTEND(bugprone-macro-parentheses) */

/* Makes `value` the default of the constant whose result id is `target`. */
static void set_default(shader *self, uint32_t target, const void *value, size_t size) {
    EACH_INSTRUCTION(at, self) {
        uint32_t opcode = opcode_of(at);
        if (opcode < OP_SPEC_TRUE || opcode > OP_SPEC_CONSTANT || at[2] != target) continue;
        if (opcode == OP_SPEC_CONSTANT) {
            memcpy(at + 3, value, size);
        } else {
            bool is_true = memcmp(value, &(VkBool32){VK_FALSE}, size) != 0;
            *at = length_of(at) << 16 | (is_true ? OP_SPEC_TRUE : OP_SPEC_FALSE);
        }
        return;
    }
}

/* Several constants may have the same SpecId, as the workgroup's size does. */
static void set_defaults(shader *self, const VkSpecializationInfo *constants) {
    EACH_INSTRUCTION(at, self) {
        if (opcode_of(at) != OP_DECORATE || at[2] != DECORATION_SPEC_ID) continue;
        for (uint32_t i = 0; i < constants->mapEntryCount; i++) {
            const VkSpecializationMapEntry *entry = &constants->pMapEntries[i];
            if (entry->constantID == at[3])
                set_default(self, at[1], (const char *)constants->pData + entry->offset,
                            entry->size);
        }
    }
}

static spv_binary prune(const shader *self) {
    spv_optimizer_t *optimizer = spvOptimizerCreate(SPV_ENV_VULKAN_1_4);
    spv_optimizer_options options = spvOptimizerOptionsCreate();
    spvOptimizerOptionsSetRunValidator(options, false);
    bool ready = true;
    for (size_t i = 0; i < sizeof PASSES / sizeof *PASSES; i++)
        ready &= spvOptimizerRegisterPassFromFlag(optimizer, PASSES[i]);
    spv_binary result = NULL;
    if (!ready || spvOptimizerRun(optimizer, self->words, self->count, &result, options))
        fputs("the tests' driver could not specialize a shader\n", stderr);
    spvOptimizerOptionsDestroy(options);
    spvOptimizerDestroy(optimizer);
    return result;
}

static spv_binary specialize(const shader *original, const VkSpecializationInfo *constants) {
    shader *copy = shader_of(original->words, original->count);
    if (!copy) return NULL;
    if (constants) set_defaults(copy, constants);
    spv_binary result = prune(copy);
    free(copy);
    return result;
}

static VkResult create_module(VkDevice device, const VkShaderModuleCreateInfo *info,
                              const VkAllocationCallbacks *allocator, VkShaderModule *module) {
    (void)device, (void)allocator;
    *module = (VkShaderModule)shader_of(info->pCode, info->codeSize / sizeof *info->pCode);
    return *module ? VK_SUCCESS : VK_ERROR_OUT_OF_HOST_MEMORY;
}

static void destroy_module(VkDevice device, VkShaderModule module,
                           const VkAllocationCallbacks *allocator) {
    (void)device, (void)allocator;
    free(module);
}

static VkResult create_pipeline(VkDevice device, VkPipelineCache cache,
                                VkComputePipelineCreateInfo info,
                                const VkAllocationCallbacks *allocator, VkPipeline *pipeline) {
    PFN_vkCreateComputePipelines create = LAVAPIPE(device, vkCreateComputePipelines);
    if (!info.stage.module) return create(device, cache, 1, &info, allocator, pipeline);

    spv_binary code = specialize((const shader *)info.stage.module, info.stage.pSpecializationInfo);
    if (!code) return VK_ERROR_UNKNOWN;
    VkShaderModuleCreateInfo module = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                       .pNext = info.stage.pNext,
                                       .codeSize = code->wordCount * sizeof *code->code,
                                       .pCode = code->code};
    info.stage.pNext = &module;
    info.stage.module = VK_NULL_HANDLE;
    info.stage.pSpecializationInfo = NULL;
    VkResult result = create(device, cache, 1, &info, allocator, pipeline);
    spvBinaryDestroy(code);
    return result;
}

static VkResult create_pipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                 const VkComputePipelineCreateInfo *infos,
                                 const VkAllocationCallbacks *allocator, VkPipeline *pipelines) {
    VkResult result = VK_SUCCESS;
    for (uint32_t i = 0; i < count; i++) {
        pipelines[i] = VK_NULL_HANDLE;
        if (result == VK_SUCCESS)
            result = create_pipeline(device, cache, infos[i], allocator, &pipelines[i]);
    }
    return result;
}

static PFN_vkVoidFunction device_function(VkDevice device, const char *name);

static PFN_vkVoidFunction replaced(const char *name, PFN_vkVoidFunction lavapipes) {
    if (!lavapipes) return NULL;
    if (strcmp(name, "vkGetDeviceProcAddr") == 0) return (PFN_vkVoidFunction)device_function;
    if (strcmp(name, "vkCreateShaderModule") == 0) return (PFN_vkVoidFunction)create_module;
    if (strcmp(name, "vkDestroyShaderModule") == 0) return (PFN_vkVoidFunction)destroy_module;
    if (strcmp(name, "vkCreateComputePipelines") == 0) return (PFN_vkVoidFunction)create_pipelines;
    return lavapipes;
}

static PFN_vkVoidFunction device_function(VkDevice device, const char *name) {
    return replaced(name, lavapipe_device_function(device, name));
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *pName) {
    PFN_vkGetInstanceProcAddr next = (PFN_vkGetInstanceProcAddr)dlsym(RTLD_NEXT, __func__);
    PFN_vkVoidFunction found = next(instance, pName);
    if (found && strcmp(pName, "vkGetDeviceProcAddr") == 0)
        lavapipe_device_function = (PFN_vkGetDeviceProcAddr)found;
    return replaced(pName, found);
}
