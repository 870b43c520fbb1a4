// The kernel for f16 weights with a short k, such as attention's keys, where writing y is most of
// the work. A workgroup narrows all of its x into shared memory once. Its teams then take blocks of
// rows in turn with no barrier between them, so that some multiply while others store.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "common.glsl"
#include "weights.glsl"
#include "halves.glsl"
#include "token_gain.glsl"
#include "output.glsl"
#include "share.glsl"
#include "matrix_unit.glsl"

const uint LANES = THREADS / (ROW_TEAMS * TOKEN_TEAMS);
const uint TURNS = TILE_ROWS / TEAM_ROWS / ROW_TEAMS, STRIDE = SHALLOW_SUMS_STRIDE / 4;

shared uvec4 narrowed[K_STEPS * PREPARED_STEP_QUADS];
shared float inverse_token_gains[TILE_TOKENS];
shared uvec4 team_sums[SHALLOW_SUMS_WORDS / 4];

// A thread takes one run of each step of a token. Subgroups hold at least four lanes, so a token's
// runs meet in one.
const uint TOKENS_AT_ONCE = THREADS / STEP_RUNS, OWN_EIGHTS = 2 * K_STEPS;
const uint OWN_TOKENS = (TILE_TOKENS + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE;
Eight eights[OWN_TOKENS * OWN_EIGHTS];

uint own_token(uint own) {
    return (gl_SubgroupID * LANES + gl_SubgroupInvocationID) / STEP_RUNS + own * TOKENS_AT_ONCE;
}

void load_token(uint own) {
    Address row = find_x(tile_token(own_token(own)));
    uint first = first_column(gl_SubgroupInvocationID % STEP_RUNS);
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++)
        eights[own * OWN_EIGHTS + i] = load_x(row, first, i / 2 * STEP_COLUMNS + i % 2 * EIGHT_GAP,
                                              WHOLE_STEPS != 0 && PASS_RUNS <= STEP_RUNS);
}

void narrow_token(uint own) {
    uint token = own_token(own), run = gl_SubgroupInvocationID % STEP_RUNS, first = own * OWN_EIGHTS;
    float gain = 1;
    if (X_TYPE != TYPE_F16) {
        float peak = 0;
        UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) peak = max(peak, peak_of(eights[first + i]));
        peak = max(peak, subgroupShuffleXor(peak, 1));
        gain = token_gain_for(max(peak, subgroupShuffleXor(peak, 2)));
    }
    if (token >= TILE_TOKENS) return;
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++)
        narrowed[(i * TILE_TOKENS + token) * STEP_RUNS + run] = narrow_eight(eights[first + i], gain);
    if (run == 0) inverse_token_gains[token] = inverse_gain(gain);
}

void multiply_pass(uint haul, uint pass) {
    UNROLL for (uint part = 0; part < PARTS; part++) {
        decode_part(pass, part);
        UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
            UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++) {
                uvec2 place = prepared_place(t * B_LINES + i / PART_EIGHTS, haul, pass, x_run,
                                             part * PART_EIGHTS + i % PART_EIGHTS);
                piece_halves[i] = narrowed[place.x + place.y];
            }
            multiply_piece(t);
        }
    }
}

void team_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                   gl_SemanticsAcquireRelease);
}

void store_fragment(uint first_line, uint t) {
    const uint FOURS = TEAM_ROWS / 4;
    uint area = gl_SubgroupID * FRAGMENT_TOKENS * STRIDE;
    team_barrier();
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++)
        coopMatStore(sums[t * ROW_FRAGMENTS + r], team_sums, area + r * FRAGMENT_ROWS / 4, STRIDE,
                     gl_CooperativeMatrixLayoutColumnMajor);
    team_barrier();
    const uint OWN = FRAGMENT_TOKENS * FOURS / LANES;
    precise vec4 results[OWN];
    uint first = token_team * TEAM_TOKENS + t * FRAGMENT_TOKENS;
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * LANES + gl_SubgroupInvocationID % LANES;
        results[own] = uintBitsToFloat(team_sums[area + i / FOURS * STRIDE + i % FOURS]) *
                       matrix_factor(matrix_index) * inverse_token_gains[first + i / FOURS];
    }
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * LANES + gl_SubgroupInvocationID % LANES;
        if (first + i / FOURS < tile_token_count)
            store_lines(first + i / FOURS, first_line + i % FOURS * 4, results[own]);
    }
}

void start_turn(uint turn) {
    uint first = first_row / 2 + turn * (ROW_TEAMS * TEAM_ROWS / 2) + first_pair;
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++)
        pairs[p] = find_pair(find_matrix(matrix_index), first, p * ROW_CLASSES);
    EACH_STEP(load_slots, 0)
}

void multiply_tile() {
    find_own_place();
    UNROLL for (uint own = 0; own < OWN_TOKENS; own++) load_token(own);
    UNROLL for (uint own = 0; own < OWN_TOKENS; own++) narrow_token(own);
    start_turn(0);
    barrier();
    [[dont_unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        uint first_line = (turn * ROW_TEAMS + row_team) * TEAM_ROWS;
        if (first_row + first_line / BAND_ROWS * BAND_ROWS >= arguments.m) break;
        UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = Sums(0);
        const uint HAULS = K_STEPS * STEP_RUNS / PASS_RUNS / W_STEPS;
        [[dont_unroll]] for (uint haul = 0; haul < HAULS; haul++) {
            EACH_STEP(multiply_pass, haul)
            if (haul + 1 == HAULS) break;
            EACH_STEP(load_slots, haul + 1)
        }
        if (turn + 1 < TURNS) start_turn(turn + 1);
        // Written out, as a loop around barriers would stay rolled.
#define STORE(t) if (t < TOKEN_FRAGMENTS) store_fragment(first_line, t % TOKEN_FRAGMENTS);
        STORE(0) STORE(1) STORE(2) STORE(3) STORE(4) STORE(5) STORE(6) STORE(7)
    }
}
