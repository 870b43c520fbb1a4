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
    "fma.16x4,fma.16x1.p8.r2,fma.32x4.w2.p4.r2,fma.128x16.w4.r2,"
    "skinny.16x8.p8.r2,skinny.32x8.w2.p8.r2,skinny.64x8.w4.p2.r2,skinny.128x8.w8.p2.r2.c4,"
    "skinny.128x16.w8.p2.r2.c4,skinny.128x16.w8.r2.s4,skinny.128x32.w8.r2,"
    "mma.128x64.w4.r2,mma.128x64.w4.r2.s4,mma.128x128.w4.r2,"
    "wgmma.128x32.w8.r2.c4,wgmma.128x64.w8.r2,wgmma.128x128.w8.s4,wgmma.128x128.w8.m2,"
    "skinny_exact.16x8.p8.r2,mma_exact.128x128.w4.r2,wgmma_exact.128x256.w8.c2,"
    "mma_bf16.128x128.w4.r2,wgmma_bf16.128x256.w8.c2,"
    "wgmma.128x256.w8.c2,wgmma.128x256.w8.m2";

/* ---- The cost model's inputs ---- */

/* A warp's instructions for one step of one band, as counted in the kernels' machine code. */
static double decoding_instructions(const pm_scheme *scheme) {
    if (pm_scheme_is_dense(scheme)) return scheme->code == PM_CODE_F16 ? 20 : 80;
    double codes = scheme->code == PM_CODE_TABLE                  ? 100
                   : scheme->bits != low_field_bits(scheme->bits) ? 76
                                                                  : 56;
    double groups = (double)STEP_COLUMNS / pm_scheme_strip_group(scheme);
    return codes + groups * (scheme->has_offset ? 10 : 3);
}

static const char *assess(const pm_device *device, const pm_route *route, const pm_job *job,
                          pm_work *work) {
    const pm_cuda_gpu *gpu = (const pm_cuda_gpu *)device;
    const pm_cuda_tile *tile = route->parameters;
    const pm_scheme *scheme = &job->w.scheme;
    pm_cuda_tiling tiling;
    const char *declined = pm_cuda_tiling_of(gpu, tile, job, &tiling);
    if (declined) return declined;

    /* Ids are taken to be random, so that an expert's count of items has a spread of its root. */
    double items = (double)(job->n * job->batch), k = (double)job->k, count = (double)job->w.count;
    double matrices = job->ids.memory ? count * -expm1(items * log1p(-1 / (count + 1e-9)))
                                      : ceil(items / (double)tiling.matrix_items);
    double each = items / matrices, token_tiles = matrices * ceil(each / tile->tokens);
    if (job->ids.memory)
        token_tiles = matrices * (ceil((each + sqrt(each)) / tile->tokens) + ceil((each - sqrt(each)) / tile->tokens + 1e-9)) / 2;
    double row_tiles = (double)tiling.row_tiles, bands = (double)pm_divide_up(job->m, BAND_ROWS);
    double matrix_bytes = job->w.packed ? bands * (double)pm_cuda_layout.band_bytes(scheme, job->k)
                                        : (double)job->m * k * scheme->bits / 8;
    double x_bytes = items * k * (double)pm_dtype_size(job->x.type);
    double y_bytes = items * (double)job->m * (double)pm_dtype_size(job->y.type);
    bool has_panels = tile->family < PM_CUDA_MMA, is_fma = tile->family == PM_CUDA_FMA;
    double read_x_bytes = row_tiles / tile->multicast * (has_panels ? x_bytes : items * k * 2);

    double stage = stage_columns(pm_cuda_format_of(scheme));
    double turns = ceil(fmin(k, tiling.split_columns) / stage / tile->partitions);
    double workgroups = token_tiles * row_tiles * tiling.splits;
    double warp_steps = turns * stage / STEP_COLUMNS, warp_bands = (double)tile->rows / BAND_ROWS / tile->row_warps;
    double steps = workgroups * tile->row_warps * tile->partitions * warp_steps;
    double multiplying = is_fma ? 32.0 * tile->tokens + 48 : tile->family == PM_CUDA_WGMMA ? 8 : tile->tokens;
    double step_instructions = warp_bands * (decoding_instructions(scheme) + multiplying);
    bool converts = has_panels && (is_fma || job->x.type != PM_F16);
    /* Hopper's mma.sync reaches about 0.6 of its wgmma's rate. */
    double matrix_cost = is_fma ? 0 : gpu->architecture == 90 && tile->family != PM_CUDA_WGMMA ? 1 / 0.6 : 1;
    double waits = has_panels ? 2 * ceil((double)tiling.split_columns / tiling.panel_columns)
                              : warp_steps / (tiling.x_stages - 1) / 4;
    const pm_scratch_sizes *sizes = &tiling.sizes;
    *work = (pm_work){
        .memory_bytes = matrices * matrix_bytes + x_bytes + y_bytes,
        .cache_bytes = token_tiles * matrix_bytes + read_x_bytes + y_bytes,
        .local_bytes = 2 * token_tiles * matrix_bytes +
                       steps * tile->tokens * STEP_COLUMNS * (tile->family == PM_CUDA_WGMMA ? warp_bands / 2 : 2 << is_fma),
        .lane_ops = LANES * steps * step_instructions + (converts ? 4 * row_tiles * items * k : 0),
        .matrix_flops = matrix_cost * 2 * steps * warp_bands * BAND_ROWS * STEP_COLUMNS * tile->tokens,
        .workgroups = workgroups,
        .resident = fmax(1, fmin(tile->resident, floor((double)gpu->shared_per_multiprocessor / tiling.shared_bytes))),
        .round_trips = turns / tiling.w_stages + waits + (tile->cluster_splits > 1) + (job->ids.memory != NULL),
        .serial_ops = warp_steps * step_instructions,
        .passes = 1 + (sizes->list_bytes > 0) + (sizes->prepared_bytes > 0) + (sizes->partial_bytes > 0),
        .side_bytes = (tiling.prepares ? x_bytes + (double)sizes->prepared_bytes : 0) + 2 * (double)sizes->partial_bytes,
        .scratch_bytes = pm_round_up(sizes->list_bytes + sizes->prepared_bytes, PM_SCRATCH_ALIGNMENT) + sizes->partial_bytes};
    return NULL;
}

