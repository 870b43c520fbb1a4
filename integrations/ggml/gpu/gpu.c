#include "gpu.h"

#include "declined.h"
#include "fusion.h"
#include "program.h"
#include "self_check.h"
#include "support.h"
#include "transfers.h"

static pm_status open_gpu(device *own, pm_error *error) {
    own->gpu = calloc(1, sizeof *own->gpu);
    if (!own->gpu) return NO_MEMORY(error, "a device");
    TRY(vulkan_open(own, error));
    return transfers_open(own, error);
}

static void close_gpu(device *own) {
    if (!own->gpu) return;
    programs_clear(own);
    if (own->gpu->workspace) storage_destroy(own->gpu->workspace);
    transfers_close(own->gpu);
    self_check_close(own->gpu);
    vulkan_close(own->gpu);
    free(own->gpu);
    own->gpu = NULL;
}

static pm_status run_nodes(device *own, const ggml_cgraph *graph, int *next, pm_error *error) {
    TRY(device_check(own, error));
    pm_recording *recorded;
    bool is_start = *next == 0, is_scheduled = own->gpu->has_new_graph && !own->is_in_meta_device;
    own->gpu->has_new_graph = false;
    TRY(programs_find(own, graph, next, &recorded, error));
    if (is_start && (is_scheduled || *next < graph->n_nodes))
        report_declined_ops(own, graph, is_scheduled);
    if (!recorded) return PM_OK;
    device_note(own, gpu_queue.flush(own, error), error);
    TRY(device_check(own, error));
    return pm_recording_submit(recorded, error);
}

/* It returns once the work is submitted. */
static pm_status compute(stream *self, const ggml_cgraph *graph, int *next, pm_error *error) {
    device *own = self->device;
    if (!device_enter(own)) return FAIL(error, PM_ERROR_NO_DEVICE, "it is not open");
    pm_status status = run_nodes(own, graph, next, error);
    if (status == PM_ERROR_DEVICE_LOST) own->failure = *error;
    device_leave(own);
    return status;
}

const device_kind gpu_kind = {.has_kernel = op_has_kernel,
                              .must_accept = op_must_be_accepted,
                              .compute = compute,
                              .optimize = graph_optimize,
                              .open = open_gpu,
                              .close = close_gpu,
                              .free_bytes = vulkan_free_bytes,
                              .drop_recordings = programs_clear,
                              .queue = &gpu_queue};
