// The kernel for few tokens: it reads each weight once, for all of the tile's tokens.
//
// A team of 32 threads takes one step of LANE_PAIRS bands at a time, a slot of each band for each
// thread, so its loads are contiguous whatever the subgroup size. K_TEAMS teams take turns at
// hauls. With INTEGER_DOT each team rounds its part of x itself, which saves a dispatch. It rounds to
// 16 bits and multiplies the high and the low bytes in turn. That leaves an outlier's neighbours
// enough bits, and here it costs less than a branch for the runs that have one.
#version 460
#extension GL_GOOGLE_include_directive : require
#if SUBGROUPS
#define WIDE_ADDRESSES 1
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

#include "common.glsl"
#include "weights.glsl"
#include "output.glsl"
#include "share.glsl"

#if SUBGROUPS
// Subgroups are full and hold at least four lanes, so the runs of a step meet in one.
#define thread_index (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
const uint PARTS = 1, TOKENS_AT_ONCE = TILE_TOKENS;
#else
#define thread_index gl_LocalInvocationIndex
const uint PARTS = STEP_RUNS, TOKENS_AT_ONCE = 1;
#endif

shared float partial_sums[VECTOR_PARTIAL_WORDS(PARTS, TOKENS_AT_ONCE)];

uint k_team, first_pair, run_in_step;
Pair pairs[LANE_PAIRS];
Slot slots[W_STEPS * LANE_PAIRS];
vec2 sums[LANE_PAIRS * TILE_TOKENS];

// A haul's steps use the first one's outer scales. To copy them here would be to wait for them.
void load_haul(uint haul) {
    UNROLL for (uint i = 0; i < W_STEPS * LANE_PAIRS; i++)
        slots[i] = load_slot(pairs[i % LANE_PAIRS], haul * W_STEPS, i / LANE_PAIRS, run_in_step);
}

#if INTEGER_DOT
#include "bytes.glsl"
#include "rounding.glsl"

// In a round, a team stages ROUND_RUNS runs of each token for its next hauls, a run in each thread.
const uint STAGED_AT_ONCE = STEP_SLOTS / ROUND_RUNS; // tokens
const uint ROUND_HAULS = ROUND_RUNS / STEP_RUNS / W_STEPS;
shared ivec4 staged_highs[VECTOR_STAGED_RUNS], staged_lows[VECTOR_STAGED_RUNS];
shared uvec2 staged_blocks[VECTOR_STAGED_RUNS]; // the scale, and the sum of the rounded elements

Slot current_slots[W_STEPS * LANE_PAIRS]; // with X_AHEAD, `slots` are meanwhile being loaded

// A barrier for the whole workgroup would let the memory run dry while its last team waits for
// loads.
void team_barrier() {
#if SUBGROUPS
    if (TEAMS_ARE_WHOLE != 0) subgroupBarrier();
    else
#endif
        barrier();
}

// Without a fence, NVIDIA's compiler moves loads down to their first use.
void hold_loads() {
    if (TEAMS_ARE_WHOLE != 0) team_barrier();
}

struct Run {
    Eight halves[2];
};

Run load_run(uint token, uint first_haul) {
    const uint HAUL_RUNS = W_STEPS * STEP_RUNS;
    Address row = find_x(tile_token(token));
    uint lane = thread_index % ROUND_RUNS;
    uint run = (first_haul + lane / HAUL_RUNS * K_TEAMS) * HAUL_RUNS + lane % HAUL_RUNS;
    if (WHOLE_STEPS != 0) run = min(run, run_count() - 1);
    return Run(Eight[2](load_x(row, first_column(run), 0, WHOLE_STEPS != 0),
                        load_x(row, first_column(run), EIGHT_GAP, WHOLE_STEPS != 0)));
}

// With ROUNDING, the tile has one token, of aligned f32 elements.
Grid grid;

// Of this thread's share of what the first round does not load anyway.
vec2 find_later_range() {
    const uint AT_ONCE = 4; // loads in flight
    const uint HELD_FOURS = K_GROUPS == 1 ? K_TEAMS * ROUND_RUNS * RUN_COLUMNS / 4 : 0;
    Words4 x = Words4(find_x(tile_token(0)));
    uint fours = arguments.k / 4;
    vec2 range = vec2(0);
    for (uint first = HELD_FOURS + gl_LocalInvocationIndex; first < fours;
         first += AT_ONCE * THREADS) {
        UNROLL for (uint i = 0; i < AT_ONCE; i++)
            range = extend_range(range, uintBitsToFloat(x.at[min(first + i * THREADS, fours - 1)]));
    }
    return range;
}

