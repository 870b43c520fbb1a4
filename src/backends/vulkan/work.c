/* What a launch moves, computes and waits for. Counts of instructions and registers are read off
 * the kernels as NVIDIA's compiler builds them, and others build much the same. */
#include "backends/vulkan/launch.h"

#include <math.h>

/* A core of recent NVIDIA and AMD GPUs. */
enum {
    CORE_REGISTERS = 65536,
    CORE_THREADS = 2048,
    CORE_WORKGROUPS = 32,
    CORE_SHARED_BYTES = 64 << 10,
    MOST_REGISTERS = 255
};

/* What one thread does for one tile. */
typedef struct effort {
    double ops, round_trips, local_bytes, matrix_flops;
    double registers, spare_registers; /* that it needs, and that the compiler takes if it may */
} effort;

static bool is_dense(const pm_vk_kernel *kernel) {
    return VALUE(CODE) >= CODE_F16 && VALUE(CODE) <= CODE_F32;
}
static double x_bytes(const pm_vk_kernel *kernel) {
    return VALUE(X_PREPARED) || VALUE(X_TYPE) != TYPE_F32 ? 2 : 4;
}

static double packet_words(const pm_vk_kernel *kernel) {
    if (is_dense(kernel)) return VALUE(BITS);
    return VALUE(BITS) + ceil(record_bytes(VALUE(SCALE), VALUE(HAS_OFFSET)) / 4.0) +
           outer_record_bytes(VALUE(SCALE), VALUE(HAS_OFFSET)) / 4.0 / VALUE(K_TILE_STEPS);
}

/* Counts the instructions that load a packet and extract its codes and scales, whatever they are
 * then turned into. */
static double unpacking_ops(const pm_vk_kernel *kernel) {
    if (is_dense(kernel)) return VALUE(W_ALIGNED) ? VALUE(BITS) / 2.0 : 130;
    double scales = VALUE(SCALE) >= SCALE_INT8 ? 8 : VALUE(SCALE) == SCALE_F16 ? 3 : 8;
    double fields = VALUE(BITS) != low_field_bits(VALUE(BITS)) ? 22 : 0;
    return 4 + 10.0 / VALUE(K_TILE_STEPS) + scales * (1 + VALUE(HAS_OFFSET) / 2.0) + fields +
           (VALUE(CODE) == CODE_TABLE  ? 50
            : VALUE(CODE) == CODE_E2M1 ? 24
                                       : 0);
}

static double packet_bytes(const pm_vk_kernel *kernel) {
    return 4 * packet_words(kernel) +
           (VALUE(CODE) == CODE_TABLE
                ? 64.0 * (VALUE(TABLE_COPIES) < 16 ? 3 : 32.0 / VALUE(TABLE_COPIES))
                : 0);
}

/* These count the cost of loading a chunk of x. Lanes that read a chunk apart conflict in the
 * cache's banks. */
static double chunk_ops(const pm_vk_kernel *kernel) { return VALUE(X_ALIGNED) ? 6 : 70; }
static double chunk_bytes(const pm_vk_kernel *kernel) {
    bool collides = VALUE(COLUMN_ORDER) == ORDER_CHUNKS && !VALUE(X_PREPARED);
    return CHUNK_COLUMNS * x_bytes(kernel) * (collides ? 2 : 1);
}

static effort vector_effort(const pm_vk_kernel *kernel, bool integers, double steps) {
    double pairs = VALUE(LANE_PAIRS), tokens = VALUE(TILE_TOKENS);
    double k_tiles = ceil(steps / VALUE(K_TILE_STEPS) / VALUE(WARPS_K)),
           own = k_tiles * VALUE(K_TILE_STEPS);
    double ahead = integers && VALUE(PREFETCH);
    double stages = integers ? ceil(own * STEP_CHUNKS / VALUE(STAGE_CHUNKS)) : 0;
    double staged =
        ceil(tokens * VALUE(STAGE_CHUNKS) / WARP_THREADS); /* chunks per thread and stage */
    double packet_ops = integers
                            ? 12 + 30 * tokens
                            : (is_dense(kernel) ? 32 * (VALUE(BITS) == 16) : 130) + 36 * tokens;
    return (effort){.ops = 100 + 10 * pairs * tokens +
                           own * (pairs * (unpacking_ops(kernel) + packet_ops) + 3 * tokens) +
                           stages * staged * (130 + chunk_ops(kernel)),
                    .round_trips = 1 + k_tiles / (1 + ahead) + stages * (staged - 1) / 2,
                    .local_bytes = own * (pairs * packet_bytes(kernel) +
                                          tokens * (integers ? 20 : chunk_bytes(kernel) / 2)) +
                                   stages * staged * chunk_bytes(kernel),
                    .registers = 28 +
                                 pairs * ((1 + ahead) * VALUE(K_TILE_STEPS) * packet_words(kernel) +
                                          2 * tokens + 6) +
                                 (integers ? 0 : 4 * tokens)};
}

