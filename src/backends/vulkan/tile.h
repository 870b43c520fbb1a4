/* A route's tile. Its name spells it out:
 *
 *     family.RxT.AxBxC.wWxX[.eE][.cN][.kG]        fragment.2x8.4x1x2.w2x8
 *
 * R, T     a team's rows and tokens. Vector kernels count bands and tokens, those for matrix units
 *          count fragments, and the others count rows and tokens.
 * A, B, C  the workgroup's teams along the rows, the tokens and k
 * W        the steps of k that a team loads at once: 1, 2 or 4
 * X        how far loads run ahead of their use; for `shallow`, a team's blocks of rows
 * E        the token fragments that pass through shared memory together on their way out
 * N        it gives the bits of a tile with N teams along k, a multiple of C
 * G        the workgroups that split k */
#ifndef PM_VULKAN_TILE_H
#define PM_VULKAN_TILE_H

#include "backends/vulkan/device.h"

typedef enum pm_vk_structure {
    PM_VK_VECTOR,
    PM_VK_ROWWISE_DOT,
    PM_VK_TILED,
    PM_VK_MATRIX,
    PM_VK_SHALLOW_MATRIX
} pm_vk_structure;

typedef struct pm_vk_family {
    const char *name;
    pm_vk_structure structure;
    pm_precision
        precision; /* PM_PRECISION_INT8: integer dot products, or dequant_f16.glsl's quick way */
    bool prepares; /* prepare.comp runs first */
    bool stages;   /* subgroups share x through shared memory */
    bool fences;   /* a subgroup barrier holds the weights' loads ahead of their use */
} pm_vk_family;

static inline bool pm_vk_uses_matrix_units(const pm_vk_family *family) {
    return family->structure == PM_VK_MATRIX || family->structure == PM_VK_SHALLOW_MATRIX;
}

static inline bool pm_vk_uses_integer_dot(const pm_vk_family *family) {
    return family->precision == PM_PRECISION_INT8 && !pm_vk_uses_matrix_units(family);
}

struct pm_vk_tile {
    const pm_vk_family *family;
    double slowdown;     /* see pm_work */
    pm_vk_kernel kernel; /* the constants that do not depend on the product */
};

/* Fails for a name that spells no tile. `obstacle` receives why this device cannot run it, or NULL.
 */
pm_status pm_vk_tile_read(const pm_vk_device *device, const char *name, pm_vk_tile *tile,
                          const char **obstacle, pm_error *error);

uint64_t pm_vk_shared_bytes(const pm_vk_kernel *kernel);

#endif
