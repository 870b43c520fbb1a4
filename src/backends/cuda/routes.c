/* The list of routes, and what each would do for a product. */
#include "backends/cuda/tile.h"
#include "core/handle.h"
#include "core/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* tile.h explains the names. */
static const char LISTED[] =
    /* The first fits the least shared memory of any device, and needs no scratch. */
    "fma.16x4,fma.16x1.p8.r3,fma.32x4.w2.p4.r2,fma.128x16.w4.r2,fma.128x16.w4.f2,"

    "gemv.16x1.p8.r3,gemv.32x1.w2.p4.r3,gemv.32x1.w2.p8,gemv.64x1.w4.p2.r3,gemv.64x1.w4.r6,"
    "gemv.128x1.w8.r3,gemv.32x1.w2.p4.r3.c2,gemv.64x1.w4.p2.f2,"

    "skinny.16x8.p8.r4,skinny.32x8.w2.p4.r4,skinny.64x8.w4.p2.r4,skinny.64x8.w4.r6,"
    "skinny.128x8.w8.r3,skinny.32x8.w2.p4.r3.c2,skinny.32x8.w2.p4.f2,skinny.64x8.w4.p2.f2,"
    "skinny.128x8.w8.f2,skinny.64x16.w4.p2.r2,skinny.128x16.w8.f2,skinny.256x16.w16.f1,"
    "skinny.128x32.w8.r2,skinny.128x32.w8.f2,"
    "skinny_exact.16x8.p8.r3,skinny_exact.64x8.w4.p2.r3,skinny_exact.128x8.w8.f2,"

    /* Those with a fixed split keep one order of summation from few tokens to many. */
    "mma.128x32.w4.r3,mma.128x32.w4.f2,mma.128x32.w4.r3.s4,mma.128x64.w4.r2,mma.128x64.w4.f2,"
    "mma.128x128.w4.r2,mma.128x128.w4.f2,mma.128x128.w4.r2.s4,"
    "mma_exact.128x32.w4.f2,mma_exact.128x64.w4.r2,mma_bf16.128x128.w4.r2,"

    "wgmma.64x16.w4.f2,wgmma.64x32.w4.r4,wgmma.64x32.w4.r4.c2,wgmma.64x32.w4.f2,"
    "wgmma.64x32.w4.r4.s4,wgmma.64x64.w4.r3,wgmma.64x64.w4.r3.c2,wgmma.64x64.w4.f2,"
    "wgmma.128x64.w8.r2,wgmma.128x64.w8.f1,wgmma.128x128.w8,wgmma.128x128.w8.c2,"
    "wgmma.128x128.w8.f1,wgmma.128x128.w8.s4,wgmma.128x256.w8.m2,wgmma.128x256.w8.c2,"
    "wgmma_exact.64x32.w4.f2,wgmma_exact.128x128.w8,wgmma_exact.128x128.w8.f1,"
    "wgmma_bf16.128x128.w8,wgmma_bf16.128x256.w8.m2,wgmma_bf16.128x256.w8.c2";

/* ---- The cost model's inputs ---- */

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
    *token_tiles = tile->tokens == 1 ? items
                                     : *matrices *
                                           (ceil((mean + spread) / tile->tokens) +
                                            fmax(1, ceil((mean - spread) / tile->tokens))) /
                                           2;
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
static double warp_instructions(const pm_cuda_tile *tile, const pm_scheme *scheme, double steps) {
    double bands = (double)tile->rows / BAND_ROWS / tile->row_warps;
    double multiplying = tile->family == PM_CUDA_FMA     ? 36.0 * tile->tokens + 48
                         : tile->family == PM_CUDA_WGMMA ? 25
                                                         : 0.75 * tile->tokens;
    return 400 + bands * (3.0 * tile->tokens +
                          steps * (decoding_instructions(tile, scheme) + multiplying));
}