static effort rowwise_effort(const pm_vk_kernel *kernel, double k) {
    double rows = VALUE(TILE_ROWS), tokens = VALUE(TILE_TOKENS),
           vec8s = ceil(k / 8 / VALUE(THREADS));
    double bytes = rows * VALUE(BITS) + tokens * 8 * x_bytes(kernel);
    double loading = rows * (VALUE(W_ALIGNED) ? 8 : 40) + tokens * chunk_ops(kernel) / 2;
    return (effort){.ops = 60 + 20 * rows * tokens + vec8s * (loading + 9 * rows * tokens),
                    .round_trips = 0.5 + ceil(vec8s / VALUE(K_TILE_STEPS)),
                    .local_bytes = vec8s * bytes,
                    .registers = 16 + rows * tokens + VALUE(K_TILE_STEPS) * bytes / 4};
}

static effort tiled_effort(const pm_vk_kernel *kernel, bool integers, double steps) {
    double rows = 2.0 * VALUE(LANE_PAIRS), tokens = VALUE(LANE_TOKENS);
    double packets = 2.0 * VALUE(TILE_ROWS) / VALUE(THREADS),
           chunks = 4.0 * VALUE(TILE_TOKENS) / VALUE(THREADS);
    double each = !integers ? 66 : VALUE(GROUP) == CHUNK_COLUMNS ? 38 : 34;
    double staging = packets * (unpacking_ops(kernel) + (integers ? 50 : 150)) +
                     chunks * (chunk_ops(kernel) + (integers ? 120 : 20));
    return (effort){.ops = 150 + 6 * rows * tokens + steps * (each * rows * tokens + staging),
                    .round_trips = 1 + steps * (integers ? 1 : 2) / 2,
                    .local_bytes = steps * (rows + tokens) * (integers ? 80 : 256) / 2,
                    .registers = 60 + rows * tokens};
}

/* Counts the instructions that turn an unpacked packet into f16s. The exact decoding spends many of
 * them on the scales. */
static double decoding_ops(const pm_vk_kernel *kernel) {
    if (is_dense(kernel)) return VALUE(CODE) == CODE_F16 ? 10 : 50;
    if (!VALUE(EXACT)) return 36;
    return VALUE(SCALE) == SCALE_F16 && !VALUE(HAS_OFFSET) ? 45 : 70;
}

static effort matrix_effort(const pm_vk_kernel *kernel, double k) {
    double k_block_chunks = (double)VALUE(FRAGMENT_DEPTH) / VALUE(LANE_COLUMNS);
    double k_tiles =
        ceil(ceil(k / CHUNK_COLUMNS / k_block_chunks) / VALUE(K_TILE_STEPS) / VALUE(WARPS_K));
    double rounds = fmin(k_tiles, (double)VALUE(K_PARTITIONS) / VALUE(WARPS_K));
    bool holds_totals = VALUE(K_PARTITIONS) > VALUE(WARPS_K);
    double k_blocks = k_tiles * VALUE(K_TILE_STEPS), pairs = VALUE(LANE_PAIRS),
           tokens = VALUE(LANE_TOKENS);
    double sums = (double)VALUE(TILE_ROWS) * VALUE(TILE_TOKENS) * VALUE(WARPS_K) / VALUE(THREADS);
    double loaded = VALUE(X_STAGED)
                        ? VALUE(TILE_TOKENS) * k_block_chunks * VALUE(WARPS_K) / VALUE(THREADS)
                        : tokens;
    bool converts_x = !VALUE(X_PREPARED) && VALUE(X_TYPE) != TYPE_F16;
    double k_block_ops = pairs * (unpacking_ops(kernel) + decoding_ops(kernel)) +
                         loaded * (chunk_ops(kernel) / 2 + (converts_x ? 30 : 0)) +
                         2 * tokens * VALUE(X_STAGED);
    /* Loads that do not run ahead are made as they are needed, into few registers. */
    double words = VALUE(K_TILE_STEPS) * packet_words(kernel) * (1 + VALUE(X_STAGED));
    double ring = VALUE(X_STAGED)   ? ceil(loaded) * 3
                  : VALUE(PREFETCH) ? VALUE(PREFETCH) * VALUE(B_LINES)
                                    : tokens;
    bool on_demand = !VALUE(PREFETCH) && !VALUE(X_STAGED);
    if (on_demand) words = fmin(words, 8.0 * VALUE(K_TILE_STEPS));
    double trips = VALUE(X_STAGED) ? k_blocks
                   : on_demand     ? k_tiles * fmax(1, pairs * words / 32)
                                   : k_tiles;
    /* Packets of f32 are the largest. On an H100 they cost as if a warp waited three times for each
     * after its first k tile, and as if its lanes conflicted in the cache's banks as they do for x.
     * Both factors come from a grid search on the routers in fitting.tsv, among the values that do
     * not slow the thin rows of cases.tsv. */
    bool is_f32 = VALUE(CODE) == CODE_F32;
    if (on_demand && is_f32) trips += 3 * (k_tiles - 1) * pairs * VALUE(K_TILE_STEPS);
    double weight_bytes = pairs * packet_bytes(kernel) * (is_f32 ? 2 : 1);
    /* A ring of one x frag leaves the compiler few loads to move. On an H100, filling and draining
     * it costs about two round trips, which only a long k wins back. */
    if (VALUE(PREFETCH) == 1 && !VALUE(X_STAGED)) trips += 2;
    bool may_reorder = VALUE(PREFETCH) > 1 && kernel->shader != PM_VK_FRAGMENT_FENCED;
    /* Nothing overlaps with the reduction between two of a warp's partitions, so it counts several
     * times. */
    double reducing = 2.5 + 12 * (rounds - 1) + 6.0 / VALUE(WARPS_K);
    return (effort){.ops = (converts_x ? 280 : 150) + sums * reducing + k_blocks * k_block_ops,
                    .round_trips = 1.5 + trips + rounds * tokens / 8 / VALUE(EPILOGUE_FRAGMENTS),
                    .local_bytes = k_blocks * (weight_bytes + loaded * chunk_bytes(kernel) +
                                               32 * (tokens + loaded) * VALUE(X_STAGED)) +
                                   8 * rounds * sums,
                    .matrix_flops = k_blocks * sums * 2 * CHUNK_COLUMNS * k_block_chunks,
                    .registers = 20 + sums + (holds_totals ? sums / VALUE(WARPS_K) : 0) +
                                 pairs * (words + 6) + 2 * ring * x_bytes(kernel),
                    .spare_registers = may_reorder ? sums + 16 : 0};
}

