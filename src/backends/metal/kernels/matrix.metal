// Tiles on simdgroup_matrix, with f32 sums. x stays f32, so it needs no scaling and no pass of its
// own. The weights are staged as f32 or, scaled by a power of two for each row, as f16.
//
// There is a SIMD-group for each band, which decodes a slot in each lane. A step is staged in two
// halves, each with eight columns of every run, so threadgroup memory stays near 10 KiB.

#define ROW_BLOCKS (MATRIX_TEAM_ROWS / BLOCK_SIDE)
#define MOST_TOKEN_BLOCKS 4U
#define STAGED_FOURS (STAGED_COLUMNS / 4U)
#define MOST_X_PIECES 4U

// The layout's gain brings a row's scales under 2^15, and codes reach 2^9.
template <typename Weight> INLINE float row_gain(thread const Call &call, uint expert, uint row) {
    if (sizeof(Weight) == 4 || CODE == CODE_F16) return 1.0f;
    device const uchar *gains = find_band(call, expert, row) + call.args->w_stride - GAINS_BYTES;
    float gain = load_float(TYPE_BF16, gains, row % BAND_PAIRS * 4U + 2U + row / BAND_PAIRS % 2U);
    return gain == 0.0f ? 1.0f : is_dense() ? gain : gain / 512.0f;
}

INLINE void stage_four(threadgroup float *place, float4 values) {
    *(threadgroup float4 *)place = values;
}

INLINE void stage_four(threadgroup half *place, float4 values) {
    *(threadgroup half4 *)place = half4(values);
}

template <typename Weight>
INLINE void stage_weights(thread const Call &call, Pair pair, thread const Slot &slot, uint phase) {
    uint row_stride = staged_stride(sizeof(Weight));
    uint row = call.simd_number * BAND_ROWS + pair.index;
    threadgroup Weight *place = (threadgroup Weight *)call.weights + row * row_stride +
                                call.lane % STEP_RUNS * BLOCK_SIDE;
    UNROLL for (uint i = 0; i < 2U; i++) {
        Fours values = weight_values(call, pair, slot, 2U * phase + i);
        stage_four(place + 4U * i, values.first);
        stage_four(place + 4U * i + BAND_PAIRS * row_stride, values.second);
    }
}

// A thread stages the same four columns of a few tokens.
INLINE uint x_pieces() { return TOKENS * STAGED_FOURS / (2U * ROWS); }

INLINE uint x_token(thread const Call &call, uint piece) {
    return (call.number + piece * 2U * ROWS) / STAGED_FOURS;
}

struct Tokens {
    device const uchar *rows[MOST_X_PIECES];
};

INLINE void stage_x(thread const Call &call, thread const Tokens &tokens, uint first_column) {
    uint four = call.number % STAGED_FOURS;
    uint column = first_column + four / 2U * RUN_COLUMNS + four % 2U * 4U;
    EACH (piece, x_pieces(), MOST_X_PIECES) {
        stage_four(call.floats + x_token(call, piece) * staged_stride(4U) + 4U * four,
                   load_four(X_TYPE, X_ALIGNED, tokens.rows[piece], column, call.args->k));
    }
}

INLINE uint token_blocks() { return TOKENS / (2U * BLOCK_SIDE); }
INLINE uint team_token(thread const Call &call) { return call.simd_number % 2U * (TOKENS / 2U); }
INLINE uint team_row(thread const Call &call) { return call.simd_number / 2U * MATRIX_TEAM_ROWS; }

