// Narrows activations to f16 for the fragment kernel, in the order of interface.h, each token times a
// power of two that fills f16's range. A workgroup takes one token. y is the prepared copy.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "output.glsl"

// Each thread keeps its first X_AHEAD eights in registers between the two sweeps.
Eight held[X_AHEAD];
shared uint token_peak;

uint peak_of(Eight eight) {
    return max(peak_of(four_of(X_TYPE, eight, 0)), peak_of(four_of(X_TYPE, eight, 1)));
}

void store_eight(Address block, uint token, uint index, Eight eight, float gain) {
    f16vec4 low = f16vec4(four_of(X_TYPE, eight, 0) * gain), high = f16vec4(four_of(X_TYPE, eight, 1) * gain);
    uint run = index / 2, step = run / STEP_RUNS;
    uint place = step * PREPARED_STEP_QUADS + (index % 2 * TILE_TOKENS + token) * STEP_RUNS + run % STEP_RUNS;
    OutWords4(block).at[place] = uvec4(packFloat2x16(low.xy), packFloat2x16(low.zw),
                                       packFloat2x16(high.xy), packFloat2x16(high.zw));
}

void main() {
    uint thread = gl_LocalInvocationIndex, token = workgroup().x % TILE_TOKENS;
    uint steps = prepared_steps(arguments.k), eights = steps * (STEP_COLUMNS / 8);
    Address row = find_x(Token(workgroup().x, workgroup().y));
    Address block = find_y(Token(workgroup().x / TILE_TOKENS, workgroup().y));

    UNROLL for (uint i = 0; i < X_AHEAD; i++) held[i] = load_x(row, thread + i * THREADS);
    if (thread == 0) token_peak = 0;
    barrier();
    uint peak = 0;
    for (uint i = thread + X_AHEAD * THREADS; i < eights; i += THREADS) peak = max(peak, peak_of(load_x(row, i)));
    UNROLL for (uint i = 0; i < X_AHEAD; i++) peak = max(peak, peak_of(held[i]));
    peak = subgroupMax(peak);
    if (subgroupElect()) shared_max(token_peak, peak);
    barrier();

    // A token with an infinity or a NaN keeps its size, so that its other elements keep their signs.
    float gain = token_peak < 0x7f800000u ? gain_for(token_peak) : 1;
    if (thread == 0) store_float(TYPE_F32, block, steps * PREPARED_STEP_QUADS * 4 + token, gain);
    UNROLL for (uint i = 0; i < X_AHEAD; i++) {
        if (thread + i * THREADS < eights) store_eight(block, token, thread + i * THREADS, held[i], gain);
    }
    for (uint i = thread + X_AHEAD * THREADS; i < eights; i += THREADS) store_eight(block, token, i, load_x(row, i), gain);
}