static effort shallow_effort(const pm_vk_kernel *kernel) {
    double k = (double)VALUE(K_STEPS) * STEP_COLUMNS, pairs = VALUE(LANE_PAIRS),
           tokens = VALUE(LANE_TOKENS);
    double warp_rows = 2 * pairs / VALUE(A_LINES) * VALUE(FRAGMENT_ROWS);
    double turns = VALUE(TILE_ROWS) / warp_rows / VALUE(WARPS_M);
    double outputs = (double)VALUE(TILE_ROWS) * VALUE(TILE_TOKENS) / VALUE(THREADS);
    double k_blocks = turns * k / CHUNK_COLUMNS * VALUE(LANE_COLUMNS) / VALUE(FRAGMENT_DEPTH);
    double chunks = VALUE(TILE_TOKENS) * k / CHUNK_COLUMNS / VALUE(THREADS);
    return (effort){.ops = 150 + chunks * (chunk_ops(kernel) + 50) + 6 * outputs +
                           k_blocks * (pairs * (unpacking_ops(kernel) + 10) + 2 * tokens),
                    .round_trips = 2 + k_blocks / VALUE(K_TILE_STEPS),
                    .local_bytes = chunks * (chunk_bytes(kernel) + 32) +
                                   k_blocks * (pairs * packet_bytes(kernel) + 32 * tokens) +
                                   8 * outputs,
                    .matrix_flops = 2 * outputs * k,
                    .registers = 30 + fmax(outputs / turns, VALUE(K_STEPS) * 4 * x_bytes(kernel)) +
                                 pairs * VALUE(K_TILE_STEPS) * packet_words(kernel)};
}

static effort tile_effort(const pm_vk_family *family, const pm_vk_kernel *kernel, double k) {
    bool integers = pm_vk_uses_integer_dot(family);
    switch (family->structure) {
    case PM_VK_VECTOR: return vector_effort(kernel, integers, ceil(k / STEP_COLUMNS));
    case PM_VK_ROWWISE_DOT: return rowwise_effort(kernel, k);
    case PM_VK_TILED: return tiled_effort(kernel, integers, ceil(k / STEP_COLUMNS));
    case PM_VK_SHALLOW_MATRIX: return shallow_effort(kernel);
    case PM_VK_MATRIX: break;
    }
    return matrix_effort(kernel, k);
}

