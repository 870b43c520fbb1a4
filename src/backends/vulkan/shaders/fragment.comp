// The kernel for matrix units. Codes decode in registers straight into the fragments, in the
// element order that probe.comp found, so weights never pass through shared memory.
//
// A product's sum does not care about the order of k, as long as both operands agree on it. So the
// lanes that hold different columns of a fragment simply take different runs, and each feeds its
// run of 16 columns to the matrix unit LANE_COLUMNS at a time. That is a pass. K_TEAMS subgroups
// take turns at hauls of W_STEPS passes.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "weights.glsl"
#include "halves.glsl"
#include "token_gain.glsl"
#include "output.glsl"
#include "share.glsl"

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

// Unless prepare.comp has run, wide activations are narrowed here, on a guess at their gain.
const bool NARROWS = X_PREPARED == 0 && X_TYPE != TYPE_F16;

// Passes of other lengths than a step come one to a haul.
const bool PASS_IS_STEP = PASS_RUNS == STEP_RUNS;

shared uvec4 exchange[FRAGMENT_EXCHANGE_WORDS / 4]; // staged activations, and at the end the sums
shared vec4 inverse_row_gains[TILE_ROWS / 4];
shared float token_gains[TILE_TOKENS];

uint row_team, token_team, k_team, first_pair, first_token, w_run, x_run;
uvec2 hauls; // the workgroup's, from x up to y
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

// Loads for a haul past the end read the last one again.
uint existing_haul(uint haul) {
    return min(haul, divide_up(arguments.k, W_STEPS * PASS_RUNS * RUN_COLUMNS) - 1);
}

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

// The tokens that this thread loads: those of its fragments, or its share of the staging.
#if STAGED
const uint TEAM_THREADS = THREADS / K_TEAMS, TOKEN_QUADS = PASS_RUNS * PART_EIGHTS;
const uint OWN_TOKENS = (TILE_TOKENS * TOKEN_QUADS + TEAM_THREADS - 1) / TEAM_THREADS;
uint own_quad(uint i) {
    return (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID) % TEAM_THREADS +
           i * TEAM_THREADS;
}
uint own_token(uint i) {
    return TILE_TOKENS * TOKEN_QUADS % TEAM_THREADS == 0
               ? own_quad(i) / TOKEN_QUADS
               : min(own_quad(i) / TOKEN_QUADS, TILE_TOKENS - 1);
}
#else
const uint OWN_TOKENS = LANE_TOKENS;
uint own_token(uint i) { return first_token + i * TOKEN_CLASSES; }
#endif

Address x_block, x_rows[OWN_TOKENS];

// Eight columns of an own token: in a haul's pass, the first or second half of one of its runs.
Eight load_activations(uint own, uint haul, uint pass, uint run, uint eight) {
    uint first_run = haul * W_STEPS * PASS_RUNS + run;
    if (X_PREPARED == 0)
        return load_x(x_rows[own],
                      PASS_IS_STEP ? haul * W_STEPS * STEP_COLUMNS + first_column(run)
                                   : first_column(first_run),
                      pass * STEP_COLUMNS + eight * EIGHT_GAP,
                      WHOLE_STEPS != 0 && PASS_RUNS <= STEP_RUNS);
    uint first = PASS_IS_STEP ? haul * W_STEPS * PREPARED_STEP_QUADS + run
                              : first_run / STEP_RUNS * PREPARED_STEP_QUADS + first_run % STEP_RUNS;
    uint further = pass * PREPARED_STEP_QUADS + eight * TILE_TOKENS * STEP_RUNS;
    first += first_token * STEP_RUNS;
    further += own * TOKEN_CLASSES * STEP_RUNS;
    return Eight(Words4(advance(x_block, 16 * first)).at[further], uvec4(0));
}

#include "guessed_gain.glsl"
#if STAGED
#include "fragment_staged.glsl"
#else
#include "fragment_unstaged.glsl"
#endif
#include "fragment_sums.glsl"

