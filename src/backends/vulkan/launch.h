/* The dispatches of one job. */
#ifndef PM_VULKAN_LAUNCH_H
#define PM_VULKAN_LAUNCH_H

#include "backends/gpu/schedule.h"
#include "backends/vulkan/tile.h"

typedef struct pm_vk_launch {
    pm_vk_dispatch phases[PM_PHASES];
    /* These are the bytes of scratch that listing and preparing write, and that reducing reads. A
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

/* A phase's arguments, with the addresses of one run. */
pm_vk_arguments pm_vk_launch_bind(const pm_gpu_step *step, pm_phase phase,
                                  const pm_location *bindings);

/* Counts the work for the cost model. Returns why the launch is not worth having, or NULL. */
const char *pm_vk_launch_work(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              const pm_vk_launch *launch, pm_work *work);

#endif
