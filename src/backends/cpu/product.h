/* Running a product through the kernels. An item is one token of one batch, and a block is some
 * items that use the same matrix. A pass is a block times some bands, over the whole of k, so
 * results depend neither on how the work is cut nor on who does it. */
#ifndef PM_BACKENDS_CPU_PRODUCT_H
#define PM_BACKENDS_CPU_PRODUCT_H

#include "backends/cpu/device.h"
#include "backends/cpu/schedule.h"

/* A block's tile of x then stays in the L2 cache, and the sums of a pass take 32 KiB of stack. */
enum { PM_MOST_BLOCK_ITEMS = 128, PM_MOST_PASS_BANDS = 4 };

/* A route's parameters. */
typedef struct pm_cpu_method {
    pm_kernel kernel;
    uint32_t block_items;
    uint32_t pass_bands; /* that go through k together, sharing each tile of x */
} pm_cpu_method;

static inline bool pm_method_rounds(const pm_cpu_method *method) {
    return method->kernel <= PM_KERNEL_SHORT_PANEL;
}

/* Below this many tokens, expanding a panel costs more than decoding for each. */
enum { PM_FEWEST_PANEL_TOKENS = 3 };

typedef struct pm_item_block {
    uint32_t first, count; /* in the order of matrices */
    uint32_t matrix;       /* w.count if the ids name none */
} pm_item_block;

typedef struct pm_cpu_product {
    const pm_job *job;
    const pm_cpu_kernels *kernels;
    pm_cpu_method method;
    pm_cpu_form form;
    pm_tile_plan whole_tile, last_tile;
    size_t tiles, bands, band_bytes;
    size_t block_count;
    size_t block_passes;
    pm_schedule schedule;  /* of all blocks' passes, for the multiplying stage */
    size_t rounding_tiles; /* of one block, in one task */
    size_t rounded_size;   /* of one item's tile */
    /* The parts of the scratch memory. The last three serve jobs with ids. */
    uint8_t *rounded;  /* [block][tile][item] */
    uint8_t *outliers; /* [block][tile] */
    uint32_t *order, *ends;
    pm_item_block *blocks;
} pm_cpu_product;

/* The route's method, with smaller blocks and passes if few rows would leave threads idle. */
pm_cpu_method pm_cpu_fit_method(const pm_device *device, const pm_route *route, const pm_job *job);
pm_cpu_form pm_cpu_product_form(const pm_device *device, const pm_cpu_method *method,
                                const pm_job *job);
uint64_t pm_cpu_product_scratch(const pm_cpu_method *method, const pm_cpu_form *form,
                                const pm_job *job);

/* Reads the job's ids, so earlier jobs must have finished. */
void pm_cpu_product_start(pm_cpu_product *product, const pm_device *device, const pm_job *job,
                          void *scratch);

/* It may be empty. */
pm_item_block pm_cpu_block_at(const pm_cpu_product *product, size_t index);
/* The row of the item at this place in the order of matrices. */
char *pm_cpu_item_row(const pm_cpu_product *product, const pm_operand *operand, uint32_t place);

static inline const pm_tile_plan *pm_cpu_plan_of(const pm_cpu_product *product, size_t tile) {
    return tile + 1 < product->tiles ? &product->whole_tile : &product->last_tile;
}

static inline uint8_t *pm_cpu_rounded_at(const pm_cpu_product *product, pm_item_block block,
                                         size_t tile, size_t item) {
    size_t index = block.first * product->tiles + tile * block.count + item;
    return product->rounded + index * product->rounded_size;
}

static inline pm_outliers *pm_cpu_outliers_at(const pm_cpu_product *product, pm_item_block block,
                                              size_t tile) {
    size_t index = block.first * product->tiles + tile * block.count;
    return (pm_outliers *)(product->outliers + index * PM_OUTLIER_BYTES);
}

/* The two stages. The first has no tasks unless the method rounds x. */
size_t pm_cpu_rounding_tasks(const pm_cpu_product *product);
void pm_cpu_round(const pm_cpu_product *product, size_t task);
void pm_cpu_multiply(const pm_cpu_product *product, size_t task);

#endif
