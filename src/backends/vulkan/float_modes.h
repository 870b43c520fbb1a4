/* How a kernel's floats behave. Unless a shader asks otherwise, Vulkan lets a driver flush
 * subnormal f16 to zero, which the small scales of K-quants are read as, and round toward zero,
 * which would hide an activation's overflow of f16. A shader may ask only for what the device has,
 * so the requests are added when it is compiled. */
#ifndef PM_VULKAN_FLOAT_MODES_H
#define PM_VULKAN_FLOAT_MODES_H

#include "backends/vulkan/api.h"

typedef struct pm_vk_float_modes {
    bool asks_for_subnormals, asks_for_nearest;
    bool keeps_subnormals, rounds_to_nearest; /* since it is asked to, or is known to anyway */
} pm_vk_float_modes;

pm_vk_float_modes pm_vk_float_modes_for(const VkPhysicalDeviceVulkan12Properties *driver,
                                        VkPhysicalDeviceType type);

enum { PM_VK_FLOAT_MODE_WORDS = 16 };

bool pm_vk_has_entry_point(const uint32_t *code, size_t words);

/* Copies SPIR-V that has one, with at most that many words more. Returns their new count. */
size_t pm_vk_float_modes_add(pm_vk_float_modes modes, const uint32_t *code, size_t words,
                             uint32_t *copy);

#endif
