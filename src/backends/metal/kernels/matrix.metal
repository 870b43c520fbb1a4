// The product on simdgroup_matrix, with f32 sums.
//
// Grid:   A threadgroup computes ROWS rows by TOKENS tokens; see tile.metal.
// Reads:  W is packed or plain dense rows; for staging as f16, plain rows must be f16. x is rows of
//         X_TYPE. The epilogue reads the bias and `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue, or with SPLIT_K f32 partial sums for add_splits.
// Needs:  The threadgroup has one SIMD-group for each band. ROWS is 32 or 64, and TOKENS is from 16
//         up to ROWS. Operands need only their elements' alignment.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored,
//         and x counts as zero past k.
//
// x stays f32, so it needs no prescale and no dispatch of its own. The weights are staged as f32,
// or as f16 after each row is multiplied by its prescale. Each lane decodes one packet. A step is
// staged in two k slices, each with eight columns of every chunk, so that threadgroup memory stays
// near 10 KiB.

#define ROW_BLOCKS (MATRIX_WARP_ROWS / BLOCK_SIDE)
#define MOST_TOKEN_BLOCKS 4U
#define STAGED_VEC4S (STAGED_COLUMNS / 4U)
#define MOST_X_LOADS 4U

// The layout's prescale brings a row's scales under 2^15. Codes reach 2^9, so quantized weights
// need that much less.
template <typename Weight>
INLINE float row_prescale(thread const Call &call, uint expert, uint row) {
    if (sizeof(Weight) == 4 || CODE == CODE_F16) return 1.0f;
    device const uchar *prescales =
        find_band(call, expert, row) + call.args->w_stride - PRESCALE_BYTES;
    float prescale =
        load_float(TYPE_BF16, prescales, row % BAND_PAIRS * 4U + 2U + row / BAND_PAIRS % 2U);
    return prescale == 0.0f ? 1.0f : is_dense() ? prescale : prescale / 512.0f;
}

INLINE void stage_vec4(threadgroup float *place, float4 values) {
    *(threadgroup float4 *)place = values;
}

INLINE void stage_vec4(threadgroup half *place, float4 values) {
    *(threadgroup half4 *)place = half4(values);
}

template <typename Weight>
INLINE void stage_weights(thread const Call &call, Pair pair, thread const Packet &packet,
                          uint k_slice) {
    uint row_stride = staged_stride(sizeof(Weight));
    uint row = call.simd_number * BAND_ROWS + pair.index;
    threadgroup Weight *place = (threadgroup Weight *)call.weights + row * row_stride +
                                call.lane % STEP_CHUNKS * BLOCK_SIDE;
    UNROLL for (uint i = 0; i < 2U; i++) {
        PairVec4 values = dequant_f32(call, pair, packet, 2U * k_slice + i);
        stage_vec4(place + 4U * i, values.first);
        stage_vec4(place + 4U * i + BAND_PAIRS * row_stride, values.second);
    }
}

// A thread stages the same four columns of a few tokens.
INLINE uint x_loads() { return TOKENS * STAGED_VEC4S / (2U * ROWS); }

INLINE uint x_token(thread const Call &call, uint load) {
    return (call.number + load * 2U * ROWS) / STAGED_VEC4S;
}

struct Tokens {
    device const uchar *rows[MOST_X_LOADS];
};

INLINE void stage_x(thread const Call &call, thread const Tokens &tokens, uint first_column) {
    uint vec4_index = call.number % STAGED_VEC4S;
    uint column = first_column + vec4_index / 2U * CHUNK_COLUMNS + vec4_index % 2U * 4U;
    EACH (load, x_loads(), MOST_X_LOADS) {
        stage_vec4(call.floats + x_token(call, load) * staged_stride(4U) + 4U * vec4_index,
                   load_vec4(X_TYPE, X_ALIGNED, tokens.rows[load], column, call.args->k));
    }
}

