/* A block: a job in the making. It still speaks of buffers and weights, which may each be several
 * allocations, and can be cut along any of its axes. */
#ifndef PM_RUNTIME_BLOCK_H
#define PM_RUNTIME_BLOCK_H

#include "runtime/product.h"

/* The ways to cut. Columns are those of k, along which only a copy may be cut. */
typedef enum pm_cut { PM_CUT_BATCH, PM_CUT_TOKENS, PM_CUT_ROWS, PM_CUT_COLUMNS } pm_cut;

typedef enum pm_role {
    PM_ROLE_X,
    PM_ROLE_Y,
    PM_ROLE_EXTRA,
    PM_ROLE_IDS,
    PM_ROLE_UNPACKED,
    PM_ROLE_BIAS,
    PM_ROLE_GATE_BIAS,
    PM_ROLES
} pm_role;

/* Batches of rows in a buffer; absent if that is NULL. Ids are rows of one element, with a batch
 * for each slot. `unpacked` and the biases have a batch for each matrix. */
typedef struct pm_region {
    const pm_buffer *buffer;
    uint64_t offset;                   /* bytes */
    uint64_t row_stride, batch_stride; /* elements */
    pm_dtype type;
} pm_region;

typedef struct pm_region_size {
    uint64_t length, rows, batches;
} pm_region_size;

typedef struct pm_block {
    pm_job_kind kind;
    uint64_t m, n, k, batch;
    uint64_t matrices; /* a divisor of batch, unless ids choose among them */
    const pm_weight *weight, *gate;
    uint64_t first_row, first_matrix, matrix_step; /* where in those two its matrices are */
    pm_region regions[PM_ROLES];
    pm_epilogue epilogue;
    pm_glu_params glu;
    pm_input_rounding rounding;
    float rounding_scale;
    int32_t rounding_zero_point;
    pm_input_rounding x_rounded; /* see pm_job */
} pm_block;

static inline pm_region pm_region_of(const pm_view *view) {
    return (pm_region){view->buffer, view->offset, view->row_stride, 0, view->type};
}

/* A block that makes each row of y from the same row of x. */
pm_block pm_block_of_rows(pm_job_kind kind, pm_region x, pm_region y, pm_region_size size);

/* The block that puts a product's x in its weight's column_order. It has no y yet. */
pm_block pm_block_permutation(const pm_block *product);

/* Batches with a stride of 0 count as one. */
pm_region_size pm_block_region(const pm_block *block, pm_role role);
/* The elements from a region's first to its last. */
uint64_t pm_region_span(const pm_region *region, pm_region_size size);

uint64_t pm_block_length(const pm_block *block, pm_cut cut);
/* A block is cut only at multiples of this, so that bands and repeats stay whole. */
uint64_t pm_block_grain(const pm_block *block, pm_cut cut);
/* Takes the first `length` along an axis off `block`, and returns them. */
pm_block pm_block_take(pm_block *block, pm_cut cut, uint64_t length);

/* For a block with no gate, of which every operand lies in one allocation. */
pm_job pm_block_job(const pm_block *block);

/* Visits blocks of one batch axis that together make up the product, as few as strides allow. */
typedef pm_status (*pm_block_fn)(void *user, pm_block block, pm_error *error);
pm_status pm_product_blocks(const pm_checked *checked, pm_block_fn visit, void *user,
                            pm_error *error);

#endif
