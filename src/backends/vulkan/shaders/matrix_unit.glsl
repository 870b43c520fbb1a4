// Multiplying on matrix units. Codes decode in registers straight into the fragments, in the
// element order that probe.comp found, so weights never pass through shared memory.
//
// A product's sum does not care about the order of k, as long as both operands agree on it. So the
// lanes that hold different columns of a fragment simply take different runs, and each feeds its
// run of 16 columns to the matrix unit LANE_COLUMNS at a time. That is a pass. A team is a subgroup,
// and loads a haul of W_STEPS passes at once.

#define Weights coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA>
#define Tokens coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_TOKENS, gl_MatrixUseB>
#define Sums                                                                                       \
    coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_TOKENS, gl_MatrixUseAccumulator>

const uint PASS_RUNS = FRAGMENT_DEPTH / LANE_COLUMNS;
const uint ROW_CLASSES = FRAGMENT_ROWS / A_LINES, TOKEN_CLASSES = FRAGMENT_TOKENS / B_LINES;
const uint ROW_FRAGMENTS = 2 * LANE_PAIRS / A_LINES, TOKEN_FRAGMENTS = LANE_TOKENS / B_LINES;
const uint TEAM_ROWS = ROW_FRAGMENTS * FRAGMENT_ROWS,
           TEAM_TOKENS = TOKEN_FRAGMENTS * FRAGMENT_TOKENS;

// A run is decoded in parts of 8 columns, or 16 where a fragment takes as many, to spare registers.
// A piece is one part of one token fragment.
const uint PART_EIGHTS = LANE_COLUMNS > 8 ? 2 : 1, PARTS = 2 / PART_EIGHTS;
const uint PART_PRODUCTS = 8 * PART_EIGHTS / LANE_COLUMNS;
const uint PASS_PIECES = PARTS * TOKEN_FRAGMENTS, PIECE_EIGHTS = B_LINES * PART_EIGHTS;

// Passes of other lengths than a step come one to a haul.
const bool PASS_IS_STEP = PASS_RUNS == STEP_RUNS;

uint row_team, token_team, k_team, first_pair, first_token, w_run, x_run;
Pair pairs[LANE_PAIRS];
uint gains[LANE_PAIRS];
Slot slots[W_STEPS * LANE_PAIRS];
#if STAGED
Slot current_slots[W_STEPS * LANE_PAIRS]; // while `slots` are being loaded for the next haul
#else
#define current_slots slots
#endif
Sums sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS];

// A part of each row, two columns at a time.
const uint PART_TWOS = 4 * PART_EIGHTS;
f16vec2 decoded[2 * LANE_PAIRS * PART_TWOS];
HalfScales scales[LANE_PAIRS];

void find_own_place() {
    uint lane = gl_SubgroupInvocationID;
    row_team = gl_SubgroupID % ROW_TEAMS;
    token_team = gl_SubgroupID / ROW_TEAMS % TOKEN_TEAMS;
    k_team = gl_SubgroupID / (ROW_TEAMS * TOKEN_TEAMS) % K_TEAMS;
    first_pair = row_team * (TEAM_ROWS / 2) + lane / A_LINE_PERIOD % ROW_CLASSES;
    first_token = token_team * TEAM_TOKENS + lane / B_LINE_PERIOD % TOKEN_CLASSES;
    w_run = lane / A_COLUMN_PERIOD % PASS_RUNS;
    x_run = lane / B_COLUMN_PERIOD % PASS_RUNS;
}

uint haul_count() { return divide_up(arguments.k, W_STEPS * PASS_RUNS * RUN_COLUMNS); }

void load_slots(uint haul, uint pass) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        uint i = pass * LANE_PAIRS + p;
        if (PASS_IS_STEP) slots[i] = load_slot(pairs[p], haul * W_STEPS, pass, w_run);
        else slots[i] = load_slot(pairs[p], haul * PASS_RUNS + w_run);
        slots[i].outer = slots[p].outer;
    }
}

