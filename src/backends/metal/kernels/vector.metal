// The product for up to 16 tokens. It decodes each weight once for all of them.
//
// Grid:   A threadgroup computes ROWS rows by TOKENS tokens; see tile.metal.
// Reads:  W is packed or plain dense rows. x is rows of X_TYPE. The epilogue reads the bias and
//         `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue.
// Needs:  The threadgroup is any number of whole SIMD-groups, and the tile has one or two bands.
//         Operands need only their elements' alignment.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored,
//         and x counts as zero past k.
//
// A warp takes one step of each band at a time, with one packet in each lane, and the warps take
// the steps in turn. The order of the additions is fixed, so a token's bits depend on WARPS_K
// alone.

INLINE float2 add_products(float2 sums, PairVec4 weights, float4 x) {
    sums = fma(float2(weights.first.x, weights.second.x), float2(x.x), sums);
    sums = fma(float2(weights.first.y, weights.second.y), float2(x.y), sums);
    sums = fma(float2(weights.first.z, weights.second.z), float2(x.z), sums);
    return fma(float2(weights.first.w, weights.second.w), float2(x.w), sums);
}

// The four lanes that share a pair are neighbours. Without shuffles, each of them writes a partial
// sum of its own.
INLINE uint partials_per_warp() { return SHUFFLES != 0 ? 1U : STEP_CHUNKS; }

INLINE void put_partial(thread const Call &call, uint warp, uint token, uint band, float2 sums) {
    uint chunk = call.lane % STEP_CHUNKS;
    if (SHUFFLES != 0) {
        sums += simd_shuffle_xor(sums, ushort(1));
        sums += simd_shuffle_xor(sums, ushort(2));
    }
    if (chunk >= partials_per_warp()) return;
    uint partial = warp * partials_per_warp() + chunk;
    uint place = (partial * TOKENS + token) * ROWS + band * BAND_ROWS + call.lane / STEP_CHUNKS;
    call.floats[place] = sums.x;
    call.floats[place + BAND_PAIRS] = sums.y;
}

INLINE void sum_for_warp(thread const Call &call, thread const Tile &tile, uint warp) {
    uint bands = ROWS / BAND_ROWS, chunk = call.lane % STEP_CHUNKS, k = call.args->k;
    Pair pairs[VECTOR_MOST_BANDS];
    device const uchar *x_rows[VECTOR_MOST_TOKENS];
    float2 sums[VECTOR_MOST_TOKENS][VECTOR_MOST_BANDS];
    EACH (band, bands, VECTOR_MOST_BANDS) {
        uint row = tile.first_row + band * BAND_ROWS + call.lane / STEP_CHUNKS;
        pairs[band] = find_pair(call, weights_of(call, tile), row);
    }
    EACH (token, TOKENS, VECTOR_MOST_TOKENS) {
        x_rows[token] = find_x(call, token_of(tile, token));
        EACH (band, bands, VECTOR_MOST_BANDS) {
            sums[token][band] = float2(0.0f);
        }
    }

    uint steps = divide_up(columns_of(call, tile), STEP_COLUMNS);
    for (uint step_index = warp; step_index < steps; step_index += WARPS_K) {
        Packet packets[VECTOR_MOST_BANDS];
        EACH (band, bands, VECTOR_MOST_BANDS) {
            packets[band] = load_packet(call, pairs[band], step_index, chunk);
        }
        UNROLL for (uint vec4_index = 0; vec4_index < CHUNK_COLUMNS / 4U; vec4_index++) {
            PairVec4 weights[VECTOR_MOST_BANDS];
            EACH (band, bands, VECTOR_MOST_BANDS) {
                weights[band] = dequant_f32(call, pairs[band], packets[band], vec4_index);
            }
            uint column = step_index * STEP_COLUMNS + chunk * CHUNK_COLUMNS + 4U * vec4_index;
            EACH (token, TOKENS, VECTOR_MOST_TOKENS) {
                float4 x = load_vec4(X_TYPE, X_ALIGNED, x_rows[token], column, k);
                EACH (band, bands, VECTOR_MOST_BANDS) {
                    sums[token][band] = add_products(sums[token][band], weights[band], x);
                }
            }
        }
    }
    EACH (token, TOKENS, VECTOR_MOST_TOKENS) {
        EACH (band, bands, VECTOR_MOST_BANDS) {
            put_partial(call, warp, token, band, sums[token][band]);
        }
    }
}

// Where the pipeline allows fewer than WARPS_K SIMD-groups, each does the work of several warps.
kernel void multiply_vector(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    const Tile tile = find_tile(call);
    if (tile.tokens == 0) return;
    fill_table(call);
    for (uint warp = call.simd_number; warp < WARPS_K; warp += call.threads / SIMD_LANES)
        sum_for_warp(call, tile, warp);
    store_partials(call, tile, WARPS_K * partials_per_warp());
}
