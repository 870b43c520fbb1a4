/* What the host tells the kernels, in the subset of C and GLSL that both read. */
#ifndef PM_VULKAN_INTERFACE_H
#define PM_VULKAN_INTERFACE_H

#include "../../gpu/layout.h"
#include "../../gpu/numbering.h"
#include "vectors.h"

/* These are the specialization constants. The product is y = x W^T, where W has m rows of k columns
 * and x has n tokens. A workgroup computes one tile of y. A warp is a subgroup in the kernels for
 * matrix units, and 32 consecutive threads in the vector and rowwise kernels. The tiled kernel has
 * no warps, and WARPS_M and WARPS_N count single threads there. docs/glossary.md explains the other
 * words. */
/* clang-format off */
#define CONSTANTS(X) \
    X(0, THREADS)             /* threads in a workgroup */ \
    /* ---- The weights' format, from pm_scheme. */ \
    X(1, CODE)                /* what a code stands for: a CODE_ value */ \
    X(2, SCALE)               /* how scales are stored: a SCALE_ value */ \
    X(3, BITS)                /* bits in a code */ \
    X(4, GROUP)               /* columns that share a scale; 0 for a whole row */ \
    X(5, ZERO)                /* the integer code that stands for zero */ \
    X(6, HAS_OFFSET)          /* 1 if each group also has an offset */ \
    X(7, TABLE_0)             /* entries 0 to 3 of the code table, a signed byte each */ \
    X(8, TABLE_1)             /* entries 4 to 7 */ \
    X(9, TABLE_2)             /* entries 8 to 11 */ \
    X(10, TABLE_3)            /* entries 12 to 15 */ \
    X(11, TABLE_COPIES)       /* copies of the table in shared memory, up to 32 */ \
    /* ---- The operands. */ \
    X(12, W_PACKED)           /* 1 if W is in layout.h's bands; 0 for plain dense rows */ \
    X(13, W_ALIGNED)          /* 1 if W can be read 16 bytes at a time */ \
    X(14, X_TYPE)             /* the type of x: a TYPE_ value */ \
    X(15, X_ALIGNED)          /* 1 if x can be read 16 bytes at a time, and 8 divides k */ \
    X(16, Y_TYPE)             /* the type of y */ \
    X(17, Y_ALIGNED)          /* 1 if y can be written four elements at a time */ \
    X(18, BIAS_TYPE)          /* the type of the bias, or TYPE_ABSENT */ \
    X(19, EXTRA_TYPE)         /* the type of the epilogue's residual or gate */ \
    X(20, EPILOGUE)           /* what is done with `extra`: an EPILOGUE_ value */ \
    X(21, EXPERTS)            /* how workgroups find their tokens: an EXPERTS_ value */ \
    X(22, BATCHED)            /* 1 if the batch strides are in use */ \
    X(23, COLUMN_ORDER)       /* which columns of a step a lane takes: an ORDER_ value */ \
    X(24, WHOLE_STEPS)        /* 1 if k is whole steps, so that loads need no bound */ \
    X(25, ROUNDING)           /* how x is rounded first: a pm_input_rounding */ \
    /* ---- The tile. */ \
    X(26, LANE_PAIRS)         /* pairs of rows that one thread holds */ \
    X(27, LANE_TOKENS)        /* tokens that one thread holds */ \
    X(28, WARPS_M)            /* warps of a workgroup along the rows */ \
    X(29, WARPS_N)            /* warps of a workgroup along the tokens */ \
    X(30, WARPS_K)            /* warps of a workgroup along k */ \
    X(31, TILE_ROWS)          /* rows of W that a workgroup takes */ \
    X(32, TILE_TOKENS)        /* tokens that a workgroup takes */ \
    X(33, SPLIT_K)            /* workgroups that split k; finish.comp adds their sums */ \
    X(34, K_TILE_STEPS)       /* steps that a warp loads at once; it divides their count */ \
    X(35, PREFETCH)           /* how far loads run ahead, in each kernel's unit; or 0 */ \
    X(36, WARP_IN_SUBGROUP)   /* 1 if each warp of vector.comp lies within one subgroup */ \
    X(37, EVEN_K_TILES)       /* 1 if all warps along k get the same number of k tiles */ \
    X(38, X_PREPARED)         /* 1 if x is the f16 copy that prepare.comp wrote */ \
    X(39, X_STAGED)           /* 1 if warps share x through shared memory */ \
    X(40, EXACT)              /* 1 for the exact decoding of dequant_f16.glsl */ \
    /* ---- The matrix unit. A is the weights and B the tokens; see fragment_order.h. */ \
    X(41, FRAGMENT_ROWS)      /* rows of one matrix instruction: its M */ \
    X(42, FRAGMENT_TOKENS)    /* tokens of one matrix instruction: its N */ \
    X(43, FRAGMENT_DEPTH)     /* columns of one matrix instruction: its K */ \
    X(44, LANE_COLUMNS)       /* columns of an A fragment that one lane holds */ \
    X(45, A_LINES)            /* rows of an A fragment that one lane holds */ \
    X(46, A_LINE_PERIOD)      /* consecutive lanes that hold the same rows */ \
    X(47, A_COLUMN_PERIOD)    /* consecutive lanes that hold the same columns of A */ \
    X(48, A_ORDER_0)          /* row and column of a lane's elements 0 to 3, a byte each */ \
    X(49, A_ORDER_1)          /* the same for elements 4 to 7 */ \
    X(50, A_ORDER_2)          /* the same for elements 8 to 11 */ \
    X(51, A_ORDER_3)          /* the same for elements 12 to 15 */ \
    X(52, B_LINES)            /* tokens of a B fragment that one lane holds */ \
    X(53, B_LINE_PERIOD)      /* consecutive lanes that hold the same tokens */ \
    X(54, B_COLUMN_PERIOD)    /* consecutive lanes that hold the same columns of B */ \
    X(55, B_ORDER_0)          /* token and column of a lane's elements 0 to 3 */ \
    X(56, B_ORDER_1)          /* the same for elements 4 to 7 */ \
    X(57, B_ORDER_2)          /* the same for elements 8 to 11 */ \
    X(58, B_ORDER_3)          /* the same for elements 12 to 15 */ \
    /* ---- The rest. */ \
    X(59, K_PARTITIONS)       /* separate sums along k in fragment.comp */ \
    X(60, EPILOGUE_FRAGMENTS) /* token fragments that a warp stores in one round */ \
    X(61, K_STEPS)            /* steps in all of k, padded to k blocks, in shallow.comp */ \
    X(62, FACTOR_STRIDE)      /* distance between matrices' factors; 0 if they share one */ \
    X(63, STAGE_CHUNKS)       /* chunks of a token that a warp of vector.comp stages */ \
    X(64, UNFUSED_F16)        /* 1 if the driver's fma() on f16 rounds its product */ \
    X(65, GLU_KIND)           /* with EPILOGUE_GLU: a GLU_ value */ \
    X(66, GLU_LIMIT)          /* the bits of its limit, as the push constants are full */ \
    X(67, GLU_ALPHA)          /* the bits of the factor in its sigmoid */ \
    X(68, PERMUTATION)        /* what round.comp does to columns: a PERMUTATION_ value */ \
    X(69, B_SETS)             /* sets of LANE_COLUMNS that a lane holds of a B fragment */ \
    X(70, ZERO_BITS)          /* bits in a zero point, if those make the offsets; or 0 */ \
    X(71, DIVIDES)            /* 1 if a gather divides the scales by the factor */ \
    /* ---- The formats of vectors.h. All are 0 for the others. */ \
    X(72, VECTORS)            /* what the packets hold: a VECTORS_ value */ \
    X(73, VECTOR_LENGTH)      /* codes in an entry of the codebook */ \
    X(74, INDEX_BITS)         /* bits in an entry's index */ \
    X(75, PACKET_BITS)        /* bits in a packet, with its inner scales */ \
    X(76, SHARED_SCALES)      /* 1 if two packets share their group's scales */ \
    X(77, NARROW_ENTRIES)     /* entries of one word in shared memory */ \
    X(78, WIDE_ENTRIES)       /* entries of two; with neither, memory is read */ \
    X(79, CODEBOOK_TOP)       /* the top 16 bits of the codebook's address */
