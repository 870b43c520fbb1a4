// The kernel for matrix units. Codes decode in registers straight into the fragments, in the element
// order that probe.comp found, so the main loop has no shared memory and no barrier.
//
// A product's sum does not care about the order of k, as long as both operands agree on it. So the
// lanes that hold different columns of a fragment simply take different runs, and each feeds its run
// of 16 columns to the matrix unit LANE_COLUMNS at a time. That is a pass. K_TEAMS subgroups take
// turns at passes.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "weights.glsl"
#include "halves.glsl"
#include "output.glsl"
#include "share.glsl"

#define Weights coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA>
#define Tokens coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_TOKENS, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_TOKENS, gl_MatrixUseAccumulator>

const uint PASS_RUNS = FRAGMENT_DEPTH / LANE_COLUMNS;
const uint ROW_CLASSES = FRAGMENT_ROWS / A_LINES, TOKEN_CLASSES = FRAGMENT_TOKENS / B_LINES;
const uint ROW_FRAGMENTS = 2 * LANE_PAIRS / A_LINES, TOKEN_FRAGMENTS = LANE_TOKENS / B_LINES;
const uint TEAM_ROWS = ROW_FRAGMENTS * FRAGMENT_ROWS, TEAM_TOKENS = TOKEN_FRAGMENTS * FRAGMENT_TOKENS;

// A run is decoded in parts of 8 columns, or 16 where a fragment takes as many, to spare registers.
// A piece is one part of one token fragment.
const uint PART_EIGHTS = LANE_COLUMNS > 8 ? 2 : 1, PARTS = 2 / PART_EIGHTS;
const uint PART_PRODUCTS = 8 * PART_EIGHTS / LANE_COLUMNS;
const uint PASS_PIECES = PARTS * TOKEN_FRAGMENTS, PIECE_EIGHTS = B_LINES * PART_EIGHTS;

// Unless prepare.comp has run, wide activations are narrowed here, on a guess at their gain.
const bool NARROWS = X_PREPARED == 0 && X_TYPE != TYPE_F16;

shared vec4 staged_sums[FRAGMENT_SUMS_WORDS / 4];
shared vec4 inverse_row_gains[TILE_ROWS / 4];
shared float token_gains[TILE_TOKENS];

// Without X_AHEAD, a haul's loads all go out at its start and other subgroups hide the wait. With it,
// weights run a haul ahead and activations that many pieces, in a ring.
const uint HAUL_PIECES = W_STEPS * PASS_PIECES, RING = X_AHEAD == 0 ? HAUL_PIECES : X_AHEAD;

uint row_team, token_team, k_team, first_pair, first_token, w_run, x_run, last_haul;
Pair pairs[LANE_PAIRS];
uint gains[LANE_PAIRS];
Slot slots[W_STEPS * LANE_PAIRS];
Address x_block, x_rows[LANE_TOKENS];
float x_gains[LANE_TOKENS];
uint x_bits[LANE_TOKENS]; // every bit that a narrowed activation has had
Eight pieces[RING * PIECE_EIGHTS];
Sums sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS];

// Passes of other lengths than a step come one to a haul.
const bool PASS_IS_STEP = PASS_RUNS == STEP_RUNS;

// An element's line in its lane, times LANE_COLUMNS, plus its column.
uint element_place(uvec4 order, uint element) { return order[element / 4 % 4] >> element % 4 * 8 & 0xff; }

void load_slots(uint haul, uint pass) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        uint i = pass * LANE_PAIRS + p;
        if (PASS_IS_STEP) slots[i] = load_slot(pairs[p], haul * W_STEPS, pass, w_run);
        else slots[i] = load_slot(pairs[p], haul * PASS_RUNS + w_run);
        slots[i].outer = slots[p].outer;
    }
}

uint next_haul(uint haul) { return min(haul + K_TEAMS, last_haul); }

