#include "backends/vulkan/defaults.h"

#include <string.h>

const char *const pm_vk_scalar_routes[] = {
    "vector_f32.1x1.1x1x1.w1x0",    "vector_f32.1x1.1x1x16.w2x0",
    "vector_f32.1x1.4x1x2.w1x0",    "vector_f32.1x4.1x1x4.w1x0.k4",
    "vector_f32.2x4.1x1x8.w1x0",    "rowwise.1x1.1x1x4.w2x0",
    "rowwise.1x1.1x1x8.w2x0",       "rowwise.2x1.1x1x14.w1x0",
    "vector_i8.1x1.1x1x4.w4x0",     "vector_i8.1x1.1x1x8.w4x0",
    "vector_i8.1x1.1x1x14.w4x0",    "vector_i8.1x1.1x1x16.w4x0",
    "vector_i8.2x1.1x1x8.w4x0",     "vector_i8.2x1.1x1x16.w2x1",
    "vector_i8.2x1.1x1x32.w2x0",    "vector_i8.2x1.4x1x1.w2x0",
    "vector_i8.2x1.4x1x1.w4x0",     "vector_i8.2x2.1x1x8.w4x0",
    "vector_i8.2x2.1x1x16.w2x0",    "vector_i8.4x4.1x1x8.w2x0",
    "tiled_f32.4x4.16x8x1.w1x1.k4", "tiled_f32.4x4.16x16x1.w1x1",
    "tiled_f32.8x8.16x16x1.w1x1",   "tiled_i8.4x4.16x16x1.w1x1",
    "tiled_i8.4x4.16x16x1.w1x1.k4", "tiled_i8.4x4.32x8x1.w1x1.k8",
    "tiled_i8.8x8.16x16x1.w1x1",    NULL,
};

/* These findings on the H100, with driver 580, shaped the kernels and their tiles:
 *
 * - A dispatch with its barrier costs 2.2 us, and one that prepares a few tokens about 3.5 us.
 * - With 32 warps on a core, each hundred instructions before the first load cost 0.5 us.
 * - Matrix instructions barely overlap with others, so each decoding instruction counts. From 9 to
 *   32 tokens, memory latency is not the limit.
 * - For prompts, x read from the cache beats x staged in shared memory. A warp's tile of 32 x 64
 *   suits the cheapest formats. One of 32 x 128 decodes half as often, but leaves so few registers
 *   that it needs `fenced`.
 * - A tile with more partitions of k than warps costs 5% to 40% more. It is there to give prompts
 *   batch invariance.
 * - SPIR-V has no byte permutation, so a table of codes costs a look-up in shared memory for every
 *   two weights. On matrix units, MXFP4 and NVFP4 need none.
 * - NVIDIA's compiler moves loads down to their first use unless a subgroup barrier follows them.
 *   It leaves a loop rolled if it is large or holds a barrier. Arrays then go to local memory, as
 *   do those indexed through min().
 * - Even code that a specialization constant turns off can change that compiler's schedule, so time
 *   the prefill class after any change to fragment.comp or its includes. */
const char *const pm_vk_matrix_routes[] = {
    "direct.1x1.1x1x1.w4x8",
    "direct.1x1.1x1x4.w2x4",
    "direct.1x1.1x1x8.w1x0.k4",
    "direct.1x1.1x1x16.w1x0",
    "direct.1x1.1x1x16.w2x0",
    "direct.1x2.2x1x16.w2x0",
    "direct.2x1.1x1x8.w2x4",
    "direct.2x1.1x1x16.w1x0",
    "direct.2x1.1x1x16.w2x2",
    "direct.2x1.1x1x32.w1x0",
    "direct.2x1.1x1x32.w1x1",
    "direct.2x2.1x1x16.w1x0.e2",
    "direct.4x1.1x1x4.w2x0",
    "direct.4x2.1x1x8.w1x2.e2",
    "direct.4x2.1x1x12.w1x2",
    "direct.4x4.1x2x1.w1x0",
    "direct.4x4.1x2x2.w1x0.c8",
    "fragment.2x2.1x1x8.w2x4.e2",
    "fragment.2x2.1x1x16.w2x4.e2",
    "fragment.2x3.1x1x16.w2x3",
    "fragment.2x4.1x1x8.w4x8.e4",
    "fragment.2x4.1x1x16.w1x4.e2",
    "fragment.2x4.1x1x16.w2x4",
    "fragment.2x4.4x1x1.w2x8",
    "fragment.2x6.1x1x4.w2x4.e2",
    "fragment.2x6.1x1x8.w2x6.e3",
    "fragment.2x6.4x1x1.w1x6",
    "fragment.2x8.1x1x8.w2x8.e4",
    "fragment.2x8.1x1x8.w2x8.e4.c16",
    "fragment.2x8.2x1x4.w2x8.e4",
    "fragment.2x8.2x1x4.w2x8.e4.c8",
    "fragment.2x8.2x1x4.w2x8.e4.c16",
    "fragment.2x8.4x1x1.w2x8",
    "fragment.2x8.4x1x2.w2x8",
    "fragment.2x8.8x1x1.w1x8",
    "fragment.4x4.1x1x8.w2x4",
    "fragment.4x6.1x1x8.w2x3",
    "fenced.2x16.4x1x2.w1x8.e2",
    "staged_direct.2x2.4x1x1.w2x0",
    "staged_direct.2x4.4x1x2.w1x0",
    "staged_direct.3x6.4x1x1.w1x0",
    "direct_f16.1x1.1x1x16.w1x0",
    "direct_f16.2x1.1x1x16.w1x0",
    "direct_f16.2x1.1x1x16.w2x2",
    "direct_f16.4x4.1x2x1.w1x0",
    "fragment_f16.2x2.1x1x16.w2x4.e2",
    "fragment_f16.2x8.1x1x8.w2x8.e4",
    "fragment_f16.2x8.2x1x4.w2x8.e4.c16",
    "fragment_f16.2x8.4x1x2.w2x8",
    "fenced_f16.2x16.4x1x2.w1x8.e2",
    "staged_direct_f16.3x6.4x1x1.w1x0",
    "shallow.1x1.4x1x1.w2x1",
    "shallow.1x4.4x1x1.w2x2",
    "shallow.1x8.8x1x1.w2x4",
    "shallow.2x8.4x1x1.w2x4",
    NULL,
};

