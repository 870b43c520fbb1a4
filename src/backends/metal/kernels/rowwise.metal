// Dense weights, such as a KV cache. The threads lie along k, four columns each, so that their
// loads are consecutive. Each sums four rows in registers, and one simd_sum for a token ends it.

// From one float4 for each row to one for each column, which costs nothing in scalar registers.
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