// Pieces past the haul's own are those of this team's next.
void load_piece(uint haul, uint piece) {
    uint place = piece % RING * PIECE_EIGHTS, pass = piece % HAUL_PIECES / PASS_PIECES;
    uint part = piece % PASS_PIECES / TOKEN_FRAGMENTS, fragment = piece % TOKEN_FRAGMENTS;
    if (piece >= HAUL_PIECES) haul = next_haul(haul);
    uint run = haul * W_STEPS * PASS_RUNS + x_run;
    uint first_quad = PASS_IS_STEP ? haul * W_STEPS * PREPARED_STEP_QUADS + x_run
                                   : run / STEP_RUNS * PREPARED_STEP_QUADS + run % STEP_RUNS;
    Words4 prepared = Words4(advance(x_block, 16 * (first_quad + first_token * STEP_RUNS)));
    UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++) {
        uint token = fragment * B_LINES + i / PART_EIGHTS, eight = part * PART_EIGHTS + i % PART_EIGHTS;
        uint further = pass * PREPARED_STEP_QUADS + (eight * TILE_TOKENS + token * TOKEN_CLASSES) * STEP_RUNS;
        if (X_PREPARED != 0) pieces[place + i].low = prepared.at[further];
        else pieces[place + i] = load_x(x_rows[token], 2 * run, 2 * STEP_RUNS * pass + eight, WHOLE_STEPS != 0 && PASS_RUNS <= STEP_RUNS);
    }
}

uvec4 narrow_eight(Eight eight, uint token) {
    if (!NARROWS) return eight.low;
    uvec4 halves;
    UNROLL for (uint four = 0; four < 2; four++) {
        f16vec4 narrowed = f16vec4(four_of(X_TYPE, eight, four) * x_gains[token]);
        halves[2 * four] = packFloat2x16(narrowed.xy);
        halves[2 * four + 1] = packFloat2x16(narrowed.zw);
        x_bits[token] |= halves[2 * four] | halves[2 * four + 1];
    }
    return halves;
}

// Two columns of each row at a time: [row][two of the part].
const uint PART_TWOS = 4 * PART_EIGHTS;
f16vec2 decoded[2 * LANE_PAIRS * PART_TWOS];

Weights weight_fragment(uint fragment, uint product) {
    Weights weights;
    UNROLL for (uint e = 0; e < A_LINES * LANE_COLUMNS; e++) {
        uint place = element_place(uvec4(A_ORDER_0, A_ORDER_1, A_ORDER_2, A_ORDER_3), e);
        uint row = fragment * A_LINES + place / LANE_COLUMNS;
        uint column = product * LANE_COLUMNS + place % LANE_COLUMNS;
        weights[e] = decoded[row * PART_TWOS + column / 2][column % 2];
    }
    return weights;
}

