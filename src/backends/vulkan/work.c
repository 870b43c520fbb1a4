/* What a launch moves, computes and waits for. The counts are rough on purpose: they give each
 * route's trend, and the table of the device's architecture corrects them. */
#include "backends/vulkan/launch.h"

#include <math.h>

/* What a core of recent NVIDIA and AMD GPUs holds at a time, and the most that a thread may. */
enum {
    CORE_REGISTERS = 65536,
    CORE_THREADS = 2048,
    CORE_WORKGROUPS = 32,
    CORE_SHARED_BYTES = 64 << 10,
    MOST_REGISTERS = 255
};

/* A thread spends these on finding its tile and holding its addresses. */
static const double START_OPS = 150, ADDRESS_REGISTERS = 20;
/* A sum is stored to shared memory or shuffled, and then loaded, scaled and added. */
static const double SUM_OPS = 6;
/* An unaligned element has its own address, bounds check, load and shift. */
static const double UNALIGNED_OPS = 4;

/* What one thread does for one tile. */
typedef struct effort {
    double ops, round_trips, local_bytes, matrix_flops, registers;
} effort;

static double x_bytes(const pm_vk_kernel *kernel) {
    return VALUE(X_PREPARED) || VALUE(X_TYPE) != TYPE_F32 ? 2 : 4;
}

static double weight_bits(const pm_vk_kernel *kernel) {
    return VALUE(VECTORS) ? VALUE(PACKET_BITS) / 32.0 : VALUE(BITS);
}

static double available_registers(const pm_vk_kernel *kernel) {
    return fmin(MOST_REGISTERS, (double)CORE_REGISTERS / VALUE(THREADS));
}

/* Counts the instructions that turn one weight into an operand. A shift, a mask, a conversion and
 * a scaling each serve four bytes, two f16s or one f32, and bytes need only the first two. */
static double weight_ops(const pm_vk_family *family, const pm_vk_kernel *kernel) {
    bool in_f16 = pm_vk_uses_matrix_units(family);
    if (VALUE(CODE) >= CODE_F16 && VALUE(CODE) <= CODE_F32) {
        bool converts = VALUE(CODE) != (in_f16 ? CODE_F16 : CODE_F32);
        return (VALUE(W_ALIGNED) ? 0.5 : UNALIGNED_OPS) + converts;
    }
    double codes = pm_vk_uses_integer_dot(family) ? 0.5 : !in_f16 ? 4 : VALUE(EXACT) ? 2 : 1;
    bool has_two_fields = VALUE(BITS) != low_field_bits(VALUE(BITS));
    bool looks_up = VALUE(CODE) == CODE_TABLE || VALUE(CODE) == CODE_E2M1 || VALUE(VECTORS);
    return codes + 0.5 /* for the load and the scales */ + has_two_fields + looks_up;
}

/* Counts the same for one element of x. Rounding it to bytes takes its group's range first. */
static double x_ops(const pm_vk_family *family, const pm_vk_kernel *kernel) {
    bool to_f16 = pm_vk_uses_matrix_units(family) && !family->prepares && VALUE(X_TYPE) != TYPE_F16;
    return (VALUE(X_ALIGNED) ? 0.25 : UNALIGNED_OPS) +
           (pm_vk_uses_integer_dot(family) ? 8 : 2 * to_f16);
}

/* Returns how many of a workgroup's threads divide k among them. */
static double threads_along_k(const pm_vk_family *family, const pm_vk_kernel *kernel) {
    if (family->structure == PM_VK_ROWWISE_DOT) return VALUE(THREADS);
    if (family->structure == PM_VK_TILED) return 1;
    if (family->structure == PM_VK_VECTOR) return (double)STEP_CHUNKS * VALUE(WARPS_K);
    return (double)VALUE(FRAGMENT_DEPTH) / VALUE(LANE_COLUMNS) * VALUE(WARPS_K);
}

