#include "backends/table.h"

const pm_backend *const pm_backends[] = {&pm_cpu_backend, &pm_cuda_backend, &pm_metal_backend,
                                         &pm_vulkan_backend};

/* A back end that is left out of the build keeps its row, so that its name gets an answer. */
#ifndef PM_HAVE_VULKAN
static pm_status lack_vulkan(pm_error *error) {
    return PM_FAIL(error, PM_ERROR_NO_DEVICE, "this packmul was built without Vulkan");
}

static pm_status list_no_vulkan(const pm_settings *settings, pm_description **devices,
                                size_t *count, pm_error *error) {
    (void)settings;
    *devices = NULL;
    *count = 0;
    return lack_vulkan(error);
}

static pm_status import_no_vulkan(const pm_settings *settings, const pm_context_options *options,
                                  pm_device **device, pm_error *error) {
    (void)settings, (void)device;
    return options->vulkan ? lack_vulkan(error) : PM_OK;
}

const pm_backend pm_vulkan_backend = {.name = "vulkan",
                                      .title = "Vulkan",
                                      .is_numbered = true,
                                      .list = list_no_vulkan,
                                      .import_device = import_no_vulkan};
#endif
