/* The dispatches of one job. */
#ifndef PM_METAL_LAUNCH_H
#define PM_METAL_LAUNCH_H

#include "backends/gpu/schedule.h"
#include "backends/metal/device.h"

typedef struct pm_mtl_dispatch {
    pm_mtl_kernel kernel;
    Arguments arguments;
    pm_memory *operands[OPERAND_COUNT]; /* NULL: absent */
    uint32_t local_bytes[LOCAL_COUNT];
    uint32_t grid[3];
    uint32_t threads; /* that it would like; 0 for a phase with nothing to do */
    uint32_t fewest_threads;
    bool counts_threads; /* grid[0] is in threads, not in threadgroups */
} pm_mtl_dispatch;

typedef struct pm_mtl_launch {
    pm_mtl_dispatch phases[PM_PHASES];
    uint64_t list_bytes;    /* of scratch, from the first phase to the main one */
    uint64_t partial_bytes; /* of scratch, from the main phase to the last */
} pm_mtl_launch;

/* Fills in everything but the scratch. Returns why the tile cannot compute the product, or NULL.
 * `tile` is NULL for other kinds of job. */
const char *pm_mtl_launch_plan(const pm_mtl_device *device, const pm_mtl_tile *tile,
                               const pm_job *job, pm_mtl_launch *launch);
void pm_mtl_launch_place_scratch(const pm_gpu_step *step, pm_memory *scratch);

static inline uint64_t pm_mtl_scratch_bytes(const pm_mtl_launch *launch) {
    return launch->list_bytes + launch->partial_bytes;
}

static inline uint64_t pm_mtl_local_bytes(const pm_mtl_dispatch *dispatch) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < LOCAL_COUNT; i++) bytes += dispatch->local_bytes[i];
    return bytes;
}

/* Counts the work for the cost model. */
void pm_mtl_launch_work(const pm_mtl_tile *tile, const pm_job *job, const pm_mtl_launch *launch,
                        pm_work *work);

#endif
