/* The dispatches of one job. */
#ifndef PM_VULKAN_LAUNCH_H
#define PM_VULKAN_LAUNCH_H

#include "backends/vulkan/tile.h"

typedef enum pm_vk_phase { PM_VK_BEFORE, PM_VK_MAIN, PM_VK_AFTER, PM_VK_PHASES } pm_vk_phase;

typedef struct pm_vk_launch {
    pm_vk_dispatch phases[PM_VK_PHASES];
    uint64_t
        prepared_bytes;     /* of scratch from the first phase to the main one; 0: no first phase */
    uint64_t partial_bytes; /* likewise to the last phase */
} pm_vk_launch;

/* All but the addresses, so it needs no memory yet. Returns why the tile cannot compute the
 * product, or NULL. `tile` is NULL for other kinds of job. */
const char *pm_vk_launch_plan(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              pm_vk_launch *launch);
void pm_vk_launch_bind(const pm_job *job, Address prepared, Address partials, pm_vk_launch *launch);

/* What the cost model needs. Returns why the launch is not worth having, or NULL. */
const char *pm_vk_launch_work(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              const pm_vk_launch *launch, pm_work *work);

#endif
