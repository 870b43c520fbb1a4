/* What is assumed of a GPU until it is tuned. Nothing here was measured with these kernels. */
#include "backends/metal/device.h"

#include "core/numbers.h"

#include <stdlib.h>

pm_mtl_chip pm_mtl_chip_of(const char *architecture) {
    const char *prefix = "applegpu_g";
    if (strncmp(architecture, prefix, strlen(prefix)) != 0) return (pm_mtl_chip){0};
    char *size;
    unsigned long generation = strtoul(architecture + strlen(prefix), &size, 10);
    return (pm_mtl_chip){(unsigned)generation, *size};
}

/* Round figures. A core has 128 lanes at about 1.3 GHz, on which its matrix operations run too, and
 * memory's bandwidth grows with the cores. 's' is a Max and 'd' an Ultra. */
pm_rates pm_mtl_rates(pm_mtl_chip chip) {
    double cores = chip.size == 'd' ? 64 : chip.size == 's' ? 32 : 10, lane_ops = 128 * 1.3e9;
    return (pm_rates){.cores = cores,
                      .memory_bytes = 1e10 * cores,
                      .cache_bytes = 4e10 * cores,
                      .lane_ops = lane_ops * cores,
                      .matrix_flops = 1.6 * lane_ops * cores,
                      .round_trip_seconds = 4e-7,
                      .pass_seconds = 4e-6,
                      .local_bytes = 1.6e11 * cores,
                      .serial_op_seconds = 2e-9,
                      .overlap = 2};
}

/* MLX's figures, for m and k both up to 2048, both up to 4096, and the rest. */
static const uint8_t *boundaries_of(pm_mtl_chip chip) {
    static const uint8_t ultra[] = {32, 18, 12}, from_17[] = {33, 25, 13}, from_15[] = {13, 15, 13},
                         from_13[] = {14, 10, 6}, older[] = {18, 12, 10};
    if (chip.size == 'd') return ultra;
    if (chip.generation >= 17) return from_17;
    if (chip.generation >= 15) return from_15;
    return chip.generation >= 13 ? from_13 : older;
}

uint64_t pm_mtl_boundary(pm_mtl_chip chip, const pm_scheme *scheme, uint64_t m, uint64_t k) {
    /* On the M1 Max, MLX's own vector kernel was measured as 12% faster at six tokens. */
    bool is_affine = scheme->code == PM_CODE_INTEGER && scheme->has_offset;
    if (chip.generation == 13 && chip.size == 's' && is_affine && pm_min(m, k) > 4096) return 7;
    uint64_t longer = pm_max(m, k);
    return boundaries_of(chip)[longer <= 2048 ? 0 : longer <= 4096 ? 1 : 2];
}
