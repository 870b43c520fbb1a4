// The kernel for matrix units. Codes decode in registers straight into the fragments, in the element
// order that probe.comp found, so the main loop has no shared memory and no barrier.
//
// A product's sum does not care about the order of k, as long as both operands agree on it. So the
// lanes that hold different columns of a fragment simply take different runs, and each feeds its run
// of 16 columns to the matrix unit LANE_COLUMNS at a time. That is a pass. K_TEAMS subgroups take
// turns at passes.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require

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
shared uint token_peaks[TILE_TOKENS];
shared uint guess_failed;

uint row_team, token_team, k_team, first_pair, first_token, w_run, x_run;
Pair pairs[LANE_PAIRS];
vec2 gains[LANE_PAIRS];
Slot slots[W_AHEAD * LANE_PAIRS];
Address x_block, x_rows[LANE_TOKENS];
float x_gains[LANE_TOKENS];
f16vec2 x_peaks[LANE_TOKENS];
Eight pieces[X_AHEAD * PIECE_EIGHTS];
Sums sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS];

// An element's line in its lane, times LANE_COLUMNS, plus its column.
uint element_place(uvec4 order, uint element) { return order[element / 4 % 4] >> element % 4 * 8 & 0xff; }

void load_slots(uint ahead, uint pass) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++)
        slots[ahead * LANE_PAIRS + p] = load_slot(pairs[p], pass * PASS_RUNS + w_run);
}

// `piece` counts from the start of `pass`, through this team's later passes.
void load_piece(uint piece, uint pass) {
    uint place = piece % X_AHEAD * PIECE_EIGHTS;
    uint run = (pass + piece / PASS_PIECES * K_TEAMS) * PASS_RUNS + x_run;
    uint part = piece % PASS_PIECES / TOKEN_FRAGMENTS, fragment = piece % TOKEN_FRAGMENTS;
    uint step = min(run / STEP_RUNS, prepared_steps(arguments.k) - 1);
    uint first_quad = step * PREPARED_STEP_QUADS + first_token * STEP_RUNS + run % STEP_RUNS;
    Words4 prepared = Words4(advance(x_block, 16 * first_quad));
    UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++) {
        uint token = fragment * B_LINES + i / PART_EIGHTS, eight = part * PART_EIGHTS + i % PART_EIGHTS;
        if (X_PREPARED != 0)
            pieces[place + i].low = prepared.at[(eight * TILE_TOKENS + token * TOKEN_CLASSES) * STEP_RUNS];
        else
            pieces[place + i] = load_x(x_rows[token], 2 * run + eight);
    }
}

uvec4 narrow_eight(Eight eight, uint token) {
    if (!NARROWS) return eight.low;
    uvec4 halves;
    UNROLL for (uint two = 0; two < 4; two++) {
        vec4 four = four_of(X_TYPE, eight, two / 2);
        f16vec2 both = f16vec2((two % 2 == 0 ? four.xy : four.zw) * x_gains[token]);
        x_peaks[token] = max(x_peaks[token], abs(both));
        halves[two] = packFloat2x16(both);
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

void multiply_pass(uint ahead, uint first_pass) {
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
        if (part == PARTS - 1) load_slots(ahead, first_pass + (ahead + W_AHEAD) * K_TEAMS);

        UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
            uint piece = (ahead * PARTS + part) * TOKEN_FRAGMENTS + t;
            uvec4 halves[PIECE_EIGHTS];
            UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++)
                halves[i] = narrow_eight(pieces[piece % X_AHEAD * PIECE_EIGHTS + i], t * B_LINES + i / PART_EIGHTS);
            load_piece(piece + X_AHEAD, first_pass);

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

void multiply_passes() {
    uvec2 passes = k_range(divide_up(arguments.k, PASS_RUNS * RUN_COLUMNS));
    uint first = passes.x + k_team;
    UNROLL for (uint ahead = 0; ahead < W_AHEAD; ahead++) load_slots(ahead, first + ahead * K_TEAMS);
    UNROLL for (uint piece = 0; piece < X_AHEAD; piece++) load_piece(piece, first);
    UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = Sums(0);
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_peaks[t] = f16vec2(0);
    fill_code_table(false);
    [[dont_unroll]] for (uint pass = first; pass < passes.y; pass += W_AHEAD * K_TEAMS) {
        UNROLL for (uint ahead = 0; ahead < W_AHEAD; ahead++) {
            if (ahead == 0 || pass + ahead * K_TEAMS < passes.y) multiply_pass(ahead, pass);
        }
    }
}

#include "guessed_gain.glsl"

// The tile's row that lies at a line of the staged sums.
uint row_at(uint line) {
    uint fragment = line / FRAGMENT_ROWS % ROW_FRAGMENTS, in_fragment = line % FRAGMENT_ROWS;
    uint in_lane = fragment * A_LINES + in_fragment / ROW_CLASSES;
    uint pair = line / TEAM_ROWS * (TEAM_ROWS / 2) + in_fragment % ROW_CLASSES + in_lane / 2 * ROW_CLASSES;
    return row_of(pair, in_lane % 2);
}

// Adds up the k teams' staged sums of one token fragment, in a fixed order, and stores them.
void store_staged(uint fragment) {
    const uint STRIDE = FRAGMENT_SUMS_STRIDE / 4, FOURS = TILE_ROWS / 4;
    const uint TOKENS = TOKEN_TEAMS * FRAGMENT_TOKENS;
    for (uint i = gl_LocalInvocationIndex; i < TOKENS * FOURS; i += THREADS) {
        uint column = i / FOURS, four = i % FOURS;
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
        uint pair = first_row / 2 + first_pair + p * ROW_CLASSES;
        pairs[p] = find_pair(matrix, pair);
        gains[p] = vec2(load_gain(matrix, row_of(pair, 0)), load_gain(matrix, row_of(pair, 1)));
    }
    // Wanted only after the main loop, but asked for now, so that nothing waits for them.
    const uint OWN_ROWS = (TILE_ROWS + THREADS - 1) / THREADS;
    float row_gains[OWN_ROWS], token_gain = 1;
    UNROLL for (uint i = 0; i < OWN_ROWS; i++)
        row_gains[i] = load_gain(matrix, first_row + row_at((gl_LocalInvocationIndex + i * THREADS) % TILE_ROWS));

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
            multiply_passes();
            if (attempt > 0 || guess_held()) break;
        }
    } else {
        multiply_passes();
        if (gl_LocalInvocationIndex < TILE_TOKENS) token_gains[gl_LocalInvocationIndex] = token_gain;
    }

    UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
        uint line = gl_LocalInvocationIndex + i * THREADS;
        if (line < TILE_ROWS) inverse_row_gains[line / 4][line % 4] = inverse_gain(row_gains[i]);
    }
    // Written out: NVIDIA's compiler leaves a loop around barriers rolled, and the sums then live in
    // memory, which makes the whole kernel ten times slower.
#define STORE(t) if (t < TOKEN_FRAGMENTS) store_fragment(t % TOKEN_FRAGMENTS);
    STORE(0) STORE(1) STORE(2) STORE(3) STORE(4) STORE(5) STORE(6) STORE(7)
    STORE(8) STORE(9) STORE(10) STORE(11) STORE(12) STORE(13) STORE(14) STORE(15)
}