#define CONSTANT_COUNT 80

/* These are the push constants, which fill exactly the 128 bytes that every device has. Strides
 * count elements. Those of packed weights and of their factors count units of PRESCALE_BYTES, and
 * w_stride then leads from one band to the next. */
#define ARGUMENT_FIELDS \
    Address w, x, y, bias, extra, ids; \
    uint32_t m, n, k, batch; \
    uint32_t w_stride, w_matrix_stride, matrices; \
    uint32_t repeat; /* batches per matrix; with EXPERTS_BY_MATRIX, slots per workgroup */ \
    uint32_t x_stride, x_batch_stride, y_stride, y_batch_stride; \
    uint32_t extra_stride, extra_batch_stride, bias_stride, ids_stride; \
    uint32_t factor; /* a float's bits; with FACTOR_STRIDE, the offset of the factors from w */ \
    uint32_t first_x, first_y, first_z; /* the first workgroup, where a large grid is cut up */
/* clang-format on */

/* Kernels with no epilogue use its fields for their own arguments. */
#define gather_first_row extra_stride
#define gather_rows extra_batch_stride

/* Kernels with a codebook work w_stride out from k, and get the codebook's address in its place, in
 * units of CODEBOOK_ALIGNMENT. */
#define codebook_units w_stride

/* Kernels that round x have no experts. In place of the ids they get a scale and a zero point. */
#define rounding_qparams ids

