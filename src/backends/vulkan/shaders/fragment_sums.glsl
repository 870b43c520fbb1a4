// The fragment kernel's way out: its sums go through shared memory, where the k teams' parts are
// added and the order of a fragment's elements no longer matters.

// The tile's row that lies at a line of the staged sums.
uint row_at(uint line) {
    if (ROW_CLASSES == BAND_PAIRS && A_LINES == 2) return line;
    uint fragment = line / FRAGMENT_ROWS % ROW_FRAGMENTS, in_fragment = line % FRAGMENT_ROWS;
    uint in_lane = fragment * A_LINES + in_fragment / ROW_CLASSES;
    uint pair =
        line / TEAM_ROWS * (TEAM_ROWS / 2) + in_fragment % ROW_CLASSES + in_lane / 2 * ROW_CLASSES;
    return row_of(pair, in_lane % 2);
}

// The tile's token that lies at a column of them.
uint token_in(uint fragment, uint column) {
    uint first = fragment * FRAGMENT_TOKENS;
    return TOKEN_TEAMS == 1
               ? first + column
               : column / FRAGMENT_TOKENS * TEAM_TOKENS + first + column % FRAGMENT_TOKENS;
}

// Adds up the k teams' staged sums of one token fragment, in a fixed order, and stores them.
void store_staged(uint fragment) {
    const uint STRIDE = FRAGMENT_SUMS_STRIDE / 4, FOURS = TILE_ROWS / 4;
    const uint TOKENS = TOKEN_TEAMS * FRAGMENT_TOKENS;
    const uint OWN = (TOKENS * FOURS + THREADS - 1) / THREADS;
    // All reads come first, free of branches, so that they wait together.
    vec4 results[OWN];
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, column = i / FOURS, four = i % FOURS;
        if (TOKENS * FOURS % THREADS != 0 && column >= TOKENS) continue;
        vec4 sum = uintBitsToFloat(exchange[column * STRIDE + four]);
        UNROLL for (uint team = 1; team < K_TEAMS; team++)
            sum += uintBitsToFloat(exchange[(team * TOKENS + column) * STRIDE + four]);
        // In this order no step overflows unless the result does.
        precise vec4 values =
            sum * inverse_row_gains[four] * inverse_gain(token_gains[token_in(fragment, column)]);
        results[own] = values;
    }
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, token = token_in(fragment, i / FOURS);
        uint four = THREADS % FOURS == 0 ? gl_LocalInvocationIndex % FOURS : i % FOURS;
        if ((TOKENS * FOURS % THREADS != 0 && i >= TOKENS * FOURS) || token >= tile_token_count)
            continue;
        vec4 values = results[own];
        Token place = output_token(token);
        if (ROW_CLASSES % 4 == 0) {
            store_outputs(place, matrix_index, first_row + row_at(4 * four), values);
            continue;
        }
        [[dont_unroll]] for (uint j = 0; j < 4; j++) {
            store_output(place, matrix_index, first_row + row_at(4 * four + j), values.x);
            values = values.yzwx;
        }
    }
}

void store_fragment(uint t) {
    if (t > 0) barrier();
    uint column = (k_team * TOKEN_TEAMS + token_team) * FRAGMENT_TOKENS;
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
        uint place = column * FRAGMENT_SUMS_STRIDE + row_team * TEAM_ROWS + r * FRAGMENT_ROWS;
        coopMatStore(sums[t * ROW_FRAGMENTS + r], exchange, place / 4, FRAGMENT_SUMS_STRIDE / 4,
                     gl_CooperativeMatrixLayoutColumnMajor);
    }
    barrier();
    store_staged(t);
}
