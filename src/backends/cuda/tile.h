/* A route's parameters, and how they apply to a product. */
#ifndef PM_CUDA_TILE_H
#define PM_CUDA_TILE_H

#include "backends/cuda/gpu.h"
#include "backends/cuda/kernels/interface.h"
#include "backends/gpu/schedule.h"

/* Each has its file in kernels/. */
typedef enum pm_cuda_family {
    PM_CUDA_ROWWISE,
    PM_CUDA_FMA,
    PM_CUDA_GEMV,
    PM_CUDA_SKINNY,
    PM_CUDA_SHALLOW,
    PM_CUDA_MMA,
    PM_CUDA_WGMMA
} pm_cuda_family;

/* A route's name spells this out: the family, ROWSxTOKENS, and a letter with a number for each of
 * the other fields that is not at its default, as in wgmma.128x256.w8.c2. */
typedef struct pm_cuda_tile {
    pm_cuda_family family;
    pm_dtype operand;       /* Families whose names end in _bf16 multiply a bf16 x as it is. */
    pm_precision precision; /* Those that end in _exact decode as precision f16 requires. */
    uint32_t rows, tokens;
    uint32_t row_warps;      /* w: warps that divide the rows */
    uint32_t partitions;     /* p: warps that divide k */
    uint32_t resident;       /* r: the most blocks that run on a multiprocessor together */
    uint32_t cluster_splits; /* c: blocks of a cluster that divide k */
    uint32_t partial_splits; /* s: blocks that divide k, and whose sums another kernel adds */
    uint32_t fill;           /* f: as r, and s is as high as fills all those places */
    uint32_t multicast;      /* m: blocks of a cluster that share x */
    uint32_t ahead;          /* a: spans of x that a warp loads while it multiplies earlier ones */
} pm_cuda_tile;

/* All that follows from a tile, a product and a GPU. */
typedef struct pm_cuda_tiling {
    uint32_t items_mode; /* ITEMS_IN_ORDER and so on */
    uint64_t first_tiles[MOST_PARTS], row_tiles, partial_rows;
    uint64_t matrix_items, token_tiles, blocks;
    uint32_t splits, split_columns;
    bool has_partials;
    uint32_t threads, producer_threads, shared_bytes, resident;
    uint32_t w_stages, x_stages, panel_tasks;
    bool prepares;       /* whether another kernel makes the x in 16 bits */
    uint64_t x16_stride; /* between its rows */
    pm_scratch_sizes sizes;
} pm_cuda_tiling;

static inline pm_cuda_format pm_cuda_format_of(const pm_scheme *scheme) {
    return (pm_cuda_format){scheme->code,  scheme->bits,       scheme->scale,
                            scheme->group, scheme->has_offset, scheme->zero_bits};
}

/* Returns why the name is no tile's, or else NULL and the family's name in `family`. */
const char *pm_cuda_tile_parse(const char *name, pm_cuda_tile *tile, const char **family);
bool pm_cuda_tile_is_supported(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile);

/* Returns why the tile cannot compute the product, or else NULL. */
const char *pm_cuda_tiling_of(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile, const pm_job *job,
                              pm_cuda_tiling *tiling);

/* Whether each row of an operand starts at a multiple of `count` elements or of 16 bytes, and has
 * a multiple of `count`. */
bool pm_cuda_is_aligned(const pm_job *job, const pm_operand *operand, uint64_t length,
                        uint64_t count);
bool pm_cuda_weights_are_aligned(const pm_job *job);

/* pack.c. The bound on the size of T(code) that prescales follow from. */
double pm_cuda_largest_code_value(const pm_scheme *scheme);

/* work.c. The first is each route's `assess`. */
const char *pm_cuda_assess(const pm_device *device, const pm_route *route, const pm_job *job,
                           pm_work *work);
pm_rates pm_cuda_rates_of(const pm_cuda_gpu *gpu);

#endif
