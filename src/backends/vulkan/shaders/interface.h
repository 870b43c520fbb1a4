/* What the host tells the kernels, in the subset of C and GLSL that both read. */
#ifndef PM_VULKAN_INTERFACE_H
#define PM_VULKAN_INTERFACE_H

#include "../../gpu/layout.h"
#include "../../gpu/numbering.h"

/* Specialization constants. A team is the threads that work on one tile together: a subgroup in the
 * fragment kernel, the 32 slots of a step in the vector kernel, one thread in the tiled kernel. */
/* clang-format off */
#define CONSTANTS(X) \
    X(0, THREADS) \
    /* The weights' pm_scheme. */ \
    X(1, CODE) X(2, SCALE) X(3, BITS) X(4, GROUP) X(5, ZERO) X(6, HAS_OFFSET) \
    X(7, TABLE_0) X(8, TABLE_1) X(9, TABLE_2) X(10, TABLE_3) X(11, TABLE_COPIES) \
    /* Operands. Aligned ones can be read, and y written, 16 bytes at a time. */ \
    X(12, W_PACKED) X(13, W_ALIGNED) X(14, X_TYPE) X(15, X_ALIGNED) X(16, Y_TYPE) X(17, Y_ALIGNED) \
    X(18, BIAS_TYPE) X(19, EXTRA_TYPE) X(20, EPILOGUE) X(21, EXPERTS) X(22, BATCHED) \
    X(23, COLUMN_ORDER) \
    X(24, WHOLE_STEPS) /* k ends with a step, so no load needs a bound */ \
    X(25, ROUNDING)    /* pm_input_rounding */ \
    /* The tile: what one lane holds, how many teams lie along each axis, and the whole. */ \
    X(26, LANE_PAIRS) X(27, LANE_TOKENS) X(28, WARPS_M) X(29, WARPS_N) X(30, WARPS_K) \
    X(31, TILE_ROWS) X(32, TILE_TOKENS) \
    X(33, SPLIT_K)        /* workgroups that split k, and write partial sums for finish.comp */ \
    X(34, K_TILE_STEPS)         /* steps that a team loads at once: a haul. It divides their count. */ \
    X(35, PREFETCH)         /* how far loads run ahead of their use; 0: not at all */ \
    X(36, WARP_IN_SUBGROUP) /* each team lies in one subgroup */ \
    X(37, EVEN_K_TILES)      /* each team along k has as many hauls */ \
    X(38, X_PREPARED) X(39, X_STAGED) \
    X(40, EXACT)           /* see dequant_f16.glsl */ \
    /* The matrix unit, and its element order: see fragment_order.h. */ \
    X(41, FRAGMENT_ROWS) X(42, FRAGMENT_TOKENS) X(43, FRAGMENT_DEPTH) X(44, LANE_COLUMNS) \
    X(45, A_LINES) X(46, A_LINE_PERIOD) X(47, A_COLUMN_PERIOD) \
    X(48, A_ORDER_0) X(49, A_ORDER_1) X(50, A_ORDER_2) X(51, A_ORDER_3) \
    X(52, B_LINES) X(53, B_LINE_PERIOD) X(54, B_COLUMN_PERIOD) \
    X(55, B_ORDER_0) X(56, B_ORDER_1) X(57, B_ORDER_2) X(58, B_ORDER_3) \
    X(59, K_PARTITIONS)            /* see fragment.comp */ \
    X(60, EPILOGUE_FRAGMENTS) /* see fragment_sums.glsl */ \
    X(61, K_STEPS)             /* for shallow.comp: all of k, padded to whole passes */ \
    X(62, FACTOR_STRIDE)       /* from one matrix's factor to the next; 0: they share one */ \
    X(63, STAGE_CHUNKS)          /* for vector.comp: 32, or 16 where shared memory is short */ \
    X(64, UNFUSED_F16)         /* the driver's fma() on f16 rounds its product */
#define CONSTANT_COUNT 65

/* Push constants: exactly the 128 bytes that every device has. Strides are in elements; those of
 * packed weights and of their factors are in units of PRESCALE_BYTES, and w_stride then leads from
 * band to band. */
#define ARGUMENT_FIELDS \
    Address w, x, y, bias, extra, ids; \
    uint32_t m, n, k, batch; \
    uint32_t w_stride, w_matrix_stride, matrices; \
    uint32_t repeat; /* batches for each matrix; with EXPERTS_BY_MATRIX, slots for each workgroup */ \
    uint32_t x_stride, x_batch_stride, y_stride, y_batch_stride; \
    uint32_t extra_stride, extra_batch_stride, bias_stride, ids_stride; \
    uint32_t factor; /* a float's bits; with a FACTOR_STRIDE, the distance from w to the factors */ \
    uint32_t first_x, first_y, first_z; /* of this piece of a grid that passes the device's limit */
/* clang-format on */

/* Kernels with no epilogue use its fields for their own arguments. */
#define gather_first_row extra_stride
#define gather_rows extra_batch_stride

/* Kernels that round x have no experts. In place of the ids they get a scale and a zero point. */
#define rounding_qparams ids

/* For the matrix kernel, the host puts this in the place of a CODE_TABLE whose entries are twice
 * the values of E2M1, the 4-bit float: those need no look-up. */
#define CODE_E2M1 6U

/* Which 16 of a step's columns a lane takes. Quantized weights need a run, which has one scale.
 * Dense ones are free to interleave the lanes, so that a load's 16 bytes follow its neighbour's. */
#define ORDER_CHUNKS 0U
#define ORDER_VEC8 1U /* with k in whole steps */
#define ORDER_VEC4 2U /* likewise, and both operands are f32 */