const char *const pm_vk_smallest_matrix_routes[] = {
    "direct.1x1.2x1x2.w1x1",          "fragment.1x1.2x2x2.w1x1",
    "staged_direct.1x1.2x1x2.w1x0",   "direct_f16.1x1.2x1x2.w1x0",
    "fragment_f16.1x1.2x1x2.w1x0.k2", "staged_direct_f16.1x1.2x2x1.w1x0",
    "direct.1x1.2x1x1.w1x1.c2",       "direct.1x2.2x1x2.w1x1.e2",
    "shallow.1x1.2x2x1.w1x2",         NULL,
};

/* An Intel thread has 128 registers, each a quarter or a half as wide as a subgroup of 32, and its
 * lanes hold several chunks of x. So these tiles are small and prefetch little. None has been
 * timed. */
const char *const pm_vk_intel_matrix_routes[] = {
    "direct.2x1.1x1x4.w1x0.k4",    "direct.2x1.1x1x8.w1x0",        "direct.2x1.4x1x1.w1x0.c8",
    "direct.2x2.4x1x1.w1x1",       "fragment.2x1.2x1x4.w1x0",      "fragment.2x2.4x2x1.w1x1",
    "fragment.2x4.4x1x1.w1x1",     "staged_direct.2x2.4x1x1.w1x0", "direct_f16.2x1.1x1x8.w1x0",
    "fragment_f16.2x2.4x2x1.w1x1", "shallow.2x2.4x1x1.w1x2",       NULL,
};

/* What a GPU does at best, from data sheets. `cores` stands in where the driver does not count. */
typedef struct profile {
    const char *architecture; /* or the start of one */
    double cores, hertz;
    double memory_bytes, matrix_flops; /* for one core and cycle */
    double pass_seconds;
} profile;

/* The first that matches counts. Hopper has HBM and wide matrix units, and the rest are typical of
 * a card for games and of a GPU inside a processor. Cores of 64 lanes count as half as fast. */
static const profile profiles[] = {
    {"nvidia-23xx", 132, 1.75e9, 16, 2750, 2.2e-6},
    {"nvidia-", 48, 1.75e9, 5, 512, 2.2e-6},
    {"amd-", 32, 1e9, 8, 1024, 3e-6},
    {"", 16, 0.8e9, 8, 1024, 8e-6},
};

/* Lavapipe emulates its matrix unit, slowly. */
static const pm_rates software = {.cores = 2,
                                  .memory_bytes = 1e10,
                                  .cache_bytes = 1e10,
                                  .lane_ops = 4e9,
                                  .matrix_flops = 4e8,
                                  .pass_seconds = 5e-5,
                                  .overlap = 1};

/* Intel's later GPUs multiply 16 tokens at once. */
static bool is_alchemist(const pm_vk_physical *physical) {
    return physical->vendor == PM_VK_INTEL && physical->fragment.tokens == 8;
}

pm_rates pm_vk_rates(const pm_vk_physical *physical) {
    if (physical->description.kind == PM_DEVICE_SOFTWARE_GPU) return software;
    const char *architecture = physical->description.architecture;
    const profile *gpu = profiles;
    while (strncmp(architecture, gpu->architecture, strlen(gpu->architecture)) != 0) gpu++;
    double cores = physical->cores ? physical->cores : gpu->cores, cycles = cores * gpu->hertz;
    /* In a cycle, a core runs 128 lanes, and reads 128 bytes of its own cache or 64 of the shared
     * one. A thread's instructions are two cycles apart, and a load from memory takes 0.5 us. */
    /* ggml has found Alchemist's matrix units slower than its other kernels, so there only tuning
     * chooses ours. */
    double matrix_flops = is_alchemist(physical) ? 64 : gpu->matrix_flops;
    return (pm_rates){.cores = cores,
                      .memory_bytes = gpu->memory_bytes * cycles,
                      .cache_bytes = 64 * cycles,
                      .local_bytes = 128 * cycles,
                      .lane_ops = 128 * cycles,
                      .matrix_flops = matrix_flops * cycles,
                      .round_trip_seconds = 5e-7,
                      .serial_op_seconds = 2 / gpu->hertz,
                      .pass_seconds = gpu->pass_seconds,
                      .overlap = 2};
}
