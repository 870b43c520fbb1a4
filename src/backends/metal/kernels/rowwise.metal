// The product for dense weights, such as a KV cache.
//
// Grid:   A threadgroup computes ROWS rows by TOKENS tokens; see tile.metal.
// Reads:  W is f32, f16 or bf16, packed or in plain rows. x is rows of X_TYPE. The epilogue reads
//         the bias and `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue.
// Needs:  The threadgroup is WARPS_K SIMD-groups, and the tile has four rows and up to four tokens.
//         Operands need only their elements' alignment.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored,
//         and x counts as zero past k.
//
// The threads lie along k with four columns each, so that their loads are consecutive. Each thread
// sums four rows in registers, and one simd_sum for each token adds up the lanes.

// This transposes the four rows of four columns, which costs nothing in scalar registers.
INLINE float4 add_row_products(float4 sums, thread const float4 *rows, float4 x) {
    UNROLL for (uint i = 0; i < 4U; i++) {
        sums = fma(float4(rows[0][i], rows[1][i], rows[2][i], rows[3][i]), float4(x[i]), sums);
    }
    return sums;
}

kernel void multiply_rowwise(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    const Tile tile = find_tile(call);
    if (tile.tokens == 0) return;
    device const uchar *w_rows[ROWWISE_ROWS];
    device const uchar *x_rows[ROWWISE_MOST_TOKENS];
    float4 sums[ROWWISE_MOST_TOKENS];
    UNROLL for (uint row = 0; row < ROWWISE_ROWS; row++) {
        w_rows[row] = find_dense_row(call, weights_of(call, tile), tile.first_row + row);
    }
    EACH (token, TOKENS, ROWWISE_MOST_TOKENS) {
        x_rows[token] = find_x(call, token_of(tile, token));
        sums[token] = float4(0.0f);
    }

    uint k = columns_of(call, tile), first = 4U * (call.simd_number * SIMD_LANES + call.lane);
    for (uint column = first; column < k; column += 4U * SIMD_LANES * WARPS_K) {
        float4 weights[ROWWISE_ROWS];
        UNROLL for (uint row = 0; row < ROWWISE_ROWS; row++) {
            weights[row] = load_vec4(dense_type(), W_ALIGNED, w_rows[row], column, k);
        }
        EACH (token, TOKENS, ROWWISE_MOST_TOKENS) {
            float4 x = load_vec4(X_TYPE, X_ALIGNED, x_rows[token], column, k);
            sums[token] = add_row_products(sums[token], weights, x);
        }
    }
    EACH (token, TOKENS, ROWWISE_MOST_TOKENS) {
        float4 totals = simd_sum(sums[token]);
        threadgroup float4 *partials = (threadgroup float4 *)call.floats;
        if (call.lane == 0) partials[call.simd_number * TOKENS + token] = totals;
    }
    store_partials(call, tile, WARPS_K);
}