void multiply_all() {
    UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = Sums(0);
    multiply_hauls();
}

void multiply_tile() {
    uint lane = gl_SubgroupInvocationID;
    row_team = gl_SubgroupID % ROW_TEAMS;
    token_team = gl_SubgroupID / ROW_TEAMS % TOKEN_TEAMS;
    k_team = gl_SubgroupID / (ROW_TEAMS * TOKEN_TEAMS) % K_TEAMS;
    first_pair = row_team * (TEAM_ROWS / 2) + lane / A_LINE_PERIOD % ROW_CLASSES;
    first_token = token_team * TEAM_TOKENS + lane / B_LINE_PERIOD % TOKEN_CLASSES;
    w_run = lane / A_COLUMN_PERIOD % PASS_RUNS;
    x_run = lane / B_COLUMN_PERIOD % PASS_RUNS;

    hauls = k_range(divide_up(arguments.k, W_STEPS * PASS_RUNS * RUN_COLUMNS));

    Address matrix = find_matrix(matrix_index);
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        pairs[p] = find_pair(matrix, first_row / 2 + first_pair, p * ROW_CLASSES);
        gains[p] = load_gains(matrix, first_row + row_of(first_pair + p * ROW_CLASSES, 0),
                              scales_stay_f16() ? F16_ROOTS : BF16_GAINS);
    }
    // Wanted only after the main loop, but asked for now, so that nothing waits for them.
    const uint OWN_ROWS = (TILE_ROWS + THREADS - 1) / THREADS;
    uint row_gains[OWN_ROWS];
    float token_gain = 1;
    UNROLL for (uint i = 0; i < OWN_ROWS; i++)
        row_gains[i] = load_gains(
            matrix, first_row + row_at((gl_LocalInvocationIndex + i * THREADS) % TILE_ROWS),
            BF16_GAINS);

    if (X_PREPARED != 0) {
        x_block = find_row(arguments.x, TYPE_F32, prepared_block(), arguments.x_stride,
                           arguments.x_batch_stride);
        uint first_gain = prepared_steps(arguments.k) * PREPARED_STEP_QUADS * 4;
        token_gain =
            load_float(TYPE_F32, x_block, first_gain + gl_LocalInvocationIndex % TILE_TOKENS);
    } else {
        UNROLL for (uint t = 0; t < OWN_TOKENS; t++) x_rows[t] = find_x(tile_token(own_token(t)));
    }

    if (NARROWS) {
        guess_gains();
        [[dont_unroll]] for (uint attempt = 0;; attempt++) {
            multiply_all();
            if (attempt > 0 || guess_held()) break;
        }
    } else {
        multiply_all();
        if (gl_LocalInvocationIndex < TILE_TOKENS)
            token_gains[gl_LocalInvocationIndex] = token_gain;
    }

    UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
        uint line = gl_LocalInvocationIndex + i * THREADS;
        vec2 both = widen(TYPE_BF16, row_gains[i]);
        bool is_first = row_at(line) % BAND_ROWS < BAND_PAIRS;
        float gain = is_first ? both.x : both.y,
              inverse_unit = is_first ? 1 / row_unit(0) : 1 / row_unit(1);
        // A gain of 0 stands for a row of zeros.
        if (line < TILE_ROWS)
            inverse_row_gains[line / 4][line % 4] =
                gain == 0 ? 0 : inverse_gain(gain) * inverse_unit * arguments.factor;
    }
    // Written out: NVIDIA's compiler leaves a loop around barriers rolled, and the sums then live
    // in memory, which makes the whole kernel ten times slower.
#define STORE(t) if (t < TOKEN_FRAGMENTS) store_fragment(t % TOKEN_FRAGMENTS);
    STORE(0) STORE(1) STORE(2) STORE(3) STORE(4) STORE(5) STORE(6) STORE(7)
    STORE(8) STORE(9) STORE(10) STORE(11) STORE(12) STORE(13) STORE(14) STORE(15)
}
