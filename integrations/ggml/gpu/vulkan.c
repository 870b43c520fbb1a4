/* What the plug-in has to know of the library's Vulkan device. */
#include "gpu.h"

pm_status vulkan_status(VkResult result, const char *action, pm_error *error) {
    if (result >= VK_SUCCESS) return PM_OK;
    pm_status status = result == VK_ERROR_OUT_OF_HOST_MEMORY     ? PM_ERROR_HOST_MEMORY
                       : result == VK_ERROR_OUT_OF_DEVICE_MEMORY ? PM_ERROR_DEVICE_MEMORY
                       : result == VK_ERROR_DEVICE_LOST          ? PM_ERROR_DEVICE_LOST
                                                                 : PM_ERROR_DRIVER;
    return FAIL(error, status, "cannot %s: %s (VkResult %d)", action, pm_status_name(status),
                result);
}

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

/* The largest that attention_matrix.comp can use, whose lanes take at least 8 scores each. */
static void find_fragment_shape(gpu *self) {
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list_shapes =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)look_up(
            self, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[128];
    uint32_t count = COUNT(shapes);
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!list_shapes || list_shapes(self->handles.physical_device, &count, shapes) < 0) return;
    capabilities *can = &self->can;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++) {
        bool usable = s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation &&
                      s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
                      s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType &&
                      is_8_or_16(s->MSize) && is_8_or_16(s->NSize) && is_8_or_16(s->KSize) &&
                      can->lanes >= s->MSize && can->lanes / s->MSize <= TILE / 8;
        if (!usable || s->MSize * s->NSize * s->KSize <=
                           can->fragment_rows * can->fragment_columns * can->fragment_depth)
            continue;
        can->fragment_rows = s->MSize;
        can->fragment_columns = s->NSize;
        can->fragment_depth = s->KSize;
    }
}

pm_status vulkan_examine(device *own, pm_error *error) {
    gpu *self = own->gpu;
    pm_device_info info = PM_INIT(pm_device_info);
    self->handles = (pm_vulkan_device)PM_INIT(pm_vulkan_device);
    TRY(pm_context_device(own->context, &info, error));
    TRY(pm_vulkan_get_device(own->context, &self->handles, error));
    TRY(load_functions(self, error));
    self->can = (capabilities){.lanes = info.subgroup_size,
                               .most_threads = (uint32_t)own->limits.threads,
                               .shared_bytes = (uint32_t)own->limits.shared};
    if (strstr(info.features, "matrix")) find_fragment_shape(self);
    self->reports_budget = has_extension(self, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    return PM_OK;
}

uint64_t vulkan_free_bytes(device *own) {
    const gpu *self = own->gpu;
    if (!self->reports_budget)
        return own->total_bytes - smaller(own->total_bytes, own->allocated_bytes);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 memory = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget};
    self->vk.GetPhysicalDeviceMemoryProperties2(self->handles.physical_device, &memory);
    uint64_t most = 0;
    for (uint32_t i = 0; i < memory.memoryProperties.memoryHeapCount; i++) {
        uint64_t left = budget.heapBudget[i] - smaller(budget.heapBudget[i], budget.heapUsage[i]);
        if (memory.memoryProperties.memoryHeaps[i].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            most = larger(most, left);
    }
    return smaller(most, own->total_bytes);
}