static const char *assess(const pm_device *device, const pm_route *route, const pm_job *job,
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

    double items = (double)(job->n * job->batch), k = (double)job->k,
           rows = (double)pm_job_rows(job);
    double row_bytes = job->w.packed ? (double)pm_cuda_layout.band_bytes(scheme, job->k) / BAND_ROWS
                                     : k * scheme->bits / 8;
    double stage = stage_columns(pm_cuda_format_of(scheme)),
           columns = fmin(k, tiling.split_columns);
    double stages = ceil(columns / stage / tile->partitions);
    double blocks = token_tiles * (double)tiling.row_tiles * tiling.splits;
    double instructions = warp_instructions(tile, scheme, stages * stage / STEP_COLUMNS);
    double lane_ops = blocks * tile->row_warps * tile->partitions * LANES * instructions;
    double flops = tile->family == PM_CUDA_FMA ? 0
                                               : 2 * blocks * tile->rows * fmax(tile->tokens, 8) *
                                                     stages * stage * tile->partitions;
    /* Hopper's mma.sync reaches about 0.6 of wgmma's rate, and only wgmma runs beside decoding. */
    if (gpu->architecture == 90 && !is_wgmma) flops /= 0.6;
    if (is_wgmma)
        lane_ops -=
            fmin(0.7 * lane_ops, flops * device->rates.lane_ops / device->rates.matrix_flops);
    double panels = has_panels ? ceil(columns / tiling.panel_columns) : 1;
    const pm_scratch_sizes *sizes = &tiling.sizes;
    *work = (pm_work){
        .memory_bytes =
            matrices * rows * row_bytes + items * (k * (double)pm_dtype_size(job->x.type) +
                                                   rows * (double)pm_dtype_size(job->y.type)),
        .cache_bytes =
            token_tiles * rows * row_bytes +
            (has_panels ? 0 : (double)tiling.row_tiles / tile->multicast * items * k * 2),
        .lane_ops = lane_ops,
        .matrix_flops = flops,
        .workgroups = blocks,
        .resident = tiling.resident,
        .round_trips = stages / tiling.w_stages + 2 * panels + (tile->cluster_splits > 1) +
                       (job->ids.memory != NULL),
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
static pm_rates rates_of(const pm_cuda_gpu *gpu) {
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

/* ---- The list ---- */

/* Tiles of one family add a token's products in the same order if they divide k alike.
 * A split that fills the GPU changes with n, and the bf16 families take no other x. */
static uint64_t summation_of(const pm_cuda_tile *tile) {
    if (tile->operand == PM_BF16 || tile->fill) return 0;
    return tile->family | tile->precision << 4 | (uint64_t)tile->partitions << 8 |
           (uint64_t)tile->cluster_splits << 24 | (uint64_t)tile->partial_splits << 40;
}

static pm_status add_route(pm_cuda_gpu *gpu, const char *name, pm_error *error) {
    pm_route *route = (pm_route *)&gpu->base.routes[gpu->base.route_count];
    pm_cuda_tile *tile = &gpu->tiles[gpu->base.route_count];
    const char *refused = pm_cuda_tile_parse(name, tile, &route->family);
    if (refused)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "PACKMUL_CUDA_ROUTES has \"%s\", but %s", name,
                       refused);
    for (const pm_route *other = gpu->base.routes; other < route; other++) {
        if (strcmp(other->name, name) == 0) return PM_OK;
    }
    if (!pm_cuda_tile_is_supported(gpu, tile)) return PM_OK;
    snprintf(route->name, sizeof route->name, "%s", name);
    route->precision = tile->precision;
    route->summation = summation_of(tile);
    route->assess = assess;
    route->parameters = tile;
    gpu->base.route_count++;
    return PM_OK;
}

static pm_status add_routes(pm_cuda_gpu *gpu, const char *list, pm_error *error) {
    for (size_t length; *list; list += length + (list[length] == ',')) {
        char name[sizeof gpu->base.routes->name];
        length = strcspn(list, ",");
        snprintf(name, sizeof name, "%.*s", (int)pm_min(length, sizeof name), list);
        PM_TRY(add_route(gpu, name, error));
    }
    return PM_OK;
}

pm_status pm_cuda_routes_open(pm_cuda_gpu *gpu, pm_error *error) {
    /* A route takes at least this much of a list. */
    enum { SHORTEST_NAME = sizeof "fma.16x1" };
    const char *more = getenv("PACKMUL_CUDA_ROUTES");
    if (!more) more = "";
    size_t most = (sizeof LISTED + strlen(more)) / SHORTEST_NAME + 2;
    gpu->base.rates = rates_of(gpu);
    gpu->base.routes = calloc(most, sizeof *gpu->base.routes);
    gpu->tiles = calloc(most, sizeof *gpu->tiles);
    if (!gpu->base.routes || !gpu->tiles) return PM_NO_MEMORY(error, "the routes");
    PM_TRY(add_routes(gpu, LISTED, error));
    return add_routes(gpu, more, error);
}

void pm_cuda_routes_close(pm_cuda_gpu *gpu) {
    free((void *)gpu->base.routes);
    free(gpu->tiles);
}
