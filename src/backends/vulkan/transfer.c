/* Copies between the host and the device, through two staging buffers. */
#include "backends/vulkan/device.h"

#include "core/clock.h"
#include "core/numbers.h"

/* At PCIe speed this takes a few hundred microseconds, against some twenty for a submission. */
enum { STAGE_BYTES = 4 << 20 };

pm_status pm_vk_transfers_open(pm_vk_device *device, pm_error *error) {
    PM_TRY(pm_vk_create_pool(device, &device->transfer_pool, error));
    for (size_t i = 0; i < PM_COUNT(device->stages); i++) {
        pm_vk_stage *stage = &device->stages[i];
        PM_TRY(pm_vk_memory_create(device, STAGE_BYTES, true, &stage->memory, error));
        PM_VK_TRY(device->vk.MapMemory(device->handle, stage->memory.allocation, 0, VK_WHOLE_SIZE,
                                       0, &stage->mapped),
                  "map a staging buffer");
        PM_TRY(pm_vk_create_commands(device, device->transfer_pool, &stage->commands, error));
        PM_TRY(pm_vk_create_fence(device, &stage->fence, error));
    }
    return PM_OK;
}

void pm_vk_transfers_close(pm_vk_device *device) {
    for (size_t i = 0; i < PM_COUNT(device->stages); i++) {
        device->vk.DestroyFence(device->handle, device->stages[i].fence, NULL);
        pm_vk_memory_destroy(device, &device->stages[i].memory);
    }
    device->vk.DestroyCommandPool(device->handle, device->transfer_pool, NULL);
}

typedef struct transfer {
    VkBuffer buffer;
    uint64_t offset, size;
    const char *source; /* with no source and no target, zeros are written */
    char *target;
} transfer;

typedef struct host_copy {
    char *to;
    const char *from;
    uint64_t size;
} host_copy;

enum { TASK_BYTES = 256 << 10 };

static void copy_part(void *argument, size_t index) {
    const host_copy *copy = argument;
    uint64_t at = (uint64_t)index * TASK_BYTES;
    memcpy(copy->to + at, copy->from + at, pm_min(copy->size - at, TASK_BYTES));
}

/* One thread copies at a fraction of the bus's speed. Waking the others pays for a transfer that
 * would take it a millisecond or more. An engine's pool is left alone: the staging buffers are
 * locked, and a pool that runs other work while it waits could come back for that lock. */
static void copy_on_host(const pm_vk_device *device, const transfer *whole, host_copy copy) {
    if (whole->size < (uint64_t)2 * STAGE_BYTES || device->base.settings->parallel_for)
        memcpy(copy.to, copy.from, copy.size);
    else
        pm_parallel_for(device->base.settings, pm_divide_up(copy.size, TASK_BYTES), copy_part,
                        &copy);
}

static pm_status start_piece(pm_vk_device *device, pm_vk_stage *stage, const transfer *whole,
                             uint64_t at, pm_error *error) {
    uint64_t size = pm_min(whole->size - at, STAGE_BYTES), offset = whole->offset + at;
    PM_TRY(pm_vk_begin(device, stage->commands, error));
    pm_vk_full_barrier(device, stage->commands);
    if (whole->target) {
        VkBufferCopy region = {.srcOffset = offset, .size = size};
        device->vk.CmdCopyBuffer(stage->commands, whole->buffer, stage->memory.buffer, 1, &region);
    } else if (!whole->source && offset % 4 == 0 && size % 4 == 0) {
        device->vk.CmdFillBuffer(stage->commands, whole->buffer, offset, size, 0);
    } else {
        if (whole->source)
            copy_on_host(device, whole, (host_copy){stage->mapped, whole->source + at, size});
        if (!whole->source) memset(stage->mapped, 0, size);
        VkBufferCopy region = {.dstOffset = offset, .size = size};
        device->vk.CmdCopyBuffer(stage->commands, stage->memory.buffer, whole->buffer, 1, &region);
    }
    pm_vk_full_barrier(device, stage->commands);
    PM_VK_TRY(device->vk.EndCommandBuffer(stage->commands), "record a transfer");
    PM_TRY(pm_vk_submit(device, &stage->commands, 1, stage->fence, error));
    stage->running = true;
    return PM_OK;
}

static pm_status finish_piece(pm_vk_device *device, pm_vk_stage *stage, const transfer *whole,
                              uint64_t at, pm_error *error) {
    stage->running = false;
    PM_TRY(pm_vk_wait(device, stage->fence, pm_now(), error));
    uint64_t size = pm_min(whole->size - at, STAGE_BYTES);
    if (whole->target)
        copy_on_host(device, whole, (host_copy){whole->target + at, stage->mapped, size});
    return PM_OK;
}

static pm_status run_transfer(pm_vk_device *device, const transfer *whole, pm_error *error) {
    uint64_t pieces = pm_divide_up(whole->size, STAGE_BYTES);
    pm_status status = PM_OK;
    pthread_mutex_lock(&device->transfer_lock);
    for (uint64_t i = 0; i <= pieces && status == PM_OK; i++) {
        if (i < pieces)
            status = start_piece(device, &device->stages[i % 2], whole, i * STAGE_BYTES, error);
        if (i > 0 && status == PM_OK)
            status = finish_piece(device, &device->stages[(i - 1) % 2], whole,
                                  (i - 1) * STAGE_BYTES, error);
    }
    for (size_t i = 0; i < PM_COUNT(device->stages); i++) {
        if (device->stages[i].running) pm_vk_wait(device, device->stages[i].fence, 0, NULL);
        device->stages[i].running = false;
    }
    pthread_mutex_unlock(&device->transfer_lock);
    return status;
}

pm_status pm_vk_write(pm_device *base, pm_memory *memory, uint64_t offset, const void *data,
                      uint64_t size, pm_error *error) {
    const pm_vk_memory *own = (const pm_vk_memory *)memory;
    transfer whole = {own->buffer, own->offset + offset, size, .source = data};
    return run_transfer((pm_vk_device *)base, &whole, error);
}

pm_status pm_vk_read(pm_device *base, const pm_memory *memory, uint64_t offset, void *data,
                     uint64_t size, pm_error *error) {
    const pm_vk_memory *own = (const pm_vk_memory *)memory;
    transfer whole = {own->buffer, own->offset + offset, size, .target = data};
    return run_transfer((pm_vk_device *)base, &whole, error);
}
