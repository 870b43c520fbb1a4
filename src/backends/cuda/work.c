/* The inputs of the cost model: what a route would do for a product, and how fast a GPU does it. */
#include "backends/cuda/tile.h"
#include "core/numbers.h"

#include <math.h>

/* A warp's instructions to copy and decode one step of one band, as counted in the machine code. */
static double decoding_instructions(const pm_cuda_tile *tile, const pm_scheme *scheme) {
    if (pm_scheme_is_dense(scheme))
        return scheme->code == (tile->operand == PM_F16 ? PM_CODE_F16 : PM_CODE_BF16) ? 30 : 100;
    double codes = scheme->code == PM_CODE_TABLE                  ? 100
                   : scheme->bits != low_field_bits(scheme->bits) ? 75
                                                                  : 53;
    double groups = (double)STEP_COLUMNS / pm_scheme_strip_group(scheme);
    if (tile->family == PM_CUDA_GEMV) return codes - 10 + groups * (scheme->has_offset ? 4 : 2);
    double more = tile->precision != PM_PRECISION_INT8 ? 24 : tile->operand == PM_BF16 ? 48 : 0;
    return codes + groups * (scheme->has_offset ? 7 : 4) + more;
}

/* The matrices that a product reads, and their tiles of tokens. Ids are taken to be random, so an
 * expert's count of items is the mean, give or take its square root. */
static void count_tiles(const pm_job *job, const pm_cuda_tile *tile, const pm_cuda_tiling *tiling,
                        double *matrices, double *token_tiles) {
    double items = (double)(job->n * job->batch), count = (double)job->w.count;
    *matrices = job->ids.memory ? count * (1 - pow(1 - 1 / count, items))
                                : ceil(items / (double)tiling->matrix_items);
    double mean = items / *matrices, spread = job->ids.memory ? sqrt(mean) : 0;
    double many = ceil((mean + spread) / tile->tokens);
    double few = fmax(1, ceil((mean - spread) / tile->tokens));
    *token_tiles = tile->tokens == 1 ? items : *matrices * (many + few) / 2;
}

/* A block neither streams weights nor multiplies while it fills its panel or stores its sums, so
 * those transfers come on top, like the other kernels'. They run at the L2 cache's rates, which are
 * these bytes in a clock for each multiprocessor of an H200. */
static double exposed_seconds(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile, const pm_job *job,
                              const pm_cuda_tiling *tiling) {
    const double read_rate = 40, write_rate = 12, items = (double)(job->n * job->batch);
    double x_bytes = items * (double)(job->k * pm_dtype_size(job->x.type));
    double sums = items * (double)pm_job_rows(job);
    double partial_bytes = tiling->has_partials ? sums * sizeof(float) * tiling->splits : 0;
    double x_readers = tile->family < PM_CUDA_MMA ? (double)tiling->row_tiles : tiling->prepares;
    double written = sums * (double)pm_dtype_size(job->y.type) * tile->cluster_splits +
                     partial_bytes + (double)tiling->sizes.prepared_bytes;
    return ((x_readers * x_bytes + partial_bytes) / read_rate + written / write_rate) /
           (gpu->multiprocessors * gpu->clock_hertz);
}

/* The instructions of one warp, which takes about 400 to find its tile and to leave it. */
static double warp_instructions(const pm_cuda_tile *tile, const pm_scheme *scheme, double rows,
                                double steps) {
    if (tile->family == PM_CUDA_ROWWISE) return 200 + 6 * steps * fmin(rows, BAND_ROWS);
    double bands = (double)tile->rows / BAND_ROWS / tile->row_warps;
    double multiplying = tile->family == PM_CUDA_FMA     ? 36.0 * tile->tokens + 48
                         : tile->family == PM_CUDA_WGMMA ? 25
                                                         : 0.75 * tile->tokens;
    return 400 + bands * (3.0 * tile->tokens +
                          steps * (decoding_instructions(tile, scheme) + multiplying));
}

/* The times that a warp waits for memory: for its stages of W, and twice for each panel of x. */
static double round_trips(const pm_cuda_tile *tile, const pm_cuda_tiling *tiling, double rows,
                          double stages, double tasks) {
    if (tile->family == PM_CUDA_ROWWISE) return fmin(rows, BAND_ROWS) * ceil(stages / 4);
    double panels = tiling->panel_tasks && !tile->ahead ? ceil(tasks / tiling->panel_tasks) : 1;
    return stages / tiling->w_stages + 2 * panels;
}