/* For the matrix kernel, the host puts this in the place of a CODE_TABLE whose entries are twice
 * the values of E2M1, the 4-bit float: those need no look-up. */
#define CODE_E2M1 6U

/* These say which 16 of a step's columns a lane takes. With quantized weights it must take a chunk,
 * since that has one scale. With dense weights the lanes can interleave in units of eight or four
 * columns, so that neighbouring lanes load consecutive 16 bytes. */
#define ORDER_CHUNKS 0U
#define ORDER_VEC8 1U /* k must be whole steps */
#define ORDER_VEC4 2U /* k must be whole steps, and both operands f32 */

/* A slot is one of a token's choices of an expert. */
#define EXPERTS_NONE 0U
#define EXPERTS_BY_SLOT 1U   /* a workgroup takes one slot of one token */
#define EXPERTS_BY_MATRIX 2U /* a workgroup takes one expert, and finds the slots that name it */
#define EXPERTS_BY_LIST 3U   /* a workgroup takes one of the lists that list.comp wrote */
#define SLOTS_PER_THREAD 32U /* with EXPERTS_BY_MATRIX: a thread notes its finds in one word */

/* Each entry of a list has two words. The first entry holds the list's matrix and its count of
 * slots, which is 0 if the list is not in use. Each further entry holds a slot's token and its
 * index among that token's slots. */
#define LIST_ENTRIES (1U + VALUE(TILE_TOKENS))
#define LIST_COUNTERS 1025U /* one more than the most experts that a known model has */

/* A lane may hold at most this many elements of a fragment, since each takes a byte of the four
 * A_ORDER or B_ORDER constants. */
#define MOST_ELEMENTS 16U

/* Returns an element of the probe's operands. They are small, so that the product is exact, and
 * have no short period. */
SHARED_FUNCTION uint32_t probe_value(uint32_t index) { return index * 2654435761U >> 27; }

/* The packing kernel holds each of a tile's strips, and all of its records, in so many words. */
#define PACK_STRIP_WORDS 69U
#define PACK_RECORD_WORDS 144U

/* The host needs the sizes below too, to keep shared memory within the device's limit. They count
 * words unless they say otherwise. The host defines VALUE to look a constant up. */
#ifdef GL_core_profile
#define VALUE(constant) (constant)
#endif

#define TABLE_ENTRIES (VALUE(CODE) == CODE_TABLE ? 1U << (2U * VALUE(BITS)) : 1U)
#define TABLE_WORDS (TABLE_ENTRIES * VALUE(TABLE_COPIES))
#define STAGED_CODEBOOK_WORDS (VALUE(NARROW_ENTRIES) + 2U * VALUE(WIDE_ENTRIES))
#define TOKEN_LIST_WORDS (2U * VALUE(TILE_TOKENS) + 1U)

/* The vector kernel's warps have a thread for each packet of a step, whatever the subgroup size. */
#define WARP_THREADS STEP_PACKETS

