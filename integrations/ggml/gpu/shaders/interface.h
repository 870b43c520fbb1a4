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
    X(8, THREADS_PER_ROW) /* SUBGROUP_SIZE or THREADS; in a recurrence, a part of a subgroup */ \
    X(9, ROW_LENGTH) X(10, SECOND_LENGTH) \
    X(11, Q_TILE)         /* the queries of a workgroup in attention */ \
    X(12, MMA_M) X(13, MMA_N) X(14, MMA_K) /* the shape of a matrix instruction */ \
    X(15, FLAGS) \
    X(16, ROPE_OFFSET)    /* the first column of a head that RoPE rotates */ \
    X(17, SECTION_0) X(18, SECTION_1) X(19, SECTION_2) X(20, SECTION_3) /* of RoPE, in pairs */ \
    X(21, N_HEAD_KV) \
    X(22, GQA_RATIO)      /* the query heads that share one head of the cache */ \
    X(23, MAX_BIAS)       /* of ALiBi, as the bits of a float */ \
    X(24, TILE_VEC8S)     /* the shared memory for keys and values, in units of 16 bytes */ \
    X(25, STRIP_VEC8S)    /* the width of a strip of that, or 0 if it holds whole heads */
NUMBER(CONSTANT_COUNT, 26);

/* Some kernels have their own names for those. */
#define N_DIMS SECOND_LENGTH        /* the columns of a head that RoPE rotates */
#define N_EXPERT_USED SECOND_LENGTH /* by each token */
#define TAPS ROW_LENGTH             /* of a convolution */
#define TOKEN_TILE Q_TILE           /* the tokens and channels of a workgroup there */
#define CHANNEL_TILE SECOND_LENGTH
#define K_HEAD_SIZE ROW_LENGTH
#define V_HEAD_SIZE SECOND_LENGTH
#define K_TYPE A_TYPE
#define V_TYPE B_TYPE

/* The values of enum ggml_type, and one for an operand that is absent. */
NUMBER(F32, 0); NUMBER(F16, 1); NUMBER(Q4_0, 2); NUMBER(Q4_1, 3); NUMBER(Q5_0, 6); NUMBER(Q5_1, 7);
NUMBER(Q8_0, 8); NUMBER(IQ4_NL, 20); NUMBER(I32, 26); NUMBER(I64, 27); NUMBER(BF16, 30);
NUMBER(ABSENT, 255);
NUMBER(BLOCK_SIZE, 32); /* of all those quantized types */

/* An op whose elements can be computed one by one needs only an entry here and a case in its
 * shader. An entry is a VARIANT, ggml's name, and the counts of its sources and op_params. Each
 * tensor may be of any float type. elementwise.comp has the ops whose sources have the result's
 * shape, or repeat to it. */
#define ELEMENTWISE_OPS(X) \
    X(0, ADD, 2, 0) X(1, MUL, 2, 0) X(2, SUB, 2, 0) X(3, DIV, 2, 0) X(4, SCALE, 1, 2) \
    X(5, CLAMP, 1, 2) X(6, FILL, 1, 1) X(7, REPEAT, 1, 0) X(8, SQR, 1, 0) X(9, SQRT, 1, 0) \
    X(10, LOG, 1, 0) X(11, LEAKY_RELU, 1, 1) X(12, SILU, 1, 1) X(13, SIGMOID, 1, 1) \
    X(14, SOFTPLUS, 1, 1) X(15, RELU, 1, 1) X(16, GELU, 1, 1) X(17, GELU_ERF, 1, 1) \
    X(18, GELU_QUICK, 1, 1) X(19, TANH, 1, 1) X(20, EXP, 1, 1) X(21, ABS, 1, 1) X(22, SGN, 1, 1) \
    X(23, NEG, 1, 1) X(24, STEP, 1, 1) X(25, FLOOR, 1, 1) X(26, CEIL, 1, 1) X(27, XIELU, 1, 5) \
    X(28, SWIGLU, 2, 2) X(29, REGLU, 2, 2) X(30, GEGLU, 2, 2) X(31, GEGLU_ERF, 2, 2) \
    X(32, GEGLU_QUICK, 2, 2) X(33, SWIGLU_OAI, 2, 4) X(34, SWIGLU_CLAMP, 2, 4)
/* plain.comp has those that read their sources anywhere. */
#define PLAIN_OPS(X) \
    X(0, PAD, 1, 8) X(1, ARANGE, 0, 3) X(2, IM2COL, 2, 7) X(3, POOL_1D, 1, 4) \
    X(4, POOL_2D, 1, 7) X(5, UPSCALE, 1, 1) X(6, DSV4_HC_PRE, 2, 2)
#define DECLARE_VARIANT(variant, name, sources, parameters) NUMBER(name, variant);
ELEMENTWISE_OPS(DECLARE_VARIANT)
PLAIN_OPS(DECLARE_VARIANT)
/* ggml's mode of UPSCALE, and its flags. */
NUMBER(BILINEAR, 1); NUMBER(ALIGN_CORNERS, 256); NUMBER(ANTIALIAS, 512);

