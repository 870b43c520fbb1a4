/* A route's tile. The route's name spells it out, and saved plans store that name:
 *
 *     family.RxT.AxBxC.wWxX[.eE][.cN][.kG]        fragment.2x8.4x1x2.w2x8
 *
 *  R, T     A warp's rows and tokens. The vector kernels count bands and tokens, and the kernels
 *           for matrix units count fragments. `rowwise` counts the tile's rows and tokens, and
 *           the tiled kernels count one thread's.
 *  A, B, C  WARPS_M, WARPS_N and WARPS_K: the warps along the rows, the tokens and k.
 *  W        K_TILE_STEPS: the steps of k that a warp loads at once, which is 1, 2 or 4.
 *  X        PREFETCH: how far loads run ahead. For `shallow` it is a warp's blocks of rows.
 *  E        EPILOGUE_FRAGMENTS: the token fragments that go through shared memory at once.
 *  N        K_PARTITIONS, a multiple of C. The tile gives the bits of one with N warps along k.
 *  G        SPLIT_K: the workgroups that split k. */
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
    /* PM_PRECISION_INT8 means integer dot products, or on matrix units the quick decoding. */
    pm_precision precision;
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
    pm_vk_kernel kernel; /* the constants that do not depend on the product */
};

/* Fails for a name that spells no tile. Otherwise `obstacle` receives the reason why this device
 * cannot run the tile, or NULL if it can. */
pm_status pm_vk_tile_read(const pm_vk_device *device, const char *name, pm_vk_tile *tile,
                          const char **obstacle, pm_error *error);

uint64_t pm_vk_shared_bytes(const pm_vk_kernel *kernel);

#endif
