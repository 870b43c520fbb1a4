#include "uploads.h"

enum {
    MAX_UPDATE = 65536, /* Vulkan's limit for one command */
    MAX_WRITE = 4 * MAX_UPDATE,
    MAX_BYTES = 16 * MAX_UPDATE,
    COMMAND_BYTES = 256 /* counted for each, so that many tiny writes fill the buffer too */
};

pm_status uploads_open(gpu *self, pm_error *error) {
    VkDevice handle = self->handles.device;
    VkCommandPoolCreateInfo pool_info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                         .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                         .queueFamilyIndex = self->handles.queue_family};
    VkCommandPool pool;
    VULKAN_TRY(self->vk.CreateCommandPool(handle, &pool_info, NULL, &pool),
               "create a command pool");
    self->uploads.pool = pool;
    VkCommandBufferAllocateInfo commands = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = pool,
                                            .commandBufferCount = 1};
    VULKAN_TRY(self->vk.AllocateCommandBuffers(handle, &commands, &self->uploads.commands),
               "create a command buffer");
    VkFenceCreateInfo fence_info = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    VkFence fence;
    VULKAN_TRY(self->vk.CreateFence(handle, &fence_info, NULL, &fence), "create a fence");
    self->uploads.fence = fence;
    return PM_OK;
}

static pm_status wait_for_last(gpu *self, pm_error *error) {
    if (!self->uploads.is_running) return PM_OK;
    self->uploads.is_running = false;
    return vulkan_status(
        self->vk.WaitForFences(self->handles.device, 1, &self->uploads.fence, VK_TRUE, UINT64_MAX),
        "wait for a write", error);
}

void uploads_close(gpu *self) {
    pm_error ignored;
    wait_for_last(self, &ignored);
    if (self->uploads.fence) self->vk.DestroyFence(self->handles.device, self->uploads.fence, NULL);
    if (self->uploads.pool)
        self->vk.DestroyCommandPool(self->handles.device, self->uploads.pool, NULL);
}

static pm_status open_commands(gpu *self, pm_error *error) {
    if (self->uploads.is_open) return PM_OK;
    TRY(wait_for_last(self, error));
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                     .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    VULKAN_TRY(self->vk.BeginCommandBuffer(self->uploads.commands, &info), "record a write");
    self->uploads.is_open = true;
    self->uploads.bytes = 0;
    return PM_OK;
}

/* The library orders its work after earlier transfers, and later transfers after its work. */
static void order_after_earlier_writes(const gpu *self) {
    VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                               .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                               .dstAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT};
    self->vk.CmdPipelineBarrier(self->uploads.commands, VK_PIPELINE_STAGE_TRANSFER_BIT,
                                VK_PIPELINE_STAGE_TRANSFER_BIT, 0, 1, &barrier, 0, NULL, 0, NULL);
}

static pm_status add(storage *target, uint64_t offset, const char *data, uint8_t value,
                     uint64_t size, pm_error *error) {
    gpu *self = target->device->gpu;
    uint64_t number, start;
    TRY(pm_vulkan_get_buffer(target->buffer, &number, &start, NULL, error));
    VkBuffer buffer;
    memcpy((void *)&buffer, &number, sizeof number);
    if (self->uploads.bytes > MAX_BYTES) TRY(uploads_submit(self, error));
    TRY(open_commands(self, error));
    order_after_earlier_writes(self);
    VkCommandBuffer commands = self->uploads.commands;
    if (!data) self->vk.CmdFillBuffer(commands, buffer, start + offset, size, value * 0x01010101U);
    for (uint64_t at = 0; data && at < size; at += MAX_UPDATE)
        self->vk.CmdUpdateBuffer(commands, buffer, start + offset + at,
                                 min_u64(size - at, MAX_UPDATE), data + at);
    self->uploads.bytes += COMMAND_BYTES + (data ? size : 0);
    return PM_OK;
}

bool uploads_add(storage *target, uint64_t offset, const void *data, uint8_t value, uint64_t size) {
    if (offset % 4 != 0 || size % 4 != 0 || (data && size > MAX_WRITE)) return false;
    pm_error error;
    device_note(target->device, add(target, offset, data, value, size, &error), &error);
    return true;
}

pm_status uploads_submit(gpu *self, pm_error *error) {
    if (!self->uploads.is_open) return PM_OK;
    self->uploads.is_open = false;
    self->uploads.bytes = 0;
    VULKAN_TRY(self->vk.EndCommandBuffer(self->uploads.commands), "record a write");
    VULKAN_TRY(self->vk.ResetFences(self->handles.device, 1, &self->uploads.fence),
               "reset a fence");
    VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                         .commandBufferCount = 1,
                         .pCommandBuffers = &self->uploads.commands};
    self->handles.lock_queue(self->handles.queue_user);
    VkResult result = self->vk.QueueSubmit(self->handles.queue, 1, &info, self->uploads.fence);
    self->handles.unlock_queue(self->handles.queue_user);
    self->uploads.is_running = result == VK_SUCCESS;
    return vulkan_status(result, "submit a write", error);
}

pm_status uploads_finish(device *own, pm_error *error) {
    TRY(uploads_submit(own->gpu, error));
    return wait_for_last(own->gpu, error);
}
