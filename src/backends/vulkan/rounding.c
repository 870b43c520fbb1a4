/* Rounding x takes a dispatch and a copy of x. Where each product that reads the copy has a kernel
 * that can round x as it loads it, to the same bits, both are saved. */
#include "backends/vulkan/launch.h"

static pm_job with_rounding(const pm_job *product, const pm_job *rounding) {
    pm_job job = *product;
    job.x = rounding->x;
    job.rounding = rounding->rounding;
    return job;
}

static bool reads_whole_copy(const pm_job *product, const pm_job *rounding) {
    const pm_operand *x = &product->x, *copy = &rounding->y;
    return product->kind == PM_JOB_PRODUCT && !product->ids.memory && x->memory == copy->memory &&
           x->offset == copy->offset && x->row_stride == copy->row_stride &&
           product->n == rounding->n && product->k == rounding->k &&
           product->batch == rounding->batch &&
           (product->batch == 1 || x->batch_stride == copy->batch_stride);
}

bool pm_vk_launch_can_round(const pm_vk_device *device, const pm_vk_tile *tile,
                            const pm_vk_launch *launch) {
    if (tile->family->prepares)
        return launch->phases[PM_PHASE_PREPARE].kernel.constants[WHOLE_STEPS];
    const pm_vk_dispatch *main = &launch->phases[PM_PHASE_MAIN];
    const pm_vk_kernel *kernel = &main->kernel;
    /* Each workgroup works on all of x. That hides in the wait for its first weights, but only
     * while there are so few that they start together. */
    enum { THREADS_OF_A_CORE = 1024 };
    double threads = (double)main->grid[0] * main->grid[1] * main->grid[2] * VALUE(THREADS);
    return tile->family->structure == PM_VK_VECTOR && pm_vk_uses_integer_dot(tile->family) &&
           VALUE(TILE_TOKENS) == 1 && VALUE(X_ALIGNED) &&
           threads <= device->base.rates.cores * THREADS_OF_A_CORE;
}

static bool can_round(const pm_vk_device *device, const pm_job *job) {
    const pm_vk_tile *tile = job->route->parameters;
    pm_vk_launch launch;
    return job->x.type == PM_F32 && !pm_vk_launch_plan(device, tile, job, &launch) &&
           pm_vk_launch_can_round(device, tile, &launch);
}

/* Counts the jobs right after a rounding that can take it over. Returns 0 if any other job needs
 * its copy. */
static size_t count_takers(const pm_vk_device *device, const pm_job *rounding, const pm_job *end) {
    const pm_job *job = rounding + 1;
    for (; job < end && reads_whole_copy(job, rounding); job++) {
        pm_job taker = with_rounding(job, rounding);
        if (!can_round(device, &taker)) return 0;
    }
    size_t count = (size_t)(job - rounding - 1);
    for (; job < end && job->kind != PM_JOB_ROUND; job++) {
        if (job->x.memory == rounding->y.memory) return 0;
    }
    return count;
}

size_t pm_vk_fold_rounding(const pm_vk_device *device, const pm_job *jobs, size_t count,
                           pm_job *folded) {
    size_t kept = 0;
    for (const pm_job *job = jobs, *end = jobs + count; job < end; job++) {
        size_t takers = job->kind == PM_JOB_ROUND ? count_takers(device, job, end) : 0;
        if (!takers) folded[kept++] = *job;
        for (size_t i = 1; i <= takers; i++) folded[kept++] = with_rounding(&job[i], job);
        job += takers;
    }
    return kept;
}
