/* What the host and the kernels agree on. It is read as C and as GLSL. */
#ifndef PLUGIN_SHADER_INTERFACE_H
#define PLUGIN_SHADER_INTERFACE_H

/* clang-format off */
#ifdef VULKAN
#define STRUCT(name) struct name
#define NUMBER(name, value) const uint name = value
#else
#include <stdint.h>
#define STRUCT(name) typedef struct name name; struct name
#define NUMBER(name, value) enum { name = (value) }
typedef uint32_t uint;
#endif

/* Specialization constants. Each kernel reads the few that concern it. */
#define CONSTANTS(X) \
    X(0, THREADS) X(1, LANES) X(2, VARIANT) X(3, Y_TYPE) X(4, A_TYPE) X(5, B_TYPE) X(6, IDS_TYPE) \
    X(7, WIDTH)         /* the elements that a thread moves at once */ \
    X(8, TEAM)          /* the threads that share a row: LANES or THREADS */ \
    X(9, LENGTH)        /* of a row; in attention, of a key */ \
    X(10, OTHER_LENGTH) /* of a value; or the rotated part of a row; or a token's experts */ \
    X(11, ROWS) X(12, FRAGMENT_ROWS) X(13, FRAGMENT_COLUMNS) X(14, FRAGMENT_DEPTH) X(15, FLAGS)
NUMBER(CONSTANT_COUNT, 16);

/* ggml's numbers. */
NUMBER(F32, 0); NUMBER(F16, 1); NUMBER(Q4_0, 2); NUMBER(Q4_1, 3); NUMBER(Q5_0, 6); NUMBER(Q5_1, 7);
NUMBER(Q8_0, 8); NUMBER(IQ4_NL, 20); NUMBER(I32, 26); NUMBER(I64, 27); NUMBER(BF16, 30);
NUMBER(ABSENT, 255);
NUMBER(BLOCK_LENGTH, 32); /* of all those quantized types */

/* VARIANT in map.comp. The functions from RELU on are multiplied by b, if there is one. */
NUMBER(ADD, 0); NUMBER(SUBTRACT, 1); NUMBER(MULTIPLY, 2); NUMBER(DIVIDE, 3); NUMBER(SCALE, 4);
NUMBER(CLAMP, 5); NUMBER(RELU, 6); NUMBER(SILU, 7); NUMBER(GELU, 8); NUMBER(TANH, 9);
NUMBER(SIGMOID, 10);
/* In move.comp. */
NUMBER(COPY, 0); NUMBER(RESHAPING_COPY, 1); NUMBER(GATHER, 2); NUMBER(SCATTER, 3);
/* In norm.comp. */
NUMBER(ROOT_MEAN_SQUARE, 0); NUMBER(STANDARD_SCORE, 1); NUMBER(SUM, 2);
/* In rope.comp. */
NUMBER(NEIGHBOURS, 0); NUMBER(HALVES, 1);
/* In sort.comp. */
NUMBER(ASCENDING, 0); NUMBER(DESCENDING, 1); NUMBER(ROUTE, 2); NUMBER(ROUTE_AND_NORMALIZE, 3);

/* FLAGS in rope.comp. */
NUMBER(HAS_FACTORS, 1); NUMBER(HAS_NORM, 2);
/* In attention. */
NUMBER(HAS_MASK, 1); NUMBER(MASK_IS_ALIGNED, 2); NUMBER(HAS_CAP, 4); NUMBER(IS_SPLIT, 8);

/* The positions that attention takes at once. Twice as many pass 48 KiB of shared memory. */
NUMBER(TILE, 32);
/* After the sums of one split of a row: its peak, its total weight, and padding to 16 bytes. */
NUMBER(PARTIAL_EXTRA, 4);
/* clang-format on */

/* Push constants, of which every device has 128 bytes. Strides are in bytes. */

STRUCT(Operand) {
    uint64_t address;
    uint stride[4];
};

/* Of the kernels that go by elements, or by rows. */
STRUCT(Arguments) {
    Operand y, a, b;
    uint shape[4];       /* that the threads cover */
    uint other_shape[4]; /* of b, which repeats; or of a, in a reshaping copy */
    uint count;          /* of threads or rows that have work */
    uint id_limit;
    float first, second;
};

STRUCT(MixArguments) {
    Operand y, experts, weights, residual;
    uint columns, count;
};

STRUCT(RopeArguments) {
    Operand y, a;
    uint64_t positions, factors, norm_scale, ids;
    uint heads, tokens, count, id_limit;
    float log2_ratio; /* of one pair's frequency to that of the pair before */
    float frequency_scale, extrapolation, ramp_start, ramp_slope, magnitude, epsilon;
};

/* Strides are by token or position, by head, and by sequence. */
STRUCT(AttentionArguments) {
    uint64_t y, q, k, v, mask;
    uint q_stride[3], k_stride[3], v_stride[3], mask_stride[3];
    uint tokens, positions, kv_heads;
    uint group;        /* query heads for each of those */
    uint splits, span; /* of the positions, and the length of each */
    float scale, cap;
};

#endif
