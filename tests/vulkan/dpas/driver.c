/* A Vulkan driver that is the one it is linked with, but offers dpas.glsl's matrices. It replaces
 * each shader module for which $PACKMUL_TEST_MODULES has a file, named by the module's size. */
static void *replace_shapes(const char *name, void *real);
#define REPLACE_IN_INSTANCE replace_shapes
#include "../../plugin/wrapping_driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan_core.h>

static PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR real_shapes;
static VkResult shapes(VkPhysicalDevice device, uint32_t *count,
                       VkCooperativeMatrixPropertiesKHR *list) {
    VkResult result = real_shapes(device, count, list);
    for (uint32_t i = 0; list && i < *count; i++) {
        list[i].MSize = 8;
        list[i].NSize = 4;
        list[i].KSize = 16;
    }
    return result;
}

static void *replace_shapes(const char *name, void *real) {
    if (!real || strcmp(name, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR") != 0)
        return real;
    real_shapes = (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)real;
    return (void *)shapes;
}

look_up vk_icdGetPhysicalDeviceProcAddr;
void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    return vk_icdGetInstanceProcAddr(instance, name);
}

static PFN_vkCreateShaderModule real_create;
static VkResult create(VkDevice device, const VkShaderModuleCreateInfo *info,
                       const VkAllocationCallbacks *callbacks, VkShaderModule *module) {
    enum { MOST_BYTES = 4 << 20 };
    char path[4096];
    snprintf(path, sizeof path, "%s/%zu.spv", getenv("PACKMUL_TEST_MODULES"), info->codeSize);
    FILE *file = fopen(path, "rb");
    if (!file) return real_create(device, info, callbacks, module);
    uint32_t *code = malloc(MOST_BYTES);
    VkShaderModuleCreateInfo other = *info;
    other.pCode = code;
    other.codeSize = fread(code, 1, MOST_BYTES, file);
    fclose(file);
    VkResult result = real_create(device, &other, callbacks, module);
    free(code);
    return result;
}

static void *replace(const char *name, void *real) {
    if (strcmp(name, "vkCreateShaderModule") != 0) return real;
    real_create = (PFN_vkCreateShaderModule)real;
    return (void *)create;
}
