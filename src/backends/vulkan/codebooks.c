/* A device keeps one copy of each codebook that its products have used. */
#include "backends/vulkan/device.h"
#include "backends/vulkan/layout.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <stdlib.h>

struct pm_vk_codebook {
    pm_vk_codebook *next;
    const pm_codebook *source;
    pm_vk_memory memory;
    uint64_t address;
};

static void free_codebook(pm_vk_device *device, pm_vk_codebook *codebook) {
    pm_vk_memory_destroy(device, &codebook->memory);
    free(codebook);
}

static pm_status upload(pm_vk_device *device, const pm_scheme *scheme, pm_vk_codebook *codebook,
                        pm_error *error) {
    size_t size = sizeof(uint32_t) * pm_vk_codebook_words(scheme);
    PM_TRY(pm_vk_memory_create(device, CODEBOOK_ALIGNMENT + size, false, &codebook->memory, error));
    pm_memory *memory = &codebook->memory.base;
    codebook->address = pm_round_up(memory->address, CODEBOOK_ALIGNMENT);
    uint32_t *words = malloc(size);
    if (!words) return PM_NO_MEMORY(error, "a codebook");
    pm_vk_pack_codebook(scheme, words);
    pm_status status =
        pm_vk_write(&device->base, memory, codebook->address - memory->address, words, size, error);
    free(words);
    return status;
}

/* Two threads may both upload a codebook, which does no harm. */
static pm_status find(pm_vk_device *device, const pm_scheme *scheme, pm_vk_codebook **found,
                      pm_error *error) {
    for (*found = device->codebooks; *found; *found = (*found)->next) {
        if ((*found)->source == scheme->codebook) return PM_OK;
    }
    pm_vk_codebook *made = calloc(1, sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a codebook");
    made->source = scheme->codebook;
    pm_status status = upload(device, scheme, made, error);
    if (status != PM_OK) {
        free_codebook(device, made);
        return status;
    }
    while (!atomic_compare_exchange_weak(&device->codebooks, &made->next, made)) continue;
    *found = made;
    return PM_OK;
}

pm_status pm_vk_bind_codebook(pm_vk_device *device, const pm_scheme *scheme,
                              pm_vk_dispatch *dispatch, pm_error *error) {
    if (!scheme->codebook) return PM_OK;
    pm_vk_codebook *codebook;
    PM_TRY(find(device, scheme, &codebook, error));
    uint64_t units = codebook->address / CODEBOOK_ALIGNMENT;
    dispatch->arguments.codebook_units = (uint32_t)units;
    dispatch->kernel.constants[CODEBOOK_TOP] = (uint32_t)(units >> 32);
    return PM_OK;
}

void pm_vk_codebooks_close(pm_vk_device *device) {
    for (pm_vk_codebook *codebook = device->codebooks, *next; codebook; codebook = next) {
        next = codebook->next;
        free_codebook(device, codebook);
    }
}