/* Every kernel is a loop over k tiles, which loads and decodes both operands and multiplies. */
static effort tile_effort(const pm_vk_family *family, const pm_vk_kernel *kernel, double k) {
    bool is_tiled = family->structure == PM_VK_TILED, is_matrix = pm_vk_uses_matrix_units(family),
         is_rowwise = family->structure == PM_VK_ROWWISE_DOT,
         is_shallow = family->structure == PM_VK_SHALLOW_MATRIX,
         integers = pm_vk_uses_integer_dot(family);
    double threads = VALUE(THREADS), along_k = threads_along_k(family, kernel);
    double rows = is_rowwise ? VALUE(TILE_ROWS) : 2.0 * VALUE(LANE_PAIRS),
           tokens = VALUE(LANE_TOKENS); /* that the thread has in hand */
    double k_tile = VALUE(K_TILE_STEPS) * (is_tiled     ? STEP_COLUMNS
                                           : is_rowwise ? 8
                                                        : CHUNK_COLUMNS);
    double k_tiles = ceil(k / along_k / k_tile), padded_k = k_tiles * k_tile * along_k;
    double outputs = (double)VALUE(TILE_ROWS) * VALUE(TILE_TOKENS) / threads;
    double sums = outputs * (is_matrix ? VALUE(WARPS_K) : along_k);
    /* The shallow kernel takes its tile's blocks of rows one after another. */
    double blocks = !is_shallow ? 1 : VALUE(TILE_ROWS) * along_k * VALUE(WARPS_N) / threads / rows;
    double columns = blocks * k_tiles * k_tile;

    /* An operand that goes through shared memory is decoded once for the whole workgroup. */
    bool shares_x = is_tiled || is_shallow || family->stages || integers;
    double weights = is_tiled ? VALUE(TILE_ROWS) * padded_k / threads : rows * columns;
    double xs = shares_x ? VALUE(TILE_TOKENS) * padded_k / threads : tokens * columns;
    double shared_reads = (shares_x * tokens + is_tiled * rows) * columns;
    double operand_bytes = is_matrix || integers ? 2 : 4;
    double products = outputs * padded_k;
    /* An integer dot product does four, but x has bytes and remainders, and groups have scales. */
    double product_ops = is_matrix ? 0 : integers ? 0.75 : 1;
    double rounds = fmin(k_tiles, (double)VALUE(K_PARTITIONS) / VALUE(WARPS_K));
    /* Without a prefetch, weights are loaded as they are needed, with at most 128 bytes in flight.
     */
    double words = rows * k_tile * weight_bits(kernel) / 32;
    double in_flight = is_matrix && !VALUE(PREFETCH) ? fmin(words, 32) : words;
    /* A row also has its address and scales. The tiled kernel keeps all that in shared memory. */
    double weight_registers = is_tiled ? 0 : in_flight + 3 * rows;
    double x_registers = (is_matrix && VALUE(PREFETCH) ? VALUE(PREFETCH) : tokens) *
                         (shares_x ? 2 : 2 * x_bytes(kernel));
    double registers = ADDRESS_REGISTERS + sums / blocks + weight_registers + x_registers;
    /* Registers that do not fit live in memory, and come back eight at a time in each k tile. */
    double spilt = fmax(0, registers - available_registers(kernel));
    double waits = words / in_flight + spilt / 8;
    return (effort){.ops = START_OPS + weights * weight_ops(family, kernel) +
                           xs * x_ops(family, kernel) + products * product_ops +
                           rounds * sums * SUM_OPS,
                    .round_trips = is_matrix + rounds + blocks * k_tiles * waits,
                    .local_bytes = weights * weight_bits(kernel) / 8 + xs * x_bytes(kernel) +
                                   shared_reads * operand_bytes / (is_matrix ? 1 : 2),
                    .matrix_flops = is_matrix ? 2 * products : 0,
                    .registers = registers};
}

/* Returns how many tiles an expert's tokens fill on average, if tokens pick experts at random. */
static double expected_tiles(double mean_tokens, double tile_tokens) {
    double tiles = 1 - exp(-mean_tokens), spread = sqrt(2 * mean_tokens);
    if (mean_tokens > 16 * tile_tokens) return mean_tokens / tile_tokens + 0.5;
    for (int full = 1; full * tile_tokens < mean_tokens + 3 * spread; full++)
        tiles += erfc((full * tile_tokens + 0.5 - mean_tokens) / spread) / 2;
    return tiles;
}

