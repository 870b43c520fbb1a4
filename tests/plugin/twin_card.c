/* A Vulkan driver that is the one it is linked with, but looks like a discrete card of the vendor
 * VENDOR on the PCI bus BUS. Two of them are two equal cards. */
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

#ifndef BUS
#define BUS 1
#define VENDOR 0x10de
#endif

static PFN_vkGetPhysicalDeviceProperties real_properties;
static PFN_vkGetPhysicalDeviceProperties2 real_properties_2;
static PFN_vkEnumerateDeviceExtensionProperties real_extensions;

static void disguise(VkPhysicalDeviceProperties *properties) {
    properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    properties->vendorID = VENDOR;
}

static void get_properties(VkPhysicalDevice card, VkPhysicalDeviceProperties *properties) {
    real_properties(card, properties);
    disguise(properties);
}

static void get_properties_2(VkPhysicalDevice card, VkPhysicalDeviceProperties2 *properties) {
    real_properties_2(card, properties);
    disguise(&properties->properties);
    for (VkBaseOutStructure *link = properties->pNext; link; link = link->pNext) {
        if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES)
            ((VkPhysicalDeviceIDProperties *)link)->deviceUUID[0] = BUS;
        if (link->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT) continue;
        *(VkPhysicalDevicePCIBusInfoPropertiesEXT *)link =
            (VkPhysicalDevicePCIBusInfoPropertiesEXT){link->sType, link->pNext, .pciBus = BUS};
    }
}

static VkResult list_extensions(VkPhysicalDevice card, const char *layer, uint32_t *count,
                                VkExtensionProperties *list) {
    if (list) --*count;
    VkResult result = real_extensions(card, layer, count, list);
    if (list) list[*count] = (VkExtensionProperties){VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 1};
    ++*count;
    return result;
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name);
PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    PFN_vkVoidFunction real =
        ((PFN_vkGetInstanceProcAddr)dlsym(RTLD_NEXT, "vk_icdGetInstanceProcAddr"))(instance, name);
#define REPLACE(function, saved, own)                                                              \
    if (real && strcmp(name, #function) == 0)                                                      \
        return (saved) = (PFN_##function)real, (PFN_vkVoidFunction)(own);
    REPLACE(vkGetPhysicalDeviceProperties, real_properties, get_properties)
    REPLACE(vkGetPhysicalDeviceProperties2, real_properties_2, get_properties_2)
    REPLACE(vkEnumerateDeviceExtensionProperties, real_extensions, list_extensions)
    return real;
}
