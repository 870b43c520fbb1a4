// The fragment kernel's way out: its sums go through shared memory, where the k teams' parts are
// added and the order of a fragment's elements no longer matters. An exchange takes
// EXCHANGED_FRAGMENTS of each team's token fragments.

const uint EXCHANGES = TOKEN_FRAGMENTS / EXCHANGED_FRAGMENTS;
const uint TEAM_COLUMNS = EXCHANGED_FRAGMENTS * FRAGMENT_TOKENS;
const uint COLUMNS = TOKEN_TEAMS * TEAM_COLUMNS;
const uint FOURS = TILE_ROWS / 4, OWN_FOURS = (COLUMNS * FOURS + THREADS - 1) / THREADS;

vec4 totals[EXCHANGES * OWN_FOURS]; // this thread's share of the tile

// Written out: NVIDIA's compiler leaves a loop around barriers rolled, and the sums then live in
// memory, which makes the whole kernel ten times slower.
#define IF_ANY(function, i) if (i < EXCHANGES) function(i % EXCHANGES);
#define EACH_EXCHANGE(f)                                                                           \
    IF_ANY(f, 0) IF_ANY(f, 1) IF_ANY(f, 2) IF_ANY(f, 3) IF_ANY(f, 4) IF_ANY(f, 5) IF_ANY(f, 6)     \
    IF_ANY(f, 7)

// The tile's token that lies at a column of an exchange.
uint token_in(uint part, uint column) {
    uint first = part * TEAM_COLUMNS;
    return TOKEN_TEAMS == 1 ? first + column
                            : column / TEAM_COLUMNS * TEAM_TOKENS + first + column % TEAM_COLUMNS;
}

bool is_past_the_exchange(uint i) { return COLUMNS * FOURS % THREADS != 0 && i >= COLUMNS * FOURS; }

// Adds the k teams' sums to the totals, in a fixed order.
void add_teams(uint part) {
    const uint STRIDE = FRAGMENT_SUMS_STRIDE / 4;
    if (part > 0 || ROUNDS > 1) barrier();
    uint first = (k_team * COLUMNS + token_team * TEAM_COLUMNS) * STRIDE + row_team * TEAM_ROWS / 4;
    UNROLL for (uint i = 0; i < EXCHANGED_FRAGMENTS * ROW_FRAGMENTS; i++) {
        uint place =
            i / ROW_FRAGMENTS * FRAGMENT_TOKENS * STRIDE + i % ROW_FRAGMENTS * FRAGMENT_ROWS / 4;
        coopMatStore(sums[part * EXCHANGED_FRAGMENTS * ROW_FRAGMENTS + i], exchange, first + place,
                     STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
    }
    barrier();
    UNROLL for (uint own = 0; own < OWN_FOURS; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, total = part * OWN_FOURS + own;
        if (is_past_the_exchange(i)) continue;
        UNROLL for (uint team = 0; team < K_TEAMS; team++) {
            precise vec4 sum =
                uintBitsToFloat(exchange[(team * COLUMNS + i / FOURS) * STRIDE + i % FOURS]);
            if (ROUNDS > 1 || team > 0) sum += totals[total];
            totals[total] = sum;
        }
    }
}

void store_totals(uint part) {
    if (ROUNDS == 1) add_teams(part);
    // All reads come first, free of branches, so that they wait together.
    precise vec4 results[OWN_FOURS];
    UNROLL for (uint own = 0; own < OWN_FOURS; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex;
        if (is_past_the_exchange(i)) continue;
        // In this order no step overflows unless the result does.
        results[own] = totals[part * OWN_FOURS + own] * inverse_row_gains[i % FOURS] *
                       inverse_gain(token_gains[token_in(part, i / FOURS)]);
    }
    UNROLL for (uint own = 0; own < OWN_FOURS; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, token = token_in(part, i / FOURS);
        uint four = THREADS % FOURS == 0 ? gl_LocalInvocationIndex % FOURS : i % FOURS;
        if (!is_past_the_exchange(i) && token < tile_token_count)
            store_lines(token, 4 * four, results[own]);
    }
}
