#include "vulkan.h"

pm_status vulkan_status(VkResult result, const char *action, pm_error *error) {
    if (result >= VK_SUCCESS) return PM_OK;
    pm_status status = result == VK_ERROR_OUT_OF_HOST_MEMORY     ? PM_ERROR_HOST_MEMORY
                       : result == VK_ERROR_OUT_OF_DEVICE_MEMORY ? PM_ERROR_DEVICE_MEMORY
                       : result == VK_ERROR_DEVICE_LOST          ? PM_ERROR_DEVICE_LOST
                                                                 : PM_ERROR_DRIVER;
    return FAIL(error, status, "cannot %s: %s (VkResult %d)", action, pm_status_name(status),
                result);
}

/* ---- Pipelines ---- */

/* clang-format off */
static const uint32_t elementwise[] =
#include "plugin_elementwise.spv.inc"
, copy[] =
#include "plugin_copy.spv.inc"
, norm[] =
#include "plugin_norm.spv.inc"
, softmax[] =
#include "plugin_softmax.spv.inc"
, rope[] =
#include "plugin_rope.spv.inc"
, argsort[] =
#include "plugin_argsort.spv.inc"
, expert_sum[] =
#include "plugin_expert_sum.spv.inc"
, plain[] =
#include "plugin_plain.spv.inc"
, concat[] =
#include "plugin_concat.spv.inc"
, add_id[] =
#include "plugin_add_id.spv.inc"
, scan[] =
#include "plugin_scan.spv.inc"
, ssm_conv[] =
#include "plugin_ssm_conv.spv.inc"
, ssm_scan[] =
#include "plugin_ssm_scan.spv.inc"
, delta_net[] =
#include "plugin_delta_net.spv.inc"
, indexer[] =
#include "plugin_indexer.spv.inc"
, top_k_mask[] =
#include "plugin_top_k_mask.spv.inc"
, attention_scalar[] =
#include "plugin_attention_scalar.spv.inc"
, attention_coopmat[] =
#include "plugin_attention_coopmat.spv.inc"
, attention_reduce[] =
#include "plugin_attention_reduce.spv.inc"
;

#define MODULE(code) {code, sizeof(code)}
/* clang-format on */

typedef struct spirv {
    const uint32_t *code;
    size_t size;
} spirv;

static const spirv modules[SHADER_COUNT] = {[SHADER_ELEMENTWISE] = MODULE(elementwise),
                                            [SHADER_COPY] = MODULE(copy),
                                            [SHADER_NORM] = MODULE(norm),
                                            [SHADER_SOFTMAX] = MODULE(softmax),
                                            [SHADER_ROPE] = MODULE(rope),
                                            [SHADER_ARGSORT] = MODULE(argsort),
                                            [SHADER_EXPERT_SUM] = MODULE(expert_sum),
                                            [SHADER_PLAIN] = MODULE(plain),
                                            [SHADER_CONCAT] = MODULE(concat),
                                            [SHADER_ADD_ID] = MODULE(add_id),
                                            [SHADER_SCAN] = MODULE(scan),
                                            [SHADER_SSM_CONV] = MODULE(ssm_conv),
                                            [SHADER_SSM_SCAN] = MODULE(ssm_scan),
                                            [SHADER_DELTA_NET] = MODULE(delta_net),
                                            [SHADER_INDEXER] = MODULE(indexer),
                                            [SHADER_TOP_K_MASK] = MODULE(top_k_mask),
                                            [SHADER_ATTENTION_SCALAR] = MODULE(attention_scalar),
                                            [SHADER_ATTENTION_COOPMAT] = MODULE(attention_coopmat),
                                            [SHADER_ATTENTION_REDUCE] = MODULE(attention_reduce)};

/* A model needs a few dozen, so a list will do. */
struct pipeline {
    pipeline *next;
    kernel kernel;
    VkPipeline handle;
};

