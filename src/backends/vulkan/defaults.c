/* docs/vulkan.md says how these figures were fitted. */
#include "backends/vulkan/defaults.h"

const pm_vk_listed_route pm_vk_scalar_routes[] = {
    {"vector_f32.1x1.1x1x1.w1x0", 0.93},    {"vector_f32.1x1.1x1x16.w2x0", 1.05},
    {"vector_f32.1x1.4x1x2.w1x0", 0.97},    {"vector_f32.1x4.1x1x4.w1x0.k4", 1.09},
    {"vector_f32.2x4.1x1x8.w1x0", 1.18},    {"rowwise.1x1.1x1x4.w2x0", 0.83},
    {"rowwise.1x1.1x1x8.w2x0", 0.75},       {"rowwise.2x1.1x1x14.w1x0", 0.80},
    {"vector_i8.1x1.1x1x4.w4x0", 0.92},     {"vector_i8.1x1.1x1x8.w4x0", 0.92},
    {"vector_i8.1x1.1x1x14.w4x0", 0.92},    {"vector_i8.1x1.1x1x16.w4x0", 0.98},
    {"vector_i8.2x1.1x1x8.w4x0", 0.98},     {"vector_i8.2x1.1x1x16.w2x1", 1.00},
    {"vector_i8.2x1.1x1x32.w2x0", 0.94},    {"vector_i8.2x1.4x1x1.w2x0", 0.96},
    {"vector_i8.2x1.4x1x1.w4x0", 0.99},     {"vector_i8.2x2.1x1x8.w4x0", 1.09},
    {"vector_i8.2x2.1x1x16.w2x0", 1.03},    {"vector_i8.4x4.1x1x8.w2x0", 1.14},
    {"tiled_f32.4x4.16x8x1.w1x1.k4", 1.30}, {"tiled_f32.4x4.16x16x1.w1x1", 1.33},
    {"tiled_f32.8x8.16x16x1.w1x1", 1.03},   {"tiled_i8.4x4.16x16x1.w1x1", 1.43},
    {"tiled_i8.4x4.16x16x1.w1x1.k4", 1.47}, {"tiled_i8.4x4.32x8x1.w1x1.k8", 1.61},
    {"tiled_i8.8x8.16x16x1.w1x1", 1.22},    {NULL, 0},
};

const pm_vk_listed_route pm_vk_matrix_routes[] = {
    {"direct.1x1.1x1x1.w4x8", 1.14},
    {"direct.1x1.1x1x4.w2x4", 0.97},
    {"direct.1x1.1x1x8.w1x0.k4", 1.01},
    {"direct.1x1.1x1x16.w1x0", 1.10},
    {"direct.1x1.1x1x16.w2x0", 1.14},
    {"direct.1x2.2x1x16.w2x0", 1.18},
    {"direct.2x1.1x1x8.w2x4", 1.22},
    {"direct.2x1.1x1x16.w1x0", 1.01},
    {"direct.2x1.1x1x16.w2x2", 1.17},
    {"direct.2x1.1x1x32.w1x0", 1.03},
    {"direct.2x1.1x1x32.w1x1", 0.99},
    {"direct.2x2.1x1x16.w1x0.e2", 0.99},
    {"direct.4x1.1x1x4.w2x0", 1.11},
    {"direct.4x2.1x1x8.w1x2.e2", 0.95},
    {"direct.4x2.1x1x12.w1x2", 1.07},
    {"direct.4x4.1x2x1.w1x0", 1.33},
    {"direct.4x4.1x2x2.w1x0.c8", 1.45},
    {"fragment.2x2.1x1x8.w2x4.e2", 0.89},
    {"fragment.2x2.1x1x16.w2x4.e2", 0.94},
    {"fragment.2x3.1x1x16.w2x3", 1.04},
    {"fragment.2x4.1x1x8.w4x8.e4", 0.99},
    {"fragment.2x4.1x1x16.w1x4.e2", 0.93},
    {"fragment.2x4.1x1x16.w2x4", 1.03},
    {"fragment.2x4.4x1x1.w2x8", 0.95},
    {"fragment.2x6.1x1x4.w2x4.e2", 1.03},
    {"fragment.2x6.1x1x8.w2x6.e3", 0.98},
    {"fragment.2x6.4x1x1.w1x6", 0.68},
    {"fragment.2x8.1x1x8.w2x8.e4", 0.96},
    {"fragment.2x8.1x1x8.w2x8.e4.c16", 1.03},
    {"fragment.2x8.2x1x4.w2x8.e4", 0.99},
    {"fragment.2x8.2x1x4.w2x8.e4.c8", 1.05},
    {"fragment.2x8.2x1x4.w2x8.e4.c16", 1.08},
    {"fragment.2x8.4x1x1.w2x8", 0.95},
    {"fragment.2x8.4x1x2.w2x8", 0.99},
    {"fragment.2x8.8x1x1.w1x8", 0.85},
    {"fragment.4x4.1x1x8.w2x4", 0.99},
    {"fragment.4x6.1x1x8.w2x3", 1.17},
    {"fenced.2x16.4x1x2.w1x8.e2", 1.07},
    {"staged_direct.2x2.4x1x1.w2x0", 1.03},
    {"staged_direct.2x4.4x1x2.w1x0", 0.96},
    {"staged_direct.3x6.4x1x1.w1x0", 1.13},
    {"direct_f16.1x1.1x1x16.w1x0", 1.10},
    {"direct_f16.2x1.1x1x16.w1x0", 1.13},
    {"direct_f16.2x1.1x1x16.w2x2", 1.15},
    {"direct_f16.4x4.1x2x1.w1x0", 1.25},
    {"fragment_f16.2x2.1x1x16.w2x4.e2", 1.04},
    {"fragment_f16.2x8.1x1x8.w2x8.e4", 0.93},
    {"fragment_f16.2x8.2x1x4.w2x8.e4.c16", 1.06},
    {"fragment_f16.2x8.4x1x2.w2x8", 0.99},
    {"fenced_f16.2x16.4x1x2.w1x8.e2", 1.12},
    {"staged_direct_f16.3x6.4x1x1.w1x0", 1.09},
    {"shallow.1x1.4x1x1.w2x1", 0.93},
    {"shallow.1x4.4x1x1.w2x2", 1.10},
    {"shallow.1x8.8x1x1.w2x4", 1.28},
    {"shallow.2x8.4x1x1.w2x4", 1.22},
    {NULL, 0},
};