const char *pm_cuda_assess(const pm_device *device, const pm_route *route, const pm_job *job,
                           pm_work *work) {
    const pm_cuda_gpu *gpu = (const pm_cuda_gpu *)device;
    const pm_cuda_tile *tile = route->parameters;
    const pm_scheme *scheme = &job->w.scheme;
    pm_cuda_tiling tiling;
    const char *declined = pm_cuda_tiling_of(gpu, tile, job, &tiling);
    if (declined) return declined;
    bool has_panels = tile->family < PM_CUDA_MMA, is_wgmma = tile->family == PM_CUDA_WGMMA;
    double matrices, token_tiles;
    count_tiles(job, tile, &tiling, &matrices, &token_tiles);

    double items = (double)(job->n * job->batch), rows = (double)pm_job_rows(job);
    double k = (double)job->k, columns = fmin(k, tiling.split_columns);
    double band_bytes = job->w.packed ? (double)pm_cuda_layout.band_bytes(scheme, job->k)
                                      : BAND_ROWS * k * scheme->bits / 8;
    double w_bytes = rows / BAND_ROWS * band_bytes;
    double x_bytes = items * k * (double)pm_dtype_size(job->x.type);
    double y_bytes = items * rows * (double)pm_dtype_size(job->y.type);
    double x16_readers = has_panels ? 0 : (double)tiling.row_tiles / tile->multicast;

    double stage = stage_columns(pm_cuda_format_of(scheme));
    double stages = ceil(columns / stage / tile->partitions);
    double blocks = token_tiles * (double)tiling.row_tiles * tiling.splits;
    double instructions = warp_instructions(tile, scheme, rows, stages * stage / STEP_COLUMNS);
    double lane_ops = blocks * tile->row_warps * tile->partitions * LANES * instructions;
    double mma_tokens = tile->family <= PM_CUDA_FMA ? 0 : fmax(tile->tokens, 8);
    double flops = 2 * blocks * tile->rows * mma_tokens * stages * stage * tile->partitions;
    /* Hopper's mma.sync reaches about 0.6 of wgmma's rate, and only wgmma runs beside decoding. */
    if (gpu->architecture == 90 && !is_wgmma) flops /= 0.6;
    double hidden = is_wgmma ? flops * device->rates.lane_ops / device->rates.matrix_flops : 0;
    double tasks = ceil(columns / SPAN_COLUMNS) * fmin(tile->tokens, ceil(items / matrices));
    const pm_scratch_sizes *sizes = &tiling.sizes;
    *work = (pm_work){
        .memory_bytes = matrices * w_bytes + x_bytes + y_bytes,
        .cache_bytes = token_tiles * w_bytes + x16_readers * items * k * 2,
        .lane_ops = fmax(lane_ops - hidden, 0.3 * lane_ops),
        .matrix_flops = flops,
        .workgroups = blocks,
        .resident = tiling.resident,
        .round_trips = round_trips(tile, &tiling, rows, stages, tasks) +
                       (tile->cluster_splits > 1) + (job->ids.memory != NULL),
        .serial_ops = instructions,
        .passes = 1 + (sizes->list_bytes > 0) + tiling.prepares + tiling.has_partials,
        .side_bytes = exposed_seconds(gpu, tile, job, &tiling) * device->rates.memory_bytes,
        .scratch_bytes =
            pm_round_up(sizes->list_bytes + sizes->prepared_bytes, PM_SCRATCH_ALIGNMENT) +
            sizes->partial_bytes};
    return NULL;
}

/* What a multiprocessor can do in one clock is from NVIDIA's descriptions of its architectures. The
 * times and the overlap are an H200's. */
pm_rates pm_cuda_rates_of(const pm_cuda_gpu *gpu) {
    double clocks = gpu->multiprocessors * gpu->clock_hertz;
    bool is_for_servers = gpu->architecture % 10 == 0 && gpu->architecture < 120;
    double matrix_flops = gpu->architecture == 80 ? 2048 : is_for_servers ? 4096 : 512;
    return (pm_rates){.cores = gpu->multiprocessors,
                      .memory_bytes = 0.9 * gpu->memory_bytes_per_second,
                      .cache_bytes = 64 * clocks,
                      .lane_ops = 128 * clocks,
                      .matrix_flops = matrix_flops * clocks,
                      .round_trip_seconds = 0.5e-6,
                      .serial_op_seconds = 1 / gpu->clock_hertz,
                      .pass_seconds = gpu->features & PM_FEATURE_DEPENDENT_LAUNCH ? 1e-6 : 2e-6,
                      .overlap = 1.6};
}