INLINE uint token_blocks() { return TOKENS / (2U * BLOCK_SIDE); }
INLINE uint warp_token(thread const Call &call) { return call.simd_number % 2U * (TOKENS / 2U); }
INLINE uint warp_row(thread const Call &call) { return call.simd_number / 2U * MATRIX_WARP_ROWS; }

// sums[token block * ROW_BLOCKS + row block] += x * W^T, for the staged columns.
template <typename Weight>
INLINE void multiply_staged(thread const Call &call, thread simdgroup_float8x8 *sums) {
    uint w_stride = staged_stride(sizeof(Weight)), x_stride = staged_stride(4U);
    threadgroup const Weight *w = (threadgroup Weight *)call.weights + warp_row(call) * w_stride;
    threadgroup const float *x = call.floats + warp_token(call) * x_stride;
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
INLINE void store_blocks(thread const Call &call, thread const Tile &tile,
                         thread simdgroup_float8x8 *sums, float inverse_prescale) {
    threadgroup float *own = call.floats + call.simd_number * BLOCK_SIDE * MATRIX_WARP_ROWS;
    EACH (i, token_blocks(), MOST_TOKEN_BLOCKS) {
        UNROLL for (uint j = 0; j < ROW_BLOCKS; j++) {
            simdgroup_store(sums[i * ROW_BLOCKS + j], own + j * BLOCK_SIDE,
                            ulong(MATRIX_WARP_ROWS));
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
        for (uint token = 0; token < BLOCK_SIDE; token++) {
            store_sum(call, tile, warp_token(call) + i * BLOCK_SIDE + token,
                      warp_row(call) + call.lane,
                      own[token * MATRIX_WARP_ROWS + call.lane] * inverse_prescale);
        }
        simdgroup_barrier(mem_flags::mem_threadgroup);
    }
}

template <typename Weight> INLINE void multiply_tile(thread const Call &call) {
    const Tile tile = find_tile(call);
    if (tile.tokens == 0) return;
    fill_table(call);
    uint expert = weights_of(call, tile);
    uint row = tile.first_row + call.simd_number * BAND_ROWS + call.lane / STEP_CHUNKS;
    Pair pair = find_pair(call, expert, row);
    float2 prescales = float2(row_prescale<Weight>(call, expert, row),
                              row_prescale<Weight>(call, expert, row + BAND_PAIRS));
    Tokens tokens;
    EACH (load, x_loads(), MOST_X_LOADS) {
        tokens.rows[load] = find_x(call, token_of(tile, x_token(call, load)));
    }
    simdgroup_float8x8 sums[MOST_TOKEN_BLOCKS * ROW_BLOCKS];
    EACH (i, token_blocks() * ROW_BLOCKS, MOST_TOKEN_BLOCKS * ROW_BLOCKS) {
        sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }

    uint steps = divide_up(columns_of(call, tile), STEP_COLUMNS);
    uint each = divide_up(steps, SPLIT_K), end = min((tile.split + 1U) * each, steps);
    for (uint step_index = tile.split * each; step_index < end; step_index++) {
        Packet packet = load_packet(call, pair, step_index, call.lane % STEP_CHUNKS);
        packet.scale *= prescales;
        packet.offset *= prescales;
        UNROLL for (uint k_slice = 0; k_slice < 2U; k_slice++) {
            stage_x(call, tokens, step_index * STEP_COLUMNS + k_slice * BLOCK_SIDE);
            stage_weights<Weight>(call, pair, packet, k_slice);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            if (warp_token(call) < tile.tokens) multiply_staged<Weight>(call, sums);
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }
    }
    float prescale =
        row_prescale<Weight>(call, expert, tile.first_row + warp_row(call) + call.lane);
    store_blocks(call, tile, sums, 1.0f / prescale);
}

kernel void multiply_matrix_f16(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    multiply_tile<half>(call);
}

kernel void multiply_matrix_f32(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    multiply_tile<float>(call);
}
