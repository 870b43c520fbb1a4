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

/* The specialization constants. Each kernel reads the few that concern it. */
#define CONSTANTS(X) \
    X(0, THREADS)         /* of a workgroup; a multiple of SUBGROUP_SIZE */ \
    X(1, SUBGROUP_SIZE) \
    X(2, VARIANT)         /* the op, of those listed below for each shader */ \
    X(3, Y_TYPE) X(4, A_TYPE) X(5, B_TYPE) X(6, IDS_TYPE) \
    X(7, VEC_SIZE)        /* the elements that a thread loads or stores at once */ \
    X(8, THREADS_PER_ROW) /* SUBGROUP_SIZE or THREADS */ \
    X(9, ROW_LENGTH) X(10, SECOND_LENGTH) \
    X(11, Q_TILE)         /* the queries of a workgroup in attention */ \
    X(12, MMA_M) X(13, MMA_N) X(14, MMA_K) /* the shape of a matrix instruction */ \
    X(15, FLAGS)
NUMBER(CONSTANT_COUNT, 16);

/* Some kernels have their own names for those. */
#define N_DIMS SECOND_LENGTH        /* the leading columns of a head that RoPE rotates */
#define N_EXPERT_USED SECOND_LENGTH /* by each token */
#define K_HEAD_SIZE ROW_LENGTH
#define V_HEAD_SIZE SECOND_LENGTH
#define K_TYPE A_TYPE
#define V_TYPE B_TYPE

/* The values of enum ggml_type, and one for an operand that is absent. */
NUMBER(F32, 0); NUMBER(F16, 1); NUMBER(Q4_0, 2); NUMBER(Q4_1, 3); NUMBER(Q5_0, 6); NUMBER(Q5_1, 7);
NUMBER(Q8_0, 8); NUMBER(IQ4_NL, 20); NUMBER(I32, 26); NUMBER(I64, 27); NUMBER(BF16, 30);
NUMBER(ABSENT, 255);
NUMBER(BLOCK_SIZE, 32); /* of all those quantized types */

/* VARIANT in elementwise.comp. The functions from RELU on are multiplied by b, if there is one. */
NUMBER(ADD, 0); NUMBER(SUB, 1); NUMBER(MUL, 2); NUMBER(DIV, 3); NUMBER(SCALE, 4);
NUMBER(CLAMP, 5); NUMBER(RELU, 6); NUMBER(SILU, 7); NUMBER(GELU, 8); NUMBER(TANH, 9);
NUMBER(SIGMOID, 10);
/* In copy.comp. */
NUMBER(COPY, 0); NUMBER(RESHAPING_COPY, 1); NUMBER(GET_ROWS, 2); NUMBER(SET_ROWS, 3);
/* In norm.comp. */
NUMBER(RMS_NORM, 0); NUMBER(LAYER_NORM, 1); NUMBER(SUM_ROWS, 2);
/* In rope.comp. */
NUMBER(ROPE_NORMAL, 0); NUMBER(ROPE_NEOX, 1);
/* In argsort.comp. */
NUMBER(ASCENDING, 0); NUMBER(DESCENDING, 1); NUMBER(TOP_K, 2); NUMBER(TOP_K_NORMALIZED, 3);

/* FLAGS in rope.comp. */
NUMBER(HAS_FREQ_FACTORS, 1); NUMBER(HAS_NORM, 2);
/* In attention. */
NUMBER(HAS_MASK, 1); NUMBER(MASK_IS_ALIGNED, 2); NUMBER(HAS_SOFTCAP, 4); NUMBER(IS_SPLIT, 8);

/* The keys that attention takes at once. Twice as many would pass 48 KiB of shared memory. */
NUMBER(KV_TILE, 32);
/* The floats after one split's sums of a row: softmax's maximum and sum, and padding. */
NUMBER(PARTIAL_EXTRA, 4);
/* clang-format on */

/* Push constants, of which every device has 128 bytes. Strides are in bytes. */

STRUCT(Operand) {
    uint64_t address;
    uint stride[4];
};

/* These serve the kernels that work on elements or on rows. */
STRUCT(Arguments) {
    Operand y, a, b;
    uint shape[4];        /* that the threads cover */
    uint b_shape[4];      /* of b, which repeats; or of a, in a reshaping copy */
    uint count;           /* of threads or rows that have work */
    uint id_limit;        /* rows with an id from here on are skipped */
    float param0, param1; /* the first two of op_params */
};

STRUCT(ExpertSumArguments) {
    Operand y, experts, weights, residual;
    uint columns, count;
};

STRUCT(RopeArguments) {
    Operand y, a;
    uint64_t positions, freq_factors, norm_scale, ids;
    uint heads, tokens, count, id_limit;
    float log2_theta_scale; /* of one pair's frequency to that of the pair before */
    float freq_scale, ext_factor, ramp_start, ramp_slope, attn_factor, epsilon;
};

/* Strides are by token or position, by head, and by sequence. */
STRUCT(AttentionArguments) {
    uint64_t y, q, k, v, mask;
    uint q_stride[3], k_stride[3], v_stride[3], mask_stride[3];
    uint tokens, n_kv, n_head_kv;
    uint gqa_ratio;            /* the query heads that share one head of the cache */
    uint splits, split_length; /* among which the n_kv positions are divided */
    float scale, softcap;
};

#endif
