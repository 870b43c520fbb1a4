// Narrows activations to f16 for the fragment kernel, in the order of interface.h. A workgroup takes
// one token, and y is the prepared copy.
//
// A few tokens leave most of the device and its memory idle. Workgroups past the last token use that
// time to bring the start of each band of weights into the cache.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "output.glsl"
#include "token_gain.glsl"

// Each thread keeps its first X_AHEAD eights in registers between the two sweeps. With WHOLE_STEPS
// those are all, and k needs no padding.
Eight held[X_AHEAD];
shared float subgroup_peaks[THREADS / STEP_RUNS];

float peak_of(Eight eight) {
    vec4 sizes = max(abs(four_of(X_TYPE, eight, 0)), abs(four_of(X_TYPE, eight, 1)));
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

float workgroup_peak(float peak) {
    peak = subgroupMax(peak);
    if (subgroupElect()) subgroup_peaks[gl_SubgroupID] = peak;
    barrier();
    for (uint i = gl_SubgroupInvocationID; i < gl_NumSubgroups; i += gl_SubgroupSize) peak = max(peak, subgroup_peaks[i]);
    return subgroupMax(peak);
}

// Where an eight goes among a token's quads.
uint place_of(uint eight) {
    return eight / 8 * PREPARED_STEP_QUADS + eight % 2 * TILE_TOKENS * STEP_RUNS + eight / 2 % STEP_RUNS;
}

void touch_weights() {
    uint sector = (workgroup().x - arguments.n) * THREADS + gl_LocalInvocationIndex;
    uint band = min(sector >> arguments.touched_sectors_shift, (arguments.m - 1) / BAND_ROWS);
    uint offset = (sector & (1u << arguments.touched_sectors_shift) - 1) * SECTOR_BYTES;
    uint word = Words(advance(advance(arguments.w, band, arguments.w_stride, 6), offset)).at[0];
    // Never true, but the compiler cannot know that, and so keeps the load.
    if (word == 1 && arguments.k == 0) OutWords(arguments.y).at[0] = word;
}

void main() {
    if (workgroup().x >= arguments.n) {
        touch_weights();
        return;
    }
    uint thread = gl_LocalInvocationIndex, token = workgroup().x % TILE_TOKENS;
    uint steps = prepared_steps(arguments.k), eights = steps * (STEP_COLUMNS / 8);
    uint rest = WHOLE_STEPS != 0 ? eights : thread + X_AHEAD * THREADS;
    Address row = find_x(Token(workgroup().x, workgroup().y));
    Address block = find_y(Token(workgroup().x / TILE_TOKENS, workgroup().y));

    UNROLL for (uint i = 0; i < X_AHEAD; i++) held[i] = load_x(row, min(thread + i * THREADS, eights - 1), 0, WHOLE_STEPS != 0);
    float gain = 1;
    if (X_TYPE != TYPE_F16) {
        float peak = 0;
        for (uint i = rest; i < eights; i += THREADS) peak = max(peak, peak_of(load_x(row, i)));
        UNROLL for (uint i = 0; i < X_AHEAD; i++) peak = max(peak, peak_of(held[i]));
        gain = token_gain_for(workgroup_peak(peak));
    }

    OutWords4 quads = OutWords4(advance(block, 16 * (token * STEP_RUNS + place_of(thread))));
    UNROLL for (uint i = 0; i < X_AHEAD; i++) {
        if (thread + i * THREADS < eights) quads.at[place_of(i * THREADS)] = narrow_eight(held[i], gain);
    }
    for (uint i = rest; i < eights; i += THREADS) quads.at[place_of(i - thread)] = narrow_eight(load_x(row, i), gain);
    if (thread == 0) store_float(TYPE_F32, block, steps * PREPARED_STEP_QUADS * 4 + token, gain);
}