/* Each warp of the vector kernel stages STAGE_CHUNKS chunks of each token: 32, or 16 where shared
 * memory is short. A chunk takes eight words for its rounded elements, and two for their scale and
 * their sum. */
#define VECTOR_TOKEN_CHUNKS (VALUE(THREADS) / WARP_THREADS * VALUE(STAGE_CHUNKS))
#define VECTOR_STAGED_CHUNKS (VECTOR_TOKEN_CHUNKS * VALUE(TILE_TOKENS))
#define VECTOR_PARTIAL_WORDS(partials, tokens)                                                     \
    (VALUE(WARPS_K) * (partials) * (tokens)*VALUE(TILE_ROWS))

/* Each subgroup has its own sums. This allows for the smallest subgroups that we use, of four
 * lanes. */
#define ROWWISE_PARTIAL_WORDS (VALUE(THREADS) / 4U * VALUE(TILE_ROWS) * VALUE(TILE_TOKENS))

/* These are the columns in a k tile of the tiled kernel, when it stages floats and when it stages
 * bytes. */
#define TILED_FLOAT_COLUMNS 32U
#define TILED_BYTE_COLUMNS 64U
/* Each row has this many scales in a k tile of bytes. */
#define TILED_SCALES                                                                               \
    (TILED_BYTE_COLUMNS / CHUNK_COLUMNS / (VALUE(GROUP) == CHUNK_COLUMNS ? 1U : 2U))
/* Threads that stage floats of the same row or token would all write to one bank, so a gap
 * separates their columns. There is at most one gap for every eight columns. */
#define TILED_GAP 8U
#define TILED_FLOAT_WORDS(lines)                                                                   \
    (TILED_FLOAT_COLUMNS * (lines) + TILED_FLOAT_COLUMNS / 8U * TILED_GAP)

/* The fragment kernel passes its sums through shared memory. Four words of padding spread the
 * tokens over the banks. */
#define FRAGMENT_SUMS_STRIDE (VALUE(TILE_ROWS) + 4U)
#define FRAGMENT_SUMS_WORDS                                                                        \
    (VALUE(WARPS_K) * VALUE(WARPS_N) * VALUE(EPILOGUE_FRAGMENTS) * VALUE(FRAGMENT_TOKENS) *        \
     FRAGMENT_SUMS_STRIDE)
/* During the main loop the same memory may hold two k slices of staged activations for each warp
 * along k. */
#define FRAGMENT_STAGED_WORDS                                                                      \
    (VALUE(X_STAGED) * VALUE(WARPS_K) * VALUE(TILE_TOKENS) * VALUE(FRAGMENT_DEPTH) *               \
     (VALUE(LANE_COLUMNS) > 8U ? 16U : 8U) / VALUE(LANE_COLUMNS))
#define FRAGMENT_SMEM_WORDS                                                                        \
    (FRAGMENT_SUMS_WORDS > FRAGMENT_STAGED_WORDS ? FRAGMENT_SUMS_WORDS : FRAGMENT_STAGED_WORDS)

/* In the shallow kernel each warp passes its sums through an area of its own, one token fragment at
 * a time. */
#define SHALLOW_SUMS_STRIDE (2U * VALUE(LANE_PAIRS) / VALUE(A_LINES) * VALUE(FRAGMENT_ROWS) + 4U)
#define SHALLOW_SUMS_WORDS                                                                         \
    (VALUE(WARPS_M) * VALUE(WARPS_N) * VALUE(FRAGMENT_TOKENS) * SHALLOW_SUMS_STRIDE)

/* Prepared activations are f16, in blocks of TILE_TOKENS tokens. A block holds
 *
 *     [step][half of a chunk][token][chunk of the step][8 columns]
 *
 * and then an f32 prescale for each token. The lanes of a fragment thus read consecutive 16 bytes.
 * Zeros pad k to a multiple of PREPARED_COLUMNS, which is whole k blocks on any matrix unit. */
#define PREPARED_COLUMNS 256U
#define PREPARED_STEP_VEC8S (VALUE(TILE_TOKENS) * 2U * STEP_CHUNKS)

SHARED_FUNCTION uint32_t prepared_steps(uint32_t k) {
    return divide_up(k, PREPARED_COLUMNS) * (PREPARED_COLUMNS / STEP_COLUMNS);
}

#endif
