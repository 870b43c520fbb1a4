#include "batches.h"

enum {
    BATCHES = 32,
    FULL_BYTES = 1 << 20, /* from here on, starting the work pays for a submission */
    COMMAND_BYTES = 256   /* counted for each, so that many tiny ones fill a batch too */
};

typedef struct batch {
    VkCommandBuffer commands;
    VkFence fence;
    bool is_running; /* false if its submission failed */
    delivery delivery;
} batch;

struct batches {
    VkCommandPool pool;
    batch ring[BATCHES];
    uint64_t submitted, finished; /* the numbers of the last ones */
    bool is_open;
    uint64_t bytes; /* of the open one */
};

static batch *batch_at(const gpu *self, uint64_t number) {
    return &self->batches->ring[number % BATCHES];
}

uint64_t batch_number(const gpu *self) { return self->batches->submitted + 1; }

pm_status batches_open(gpu *self, pm_error *error) {
    VkDevice handle = self->handles.device;
    self->batches = calloc(1, sizeof *self->batches);
    if (!self->batches) return NO_MEMORY(error, "a device");
    VkCommandPoolCreateInfo pool_info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                         .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                         .queueFamilyIndex = self->handles.queue_family};
    VkCommandPool pool;
    VULKAN_TRY(self->vk.CreateCommandPool(handle, &pool_info, NULL, &pool),
               "create a command pool");
    self->batches->pool = pool;
    VkCommandBufferAllocateInfo commands = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = pool,
                                            .commandBufferCount = 1};
    VkFenceCreateInfo fence_info = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    for (uint64_t i = 0; i < BATCHES; i++) {
        VULKAN_TRY(self->vk.AllocateCommandBuffers(handle, &commands, &batch_at(self, i)->commands),
                   "create a command buffer");
        VkFence fence;
        VULKAN_TRY(self->vk.CreateFence(handle, &fence_info, NULL, &fence), "create a fence");
        batch_at(self, i)->fence = fence;
    }
    return PM_OK;
}

void batches_close(gpu *self) {
    if (!self->batches) return;
    pm_error ignored;
    batch_wait(self, self->batches->submitted, &ignored);
    for (uint64_t i = 0; i < BATCHES; i++)
        self->vk.DestroyFence(self->handles.device, batch_at(self, i)->fence, NULL);
    self->vk.DestroyCommandPool(self->handles.device, self->batches->pool, NULL);
    free(self->batches);
}

pm_status batch_begin(gpu *self, uint64_t bytes, VkCommandBuffer *commands, pm_error *error) {
    batches *all = self->batches;
    uint64_t number = batch_number(self);
    *commands = batch_at(self, number)->commands;
    if (!all->is_open) {
        if (number > BATCHES) TRY(batch_wait(self, number - BATCHES, error));
        VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                         .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
        VULKAN_TRY(self->vk.BeginCommandBuffer(*commands, &info), "record a transfer");
        all->is_open = true;
        all->bytes = 0;
    }
    all->bytes += COMMAND_BYTES + bytes;
    return PM_OK;
}

void batch_barrier(const gpu *self) {
    VkPipelineStageFlags stages =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                               .srcAccessMask = writes,
                               .dstAccessMask = writes | VK_ACCESS_SHADER_READ_BIT |
                                                VK_ACCESS_TRANSFER_READ_BIT |
                                                VK_ACCESS_HOST_READ_BIT};
    self->vk.CmdPipelineBarrier(batch_at(self, batch_number(self))->commands, stages,
                                stages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL, 0,
                                NULL);
}

pm_status batch_submit(gpu *self, pm_error *error) {
    if (!self->batches->is_open) return PM_OK;
    self->batches->is_open = false;
    batch *open = batch_at(self, ++self->batches->submitted);
    VULKAN_TRY(self->vk.EndCommandBuffer(open->commands), "record a transfer");
    VULKAN_TRY(self->vk.ResetFences(self->handles.device, 1, &open->fence), "reset a fence");
    VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                         .commandBufferCount = 1,
                         .pCommandBuffers = &open->commands};
    self->handles.lock_queue(self->handles.queue_user);
    VkResult result = self->vk.QueueSubmit(self->handles.queue, 1, &info, open->fence);
    self->handles.unlock_queue(self->handles.queue_user);
    open->is_running = result == VK_SUCCESS;
    return vulkan_status(result, "submit a transfer", error);
}

pm_status batch_submit_if_full(gpu *self, pm_error *error) {
    return self->batches->bytes >= FULL_BYTES ? batch_submit(self, error) : PM_OK;
}

pm_status batch_deliver(gpu *self, delivery bytes, pm_error *error) {
    batch_barrier(self);
    batch_at(self, batch_number(self))->delivery = bytes;
    return batch_submit(self, error);
}

/* Waking from a driver's wait takes up to 0.2 ms, which a model with its experts on the CPU would
 * pay several times in each layer. So this polls at first, unless the device needs the core. */
static VkResult wait_for_fence(const gpu *self, VkFence fence) {
    const double polling_seconds = 2e-3;
    VkResult result = VK_NOT_READY;
    double end = seconds_now() + polling_seconds;
    while (result == VK_NOT_READY && !self->is_software && seconds_now() < end)
        result = self->vk.GetFenceStatus(self->handles.device, fence);
    if (result != VK_NOT_READY) return result;
    return self->vk.WaitForFences(self->handles.device, 1, &fence, VK_TRUE, UINT64_MAX);
}

pm_status batch_wait(gpu *self, uint64_t number, pm_error *error) {
    batches *all = self->batches;
    pm_status status = number > all->submitted ? batch_submit(self, error) : PM_OK;
    while (all->finished < min_u64(number, all->submitted)) {
        batch *oldest = batch_at(self, ++all->finished);
        VkResult result = oldest->is_running ? wait_for_fence(self, oldest->fence) : VK_NOT_READY;
        delivery bytes = oldest->delivery;
        if (bytes.size && result != VK_SUCCESS) memset(bytes.target, 0xff, bytes.size);
        if (bytes.staged && result == VK_SUCCESS) memcpy(bytes.target, bytes.staged, bytes.size);
        oldest->is_running = false;
        oldest->delivery = (delivery){0};
        if (status == PM_OK) status = vulkan_status(result, "wait for a transfer", error);
    }
    return status;
}
