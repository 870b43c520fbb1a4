#include "backends/vulkan/float_modes.h"

#include <string.h>

/* From the SPIR-V specification. An instruction starts with its length and its operation. */
enum { HEADER_WORDS = 5, OP_ENTRY_POINT = 15, OP_EXECUTION_MODE = 16, OP_CAPABILITY = 17 };
enum { MODE_DENORM_PRESERVE = 4459, MODE_ROUNDING_RTE = 4462 };
enum { CAPABILITY_DENORM_PRESERVE = 4464, CAPABILITY_ROUNDING_RTE = 4467 };

pm_vk_float_modes pm_vk_float_modes_for(const VkPhysicalDeviceVulkan12Properties *driver,
                                        VkPhysicalDeviceType type) {
    /* The kernels have been checked on these two as they are. */
    if (driver->driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY || type == VK_PHYSICAL_DEVICE_TYPE_CPU)
        return (pm_vk_float_modes){.keeps_subnormals = true, .rounds_to_nearest = true};
    bool subnormals =
        driver->shaderDenormPreserveFloat16 &&
        driver->denormBehaviorIndependence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
    bool nearest = driver->shaderRoundingModeRTEFloat16 && driver->shaderRoundingModeRTEFloat32;
    /* RADV's compiler keeps them by default, also on GPUs for which it does not offer the mode. */
    return (pm_vk_float_modes){.asks_for_subnormals = subnormals,
                               .asks_for_nearest = nearest,
                               .keeps_subnormals =
                                   subnormals || driver->driverID == VK_DRIVER_ID_MESA_RADV,
                               .rounds_to_nearest = nearest};
}

static uint32_t *put(uint32_t *at, const uint32_t *words, size_t count) {
    return (uint32_t *)memcpy(at, words, count * sizeof *words) + count;
}

static uint32_t *put_capability(uint32_t *at, uint32_t capability) {
    return put(at, (uint32_t[]){2 << 16 | OP_CAPABILITY, capability}, 2);
}

static uint32_t *put_mode(uint32_t *at, uint32_t entry_point, uint32_t mode, uint32_t bits) {
    return put(at, (uint32_t[]){4 << 16 | OP_EXECUTION_MODE, entry_point, mode, bits}, 4);
}

/* Returns NULL unless it lies wholly within the code. */
static const uint32_t *find_entry_point(const uint32_t *code, size_t words) {
    for (size_t at = HEADER_WORDS, length; at < words; at += length) {
        length = code[at] >> 16;
        if (length == 0 || length > words - at) return NULL;
        if ((code[at] & 0xffff) == OP_ENTRY_POINT && length > 2) return code + at;
    }
    return NULL;
}

bool pm_vk_has_entry_point(const uint32_t *code, size_t words) {
    return find_entry_point(code, words) != NULL;
}

/* Capabilities come first in a module, and modes follow its one entry point. */
size_t pm_vk_float_modes_add(pm_vk_float_modes modes, const uint32_t *code, size_t words,
                             uint32_t *copy) {
    const uint32_t *first = code + HEADER_WORDS, *entry = find_entry_point(code, words);
    const uint32_t *rest = entry + (*entry >> 16), function = entry[2];

    uint32_t *at = put(copy, code, HEADER_WORDS);
    if (modes.asks_for_subnormals) at = put_capability(at, CAPABILITY_DENORM_PRESERVE);
    if (modes.asks_for_nearest) at = put_capability(at, CAPABILITY_ROUNDING_RTE);
    at = put(at, first, (size_t)(rest - first));
    if (modes.asks_for_subnormals) at = put_mode(at, function, MODE_DENORM_PRESERVE, 16);
    for (uint32_t bits = 16; modes.asks_for_nearest && bits <= 32; bits *= 2)
        at = put_mode(at, function, MODE_ROUNDING_RTE, bits);
    return (size_t)(put(at, rest, (size_t)(code + words - rest)) - copy);
}
