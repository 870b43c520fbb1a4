/* The host's side of shaders/interface.h: a kernel with its constants, and one dispatch of it. */
#ifndef PM_VULKAN_KERNELS_H
#define PM_VULKAN_KERNELS_H

#include "backends/vulkan/shaders/interface.h"

#include <string.h>

typedef enum pm_vk_shader {
    PM_VK_VECTOR_F32,
    PM_VK_VECTOR_F32_SUBGROUPS,
    PM_VK_VECTOR_I8,
    PM_VK_VECTOR_I8_SUBGROUPS,
    PM_VK_TILED_F32,
    PM_VK_TILED_I8,
    PM_VK_FRAGMENT,
    PM_VK_FRAGMENT_FENCED,
    PM_VK_FRAGMENT_STAGED,
    PM_VK_SHALLOW,
    PM_VK_ROWWISE,
    PM_VK_LIST,
    PM_VK_PREPARE,
    PM_VK_FINISH,
    PM_VK_GATHER,
    PM_VK_ROUND,
    PM_VK_PROBE,
    PM_VK_PACK,
    PM_VK_SHADER_COUNT
} pm_vk_shader;

#define PM_VK_NAME_CONSTANT(id, name) name = (id),
enum { CONSTANTS(PM_VK_NAME_CONSTANT) };

/* This holds all that tells one pipeline from another. It has no padding, so it can be compared as
 * bytes. */
typedef struct pm_vk_kernel {
    uint32_t shader; /* pm_vk_shader */
    uint32_t constants[CONSTANT_COUNT];
} pm_vk_kernel;

#define VALUE(constant) (kernel->constants[constant])

typedef uint64_t Address;

typedef struct pm_vk_arguments {
    ARGUMENT_FIELDS
} pm_vk_arguments;

_Static_assert(sizeof(pm_vk_arguments) == 128, "Vulkan promises 128 bytes of push constants");

/* Returns the value of the argument rounding_qparams. */
static inline Address pm_vk_rounding_qparams(float scale, int32_t zero_point) {
    uint32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    return bits | (Address)(uint32_t)zero_point << 32;
}

typedef struct pm_vk_dispatch {
    pm_vk_kernel kernel;
    pm_vk_arguments arguments;
    uint32_t grid[3];
} pm_vk_dispatch;

#endif
