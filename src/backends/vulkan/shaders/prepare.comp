// Narrows activations to f16 for the fragment kernel, in the order of interface.h. A workgroup
// takes one token, and y is the prepared copy. With EXPERTS_BY_LIST a block belongs to a list, `ids`
// is each slot's place, and the token goes to the places of `repeat` slots.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "output.glsl"
#include "rounding.glsl"
#include "token_gain.glsl"

// Each thread keeps its first X_AHEAD eights in registers between the two sweeps. With WHOLE_STEPS
// those are all, and k needs no padding.
Eight held[X_AHEAD];
shared uint subgroup_peaks[THREADS / STEP_RUNS];

// As bits, since NVIDIA reduces integers in one instruction.
float workgroup_peak(float own) {
    uint peak = subgroupMax(floatBitsToUint(own));
    if (gl_SubgroupInvocationID == 0) subgroup_peaks[gl_SubgroupID] = peak;
    barrier();
    for (uint i = gl_SubgroupInvocationID; i < gl_NumSubgroups; i += gl_SubgroupSize)
        peak = max(peak, subgroup_peaks[i]);
    return uintBitsToFloat(subgroupMax(peak));
}

// Eights are numbered as they lie in x. Each is the first or second half of one lane's run.
uint half_of(uint eight) { return (COLUMN_ORDER == ORDER_RUNS ? eight : eight / STEP_RUNS) % 2; }
uint lane_of(uint eight) { return (COLUMN_ORDER == ORDER_RUNS ? eight / 2 : eight) % STEP_RUNS; }

// Where it goes among a token's quads.
uint place_of(uint eight) {
    return eight / 8 * PREPARED_STEP_QUADS + half_of(eight) * TILE_TOKENS * STEP_RUNS +
           lane_of(eight);
}

Eight load_place(Address row, uint eight, bool inside) {
    uint run = eight / 8 * STEP_RUNS + lane_of(eight);
    return load_x(row, first_column(run) + half_of(eight) * EIGHT_GAP, 0, inside);
}

uint eight_count() { return prepared_steps(arguments.k) * (STEP_COLUMNS / 8); }

// The thread's first eight that it does not hold.
uint first_unheld() {
    return WHOLE_STEPS != 0 ? eight_count() : gl_LocalInvocationIndex + X_AHEAD * THREADS;
}

void store_token(Address row, float gain, uint place, uint batch) {
    uint thread = gl_LocalInvocationIndex, token = place % TILE_TOKENS;
    Address block = find_y(Token(place / TILE_TOKENS, batch));
    OutWords4 quads = OutWords4(advance(block, 16 * (token * STEP_RUNS + place_of(thread))));
    UNROLL for (uint i = 0; i < X_AHEAD; i++) {
        if (thread + i * THREADS < eight_count())
            quads.at[place_of(i * THREADS)] = narrow_eight(held[i], gain);
    }
    for (uint i = first_unheld(); i < eight_count(); i += THREADS)
        quads.at[place_of(i - thread)] = narrow_eight(load_place(row, i, false), gain);
    uint first_gain = prepared_steps(arguments.k) * PREPARED_STEP_QUADS * 4;
    if (thread == 0) store_float(TYPE_F32, block, first_gain + token, gain);
}

// With ROUNDING, x is f32 and all of it is held.
void round_held() {
    Grid grid = given_grid();
    if (ROUNDING == ROUNDING_PER_TOKEN) {
        clear_range();
        vec2 range = vec2(0);
        UNROLL for (uint i = 0; i < X_AHEAD; i++) range = extend_range(range, held[i]);
        grid = token_grid(range);
    }
    UNROLL for (uint i = 0; i < X_AHEAD; i++) held[i] = round_to_grid(held[i], grid);
}

void main() {
    Address row = find_x(Token(workgroup().x, workgroup().y));
    UNROLL for (uint i = 0; i < X_AHEAD; i++)
        held[i] = load_place(row, min(gl_LocalInvocationIndex + i * THREADS, eight_count() - 1),
                             WHOLE_STEPS != 0);
    if (ROUNDING != 0) round_held();
    uint slot = workgroup().x * arguments.batch + workgroup().y;
    uint place = EXPERTS == EXPERTS_BY_LIST ? Words(arguments.ids).at[slot] : workgroup().x;
    float gain = 1;
    if (X_TYPE != TYPE_F16) {
        float peak = 0;
        for (uint i = first_unheld(); i < eight_count(); i += THREADS)
            peak = max(peak, peak_of(load_place(row, i, false)));
        UNROLL for (uint i = 0; i < X_AHEAD; i++) peak = max(peak, peak_of(held[i]));
        gain = token_gain_for(workgroup_peak(peak));
    }
    store_token(row, gain, place, workgroup().y);
    for (uint i = 1; EXPERTS == EXPERTS_BY_LIST && i < arguments.repeat; i++)
        store_token(row, gain, Words(arguments.ids).at[slot + i], 0);
}
