/* What a launch moves, computes and waits for. Instruction counts are read off the kernels. */
#include "backends/vulkan/launch.h"

#include "core/numbers.h"

#include <math.h>

/* A core of recent NVIDIA and AMD GPUs. */
enum { CORE_REGISTERS = 65536, CORE_THREADS = 2048, MOST_REGISTERS = 255 };

static double slot_registers(const pm_vk_kernel *kernel) {
    if (VALUE(CODE) >= CODE_F16) return VALUE(BITS);
    return VALUE(BITS) + ceil(record_bytes(VALUE(SCALE), VALUE(HAS_OFFSET)) / 4.0) +
           outer_record_bytes(VALUE(SCALE), VALUE(HAS_OFFSET)) / 4.0;
}

static double registers(const pm_vk_tile *tile, const pm_vk_kernel *kernel) {
    double pairs = VALUE(LANE_PAIRS), tokens = VALUE(LANE_TOKENS);
    double slots = pairs * (VALUE(W_STEPS) * slot_registers(kernel) + 2);
    switch (tile->family->structure) {
    case PM_VK_VECTOR: return 20 + slots + 2 * pairs * tokens + 8 * pairs;
    case PM_VK_ROWWISE_DOT: return 24 + 8 * VALUE(W_STEPS) * (pairs + tokens);
    case PM_VK_TILED: return 48 + 2 * pairs * tokens;
    case PM_VK_MATRIX: break;
    }
    double sums = (double)VALUE(TILE_ROWS) * VALUE(TILE_TOKENS) * VALUE(K_TEAMS) / VALUE(THREADS);
    double piece = VALUE(X_PREPARED) || VALUE(X_TYPE) != TYPE_F32 ? 4 : 8;
    return 12 + sums + slots + 6 * pairs + piece * VALUE(X_AHEAD) * VALUE(B_LINES);
}

/* For one slot. */
static double decoding_ops(const pm_vk_tile *tile, const pm_vk_kernel *kernel) {
    bool two_fields = VALUE(BITS) != low_field_bits(VALUE(BITS));
    double table = VALUE(CODE) == CODE_TABLE ? 32 : 0, fields = two_fields ? 20 : 0;
    if (VALUE(CODE) >= CODE_F16)
        return tile->family->structure == PM_VK_MATRIX && VALUE(CODE) == CODE_F16 ? 8 : 40;
    if (pm_vk_uses_integer_dot(tile->family)) return 36 + table + fields;
    return (tile->family->structure == PM_VK_MATRIX ? 60 : 120) + table + fields;
}

/* For one slot and one token. */
static double multiplying_ops(const pm_vk_tile *tile) {
    if (tile->family->structure == PM_VK_MATRIX) return 0;
    return tile->family->precision == PM_PRECISION_INT8 ? 22 : 38;
}

const char *pm_vk_launch_work(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              const pm_vk_launch *launch, pm_work *work) {
    const pm_vk_dispatch *main = &launch->phases[PM_VK_MAIN];
    const pm_vk_kernel *kernel = &main->kernel;
    const pm_vk_arguments *arguments = &main->arguments;
    double k = (double)job->k, rows = VALUE(TILE_ROWS), tokens = VALUE(TILE_TOKENS);
    double row_bytes = VALUE(W_PACKED) ? arguments->w_stride * 4.0 : k * VALUE(BITS) / 8;
    double token_bytes = k * (VALUE(X_PREPARED) || VALUE(X_TYPE) != TYPE_F32 ? 2 : 4);
    double all_tokens = (double)arguments->n * arguments->batch, matrices = arguments->matrices;

    double tiles = (double)main->grid[0] * main->grid[1] * arguments->batch;
    work->workgroups = tiles * VALUE(K_GROUPS);
    if (VALUE(EXPERTS) != EXPERTS_NONE) matrices *= 1 - pow(1 - 1 / matrices, all_tokens);
    if (VALUE(EXPERTS) == EXPERTS_BY_MATRIX) {
        double each = all_tokens / matrices / main->grid[0];
        work->workgroups = matrices * main->grid[0] * main->grid[1];
        tiles = work->workgroups * fmax(1, each / tokens + 0.5);
    }
    double slots = tiles * rows / 2 * ceil(k / STEP_COLUMNS) * STEP_RUNS;
    bool matrix = tile->family->structure == PM_VK_MATRIX;
    work->memory_bytes = matrices * arguments->m * row_bytes + all_tokens * arguments->m * 4;
    work->cache_bytes = tiles * rows * row_bytes + main->grid[1] * all_tokens * token_bytes;
    work->lane_ops = slots * (decoding_ops(tile, kernel) * (matrix ? VALUE(TOKEN_TEAMS) : 1) +
                              multiplying_ops(tile) * tokens);
    if (!VALUE(X_PREPARED))
        work->lane_ops += tiles * tokens * k * 4 * (matrix ? VALUE(ROW_TEAMS) : 1);
    work->matrix_flops = matrix ? slots * 64 * tokens : 0;

    double needed = registers(tile, kernel), threads = VALUE(THREADS);
    double available = fmin(MOST_REGISTERS, CORE_REGISTERS / threads);
    if (device->base.description.kind != PM_DEVICE_SOFTWARE_GPU && needed > 1.5 * available)
        return "its registers would spill";
    work->resident = fmax(1, floor(fmin(CORE_THREADS, CORE_REGISTERS / needed) / threads));
    work->round_trips = 2 + tiles * VALUE(K_GROUPS) / work->workgroups *
                                ceil(k / STEP_COLUMNS / VALUE(K_TEAMS) / VALUE(K_GROUPS)) /
                                fmax(1, VALUE(W_STEPS));
    work->passes = 1 + (launch->prepared_bytes > 0) + (launch->partial_bytes > 0);
    work->side_bytes = 3.0 * (double)launch->prepared_bytes + 2.0 * (double)launch->partial_bytes;
    work->scratch_bytes = launch->prepared_bytes + launch->partial_bytes;
    return NULL;
}
