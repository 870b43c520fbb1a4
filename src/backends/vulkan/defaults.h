/* The routes on offer, and what the cost model takes a device's speed to be. */
#ifndef PM_VULKAN_DEFAULTS_H
#define PM_VULKAN_DEFAULTS_H

#include "backends/vulkan/physical.h"

/* Names as tile.h spells them, and then NULL. The first is the plain route, which applies to every
 * product on every device. */
extern const char *const pm_vk_scalar_routes[];
extern const char *const pm_vk_matrix_routes[];
/* These replace the matrix routes where a lane holds a single column, as on lavapipe. */
extern const char *const pm_vk_smallest_matrix_routes[];
/* And these do where a lane holds several sets of a token's columns. */
extern const char *const pm_vk_intel_matrix_routes[];

pm_rates pm_vk_rates(const pm_vk_physical *physical);

#endif