/* Returns the extra work of a vector kernel that rounds its token itself. */
static effort rounding_effort(const pm_vk_kernel *kernel, pm_input_rounding kind, double k) {
    double stage_columns = (double)VALUE(WARPS_K) * VALUE(STAGE_CHUNKS) * CHUNK_COLUMNS;
    effort more = {.ops = 7 * CHUNK_COLUMNS * ceil(k / VALUE(SPLIT_K) / stage_columns)};
    if (kind != PM_INPUT_INT8_PER_TOKEN) return more;
    /* The token's range needs the columns of later stages too, which come 16 at a time. */
    double later = fmax(0, VALUE(SPLIT_K) == 1 ? k - stage_columns : k) / VALUE(THREADS);
    more.ops += 60 + 4 * (CHUNK_COLUMNS + later);
    more.round_trips = ceil(later / 16);
    more.local_bytes = 4 * later;
    return more;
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
    bool follows_rounding = job->x_rounded != PM_INPUT_AS_IS && !job->ids.memory;
    bool rounds = follows_rounding && pm_vk_launch_can_round(device, tile, launch);
    if (rounds && !tile->family->prepares) {
        effort more = rounding_effort(kernel, job->x_rounded, k);
        each.ops += more.ops;
        each.round_trips += more.round_trips;
        each.local_bytes += more.local_bytes;
    }
    double available = fmin(MOST_REGISTERS, CORE_REGISTERS / threads);
    bool can_spill = device->base.description.kind != PM_DEVICE_SOFTWARE_GPU;
    if (can_spill && each.registers > 1.5 * available) return "its registers would spill";
    double spilt =
        can_spill ? fmax(0, (each.registers + each.spare_registers / 2) / available - 1) : 0;

    double tokens = (double)(job->n * job->batch), matrices = (double)job->w.count;
    double tiles = (double)main->grid[0] * main->grid[1] * main->grid[2];
    work->workgroups = tiles;
    if (VALUE(EXPERTS) == EXPERTS_BY_MATRIX) {
        double mean = tokens / matrices / main->grid[0],
               scanned = ceil(main->arguments.repeat / threads);
        tiles *= expected_tiles(mean, VALUE(TILE_TOKENS));
        work->lane_ops = work->workgroups * threads * (60 + 12 * scanned);
        work->round_trips = ceil(scanned / 8) + 0.5;
        work->workgroups = fmax(main->grid[1], work->workgroups * (1 - exp(-mean)));
    }
    if (VALUE(EXPERTS) == EXPERTS_BY_LIST) {
        tiles = main->grid[1] * matrices * expected_tiles(tokens / matrices, VALUE(TILE_TOKENS));
        work->workgroups = tiles;
    }
    if (VALUE(EXPERTS) == EXPERTS_BY_SLOT || VALUE(EXPERTS) == EXPERTS_BY_LIST)
        work->round_trips = 1;
    if (VALUE(EXPERTS) != EXPERTS_NONE) matrices *= 1 - pow(1 - 1 / matrices, tokens);

    double row_bytes = VALUE(W_PACKED) ? main->arguments.w_stride * 4.0 : k * VALUE(BITS) / 8;
    double x_total = tokens * k * x_bytes(kernel), y_total = tokens * m * 4 * VALUE(SPLIT_K);
    double x_distinct = job->x.batch_stride ? x_total : x_total / (double)job->batch;
    /* x and y are often in the cache already, or stay there. */
    work->memory_bytes = matrices * m * row_bytes + (x_distinct + y_total) / 2;
    work->cache_bytes = tiles * fmin(m, VALUE(TILE_ROWS)) * row_bytes / VALUE(SPLIT_K) +
                        main->grid[1] * x_total + 2 * y_total;
    work->local_bytes = tiles * threads * each.local_bytes;
    work->lane_ops += tiles * threads * each.ops;
    work->matrix_flops = tiles * threads * each.matrix_flops;
    double in_turn = tiles / work->workgroups;
    work->round_trips += in_turn * each.round_trips;
    work->serial_ops = in_turn * (each.ops + each.matrix_flops / 64);
    double by_threads =
        fmin(CORE_THREADS,
             CORE_REGISTERS / fmin(each.registers + each.spare_registers, available)) /
        threads;
    double by_shared = CORE_SHARED_BYTES / (double)pm_vk_shared_bytes(kernel);
    work->resident = fmax(1, floor(fmin(CORE_WORKGROUPS, fmin(by_threads, by_shared))));
    work->slowdown = tile->slowdown * (1 + 3 * spilt);
    /* A dispatch beside the product also waits for its own loads, so it counts one and a half
     * times. */
    work->passes = 1 + 1.5 * ((launch->list_bytes > 0) + (launch->prepared_bytes > 0) +
                              (launch->partial_bytes > 0) + (follows_rounding && !rounds));
    work->side_bytes =
        (launch->prepared_bytes > 0 ? 2 * x_distinct + x_total : 0) + (double)launch->partial_bytes;
    work->scratch_bytes = launch->list_bytes + launch->prepared_bytes + launch->partial_bytes;
    return NULL;
}