uint staged_place(uint token, uint run) {
    return token * VECTOR_TOKEN_RUNS + thread_index / STEP_SLOTS * ROUND_RUNS + run;
}

void stage_run(uint token, Run run) {
    vec4 values[4];
    uint peak_bits = 0;
    UNROLL for (uint i = 0; i < 4; i++) {
        values[i] = four_of(X_TYPE, run.halves[i / 2], i % 2);
        if (ROUNDING != 0) values[i] = round_to_grid(values[i], grid);
        peak_bits = max(peak_bits, peak_of(values[i]));
    }
    float scale = short_scale(peak_bits);
    ivec4 highs, lows;
    UNROLL for (uint i = 0; i < 4; i++) round_to_shorts(values[i], 1 / scale, highs[i], lows[i]);
    int sum = dot_shorts(ivec4(0x01010101), highs, lows, 0);
    if (TILE_TOKENS % STAGED_AT_ONCE != 0 && token >= TILE_TOKENS) return;
    uint place = staged_place(token, thread_index % ROUND_RUNS);
    staged_highs[place] = highs;
    staged_lows[place] = lows;
    staged_blocks[place] = uvec2(floatBitsToUint(scale), sum);
}

// `staged` is the haul's place in its round.
void multiply_step(uint staged, uint ahead) {
    ivec4 codes[2 * LANE_PAIRS];
    Scales scales[LANE_PAIRS];
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        Slot slot = current_slots[ahead * LANE_PAIRS + p];
        slot.outer = current_slots[p].outer;
        scales[p] = slot_scales(slot, pairs[p].index);
        UNROLL for (uint four = 0; four < 4; four++) {
            uvec2 both = code_bytes(slot, four);
            codes[2 * p][four] = int(both.x);
            codes[2 * p + 1][four] = int(both.y);
        }
    }
    UNROLL for (uint t = 0; t < TILE_TOKENS; t++) {
        uint place = staged_place(t, (staged * W_STEPS + ahead) * STEP_RUNS + run_in_step);
        ivec4 highs = staged_highs[place], lows = staged_lows[place];
        uvec2 block = staged_blocks[place];
        int sum = int(block.y), start = -BYTE_ZERO * sum;
        UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
            vec2 dots = vec2(dot_shorts(codes[2 * p], highs, lows, start),
                             dot_shorts(codes[2 * p + 1], highs, lows, start));
            dots *= scales[p].scale;
            if (HAS_OFFSET != 0) dots += scales[p].offset * float(sum);
            sums[p * TILE_TOKENS + t] += dots * uintBitsToFloat(block.x);
        }
    }
}

// Where decoding is slow, as with a table, it pays to have the next haul on its way.
void take_slots(uint next_haul, uint end) {
    UNROLL for (uint i = 0; i < W_STEPS * LANE_PAIRS; i++) current_slots[i] = slots[i];
    if (X_AHEAD == 0) return;
    if (next_haul < end) load_haul(next_haul);
    hold_loads();
}

void multiply_hauls(uvec2 hauls) {
    const bool NEEDS_RANGE = ROUNDING == ROUNDING_PER_TOKEN;
    if (NEEDS_RANGE) clear_range();
    [[dont_unroll]] for (uint first = hauls.x; first < hauls.y; first += ROUND_HAULS * K_TEAMS) {
        // Loads return in order, so x goes first and is rounded while the weights are on their way.
        uint haul = first + k_team, own_token = thread_index % STEP_SLOTS / ROUND_RUNS;
        Run run = load_run(own_token, haul);
        vec2 range = NEEDS_RANGE && first == hauls.x ? find_later_range() : vec2(0);
        if (X_AHEAD == 0 || first == hauls.x) load_haul(min(haul, hauls.y - 1));
        hold_loads();
        if (first == hauls.x) fill_code_table(true);
        if (first == hauls.x && ROUNDING != 0)
            grid = NEEDS_RANGE
                       ? token_grid(extend_range(extend_range(range, run.halves[0]), run.halves[1]))
                       : given_grid();
        UNROLL for (uint t = 0; t < TILE_TOKENS; t += STAGED_AT_ONCE) {
            Run current = run;
            if (t + STAGED_AT_ONCE < TILE_TOKENS)
                run = load_run(t + STAGED_AT_ONCE + own_token, haul);
            stage_run(t + own_token, current);
        }
        team_barrier();
        [[dont_unroll]] for (uint staged = 0; haul < hauls.y;) {
            take_slots(haul + K_TEAMS, hauls.y);
            EACH_STEP(multiply_step, staged)
            haul += K_TEAMS;
            if (++staged == ROUND_HAULS || haul >= hauls.y) break;
            if (X_AHEAD == 0) load_haul(haul);
        }
        team_barrier();
    }
}
#else
void multiply_step(uint haul, uint ahead) {
    UNROLL for (uint eight = 0; eight < 2; eight++) {
        mat2x4 weights[2 * LANE_PAIRS];
        UNROLL for (uint i = 0; i < 2 * LANE_PAIRS; i++) {
            Slot slot = slots[ahead * LANE_PAIRS + i / 2];
            slot.outer = slots[i / 2].outer;
            weights[i] =
                weight_values(slot, slot_scales(slot, pairs[i / 2].index), 2 * eight + i % 2);
        }
        UNROLL for (uint t = 0; t < TILE_TOKENS; t++) {
            Eight x = load_x(find_x(tile_token(t)),
                             haul * W_STEPS * STEP_COLUMNS + first_column(run_in_step),
                             ahead * STEP_COLUMNS + eight * EIGHT_GAP, WHOLE_STEPS != 0);
            UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
                vec2 dots = four_of(X_TYPE, x, 0) * weights[2 * p];
                sums[p * TILE_TOKENS + t] += dots + four_of(X_TYPE, x, 1) * weights[2 * p + 1];
            }
        }
    }
}

