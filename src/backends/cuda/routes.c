/* The list of routes. $PACKMUL_CUDA_ROUTES may name more, to try them. */
#include "backends/cuda/tile.h"
#include "core/handle.h"
#include "core/numbers.h"

#include <stdio.h>
#include <stdlib.h>

/* tile.h explains the names. */
static const char LISTED[] =
    /* The first fits the least shared memory of any device, and needs no scratch. */
    "fma.16x4,fma.16x1.p8.r3,fma.32x4.w2.p4.r2,fma.64x1.w4.r8,fma.128x16.w4.r2,"
    "fma.128x16.w4.f2,rowwise.16x1.p8.r4,"

    "gemv.16x1.p8.r4,gemv.32x1.w2.p4.r4,gemv.32x1.w2.p8.r2,gemv.64x1.w4.p2.r4,gemv.64x1.w4.r8,"
    "gemv.128x1.w8.r4,gemv.64x1.w4.p2.f2,gemv.32x1.w2.p8.r2.a1,"

    "skinny.16x8.p8.r4,skinny.32x8.w2.p4.r4,skinny.64x8.w4.p2.r4,skinny.64x8.w4.r6,"
    "skinny.128x8.w8.r3,skinny.256x8.w8.r2,skinny.32x8.w2.p4.f2,skinny.64x8.w4.p2.f2,"
    "skinny.128x8.w8.f2,skinny.64x16.w4.p2.r2,skinny.128x16.w8.r2,skinny.128x16.w8.f2,"
    "skinny.256x16.w8.f1,skinny.128x32.w8.f2,skinny.128x64.w4.r2,"
    "skinny.128x8.w8.p2,skinny.128x8.w8.f2.a2,skinny.256x8.w8.f1.a4,skinny.256x16.w16.f1,"
    "skinny_exact.16x8.p8.r3,skinny_exact.64x8.w4.p2.r3,skinny_exact.128x8.w8.f2,"

    "shallow.128x64.w8.r3,shallow.512x128.w16,"

    /* Those with a fixed split keep one order of summation from few tokens to many. */
    "mma.128x32.w4.r3,mma.128x32.w4.f2,mma.128x32.w4.r3.s4,mma.128x64.w4.r2,mma.128x64.w4.f2,"
    "mma.128x128.w4.r2,mma.128x128.w4.f2,mma.128x128.w4.r2.s4,"
    "mma_exact.128x32.w4.f2,mma_exact.128x64.w4.r2,mma_bf16.128x128.w4.r2,"

    "wgmma.64x16.w4.r4,wgmma.64x16.w4.f2,wgmma.64x32.w4.r4,wgmma.64x32.w4.r4.c2,"
    "wgmma.64x32.w4.p2.c2,wgmma.64x32.w4.f2,wgmma.64x32.w4.r4.s4,wgmma.64x64.w4.r4,"
    "wgmma.64x64.w4.r3.c2,wgmma.64x64.w4.p2.c2,wgmma.64x64.w4.f2,wgmma.64x128.w4.r3,"
    "wgmma.128x64.w8.r2,wgmma.128x64.w8.f1,wgmma.128x128.w8,wgmma.128x128.w8.c2,"
    "wgmma.128x128.w8.f1,wgmma.128x128.w8.s4,wgmma.192x128.w12,"
    "wgmma.64x16.w4.f4,wgmma.128x256.w8.m2,wgmma.128x256.w8.c2,"
    "wgmma_exact.64x32.w4.f2,wgmma_exact.128x128.w8,wgmma_exact.128x128.w8.f1,"
    "wgmma_bf16.128x128.w8,wgmma_bf16.128x256.w8.m2,wgmma_bf16.128x256.w8.c2";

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
    route->assess = pm_cuda_assess;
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
    gpu->base.rates = pm_cuda_rates_of(gpu);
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
