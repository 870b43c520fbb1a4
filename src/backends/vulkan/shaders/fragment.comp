// The kernel for matrix units, for any weights.
//
// K_CHAINS sums take turns at the hauls, and are added in their order at the end. K_TEAMS teams work
// on as many chains at a time. So tiles with few teams can sum just as those with many do.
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
#include "matrix_unit.glsl"

const uint ROUNDS = K_CHAINS / K_TEAMS;

// Unless prepare.comp has run, wide activations are narrowed here, on a guess at their gain.
const bool NARROWS = X_PREPARED == 0 && X_TYPE != TYPE_F16;

shared uvec4 exchange[FRAGMENT_EXCHANGE_WORDS / 4]; // staged activations, and at the end the sums
shared vec4 inverse_row_gains[TILE_ROWS / 4];
shared float token_gains[TILE_TOKENS];

uvec2 hauls; // the workgroup's, from x up to y

// Loads for a haul past the end read the last one again.
uint existing_haul(uint haul) { return min(haul, haul_count() - 1); }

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
    uvec2 place = prepared_place(own, haul, pass, run, eight);
    return Eight(Words4(advance(x_block, 16 * place.x)).at[place.y], uvec4(0));
}

#include "guessed_gain.glsl"
#if STAGED
#include "fragment_staged.glsl"
#else
#include "fragment_unstaged.glsl"
#endif
#include "fragment_sums.glsl"

void multiply_all() {
    start_hauls();
    UNROLL for (uint i = 0; i < totals.length(); i++) totals[i] = vec4(0);
    uint first_chain = 0;
    [[dont_unroll]] do {
        UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = Sums(0);
        multiply_hauls(hauls.x + first_chain + k_team);
        if (NARROWS) note_overflow();
        if (ROUNDS == 1) break;
        EACH_EXCHANGE(add_teams)
        first_chain += K_TEAMS;
    } while (first_chain < min(K_CHAINS, hauls.y));
}

void multiply_tile() {
    find_own_place();
    hauls = k_range(haul_count());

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
                gain == 0 ? 0 : inverse_gain(gain) * inverse_unit * matrix_factor(matrix_index);
    }
    if (ROUNDS > 1) barrier();
    EACH_EXCHANGE(store_totals)
}