void multiply_hauls(uvec2 hauls) {
    fill_code_table(false);
    [[dont_unroll]] for (uint haul = hauls.x + k_team; haul < hauls.y; haul += K_TEAMS) {
        load_haul(haul);
        EACH_STEP(multiply_step, haul)
    }
}
#endif

void reduce_and_store(uint first, float factor) {
    if (first > 0) barrier();
    UNROLL for (uint i = 0; i < LANE_PAIRS * TOKENS_AT_ONCE; i++) {
        uint p = i / TOKENS_AT_ONCE, t = i % TOKENS_AT_ONCE;
        vec2 both = sums[p * TILE_TOKENS + first + t];
        uint part = k_team * PARTS + run_in_step % PARTS, pair = first_pair + p * BAND_PAIRS;
        uint place = (part * TOKENS_AT_ONCE + t) * TILE_ROWS;
#if SUBGROUPS
        // Even runs collect the first row and odd runs the second, which halves the shuffles.
        bool odd = run_in_step % 2 != 0;
        float sum = (odd ? both.y : both.x) + subgroupShuffleXor(odd ? both.x : both.y, 1);
        sum += subgroupShuffleXor(sum, 2);
        if (run_in_step < 2) partial_sums[place + row_of(pair, run_in_step)] = sum;
#else
        partial_sums[place + row_of(pair, 0)] = both.x;
        partial_sums[place + row_of(pair, 1)] = both.y;
#endif
    }
    barrier();
    const uint OUTPUTS = TOKENS_AT_ONCE * TILE_ROWS;
    for (uint i = thread_index; i < OUTPUTS; i += THREADS) {
        uint token = first + i / TILE_ROWS;
        if (token >= tile_token_count) break;
        float sum = 0;
        UNROLL for (uint part = 0; part < K_TEAMS * PARTS; part++)
            sum += partial_sums[part * OUTPUTS + i];
        store_output(output_token(token), matrix_index, first_row + i % TILE_ROWS, sum * factor);
    }
}

void multiply_tile() {
    uint team = thread_index / STEP_SLOTS;
    k_team = team % K_TEAMS;
    run_in_step = thread_index % STEP_RUNS;
    first_pair = team / K_TEAMS * LANE_PAIRS * BAND_PAIRS + thread_index / STEP_RUNS % BAND_PAIRS;
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++)
        pairs[p] = find_pair(find_matrix(matrix_index), first_row / 2 + first_pair, p * BAND_PAIRS);
    UNROLL for (uint i = 0; i < LANE_PAIRS * TILE_TOKENS; i++) sums[i] = vec2(0);
    multiply_hauls(k_range(step_count() / W_STEPS));
    float factor = matrix_factor(matrix_index);
    // Written out: NVIDIA's compiler leaves a loop around barriers rolled, and the sums then live
    // in memory.
#define REDUCE(t)                                                                                  \
    if (t * TOKENS_AT_ONCE < TILE_TOKENS) reduce_and_store(t % TILE_TOKENS, factor);
    REDUCE(0) REDUCE(1) REDUCE(2) REDUCE(3) REDUCE(4) REDUCE(5) REDUCE(6) REDUCE(7)
}
