/* How fast a device is taken to be. */
#include "backends/vulkan/device.h"

pm_rates pm_vk_rates(const pm_vk_physical *physical) {
    if (physical->description.kind == PM_DEVICE_SOFTWARE_GPU)
        return (pm_rates){.cores = 2,
                          .memory_bytes = 1e10,
                          .cache_bytes = 1e9,
                          .lane_ops = 5e9,
                          .matrix_flops = 2e9,
                          .round_trip_seconds = 1e-7,
                          .pass_seconds = 5e-5};
    double cores = physical->cores ? physical->cores : 32;
    return (pm_rates){.cores = cores,
                      .memory_bytes = cores * 24e9,
                      .cache_bytes = cores * 45e9,
                      .lane_ops = cores * 180e9,
                      .matrix_flops = cores * 4.7e12,
                      .round_trip_seconds = 0.6e-6,
                      .pass_seconds = 2.2e-6};
}
