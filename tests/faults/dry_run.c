#include "dry_run.h"

#include "backends/vulkan/kernels.h"
#include "core/numbers.h"

dry_counts dry;

/* A pipeline's handle points at the element for its count of threads. */
static char pipelines[4096];
static uint64_t bound_threads;

static VkResult compile(VkDevice device, VkPipelineCache cache, uint32_t count,
                        const VkComputePipelineCreateInfo *info,
                        const VkAllocationCallbacks *allocator, VkPipeline *made) {
    (void)device, (void)cache, (void)count, (void)allocator;
    uint32_t threads = ((const uint32_t *)info->stage.pSpecializationInfo->pData)[THREADS];
    if (info->stage.flags & VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT)
        dry.full_subgroup_threads |= threads;
    *made = (VkPipeline)&pipelines[threads];
    return VK_SUCCESS;
}

static void bind(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline pipeline) {
    (void)commands, (void)point;
    bound_threads = (uint64_t)((char *)pipeline - pipelines);
    dry.widest_workgroup = pm_max(dry.widest_workgroup, bound_threads);
}

static void dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    (void)commands;
    dry.dispatches++;
    dry.threads += bound_threads * x * y * z;
    dry.threads_in[dry.command_buffers % MOST_SUBMISSIONS] += bound_threads * x * y * z;
    dry.widest_grid = pm_max(dry.widest_grid, pm_max(x, pm_max(y, z)));
}

static void skip_fill(VkCommandBuffer commands, VkBuffer buffer, VkDeviceSize offset,
                      VkDeviceSize size, uint32_t data) {
    (void)commands, (void)buffer, (void)offset, (void)size, (void)data;
}

static VkResult end(VkCommandBuffer commands) {
    dry.command_buffers++;
    return driver.real.EndCommandBuffer(commands);
}

static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *info, VkFence fence) {
    dry.submissions++;
    return driver.real.QueueSubmit(queue, count, info, fence);
}

static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo *info,
                         const VkAllocationCallbacks *allocator, VkDeviceMemory *made) {
    dry.allocated_bytes += info->allocationSize;
    return driver.real.AllocateMemory(device, info, allocator, made);
}

const driver_override DRY_RUN[] = {
    OVERRIDE(CreateComputePipelines, compile), OVERRIDE(CmdBindPipeline, bind),
    OVERRIDE(CmdDispatch, dispatch),           OVERRIDE(CmdFillBuffer, skip_fill),
    OVERRIDE(EndCommandBuffer, end),           OVERRIDE(QueueSubmit, submit),
    OVERRIDE(AllocateMemory, allocate),        {0}};