const pm_vk_listed_route pm_vk_smallest_matrix_routes[] = {
    {"direct.1x1.2x1x2.w1x1", 1.00},          {"fragment.1x1.2x2x2.w1x1", 1.00},
    {"staged_direct.1x1.2x1x2.w1x0", 1.00},   {"direct_f16.1x1.2x1x2.w1x0", 1.00},
    {"fragment_f16.1x1.2x1x2.w1x0.k2", 1.00}, {"staged_direct_f16.1x1.2x2x1.w1x0", 1.00},
    {"direct.1x1.2x1x1.w1x1.c2", 1.00},       {"direct.1x2.2x1x2.w1x1.e2", 1.00},
    {"shallow.1x1.2x2x1.w1x2", 1.00},         {NULL, 0},
};

enum { ANY_VENDOR = 0, AMD = 0x1002, NVIDIA = 0x10de };

/* Rates are those of one core. `cores` stands in where the driver does not count them. */
typedef struct profile {
    uint32_t vendor, first_device, last_device; /* PCI ids */
    bool is_measured;
    pm_rates core;
} profile;

#define HOPPER_CORE(memory)                                                                        \
    {                                                                                              \
        .cores = 132, .memory_bytes = (memory), .cache_bytes = 1e11, .local_bytes = 2.53e11,       \
        .lane_ops = 2.14e11, .matrix_flops = 5.34e12, .round_trip_seconds = 5.45e-7,               \
        .serial_op_seconds = 9.72e-10, .pass_seconds = 2.49e-6, .overlap = 2.77                    \
    }

/* The first that matches counts: a device, an architecture, a vendor, and then any GPU. Those that
 * are not measured are round figures for a typical card. */
static const profile gpus[] = {
    {NVIDIA, 0x2330, 0x2330, true, HOPPER_CORE(2.1e10)},  /* H100 80GB HBM3 */
    {NVIDIA, 0x2300, 0x237f, true, HOPPER_CORE(1.89e10)}, /* the other Hoppers: the same cores */
    {NVIDIA,
     0,
     UINT32_MAX,
     false,
     {.cores = 48,
      .memory_bytes = 9e9,
      .cache_bytes = 45e9,
      .local_bytes = 1.8e11,
      .lane_ops = 1.8e11,
      .matrix_flops = 1e12,
      .round_trip_seconds = 5e-7,
      .serial_op_seconds = 9.72e-10,
      .pass_seconds = 2.2e-6,
      .overlap = 2.77}},
    {AMD,
     0,
     UINT32_MAX,
     false,
     {.cores = 32,
      .memory_bytes = 8e9,
      .cache_bytes = 35e9,
      .local_bytes = 1.2e11,
      .lane_ops = 1.2e11,
      .matrix_flops = 1e12,
      .round_trip_seconds = 5e-7,
      .serial_op_seconds = 9.72e-10,
      .pass_seconds = 3e-6,
      .overlap = 2.77}},
    {ANY_VENDOR,
     0,
     UINT32_MAX,
     false,
     {.cores = 16,
      .memory_bytes = 6e9,
      .cache_bytes = 25e9,
      .local_bytes = 1e11,
      .lane_ops = 1e11,
      .matrix_flops = 1e12,
      .round_trip_seconds = 6e-7,
      .serial_op_seconds = 3e-9,
      .pass_seconds = 8e-6,
      .overlap = 2.77}},
};

/* Lavapipe emulates its matrix unit, slowly. */
static const profile software = {.core = {.cores = 2,
                                          .memory_bytes = 5e9,
                                          .cache_bytes = 5e9,
                                          .lane_ops = 2e9,
                                          .matrix_flops = 2e8,
                                          .pass_seconds = 5e-5,
                                          .overlap = 1}};

static const profile *find_profile(const pm_vk_physical *physical) {
    if (physical->description.kind == PM_DEVICE_SOFTWARE_GPU) return &software;
    const profile *found = gpus;
    while (found->vendor != ANY_VENDOR &&
           (found->vendor != physical->vendor || physical->device_id < found->first_device ||
            physical->device_id > found->last_device))
        found++;
    return found;
}

pm_vk_defaults pm_vk_defaults_for(const pm_vk_physical *physical) {
    const profile *found = find_profile(physical);
    pm_rates rates = found->core;
    if (physical->cores) rates.cores = physical->cores;
    rates.memory_bytes *= rates.cores;
    rates.cache_bytes *= rates.cores;
    rates.local_bytes *= rates.cores;
    rates.lane_ops *= rates.cores;
    rates.matrix_flops *= rates.cores;
    return (pm_vk_defaults){rates, found->is_measured};
}