void multiply_pass(uint haul, uint ahead) {
    HalfScales scales[LANE_PAIRS];
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++)
        scales[p] = half_scales(slots[ahead * LANE_PAIRS + p], pairs[p].index, gains[p]);
    UNROLL for (uint part = 0; part < PARTS; part++) {
        UNROLL for (uint i = 0; i < LANE_PAIRS * PART_TWOS / 2; i++) {
            uint p = i / (PART_TWOS / 2), four = i % (PART_TWOS / 2);
            f16mat2x4 both = half_weights(slots[ahead * LANE_PAIRS + p], scales[p], gains[p], 2 * part + four);
            UNROLL for (uint row = 0; row < 2; row++) {
                decoded[(2 * p + row) * PART_TWOS + 2 * four] = both[row].xy;
                decoded[(2 * p + row) * PART_TWOS + 2 * four + 1] = both[row].zw;
            }
        }
        Weights weights[PART_PRODUCTS * ROW_FRAGMENTS];
        UNROLL for (uint i = 0; i < PART_PRODUCTS * ROW_FRAGMENTS; i++)
            weights[i] = weight_fragment(i % ROW_FRAGMENTS, i / ROW_FRAGMENTS);
        if (X_AHEAD != 0 && part == PARTS - 1) load_slots(next_haul(haul), ahead);

        UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
            uint piece = (ahead * PARTS + part) * TOKEN_FRAGMENTS + t;
            uvec4 halves[PIECE_EIGHTS];
            UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++)
                halves[i] = narrow_eight(pieces[piece % RING * PIECE_EIGHTS + i], t * B_LINES + i / PART_EIGHTS);
            if (X_AHEAD != 0) load_piece(haul, piece + X_AHEAD);

            UNROLL for (uint product = 0; product < PART_PRODUCTS; product++) {
                Tokens tokens;
                UNROLL for (uint e = 0; e < B_LINES * LANE_COLUMNS; e++) {
                    uint place = element_place(uvec4(B_ORDER_0, B_ORDER_1, B_ORDER_2, B_ORDER_3), e);
                    uint column = product * LANE_COLUMNS + place % LANE_COLUMNS;
                    uvec4 eight = halves[place / LANE_COLUMNS * PART_EIGHTS + column / 8];
                    tokens[e] = unpackFloat2x16(eight[column / 2 % 4])[column % 2];
                }
                UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
                    uint i = t * ROW_FRAGMENTS + r;
                    sums[i] = coopMatMulAdd(weights[product * ROW_FRAGMENTS + r], tokens, sums[i]);
                }
            }
        }
    }
}

void load_haul(uint haul) {
    EACH_STEP(load_slots, haul)
    UNROLL for (uint piece = 0; piece < RING; piece++) load_piece(haul, piece);
}

void multiply_hauls() {
    uint count = divide_up(arguments.k, W_STEPS * PASS_RUNS * RUN_COLUMNS);
    uvec2 hauls = k_range(count);
    uint haul = hauls.x + k_team;
    last_haul = count - 1;
    load_haul(min(haul, last_haul));
    UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = Sums(0);
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_bits[t] = 0;
    fill_code_table(false);
    // With one exit at the top, the compiler cannot sink the loads that run ahead below it.
    [[dont_unroll]] for (; haul < hauls.y; haul += K_TEAMS) {
        if (X_AHEAD == 0 && haul != hauls.x + k_team) load_haul(haul);
        EACH_STEP(multiply_pass, haul)
    }
}

#include "guessed_gain.glsl"

// The tile's row that lies at a line of the staged sums.
uint row_at(uint line) {
    if (ROW_CLASSES == BAND_PAIRS && A_LINES == 2) return line;
    uint fragment = line / FRAGMENT_ROWS % ROW_FRAGMENTS, in_fragment = line % FRAGMENT_ROWS;
    uint in_lane = fragment * A_LINES + in_fragment / ROW_CLASSES;
    uint pair = line / TEAM_ROWS * (TEAM_ROWS / 2) + in_fragment % ROW_CLASSES + in_lane / 2 * ROW_CLASSES;
    return row_of(pair, in_lane % 2);
}

// Adds up the k teams' staged sums of one token fragment, in a fixed order, and stores them.
void store_staged(uint fragment) {
    const uint STRIDE = FRAGMENT_SUMS_STRIDE / 4, FOURS = TILE_ROWS / 4;
    const uint TOKENS = TOKEN_TEAMS * FRAGMENT_TOKENS;
    UNROLL for (uint first = 0; first < TOKENS * FOURS; first += THREADS) {
        uint i = first + gl_LocalInvocationIndex, column = i / FOURS, four = i % FOURS;
        if (TOKENS * FOURS % THREADS != 0 && column >= TOKENS) continue;
        uint token = column / FRAGMENT_TOKENS * TEAM_TOKENS + fragment * FRAGMENT_TOKENS + column % FRAGMENT_TOKENS;
        if (token >= tile_token_count) continue;
        vec4 sum = staged_sums[column * STRIDE + four];
        UNROLL for (uint team = 1; team < K_TEAMS; team++) sum += staged_sums[(team * TOKENS + column) * STRIDE + four];
        // In this order no step overflows unless the result does.
        precise vec4 values = sum * inverse_row_gains[four] * arguments.factor * inverse_gain(token_gains[token]);
        if (ROW_CLASSES % 4 == 0) {
            store_outputs(output_token(token), matrix_index, first_row + row_at(4 * four), values);
            continue;
        }
        [[dont_unroll]] for (uint j = 0; j < 4; j++) {
            store_output(output_token(token), matrix_index, first_row + row_at(4 * four + j), values.x);
            values = values.yzwx;
        }
    }
}

