/* Device memory, and transfers on a stream of their own. */
#include "backends/cuda/device.h"

#include "core/handle.h"

#include <stdlib.h>

typedef struct cuda_memory {
    pm_memory head;
    bool is_ours;
} cuda_memory;

pm_status pm_cuda_import_memory(pm_device *device, pm_native_memory native, uint64_t size,
                                pm_memory **memory, pm_error *error) {
    (void)device;
    cuda_memory *made = malloc(sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a buffer");
    *made = (cuda_memory){.head = {.size = size, .address = native.address}};
    *memory = &made->head;
    return PM_OK;
}

pm_native_memory pm_cuda_export_memory(const pm_memory *memory) {
    return (pm_native_memory){.address = memory->address};
}

/* The driver aligns to 256 bytes. */
pm_status pm_cuda_allocate(pm_device *device, uint64_t size, pm_memory **memory, pm_error *error) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    const pm_cu_driver *cu = &card->driver;
    cuda_memory *made = malloc(sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a buffer");
    *made = (cuda_memory){.head = {.size = size}, .is_ours = true};
    int mode;
    pm_status status = pm_cu_enter(cu, card->context, &mode, error);
    if (status == PM_OK) {
        status = PM_CU_CALL(MemAlloc(&made->head.address, size), "allocate memory");
        pm_cu_leave(cu, mode);
    }
    if (status == PM_OK)
        *memory = &made->head;
    else
        free(made);
    return status;
}

/* The driver waits for work in flight before it frees. */
void pm_cuda_free(pm_device *device, pm_memory *memory) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    int mode;
    if (((cuda_memory *)memory)->is_ours &&
        pm_cu_enter(&card->driver, card->context, &mode, NULL) == PM_OK) {
        card->driver.MemFree(memory->address);
        pm_cu_leave(&card->driver, mode);
    }
    free(memory);
}

void *pm_cuda_pin(pm_device *device, uint64_t size) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    void *host;
    int mode;
    if (pm_cu_enter(&card->driver, card->context, &mode, NULL) != PM_OK) return NULL;
    if (card->driver.MemHostAlloc(&host, size, 0) != 0) host = NULL;
    pm_cu_leave(&card->driver, mode);
    return host;
}

void pm_cuda_unpin(pm_device *device, void *host) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    int mode;
    if (pm_cu_enter(&card->driver, card->context, &mode, NULL) != PM_OK) return;
    card->driver.MemFreeHost(host);
    pm_cu_leave(&card->driver, mode);
}

/* A copy from ordinary host memory returns once the driver has staged it, which is too early. */
static pm_status finish_transfer(const pm_cuda_card *card, int result, int mode, pm_error *error) {
    if (result == 0) result = card->driver.StreamSynchronize(card->transfers);
    pm_cu_leave(&card->driver, mode);
    return pm_cu_status(&card->driver, result, "copy memory", error);
}

pm_status pm_cuda_write(pm_device *device, pm_memory *memory, uint64_t offset, const void *data,
                        uint64_t size, pm_error *error) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    const pm_cu_driver *cu = &card->driver;
    uint64_t address = memory->address + offset;
    int mode;
    if (size == 0) return PM_OK;
    PM_TRY(pm_cu_enter(cu, card->context, &mode, error));
    int result = data ? cu->MemcpyHtoDAsync(address, data, size, card->transfers)
                      : cu->MemsetD8Async(address, 0, size, card->transfers);
    return finish_transfer(card, result, mode, error);
}

pm_status pm_cuda_read(pm_device *device, const pm_memory *memory, uint64_t offset, void *data,
                       uint64_t size, pm_error *error) {
    const pm_cuda_card *card = (pm_cuda_card *)device;
    const pm_cu_driver *cu = &card->driver;
    int mode;
    if (size == 0) return PM_OK;
    PM_TRY(pm_cu_enter(cu, card->context, &mode, error));
    int result = cu->MemcpyDtoHAsync(data, memory->address + offset, size, card->transfers);
    return finish_transfer(card, result, mode, error);
}