/* VARIANT in copy.comp. */
NUMBER(COPY, 0); NUMBER(RESHAPING_COPY, 1); NUMBER(GET_ROWS, 2); NUMBER(SET_ROWS, 3);
/* In norm.comp. */
NUMBER(RMS_NORM, 0); NUMBER(LAYER_NORM, 1); NUMBER(L2_NORM, 2); NUMBER(SUM_ROWS, 3);
NUMBER(MEAN, 4);
/* In scan.comp. */
NUMBER(CUMSUM, 0); NUMBER(ARGMAX, 1); NUMBER(TOP_K, 2);
/* In rope.comp, where they are ggml's modes. The last three have sections. */
NUMBER(ROPE_NORMAL, 0); NUMBER(ROPE_NEOX, 2); NUMBER(ROPE_SECTIONS, 8); NUMBER(ROPE_VISION, 24);
NUMBER(ROPE_INTERLEAVED, 40);
NUMBER(SECTION_COUNT, 4);
/* In argsort.comp. */
NUMBER(ASCENDING, 0); NUMBER(DESCENDING, 1); NUMBER(ROUTING, 2); NUMBER(ROUTING_NORMALIZED, 3);

/* FLAGS in rope.comp. */
NUMBER(HAS_FREQ_FACTORS, 1); NUMBER(HAS_NORM, 2); NUMBER(TURNS_BACK, 4);
/* In elementwise.comp, norm.comp, ssm_conv.comp and expert_sum.comp. */
NUMBER(HAS_GATE, 1); NUMBER(HAS_RESIDUAL, 2); NUMBER(HAS_SILU, 4); NUMBER(HAS_SHARED_EXPERT, 8);
/* In concat.comp. */
NUMBER(TRANSPOSES, 1);
/* In recurrences. */
NUMBER(DECAYS_BY_COLUMN, 1); NUMBER(KEEPS_SNAPSHOTS, 2);
/* In attention and softmax.comp. */
NUMBER(HAS_MASK, 1); NUMBER(MASK_IS_ALIGNED, 2); NUMBER(HAS_SOFTCAP, 4); NUMBER(IS_SPLIT, 8);
NUMBER(HAS_SINKS, 16); NUMBER(HAS_ALIBI, 32); NUMBER(HAS_ROWS, 64);

/* The side of a tile in concat.comp. */
NUMBER(TRANSPOSED_TILE, 32);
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
    uint shape[4];   /* that the threads cover */
    uint b_shape[4]; /* of b, which repeats; or of a, in a reshaping copy */
    uint count;      /* of threads or rows that have work */
    uint id_limit;   /* rows with an id from here on are skipped */
    float params[4];
};

STRUCT(NormArguments) {
    Operand y, a, scale, last;
    uint shape[4], count;
    float epsilon, factor;
};

STRUCT(ConvolutionArguments) {
    Operand y, a, taps;
    uint64_t bias;
    uint shape[4], count;
};

STRUCT(PlainArguments) {
    uint64_t y;
    Operand a, b;
    uint shape[4], a_shape[4], b_shape[2];
    int params[8]; /* the first of op_params */
};

STRUCT(ConcatArguments) {
    Operand y, a, b;
    uint shape[4];
    uint b_origin[4]; /* the place of b's first element in y */
    uint count;       /* of threads or tiles that have work */
};

STRUCT(AddIdArguments) {
    Operand y, a, biases, ids;
    uint shape[4], count, id_limit;
};

STRUCT(SoftmaxArguments) {
    Operand y, a, mask;
    uint64_t sinks;
    uint shape[4], mask_shape[4], count;
    float scale, max_bias;
};

STRUCT(ScanArguments) {
    uint64_t y;
    Operand a;
    uint shape[4], count;
    uint results; /* of each row */
};

STRUCT(ExpertSumArguments) {
    Operand y, experts, weights, residual;
    uint64_t shared_expert, gates;
    uint columns, count;
};

STRUCT(RopeArguments) {
    Operand y, a;
    uint64_t positions, freq_factors, norm_scale, ids;
    uint heads, tokens, count, id_limit;
    float log2_theta_scale; /* of one pair's frequency to that of the pair before */
    float freq_scale, ext_factor, ramp_start, ramp_slope, attn_factor, epsilon;
};

/* What recurrence.glsl needs. */
STRUCT(Recurrence) {
    uint64_t y;
    uint head_rows, heads, tokens, sequences, snapshots;
    uint padding; /* so that C and GLSL agree on the size */
};

/* Strides are by head, by token and by sequence. */
STRUCT(DeltaNetArguments) {
    Recurrence recurrence;
    uint64_t q, k, v, gate, beta, state;
    uint q_stride[3], k_stride[3], v_stride[3];
    uint key_heads, sequences_per_key;
};

/* Strides are by token and by sequence. */
STRUCT(SsmScanArguments) {
    Recurrence recurrence;
    uint64_t states, x, dt, a, b, c, ids;
    uint x_stride[2], b_stride[2], c_stride[2];
    uint heads_per_group, last_id;
};

/* Strides are those of ggml's axes 1 to 3. */
STRUCT(IndexerArguments) {
    uint64_t y, q, k, weights, mask;
    uint q_stride[3], k_stride[3], weight_stride[3], mask_stride[3];
    uint n_kv, heads, tokens, sequences, masks;
};

/* An absent array has the address 0. */
STRUCT(TopKMaskArguments) {
    uint64_t y, top_k, scores, blocks, extra;
    Operand mask;
    uint shape[4], mask_shape[4], count;
    uint k, candidates, block_size, extra_count;
};

/* Strides are by token or position, by head, and by sequence. */
STRUCT(AttentionArguments) {
    uint64_t y, q, k, v, mask, sinks, rows;
    uint q_stride[3], k_stride[3], v_stride[3], mask_stride[3];
    uint tokens, n_kv;
    uint last_row;     /* of the cache */
    uint split_length; /* the positions of one workgroup */
    float scale, softcap;
};

STRUCT(ReduceArguments) {
    uint64_t y, partials, sinks;
    uint splits, heads;
};

#endif
