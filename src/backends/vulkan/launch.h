/* The dispatches of one job. */
#ifndef PM_VULKAN_LAUNCH_H
#define PM_VULKAN_LAUNCH_H

#include "backends/vulkan/tile.h"

typedef enum pm_vk_phase {
    PM_VK_LISTING,
    PM_VK_PREPARING,
    PM_VK_MAIN,
    PM_VK_FINISHING,
    PM_VK_PHASES
} pm_vk_phase;

/* This is a whole number of cache lines on any GPU. */
enum { PM_VK_SCRATCH_ALIGNMENT = 256 };

typedef struct pm_vk_launch {
    pm_vk_dispatch phases[PM_VK_PHASES];
    /* These are the bytes of scratch that listing and preparing write, and that finishing reads. A
     * size of 0 means that the launch has no such phase. */
    uint64_t list_bytes, prepared_bytes, partial_bytes;
} pm_vk_launch;

/* Fills in everything but the addresses, so it needs no memory yet. Returns why the tile cannot
 * compute the product, or NULL. `tile` is NULL for other kinds of job. */
const char *pm_vk_launch_plan(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              pm_vk_launch *launch);
/* Returns whether the launch's kernels could round an f32 x as they load it. */
bool pm_vk_launch_can_round(const pm_vk_device *device, const pm_vk_tile *tile,
                            const pm_vk_launch *launch);
/* Copies the jobs, except the roundings of x that their products take over, and returns how many it
 * copied. */
size_t pm_vk_fold_rounding(const pm_vk_device *device, const pm_job *jobs, size_t count,
                           pm_job *folded);

/* Fills in the addresses. `inputs` holds the lists, and then the prepared activations. */
void pm_vk_launch_bind(const pm_job *job, Address inputs, Address partials, pm_vk_launch *launch);

/* Counts the work for the cost model. Returns why the launch is not worth having, or NULL. */
const char *pm_vk_launch_work(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              const pm_vk_launch *launch, pm_work *work);

#endif