void store_fragment(uint t) {
    if (t > 0) barrier();
    uint column = (k_team * TOKEN_TEAMS + token_team) * FRAGMENT_TOKENS;
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
        uint place = column * FRAGMENT_SUMS_STRIDE + row_team * TEAM_ROWS + r * FRAGMENT_ROWS;
        coopMatStore(sums[t * ROW_FRAGMENTS + r], staged_sums, place / 4, FRAGMENT_SUMS_STRIDE / 4,
                     gl_CooperativeMatrixLayoutColumnMajor);
    }
    barrier();
    store_staged(t);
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

    Address matrix = find_matrix(matrix_index);
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        pairs[p] = find_pair(matrix, first_row / 2 + first_pair, p * ROW_CLASSES);
        gains[p] = load_gains(matrix, first_row + row_of(first_pair + p * ROW_CLASSES, 0), GAINS_KIND);
    }
    // Wanted only after the main loop, but asked for now, so that nothing waits for them.
    const uint OWN_ROWS = (TILE_ROWS + THREADS - 1) / THREADS;
    uint row_gains[OWN_ROWS];
    float token_gain = 1;
    UNROLL for (uint i = 0; i < OWN_ROWS; i++)
        row_gains[i] = load_gains(matrix, first_row + row_at((gl_LocalInvocationIndex + i * THREADS) % TILE_ROWS), BF16_GAINS);

    if (X_PREPARED != 0) {
        x_block = find_row(arguments.x, TYPE_F32, Token(workgroup().x, batch_index()), arguments.x_stride,
                           arguments.x_batch_stride);
        uint first_gain = prepared_steps(arguments.k) * PREPARED_STEP_QUADS * 4;
        token_gain = load_float(TYPE_F32, x_block, first_gain + gl_LocalInvocationIndex % TILE_TOKENS);
    } else {
        UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_rows[t] = find_x(tile_token(first_token + t * TOKEN_CLASSES));
    }

    if (NARROWS) {
        guess_gains();
        [[dont_unroll]] for (uint attempt = 0;; attempt++) {
            multiply_hauls();
            if (attempt > 0 || guess_held()) break;
        }
    } else {
        multiply_hauls();
        if (gl_LocalInvocationIndex < TILE_TOKENS) token_gains[gl_LocalInvocationIndex] = token_gain;
    }

    UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
        uint line = gl_LocalInvocationIndex + i * THREADS;
        vec2 both = widen(TYPE_BF16, row_gains[i]);
        float gain = row_at(line) % BAND_ROWS < BAND_PAIRS ? both.x : both.y;
        if (line < TILE_ROWS) inverse_row_gains[line / 4][line % 4] = inverse_gain(gain);
    }
    // Written out: NVIDIA's compiler leaves a loop around barriers rolled, and the sums then live in
    // memory, which makes the whole kernel ten times slower.
#define STORE(t) if (t < TOKEN_FRAGMENTS) store_fragment(t % TOKEN_FRAGMENTS);
    STORE(0) STORE(1) STORE(2) STORE(3) STORE(4) STORE(5) STORE(6) STORE(7)
    STORE(8) STORE(9) STORE(10) STORE(11) STORE(12) STORE(13) STORE(14) STORE(15)
}
