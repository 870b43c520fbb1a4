// The fragment kernel's way out: its sums go through shared memory, where the k teams' parts are
// added and the order of a fragment's elements no longer matters. An exchange takes
// EPILOGUE_FRAGMENTS of each team's token fragments.

const uint EPILOGUE_ROUNDS = TOKEN_FRAGMENTS / EPILOGUE_FRAGMENTS;
const uint WARP_COLUMNS = EPILOGUE_FRAGMENTS * FRAGMENT_TOKENS;
const uint COLUMNS = WARPS_N * WARP_COLUMNS;
const uint ROW_VEC4S = TILE_ROWS / 4, OWN_VEC4S = (COLUMNS * ROW_VEC4S + THREADS - 1) / THREADS;

vec4 totals[EPILOGUE_ROUNDS * OWN_VEC4S]; // this thread's share of the tile

// Written out: NVIDIA's compiler leaves a loop around barriers rolled, and the sums then live in
// memory, which makes the whole kernel ten times slower.
#define IF_ANY(function, i) if (i < EPILOGUE_ROUNDS) function(i % EPILOGUE_ROUNDS);
#define UNROLL_EPILOGUE(f)                                                                         \
    IF_ANY(f, 0)                                                                                   \
    IF_ANY(f, 1) IF_ANY(f, 2) IF_ANY(f, 3) IF_ANY(f, 4) IF_ANY(f, 5) IF_ANY(f, 6) IF_ANY(f, 7)

// The tile's token that lies at a column of an exchange.
uint token_in(uint round, uint column) {
    uint first = round * WARP_COLUMNS;
    return WARPS_N == 1 ? first + column
                            : column / WARP_COLUMNS * WARP_TOKENS + first + column % WARP_COLUMNS;
}

bool is_past_the_round(uint i) {
    return COLUMNS * ROW_VEC4S % THREADS != 0 && i >= COLUMNS * ROW_VEC4S;
}

// Adds the k teams' sums to the totals, in a fixed order.
void reduce_warps(uint round) {
    const uint STRIDE = FRAGMENT_SUMS_STRIDE / 4;
    if (round > 0 || WARP_PARTITIONS > 1) barrier();
    uint first = (warp_k * COLUMNS + warp_n * WARP_COLUMNS) * STRIDE + warp_m * WARP_ROWS / 4;
    UNROLL for (uint i = 0; i < EPILOGUE_FRAGMENTS * ROW_FRAGMENTS; i++) {
        uint place =
            i / ROW_FRAGMENTS * FRAGMENT_TOKENS * STRIDE + i % ROW_FRAGMENTS * FRAGMENT_ROWS / 4;
        coopMatStore(sums[round * EPILOGUE_FRAGMENTS * ROW_FRAGMENTS + i], smem, first + place,
                     STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
    }
    barrier();
    UNROLL for (uint own = 0; own < OWN_VEC4S; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, total = round * OWN_VEC4S + own;
        if (is_past_the_round(i)) continue;
        UNROLL for (uint warp = 0; warp < WARPS_K; warp++) {
            precise vec4 sum =
                uintBitsToFloat(smem[(warp * COLUMNS + i / ROW_VEC4S) * STRIDE + i % ROW_VEC4S]);
            if (WARP_PARTITIONS > 1 || warp > 0) sum += totals[total];
            totals[total] = sum;
        }
    }
}

void store_totals(uint round) {
    if (WARP_PARTITIONS == 1) reduce_warps(round);
    // All reads come first, free of branches, so that they wait together.
    precise vec4 results[OWN_VEC4S];
    UNROLL for (uint own = 0; own < OWN_VEC4S; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex;
        if (is_past_the_round(i)) continue;
        // In this order no step overflows unless the result does.
        results[own] = totals[round * OWN_VEC4S + own] * inverse_row_prescales[i % ROW_VEC4S] *
                       inverse_prescale(token_prescales[token_in(round, i / ROW_VEC4S)]);
    }
    UNROLL for (uint own = 0; own < OWN_VEC4S; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, token = token_in(round, i / ROW_VEC4S);
        uint vec4_index =
            THREADS % ROW_VEC4S == 0 ? gl_LocalInvocationIndex % ROW_VEC4S : i % ROW_VEC4S;
        if (!is_past_the_round(i) && token < tile_token_count)
            store_lines(token, 4 * vec4_index, results[own]);
    }
}
