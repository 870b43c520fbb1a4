/* What a physical device can do, less what the user masks and what its driver is known to break. */
#ifndef PM_VULKAN_PHYSICAL_H
#define PM_VULKAN_PHYSICAL_H

#include "backends/backend.h"
#include "backends/vulkan/float_modes.h"

enum { PM_VK_INTEL = 0x8086 }; /* as a vendor */

typedef struct pm_vk_fragment_shape {
    uint32_t rows, tokens, depth;
} pm_vk_fragment_shape;

typedef struct pm_vk_physical {
    VkPhysicalDevice handle;
    pm_description description;
    pm_limits limits;
    uint64_t features; /* pm_feature bits */
    uint32_t version;  /* the lower of the instance's and the device's */
    uint32_t vendor, device_id, queue_family;
    uint32_t cores; /* multiprocessors or compute units; 0 if the driver does not say */
    uint32_t most_allocations;
    uint32_t timestamp_bits; /* of the queue family */
    double timestamp_seconds;
    bool has_statistics, is_portability_subset;
    bool has_unified_memory; /* every heap is the host's memory, whatever its flags say */
    pm_vk_float_modes float_modes;
    bool needs_wide_addresses; /* shaderInt64 is on, and every shader holds its addresses in it */
    pm_vk_fragment_shape fragment; /* with PM_FEATURE_MATRIX: f16 operands, f32 sums */
    VkPhysicalDeviceMemoryProperties memory;
} pm_vk_physical;

/* Returns a malloc'd array, in the loader's order, of at least one. */
pm_status pm_vk_physical_list(const pm_vk_api *api, VkPhysicalDevice **handles, uint32_t *count,
                              pm_error *error);
/* A device that we cannot use is no failure: its description says so, and why. */
pm_status pm_vk_physical_examine(const pm_vk_api *api, VkPhysicalDevice handle,
                                 const pm_settings *settings, pm_vk_physical *physical,
                                 pm_error *error);
/* False if the device has no such family, or it cannot compute. */
bool pm_vk_physical_use_family(const pm_vk_api *api, pm_vk_physical *physical, uint32_t family);
/* Turns features off. Unless `reason` is NULL, the description's note gives it. */
void pm_vk_physical_drop(pm_vk_physical *physical, uint64_t features, const char *reason);
/* With exactly the features that we use. */
pm_status pm_vk_physical_create_device(const pm_vk_api *api, const pm_vk_physical *physical,
                                       VkDevice *device, pm_error *error);

#endif