// sums[token block * ROW_BLOCKS + row block] += x * W^T, for the staged columns.
template <typename Weight>
INLINE void multiply_staged(thread const Call &call, thread simdgroup_float8x8 *sums) {
    uint w_stride = staged_stride(sizeof(Weight)), x_stride = staged_stride(4U);
    threadgroup const Weight *w = (threadgroup Weight *)call.weights + team_row(call) * w_stride;
    threadgroup const float *x = call.floats + team_token(call) * x_stride;
    UNROLL for (uint column = 0; column < STAGED_COLUMNS; column += BLOCK_SIDE) {
        simdgroup_matrix<Weight, 8, 8> w_blocks[ROW_BLOCKS];
        UNROLL for (uint j = 0; j < ROW_BLOCKS; j++) {
            simdgroup_load(w_blocks[j], w + j * BLOCK_SIDE * w_stride + column, ulong(w_stride),
                           ulong2(0), true);
        }
        EACH (i, token_blocks(), MOST_TOKEN_BLOCKS) {
            simdgroup_float8x8 x_block;
            simdgroup_load(x_block, x + i * BLOCK_SIDE * x_stride + column, ulong(x_stride));
            UNROLL for (uint j = 0; j < ROW_BLOCKS; j++) {
                simdgroup_multiply_accumulate(sums[i * ROW_BLOCKS + j], x_block, w_blocks[j],
                                              sums[i * ROW_BLOCKS + j]);
            }
        }
    }
}

// Which lane holds which element is not specified, so the sums pass through threadgroup memory,
// eight tokens at a time. Each lane then takes a row, and the stores to y are consecutive.
INLINE void store_blocks(thread const Call &call, thread const Share &share,
                         thread simdgroup_float8x8 *sums, float inverse_gain) {
    threadgroup float *own = call.floats + call.simd_number * BLOCK_SIDE * MATRIX_TEAM_ROWS;
    EACH (i, token_blocks(), MOST_TOKEN_BLOCKS) {
        UNROLL for (uint j = 0; j < ROW_BLOCKS; j++) {
            simdgroup_store(sums[i * ROW_BLOCKS + j], own + j * BLOCK_SIDE,
                            ulong(MATRIX_TEAM_ROWS));
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
        for (uint token = 0; token < BLOCK_SIDE; token++) {
            store_sum(call, share, team_token(call) + i * BLOCK_SIDE + token,
                      team_row(call) + call.lane,
                      own[token * MATRIX_TEAM_ROWS + call.lane] * inverse_gain);
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
    }
}

template <typename Weight> INLINE void multiply_tile(thread const Call &call) {
    const Share share = find_share(call);
    if (share.tokens == 0) return;
    fill_table(call);
    uint expert = weights_of(call, share);
    uint row = share.first_row + call.simd_number * BAND_ROWS + call.lane / STEP_RUNS;
    Pair pair = find_pair(call, expert, row);
    float2 gains = float2(row_gain<Weight>(call, expert, row),
                          row_gain<Weight>(call, expert, row + BAND_PAIRS));
    Tokens tokens;
    EACH (piece, x_pieces(), MOST_X_PIECES) {
        tokens.rows[piece] = find_x(call, token_of(share, x_token(call, piece)));
    }
    simdgroup_float8x8 sums[MOST_TOKEN_BLOCKS * ROW_BLOCKS];
    EACH (i, token_blocks() * ROW_BLOCKS, MOST_TOKEN_BLOCKS * ROW_BLOCKS) {
        sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }

    uint steps = divide_up(columns_of(call, share), STEP_COLUMNS);
    uint each = divide_up(steps, SPLITS), end = min((share.split + 1U) * each, steps);
    for (uint step_index = share.split * each; step_index < end; step_index++) {
        Slot slot = load_slot(call, pair, step_index, call.lane % STEP_RUNS);
        slot.scale *= gains;
        slot.offset *= gains;
        UNROLL for (uint phase = 0; phase < 2U; phase++) {
            stage_x(call, tokens, step_index * STEP_COLUMNS + phase * BLOCK_SIDE);
            stage_weights<Weight>(call, pair, slot, phase);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            if (team_token(call) < share.tokens) multiply_staged<Weight>(call, sums);
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }
    }
    float gain = row_gain<Weight>(call, expert, share.first_row + team_row(call) + call.lane);
    store_blocks(call, share, sums, 1.0f / gain);
}

kernel void multiply_matrix_f16(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    multiply_tile<half>(call);
}

kernel void multiply_matrix_f32(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    multiply_tile<float>(call);
}
