/* What the host tells the kernels, in the subset of C and Metal that both read. */
#ifndef PM_METAL_INTERFACE_H
#define PM_METAL_INTERFACE_H

#ifndef __METAL_VERSION__ /* Metal gets one text, with the layout in front. */
#include "backends/gpu/layout.h"
#include "backends/gpu/numbering.h"

#include <assert.h>
#endif

/* These are the function constants, all of type uint. The product is y = x W^T, where W has m rows
 * of k columns and x has n tokens. A warp is the work of one SIMD-group. docs/glossary.md explains
 * the other words. */
/* clang-format off */
#define CONSTANTS(X) \
    /* ---- The weights' format, from pm_scheme. */ \
    X(0, CODE)         /* what a code stands for: a CODE_ value */ \
    X(1, SCALE)        /* how scales are stored: a SCALE_ value */ \
    X(2, BITS)         /* bits in a code */ \
    X(3, GROUP)        /* columns that share a scale; 0 for a whole row */ \
    X(4, ZERO)         /* the integer code that stands for zero */ \
    X(5, HAS_OFFSET)   /* 1 if each group also has an offset */ \
    /* ---- The operands. */ \
    X(6, W_PACKED)     /* 1 if W is in layout.h's bands; 0 for plain dense rows */ \
    X(7, W_ALIGNED)    /* 1 if dense weights can be read four elements at a time */ \
    X(8, X_TYPE)       /* the type of x: a TYPE_ value */ \
    X(9, X_ALIGNED)    /* 1 if x can be read four elements at a time */ \
    X(10, Y_TYPE)      /* the type of y */ \
    X(11, BIAS_TYPE)   /* the type of the bias, or TYPE_ABSENT */ \
    X(12, EXTRA_TYPE)  /* the type of the epilogue's residual or gate */ \
    X(13, EPILOGUE)    /* what is done with `extra`: an EPILOGUE_ value */ \
    X(14, EXPERTS)     /* how threadgroups find their tokens: an EXPERTS_ value */ \
    X(15, IN_BOUNDS)   /* 1 if no aligned load passes k, so none needs a bound */ \
    X(16, ROUNDING)    /* how round_rows rounds x: a pm_input_rounding */ \
    /* ---- The tile. */ \
    X(17, ROWS)        /* rows of W that a threadgroup takes */ \
    X(18, TOKENS)      /* tokens that a threadgroup takes */ \
    X(19, WARPS_K)     /* warps of a threadgroup along k */ \
    X(20, SPLIT_K)     /* threadgroups that split k; add_splits adds their sums */ \
    /* ---- The rest. */ \
    X(21, SHUFFLES)    /* 1 if lanes may add their sums by shuffles */ \
    X(22, OWN_FACTORS) /* 1 if each matrix has its own factor */ \
    X(23, GLU_KIND)    /* with EPILOGUE_GLU: a GLU_ value */ \
    X(24, PERMUTATION) /* what copy_rows does to columns: a PERMUTATION_ value */ \
    X(25, ZERO_BITS)   /* bits in a zero point, if those make the offsets; or 0 */ \
    X(26, DIVIDES)     /* 1 if a gather divides the scales by the factor */
#define CONSTANT_COUNT 27
/* clang-format on */

/* Buffer indices. Every kernel has them all. */
#define BIND_W 0
#define BIND_X 1
#define BIND_Y 2
#define BIND_BIAS 3
#define BIND_EXTRA 4
#define BIND_IDS 5
#define OPERAND_COUNT 6
#define BIND_ARGUMENTS 6

/* Indices of threadgroup memory, likewise. */
#define LOCAL_FLOATS 0
#define LOCAL_TABLE 1
#define LOCAL_WEIGHTS 2
#define LOCAL_COUNT 3

/* Buffers are bound whole, since Metal restricts a binding's offset and a view's is free. Metal
 * assumes that they do not overlap. The parts that a kernel touches never do, but for a residual in
 * place, where a thread's store depends on its own load. Strides are in elements, except W's. */
typedef struct Arguments {
    uint64_t offsets[OPERAND_COUNT]; /* bytes */
    uint64_t w_stride;               /* bytes from band to band, or else from row to row */
    uint64_t w_matrix_stride;
    uint64_t factors_offset; /* bytes from W */
    uint32_t m, n, k, batch;
    uint32_t matrices, repeat;
    uint32_t x_stride, x_batch_stride, y_stride, y_batch_stride;
    uint32_t extra_stride, extra_batch_stride, bias_stride, ids_stride;
    uint32_t gather_first_row, gather_rows;
    uint32_t first_group[3]; /* the first threadgroup, where a large grid is cut up */
    int32_t zero_point;
    float factor; /* of the weights, or the scale of a static rounding */
    int8_t table[16];
    uint32_t factor_stride;
    float glu_limit, glu_alpha;
} Arguments;

static_assert(sizeof(Arguments) == 184, "host and kernels must agree on every field's place");

/* A slot is one of a token's choices of an expert. */
#define EXPERTS_NONE 0U
#define EXPERTS_BY_SLOT 1U /* a threadgroup takes one slot of one token */
#define EXPERTS_BY_LIST 2U /* a threadgroup takes one of the lists that list_slots wrote */

/* A list is an expert, a count, and room for a tile's tokens, each as its row and its batch. */
SHARED_FUNCTION uint32_t list_words(uint32_t tokens) { return 2U + 2U * tokens; }

#define SIMD_LANES 32U

#define VECTOR_MOST_TOKENS 16U
#define VECTOR_MOST_BANDS 2U

#define ROWWISE_ROWS 4U
#define ROWWISE_MOST_TOKENS 4U

/* The matrix kernel stages half a step at a time. A SIMD-group then takes 32 rows by half of the
 * tokens, in blocks of 8 by 8. */
#define STAGED_COLUMNS 32U
#define BLOCK_SIDE 8U
#define MATRIX_WARP_ROWS 32U

/* Elements from one staged row to the next. 16 bytes of padding spread the rows over the banks. */
SHARED_FUNCTION uint32_t staged_stride(uint32_t element_bytes) {
    return STAGED_COLUMNS + 16U / element_bytes;
}

/* One entry, of two f16s, serves a column of both rows of a pair. */
SHARED_FUNCTION uint32_t table_entries(uint32_t code, uint32_t bits) {
    return code == CODE_TABLE ? 1U << (2U * bits) : 0U;
}

#endif