/* What a multiprocessor does in one clock is from NVIDIA's descriptions of its architectures. */
static pm_rates rates_of(const pm_cuda_gpu *gpu) {
    double clocks = gpu->multiprocessors * gpu->clock_hertz;
    bool is_for_servers = gpu->architecture % 10 == 0 && gpu->architecture < 120;
    double matrix_flops = gpu->architecture == 80 ? 2048 : is_for_servers ? 4096 : 512;
    return (pm_rates){.cores = gpu->multiprocessors,
                      .memory_bytes = 0.9 * gpu->memory_bytes_per_second,
                      .cache_bytes = 24 * clocks,
                      .local_bytes = 128 * clocks,
                      .lane_ops = 128 * clocks,
                      .matrix_flops = 0.7 * matrix_flops * clocks,
                      .round_trip_seconds = 0.6e-6,
                      .serial_op_seconds = 2 / gpu->clock_hertz,
                      .pass_seconds = gpu->features & PM_FEATURE_DEPENDENT_LAUNCH ? 1.2e-6 : 2e-6,
                      .overlap = 3};
}

/* ---- The list ---- */

/* Tiles of one family add a token's products in the same order if they divide k alike. */
static uint64_t summation_of(const pm_cuda_tile *tile) {
    if (tile->operand == PM_BF16) return 0;
    return tile->family | tile->precision << 4 | (uint64_t)tile->partitions << 8 | (uint64_t)tile->cluster_splits << 24 |
           (uint64_t)tile->partial_splits << 40;
}

static pm_status add_route(pm_cuda_gpu *gpu, const char *name, pm_error *error) {
    pm_route *route = (pm_route *)&gpu->base.routes[gpu->base.route_count];
    pm_cuda_tile *tile = &gpu->tiles[gpu->base.route_count];
    const char *refused = pm_cuda_tile_parse(name, tile, &route->family);
    if (refused)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "PACKMUL_CUDA_ROUTES has \"%s\", but %s", name, refused);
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