void decode_part(uint pass, uint part) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        Slot slot = current_slots[pass * LANE_PAIRS + p];
        if (part == 0) scales[p] = half_scales(slot, pairs[p].index, gains[p]);
        UNROLL for (uint four = 0; four < PART_TWOS / 2; four++) {
            f16mat2x4 both = half_weights(slot, scales[p], gains[p], 2 * part + four);
            UNROLL for (uint row = 0; row < 2; row++) {
                decoded[(2 * p + row) * PART_TWOS + 2 * four] = both[row].xy;
                decoded[(2 * p + row) * PART_TWOS + 2 * four + 1] = both[row].zw;
            }
        }
    }
}

// An element's line in its lane, times LANE_COLUMNS, plus its column.
uint element_place(uvec4 order, uint element) {
    return order[element / 4 % 4] >> element % 4 * 8 & 0xff;
}

uvec4 piece_halves[PIECE_EIGHTS]; // [line][eight of the part]

void multiply_columns(uint token_fragment, uint first_column) {
    Tokens tokens;
    UNROLL for (uint e = 0; e < B_LINES * LANE_COLUMNS; e++) {
        uint place = element_place(uvec4(B_ORDER_0, B_ORDER_1, B_ORDER_2, B_ORDER_3), e);
        uint column = first_column + place % LANE_COLUMNS;
        uvec4 eight = piece_halves[place / LANE_COLUMNS * PART_EIGHTS + column / 8 % PART_EIGHTS];
        tokens[e] = unpackFloat2x16(eight[column / 2 % 4])[column % 2];
    }
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
        Weights weights;
        UNROLL for (uint e = 0; e < A_LINES * LANE_COLUMNS; e++) {
            uint place = element_place(uvec4(A_ORDER_0, A_ORDER_1, A_ORDER_2, A_ORDER_3), e);
            uint row = r * A_LINES + place / LANE_COLUMNS,
                 column = first_column + place % LANE_COLUMNS;
            weights[e] = decoded[row * PART_TWOS + column / 2][column % 2];
        }
        uint i = token_fragment * ROW_FRAGMENTS + r;
        sums[i] = coopMatMulAdd(weights, tokens, sums[i]);
    }
}

// The decoded part times piece_halves.
void multiply_piece(uint token_fragment) {
    if (PART_PRODUCTS <= 2) {
        UNROLL for (uint i = 0; i < PART_PRODUCTS; i++)
            multiply_columns(token_fragment, i * LANE_COLUMNS);
        return;
    }
    // Lavapipe's lanes hold one column, and each product in the code takes it 0.4 s to compile.
    [[dont_unroll]] for (uint i = 0; i < PART_PRODUCTS; i++)
        multiply_columns(token_fragment, i * LANE_COLUMNS);
}

// Where a token's half of a run lies among activations in the prepared order of interface.h. The
// second part is a constant.
uvec2 prepared_place(uint own, uint haul, uint pass, uint run, uint eight) {
    uint first_run = haul * W_STEPS * PASS_RUNS + run;
    uint first = PASS_IS_STEP ? haul * W_STEPS * PREPARED_STEP_QUADS + run
                              : first_run / STEP_RUNS * PREPARED_STEP_QUADS + first_run % STEP_RUNS;
    uint further = pass * PREPARED_STEP_QUADS + eight * TILE_TOKENS * STEP_RUNS;
    return uvec2(first + first_token * STEP_RUNS, further + own * TOKEN_CLASSES * STEP_RUNS);
}

// The tile's row that lies at a line of the sums, once they are stored in shared memory.
uint row_at(uint line) {
    if (ROW_CLASSES == BAND_PAIRS && A_LINES == 2) return line;
    uint fragment = line / FRAGMENT_ROWS % ROW_FRAGMENTS, in_fragment = line % FRAGMENT_ROWS;
    uint in_lane = fragment * A_LINES + in_fragment / ROW_CLASSES;
    uint pair =
        line / TEAM_ROWS * (TEAM_ROWS / 2) + in_fragment % ROW_CLASSES + in_lane / 2 * ROW_CLASSES;
    return row_of(pair, in_lane % 2);
}

// Four lines of the sums, from a multiple of four.
void store_lines(uint token, uint first_line, vec4 values) {
    Token place = output_token(token);
    if (ROW_CLASSES % 4 == 0) {
        store_outputs(place, matrix_index, first_row + row_at(first_line), values);
        return;
    }
    [[dont_unroll]] for (uint i = 0; i < 4; i++) {
        store_output(place, matrix_index, first_row + row_at(first_line + i), values.x);
        values = values.yzwx;
    }
}
