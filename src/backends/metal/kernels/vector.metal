// Up to 16 tokens, with each weight decoded once for all of them.
//
// A SIMD-group takes a step of each band at a time, a slot for each lane, and the teams take turns
// along k. Every addition has a fixed place, so a token's bits depend on TEAMS alone.

INLINE float2 add_products(float2 sums, Fours weights, float4 x) {
    sums = fma(float2(weights.first.x, weights.second.x), float2(x.x), sums);
    sums = fma(float2(weights.first.y, weights.second.y), float2(x.y), sums);
    sums = fma(float2(weights.first.z, weights.second.z), float2(x.z), sums);
    return fma(float2(weights.first.w, weights.second.w), float2(x.w), sums);
}

// The four lanes that share a pair are neighbours. Without shuffles each is a part of its own.
INLINE uint parts_of_a_team() { return SHUFFLES != 0 ? 1U : STEP_RUNS; }

INLINE void put_part(thread const Call &call, uint team, uint token, uint band, float2 sums) {
    uint run = call.lane % STEP_RUNS;
    if (SHUFFLES != 0) {
        sums += simd_shuffle_xor(sums, ushort(1));
        sums += simd_shuffle_xor(sums, ushort(2));
    }
    if (run >= parts_of_a_team()) return;
    uint part = team * parts_of_a_team() + run;
    uint place = (part * TOKENS + token) * ROWS + band * BAND_ROWS + call.lane / STEP_RUNS;
    call.floats[place] = sums.x;
    call.floats[place + BAND_PAIRS] = sums.y;
}

INLINE void sum_for_team(thread const Call &call, thread const Share &share, uint team) {
    uint bands = ROWS / BAND_ROWS, run = call.lane % STEP_RUNS, k = call.args->k;
    Pair pairs[VECTOR_MOST_BANDS];
    device const uchar *x_rows[VECTOR_MOST_TOKENS];
    float2 sums[VECTOR_MOST_TOKENS][VECTOR_MOST_BANDS];
    EACH (band, bands, VECTOR_MOST_BANDS) {
        uint row = share.first_row + band * BAND_ROWS + call.lane / STEP_RUNS;
        pairs[band] = find_pair(call, weights_of(call, share), row);
    }
    EACH (token, TOKENS, VECTOR_MOST_TOKENS) {
        x_rows[token] = find_x(call, token_of(share, token));
        EACH (band, bands, VECTOR_MOST_BANDS) { sums[token][band] = float2(0.0f); }
    }

    uint steps = divide_up(columns_of(call, share), STEP_COLUMNS);
    for (uint step_index = team; step_index < steps; step_index += TEAMS) {
        Slot slots[VECTOR_MOST_BANDS];
        EACH (band, bands, VECTOR_MOST_BANDS) {
            slots[band] = load_slot(call, pairs[band], step_index, run);
        }
        UNROLL for (uint four = 0; four < RUN_COLUMNS / 4U; four++) {
            Fours weights[VECTOR_MOST_BANDS];
            EACH (band, bands, VECTOR_MOST_BANDS) {
                weights[band] = weight_values(call, pairs[band], slots[band], four);
            }
            uint column = step_index * STEP_COLUMNS + run * RUN_COLUMNS + 4U * four;
            EACH (token, TOKENS, VECTOR_MOST_TOKENS) {
                float4 x = load_four(X_TYPE, X_ALIGNED, x_rows[token], column, k);
                EACH (band, bands, VECTOR_MOST_BANDS) {
                    sums[token][band] = add_products(sums[token][band], weights[band], x);
                }
            }
        }
    }
    EACH (token, TOKENS, VECTOR_MOST_TOKENS) {
        EACH (band, bands, VECTOR_MOST_BANDS) {
            put_part(call, team, token, band, sums[token][band]);
        }
    }
}

// Where the pipeline allows fewer threads than the teams have, a SIMD-group acts for several.
kernel void multiply_vector(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    const Share share = find_share(call);
    if (share.tokens == 0) return;
    fill_table(call);
    for (uint team = call.simd_number; team < TEAMS; team += call.threads / SIMD_LANES)
        sum_for_team(call, share, team);
    store_parts(call, share, TEAMS * parts_of_a_team());
}