static pm_status create_layout(gpu *self, pm_error *error) {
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

void vulkan_close(gpu *self) {
    for (pipeline *entry = self->pipelines, *next; entry; entry = next) {
        next = entry->next;
        self->vk.DestroyPipeline(self->handles.device, entry->handle, NULL);
        free(entry);
    }
    if (self->layout) self->vk.DestroyPipelineLayout(self->handles.device, self->layout, NULL);
}

static pm_status compile(const gpu *self, pipeline *entry, pm_error *error) {
    VkDevice handle = self->handles.device;
    const spirv *source = &modules[entry->kernel.shader];
    uint64_t number;
    TRY(pm_vulkan_create_shader(self->context, source->code, source->size, &number, error));
    VkShaderModule module;
    memcpy((void *)&module, &number, sizeof number);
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
    VkResult result =
        self->vk.CreateComputePipelines(handle, VK_NULL_HANDLE, 1, &info, NULL, &entry->handle);
    self->vk.DestroyShaderModule(handle, module, NULL);
    return vulkan_status(result, "compile a kernel", error);
}

pm_status pipeline_for(gpu *self, const kernel *wanted, VkPipeline *found, pm_error *error) {
    pipeline *entry = self->pipelines;
    while (entry && memcmp(&entry->kernel, wanted, sizeof *wanted) != 0) entry = entry->next;
    if (!entry) {
        entry = malloc(sizeof *entry);
        if (!entry) return NO_MEMORY(error, "a pipeline");
        *entry = (pipeline){.next = self->pipelines, .kernel = *wanted};
        pm_status status = compile(self, entry, error);
        if (status != PM_OK) {
            free(entry);
            return status;
        }
        self->pipelines = entry;
    }
    *found = entry->handle;
    return PM_OK;
}

/* ---- The device ---- */

static PFN_vkVoidFunction look_up(const gpu *self, const char *name) {
    return ((PFN_vkGetInstanceProcAddr)self->handles.get_instance_proc_addr)(self->handles.instance,
                                                                             name);
}

static pm_status load_functions(gpu *self, pm_error *error) {
    vulkan_functions loaded;
#define LOAD(name)                                                                                 \
    if (!(loaded.name = (PFN_vk##name)look_up(self, "vk" #name)))                                  \
        return FAIL(error, PM_ERROR_DRIVER, "the Vulkan driver lacks vk" #name);
    VULKAN_FUNCTIONS(LOAD)
    self->vk = loaded;
    return PM_OK;
}

static bool has_extension(const gpu *self, const char *name) {
    VkPhysicalDevice physical = self->handles.physical_device;
    uint32_t count = 0;
    self->vk.EnumerateDeviceExtensionProperties(physical, NULL, &count, NULL);
    VkExtensionProperties *list = calloc(count + 1, sizeof *list);
    bool found = false;
    if (list && self->vk.EnumerateDeviceExtensionProperties(physical, NULL, &count, list) >= 0) {
        for (uint32_t i = 0; i < count; i++) found |= strcmp(list[i].extensionName, name) == 0;
    }
    free(list);
    return found;
}

static bool is_8_or_16(uint32_t side) { return side == 8 || side == 16; }

/* The largest that attention_coopmat.comp can use, whose lanes take at least 8 scores each. */
static void find_mma_shape(gpu *self) {
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list_shapes =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)look_up(
            self, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[128];
    uint32_t count = COUNT(shapes);
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!list_shapes || list_shapes(self->handles.physical_device, &count, shapes) < 0) return;
    capabilities *caps = &self->caps;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++) {
        bool usable = s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation &&
                      s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
                      s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType &&
                      is_8_or_16(s->MSize) && is_8_or_16(s->NSize) && is_8_or_16(s->KSize) &&
                      caps->subgroup_size >= s->MSize &&
                      caps->subgroup_size / s->MSize <= KV_TILE / 8;
        if (!usable || s->MSize * s->NSize * s->KSize <= caps->mma_m * caps->mma_n * caps->mma_k)
            continue;
        caps->mma_m = s->MSize;
        caps->mma_n = s->NSize;
        caps->mma_k = s->KSize;
    }
}

pm_status vulkan_open(device *own, pm_error *error) {
    enum { WORKSPACE_BYTES = 10 << 20, INTEL = 0x8086 };
    gpu *self = own->gpu;
    pm_device_info info = PM_INIT(pm_device_info);
    self->handles = (pm_vulkan_device)PM_INIT(pm_vulkan_device);
    TRY(pm_context_device(own->context, &info, error));
    TRY(pm_vulkan_get_device(own->context, &self->handles, error));
    TRY(load_functions(self, error));
    self->caps = (capabilities){.subgroup_size = info.subgroup_size,
                                .max_threads = (uint32_t)own->limits.threads,
                                .shared_bytes = (uint32_t)own->limits.shared,
                                .workspace_bytes =
                                    (uint32_t)min_u64(WORKSPACE_BYTES, own->limits.allocation)};
    if (strstr(info.features, "matrix")) find_mma_shape(self);
    /* ggml has found Alchemist's matrix units slower. Intel's later ones are 16 wide. */
    if (info.vendor_id == INTEL && self->caps.mma_n == 8)
        self->caps.mma_m = self->caps.mma_n = self->caps.mma_k = 0;
    self->context = own->context;
    self->is_software = info.kind == PM_DEVICE_SOFTWARE_GPU;
    self->reports_budget = has_extension(self, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    return create_layout(self, error);
}

uint64_t vulkan_free_bytes(device *own) {
    const gpu *self = own->gpu;
    if (!self->reports_budget)
        return own->total_bytes - min_u64(own->total_bytes, own->allocated_bytes);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 memory = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget};
    self->vk.GetPhysicalDeviceMemoryProperties2(self->handles.physical_device, &memory);
    /* On an integrated GPU the library goes on to the next heap when one is full. */
    bool is_integrated = own->type == GGML_BACKEND_DEVICE_TYPE_IGPU;
    uint64_t found = 0;
    for (uint32_t i = 0; i < memory.memoryProperties.memoryHeapCount; i++) {
        const VkMemoryHeap *heap = &memory.memoryProperties.memoryHeaps[i];
        uint64_t allowed = min_u64(budget.heapBudget[i], heap->size);
        uint64_t left = allowed - min_u64(allowed, budget.heapUsage[i]);
        if (is_integrated)
            found += left;
        else if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            found = max_u64(found, left);
    }
    return min_u64(found, own->total_bytes);
}
