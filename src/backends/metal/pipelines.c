/* The kernels' text, and the pipelines made from it. macOS keeps both stages' results on disk. */
#include "backends/metal/device.h"

#include "core/handle.h"

#include <stdlib.h>
#include <string.h>

#include "kernels.inc"

typedef struct pm_mtl_compiled {
    struct pm_mtl_compiled *next;
    pm_mtl_kernel kernel;
    pm_mtl_pipeline pipeline;
} compiled;

const char *pm_mtl_function_name(pm_mtl_function function) {
    static const char *const names[] = {[PM_MTL_VECTOR] = "multiply_vector",
                                        [PM_MTL_ROWWISE] = "multiply_rowwise",
                                        [PM_MTL_MATRIX_F16] = "multiply_matrix_f16",
                                        [PM_MTL_MATRIX_F32] = "multiply_matrix_f32",
                                        [PM_MTL_LIST_SLOTS] = "list_slots",
                                        [PM_MTL_ADD_SPLITS] = "add_splits",
                                        [PM_MTL_GATHER] = "gather_rows",
                                        [PM_MTL_ROUND] = "round_rows",
                                        [PM_MTL_COPY] = "copy_rows"};
    return names[function];
}

pm_status pm_mtl_pipelines_open(pm_mtl_device *device, pm_error *error) {
    device->base.kernel_signature = KERNEL_SIGNATURE;
    return pm_mtl_new_library(&device->driver, KERNEL_SOURCE, &device->library, error);
}

void pm_mtl_pipelines_close(pm_mtl_device *device) {
    for (size_t i = 0; i < PM_MTL_PIPELINE_LISTS; i++) {
        for (compiled *entry = device->pipelines[i], *next; entry; entry = next) {
            next = entry->next;
            pm_mtl_release(&device->driver, entry->pipeline.state);
            free(entry);
        }
    }
    pm_mtl_release(&device->driver, device->library);
}

static compiled **list_for(pm_mtl_device *device, const pm_mtl_kernel *kernel) {
    uint32_t hash = kernel->function;
    for (size_t i = 0; i < CONSTANT_COUNT; i++) hash = (hash + kernel->constants[i]) * 2654435761U;
    return &device->pipelines[(hash >> 16) % PM_MTL_PIPELINE_LISTS];
}

/* The lock is not held while compiling. Two threads may thus add the same kernel, which is
 * harmless.
 */
pm_status pm_mtl_pipeline_for(pm_mtl_device *device, const pm_mtl_kernel *kernel,
                              pm_mtl_pipeline *pipeline, pm_error *error) {
    compiled **list = list_for(device, kernel);
    pthread_mutex_lock(&device->lock);
    compiled *entry = *list;
    pthread_mutex_unlock(&device->lock);
    while (entry && memcmp(&entry->kernel, kernel, sizeof *kernel) != 0) entry = entry->next;
    if (entry) {
        *pipeline = entry->pipeline;
        return PM_OK;
    }
    PM_TRY(pm_mtl_new_pipeline(&device->driver, device->library,
                               pm_mtl_function_name(kernel->function), kernel->constants, pipeline,
                               error));
    entry = malloc(sizeof *entry);
    if (!entry) {
        pm_mtl_release(&device->driver, pipeline->state);
        return PM_NO_MEMORY(error, "a pipeline");
    }
    pthread_mutex_lock(&device->lock);
    *entry = (compiled){*list, *kernel, *pipeline};
    *list = entry;
    pthread_mutex_unlock(&device->lock);
    return PM_OK;
}