#define EXPERTS_NONE 0U
#define EXPERTS_BY_SLOT 1U   /* a workgroup takes one slot of one token */
#define EXPERTS_BY_MATRIX 2U /* a workgroup takes one expert, and finds the slots that name it */
#define EXPERTS_BY_LIST 3U   /* a workgroup takes one of the lists that list.comp wrote */
#define SLOTS_PER_THREAD 32U /* with EXPERTS_BY_MATRIX: a thread notes its finds in one word */

/* A list's entries have two words: first its matrix and its count, which is 0 if it is not in use,
 * and then each slot's token and its number in the token. */
#define LIST_ENTRIES (1U + VALUE(TILE_TOKENS))
#define LIST_COUNTERS 1025U /* one more than the most experts that a known model has */

/* The most elements of a fragment that a lane may hold: a byte each in the four ORDER constants. */
#define MOST_ELEMENTS 16U

/* The elements of the probe's product: small, so that it is exact, and with no short period. */
SHARED_FUNCTION uint32_t probe_value(uint32_t index) { return index * 2654435761U >> 27; }

/* Sizes that the host needs too, to hold shared memory within the device's limit. They are in words
 * unless they say otherwise, and the host defines VALUE to look a constant up. */
#ifdef GL_core_profile
#define VALUE(constant) (constant)
#endif

#define TABLE_ENTRIES (VALUE(CODE) == CODE_TABLE ? 1U << (2U * VALUE(BITS)) : 1U)
#define TABLE_WORDS (TABLE_ENTRIES * VALUE(TABLE_COPIES))
#define TOKEN_LIST_WORDS (2U * VALUE(TILE_TOKENS) + 1U)

/* The vector kernel's warps have a thread for each packet of a step, whatever the subgroup size. */
#define WARP_THREADS STEP_PACKETS

/* Each team of the vector kernel stages STAGE_CHUNKS runs of each token. A run takes eight words of
 * rounded elements, and two for their scale and their sum. */
#define VECTOR_TOKEN_CHUNKS (VALUE(THREADS) / WARP_THREADS * VALUE(STAGE_CHUNKS))
#define VECTOR_STAGED_CHUNKS (VECTOR_TOKEN_CHUNKS * VALUE(TILE_TOKENS))
#define VECTOR_PARTIAL_WORDS(partials, tokens)                                                     \
    (VALUE(WARPS_K) * (partials) * (tokens)*VALUE(TILE_ROWS))

/* For the smallest subgroups that we use. */
#define ROWWISE_PARTIAL_WORDS (VALUE(THREADS) / 4U * VALUE(TILE_ROWS) * VALUE(TILE_TOKENS))

/* Columns that the tiled kernel stages at a time, as floats or as bytes. */
#define TILED_FLOAT_COLUMNS 32U
#define TILED_BYTE_COLUMNS 64U
/* How many scales each row has in those bytes. */
#define TILED_SCALES                                                                               \
    (TILED_BYTE_COLUMNS / CHUNK_COLUMNS / (VALUE(GROUP) == CHUNK_COLUMNS ? 1U : 2U))
/* Threads that stage floats of the same line would write to one bank, but for a gap between their
 * columns. There is at most one for every eight. */
#define TILED_GAP 8U
#define TILED_FLOAT_WORDS(lines)                                                                   \
    (TILED_FLOAT_COLUMNS * (lines) + TILED_FLOAT_COLUMNS / 8U * TILED_GAP)

/* The fragment kernel passes its sums through shared memory. Four words of padding spread the
 * tokens over the banks. */
#define FRAGMENT_SUMS_STRIDE (VALUE(TILE_ROWS) + 4U)
#define FRAGMENT_SUMS_WORDS                                                                        \
    (VALUE(WARPS_K) * VALUE(WARPS_N) * VALUE(EPILOGUE_FRAGMENTS) * VALUE(FRAGMENT_TOKENS) *        \
     FRAGMENT_SUMS_STRIDE)
/* Before that the same memory may hold, for each k team, two parts of staged activations. */
#define FRAGMENT_STAGED_WORDS                                                                      \
    (VALUE(X_STAGED) * VALUE(WARPS_K) * VALUE(TILE_TOKENS) * VALUE(FRAGMENT_DEPTH) *               \
     (VALUE(LANE_COLUMNS) > 8U ? 16U : 8U) / VALUE(LANE_COLUMNS))
#define FRAGMENT_SMEM_WORDS                                                                        \
    (FRAGMENT_SUMS_WORDS > FRAGMENT_STAGED_WORDS ? FRAGMENT_SUMS_WORDS : FRAGMENT_STAGED_WORDS)

/* In the shallow kernel each team does so by itself, a token fragment at a time. */
#define SHALLOW_SUMS_STRIDE (2U * VALUE(LANE_PAIRS) / VALUE(A_LINES) * VALUE(FRAGMENT_ROWS) + 4U)
#define SHALLOW_SUMS_WORDS                                                                         \
    (VALUE(WARPS_M) * VALUE(WARPS_N) * VALUE(FRAGMENT_TOKENS) * SHALLOW_SUMS_STRIDE)

/* Prepared activations are f16, in blocks of TILE_TOKENS tokens:
 *     [step][half of a run][token][run of the step][8 columns], and then an f32 gain for each
 * token. The lanes of a fragment thus read consecutive 16 bytes. Its k is padded with zeros to
 * whole passes of any matrix unit. */
#define PREPARED_COLUMNS 256U
#define PREPARED_STEP_VEC8S (VALUE(TILE_TOKENS) * 2U * STEP_CHUNKS)

SHARED_FUNCTION uint32_t prepared_steps(uint32_t k) {
    return divide_up(k, PREPARED_COLUMNS) * (PREPARED_COLUMNS / STEP_COLUMNS);
}

#endif