const char *pm_vk_launch_work(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              const pm_vk_launch *launch, pm_work *work) {
    const pm_vk_dispatch *main = &launch->phases[PM_PHASE_MAIN];
    const pm_vk_kernel *kernel = &main->kernel;
    double k = (double)job->k, m = (double)job->m, threads = VALUE(THREADS);
    effort each = tile_effort(tile->family, kernel, k / VALUE(SPLIT_K));
    double available = available_registers(kernel);
    bool can_spill = device->base.description.kind != PM_DEVICE_SOFTWARE_GPU;
    /* A compiler that is short of registers loads later, which saves up to a third of them. */
    if (can_spill && each.registers > 1.5 * available) return "its registers would spill";

    double tokens = (double)(job->n * job->batch), matrices = (double)job->w.count;
    double workgroups = (double)main->grid[0] * main->grid[1] * main->grid[2], tiles = workgroups;
    double scanning_ops = 0;
    if (VALUE(EXPERTS) == EXPERTS_BY_MATRIX) {
        /* Every workgroup looks through the ids, also one that then finds no token. */
        double mean = tokens / matrices / main->grid[0];
        scanning_ops = workgroups * threads * START_OPS;
        tiles *= expected_tiles(mean, VALUE(TILE_TOKENS));
        workgroups = fmax(main->grid[1], workgroups * (1 - exp(-mean)));
    }
    if (VALUE(EXPERTS) == EXPERTS_BY_LIST)
        workgroups = tiles =
            main->grid[1] * matrices * expected_tiles(tokens / matrices, VALUE(TILE_TOKENS));
    if (job->ids.memory) matrices *= 1 - pow(1 - 1 / matrices, tokens);

    double row_bytes = VALUE(W_PACKED) ? main->arguments.w_stride * 4.0 : k * VALUE(BITS) / 8;
    double x_total = tokens * k * x_bytes(kernel), y_total = tokens * m * 4 * VALUE(SPLIT_K);
    double x_distinct = job->x.batch_stride ? x_total : x_total / (double)job->batch;
    double by_registers = CORE_REGISTERS / fmin(each.registers, available);
    double by_shared = CORE_SHARED_BYTES / (double)pm_vk_shared_bytes(kernel);
    double resident = fmin(fmin(CORE_THREADS, by_registers) / threads, by_shared);
    bool rounds_apart = job->x_rounded != PM_INPUT_AS_IS && !job->ids.memory &&
                        !pm_vk_launch_can_round(device, tile, launch);
    int side_passes = (launch->list_bytes > 0) + (launch->prepared_bytes > 0) +
                      (launch->partial_bytes > 0) + rounds_apart;
    double in_turn = tiles / workgroups;
    *work = (pm_work){
        /* x and y are often in the cache already, or stay there. */
        .memory_bytes = matrices * m * row_bytes + (x_distinct + y_total) / 2,
        .cache_bytes = tiles * fmin(m, VALUE(TILE_ROWS)) * row_bytes / VALUE(SPLIT_K) +
                       tiles * 4 * STAGED_CODEBOOK_WORDS + main->grid[1] * x_total + y_total,
        .local_bytes = tiles * threads * each.local_bytes,
        .lane_ops = tiles * threads * each.ops + scanning_ops,
        .matrix_flops = tiles * threads * each.matrix_flops,
        .workgroups = workgroups,
        .resident = fmax(1, floor(fmin(CORE_WORKGROUPS, resident))),
        .round_trips = (job->ids.memory != NULL) + in_turn * each.round_trips,
        /* A matrix instruction does 128 of a lane's flops, in the time of two others. */
        .serial_ops = in_turn * (each.ops + each.matrix_flops / 64),
        /* A pass beside the product also waits for its own loads, which takes half as long again.
         */
        .passes = 1 + 1.5 * side_passes,
        .side_bytes = (launch->prepared_bytes > 0 ? 2 * x_distinct + x_total : 0) +
                      (double)launch->partial_bytes,
        .scratch_bytes = launch->list_bytes + launch->prepared_bytes + launch->partial_bytes};
    return NULL;
}
