/* The routes on offer and what the cost model takes a device's speed to be, before any tuning. */
#ifndef PM_VULKAN_DEFAULTS_H
#define PM_VULKAN_DEFAULTS_H

#include "backends/vulkan/physical.h"

typedef struct pm_vk_listed_route {
    const char *name; /* as tile.h spells it; NULL ends a list */
    double slowdown;  /* see pm_work; measured on the H100 */
} pm_vk_listed_route;

/* The first is the plain route, which applies to every product on every device. */
extern const pm_vk_listed_route pm_vk_scalar_routes[];
extern const pm_vk_listed_route pm_vk_matrix_routes[];
/* These replace the matrix routes where a lane holds a single column, as on lavapipe. */
extern const pm_vk_listed_route pm_vk_smallest_matrix_routes[];

typedef struct pm_vk_defaults {
    pm_rates rates;
    bool has_slowdowns; /* the routes' own apply to this device */
} pm_vk_defaults;

pm_vk_defaults pm_vk_defaults_for(const pm_vk_physical *physical);

#endif
