/* Command buffers, barriers and the one queue. */
#include "backends/vulkan/device.h"

#include "core/clock.h"

void pm_vk_lock_queue(void *user) {
    pm_vk_device *device = user;
    pthread_mutex_lock(&device->queue_lock);
    if (device->engine.lock_queue) device->engine.lock_queue(device->engine.queue_user);
}

void pm_vk_unlock_queue(void *user) {
    pm_vk_device *device = user;
    if (device->engine.unlock_queue) device->engine.unlock_queue(device->engine.queue_user);
    pthread_mutex_unlock(&device->queue_lock);
}

pm_status pm_vk_create_pool(pm_vk_device *device, VkCommandPool *pool, pm_error *error) {
    VkCommandPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    .queueFamilyIndex = device->physical.queue_family};
    VkCommandPool created;
    PM_VK_TRY(device->vk.CreateCommandPool(device->handle, &info, NULL, &created),
              "create a command pool");
    *pool = created;
    return PM_OK;
}

pm_status pm_vk_create_commands(pm_vk_device *device, VkCommandPool pool, VkCommandBuffer *commands,
                                pm_error *error) {
    VkCommandBufferAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = pool,
                                        .commandBufferCount = 1};
    return pm_vk_status(device->vk.AllocateCommandBuffers(device->handle, &info, commands),
                        "create a command buffer", error);
}

pm_status pm_vk_create_fence(pm_vk_device *device, VkFence *fence, pm_error *error) {
    VkFenceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    VkFence created;
    PM_VK_TRY(device->vk.CreateFence(device->handle, &info, NULL, &created), "create a fence");
    *fence = created;
    return PM_OK;
}

pm_status pm_vk_begin(pm_vk_device *device, VkCommandBuffer commands, pm_error *error) {
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    return pm_vk_status(device->vk.BeginCommandBuffer(commands, &info), "record commands", error);
}

/* After a failed call, so that nothing is freed while the device uses it. A device that cannot be
 * waited for is as good as lost. */
static bool drain(pm_vk_device *device) {
    pm_vk_lock_queue(device);
    VkResult result = device->vk.QueueWaitIdle(device->queue);
    pm_vk_unlock_queue(device);
    return result == VK_SUCCESS;
}

pm_status pm_vk_submit(pm_vk_device *device, const VkCommandBuffer *commands, size_t count,
                       VkFence fence, pm_error *error) {
    VkResult result = device->vk.ResetFences(device->handle, 1, &fence);
    pm_vk_lock_queue(device);
    for (size_t i = 0; i < count && result == VK_SUCCESS; i++) {
        VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             .commandBufferCount = 1,
                             .pCommandBuffers = &commands[i]};
        result = device->vk.QueueSubmit(device->queue, 1, &info,
                                        i + 1 == count ? fence : VK_NULL_HANDLE);
    }
    pm_vk_unlock_queue(device);
    if (result != VK_SUCCESS && !drain(device)) result = VK_ERROR_DEVICE_LOST;
    return pm_vk_status(result, "submit work", error);
}

/* Waking from a driver's wait takes up to 0.2 ms, as long as ten products for one token. So this
 * sleeps until shortly before the expected end, and polls for a while around it. */
pm_status pm_vk_wait(pm_vk_device *device, VkFence fence, double expected_at, pm_error *error) {
    const double polling_seconds = 2e-3;
    VkResult result = VK_NOT_READY;
    if (device->physical.description.kind != PM_DEVICE_SOFTWARE_GPU) {
        double sleep = expected_at - polling_seconds - pm_now();
        if (sleep > 0)
            result = device->vk.WaitForFences(device->handle, 1, &fence, VK_TRUE,
                                              (uint64_t)(sleep * 1e9));
        while ((result == VK_NOT_READY || result == VK_TIMEOUT) &&
               pm_now() < expected_at + polling_seconds)
            result = device->vk.GetFenceStatus(device->handle, fence);
    }
    if (result == VK_NOT_READY || result == VK_TIMEOUT)
        result = device->vk.WaitForFences(device->handle, 1, &fence, VK_TRUE, UINT64_MAX);
    if (result != VK_SUCCESS && result != VK_ERROR_DEVICE_LOST)
        result = drain(device) ? VK_SUCCESS : VK_ERROR_DEVICE_LOST;
    return pm_vk_status(result, "wait for the device", error);
}

void pm_vk_full_barrier(const pm_vk_device *device, VkCommandBuffer commands) {
    VkPipelineStageFlags stages =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                               .srcAccessMask = writes,
                               .dstAccessMask = writes | VK_ACCESS_SHADER_READ_BIT |
                                                VK_ACCESS_TRANSFER_READ_BIT |
                                                VK_ACCESS_HOST_READ_BIT};
    device->vk.CmdPipelineBarrier(commands, stages, stages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                                  &barrier, 0, NULL, 0, NULL);
}

void pm_vk_compute_barrier(const pm_vk_device *device, VkCommandBuffer commands) {
    VkPipelineStageFlags stage = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                               .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                               .dstAccessMask =
                                   VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
    device->vk.CmdPipelineBarrier(commands, stage, stage, 0, 1, &barrier, 0, NULL, 0, NULL);
}
