/* The arguments of all kernels, and their use of shared and scratch memory. This file is in the
 * subset of C and CUDA C++ that the host and the kernels both read. */
#ifndef PM_CUDA_INTERFACE_H
#define PM_CUDA_INTERFACE_H

#include "layout.h"

/* These are the values of pm_dtype, pm_epilogue and pm_glu. */
enum { TYPE_F32, TYPE_F16, TYPE_BF16 };
enum { EPILOGUE_NONE, EPILOGUE_ADD, EPILOGUE_GLU };
enum { GLU_SWIGLU, GLU_GEGLU, GLU_GEGLU_ERF, GLU_GEGLU_QUICK, GLU_REGLU, GLU_SWIGLU_OAI };

/* An item is one token of one batch or slot, numbered batch * n + token. A tile multiplies items
 * that use the same matrix, and finds them in one of these ways. */
enum {
    ITEMS_IN_ORDER, /* Each matrix has `matrix_items` consecutive ones. */
    ITEMS_SCANNED,  /* There is a tile for each item, and it reads the ids itself. */
    ITEMS_LISTED    /* The listing kernel has sorted them by expert. */
};

/* Up to this many items, a tile that scans the ids also takes the later items of its expert. */
enum { MOST_SCANNED_ITEMS = 256 };

/* The items of a tile lie at first, first + 1 and so on in the list, and in a prepared x. */
typedef struct pm_cuda_tile_entry {
    uint32_t matrix; /* the count of matrices, for ids that name none */
    uint32_t first, count, unused;
} pm_cuda_tile_entry;

/* Strides are in elements. An operand is absent if its address is 0. */
typedef struct pm_cuda_rows {
    uint64_t address;
    uint32_t row_stride, batch_stride;
} pm_cuda_rows;

/* One of the products on the same x that a launch computes. Each has its own tiles of rows, except
 * that a gate and its up share theirs, and are the parts 0 and 1. */
typedef struct pm_cuda_part {
    uint64_t w, matrix_bytes;
    pm_cuda_rows y, bias, extra, factors;
    uint32_t m, first_tile, bias_type;
    float factor;
} pm_cuda_part;

enum { MOST_PARTS = 4 };

/* A number under 2^31 is divided by multiplying with this, and shifting. A real division takes a
 * chain of twenty instructions, and a block needs several before its first load. */
typedef struct pm_cuda_divisor {
    uint32_t multiplier, shift;
} pm_cuda_divisor;

typedef struct pm_cuda_arguments {
    pm_cuda_part parts[MOST_PARTS];
    uint64_t band_bytes;
    uint64_t row_bytes; /* of unpacked weights */
    pm_cuda_rows x, ids;
    /* x in 16 bits with one row for each item, as the kernels for prompts read it. It is x itself,
     * or else a prepared copy with an f32 for each row that undoes its prescale. */
    pm_cuda_rows x16;
    uint64_t token_unscales;
    uint64_t tiles, list; /* the listing kernel's entries, and its sorted items */
    uint64_t partials;    /* f32 [split][item][partial_rows], in the order of the tiles' rows */
    uint32_t n, k, batch, matrices, matrix_items;
    uint32_t first_block; /* of this launch, if the grid needs several */
    uint32_t part_count, row_tiles, tile_rows, partial_rows;
    uint32_t token_tiles; /* of one matrix if the items are in order, and else of all */
    uint32_t splits, split_columns;
    pm_cuda_divisor by_n, by_splits, by_row_groups, by_token_tiles;
    uint32_t tile_tokens;
    uint32_t panel_tasks; /* that one buffer for x in shared memory has room for */
    uint32_t gather_first_row, gather_rows;
    float rounding_scale; /* 0: each token chooses its own */
    float rounding_zero_point;
    float glu_limit, glu_alpha;
} pm_cuda_arguments;

/* The most threads in a block of the kernels that reduce, gather and copy; and the runs of 8
 * elements that a thread keeps in its registers while it prepares x. */
enum { ROW_THREADS = 256, PREPARE_KEPT_RUNS = 4 };

/* The arguments of pack.cu. Rows and bands count from the start of the matrix at `target`, and run
 * on into the next matrices. `source` holds those from `first_row` on. */
typedef struct pm_cuda_packing {
    uint64_t source, target, table, band_bytes;
    uint32_t m, k, row_bytes, first_row;
    uint32_t first_band; /* of this launch */
} pm_cuda_packing;

/* A block of pack.cu keeps PACK_TILES tiles in shared memory. The sizes of a strip and of a table's
 * head repeat those in gpu/tracing.h, which kernels cannot include. */
enum { PACK_THREADS = 256, PACK_TILES = 4, PACK_STRIP_WORDS = 69, PACK_HEAD_WORDS = 72 };
enum { PACK_SHARED_BYTES = 4 * PACK_TILES * BAND_ROWS * PACK_STRIP_WORDS };

/* ---- Shared memory ---- */

enum { MOST_X_STAGES = 8 };

/* It starts with the pipeline's barriers, the tile's place, and each token's item and unscale. The
 * bulk copies that follow them need this alignment for their swizzle. */
SHARED_FUNCTION uint32_t header_bytes(uint32_t tokens) {
    return divide_up(16U * MOST_X_STAGES + 48U + 8U * tokens, 1024U) * 1024U;
}

/* A stage of W is what a warp copies of one band at a time: 2 to 4 KiB. */
SHARED_FUNCTION uint32_t stage_columns(pm_cuda_format format) {
    uint32_t wanted = format.bits <= 6U ? 256U : format.bits == 8U ? 128U : STEP_COLUMNS;
    return wanted > block_columns(format) ? wanted : block_columns(format);
}

/* The padding spreads the eight rows of a fragment over all banks. */
SHARED_FUNCTION uint32_t dense_pitch(pm_cuda_format format) {
    return (STEP_COLUMNS + 8U) * format.bits / 8U;
}

SHARED_FUNCTION uint32_t stage_bytes(pm_cuda_format format) {
    return is_dense(format) ? BAND_ROWS * dense_pitch(format)
                            : stage_columns(format) / block_columns(format) * block_bytes(format);
}

/* A panel of x is converted in spans of this many columns, each with a prescale for each token. A
 * task is one span of one token. */
enum { SPAN_COLUMNS = 256 };

/* The padding of a panel's rows, and of a token's sums, likewise avoids bank conflicts. */
enum { PANEL_PADDING = 8, SUMS_PADDING = 4 };

/* Each token's address comes first. Then each buffer has its unscales and its rows. */
SHARED_FUNCTION uint32_t panel_sources_bytes(uint32_t tokens) {
    return divide_up(tokens, 2U) * 16U;
}
SHARED_FUNCTION uint32_t panel_unscales_bytes(uint32_t tasks) { return divide_up(tasks, 2U) * 16U; }

SHARED_FUNCTION uint32_t panel_buffer_bytes(uint32_t tasks, uint32_t tokens) {
    return panel_unscales_bytes(tasks) + 2U * (tasks * SPAN_COLUMNS + tokens * PANEL_PADDING);
}

#endif
