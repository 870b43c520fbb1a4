// Combines the splits of attention.
//
// Grid:   A workgroup takes one row of y. Its threads form PARTITIONS groups, which take the splits
//         in turn, and each thread takes four columns.
// Reads:  `partials` is f32 [row][split][V_HEAD_SIZE + PARTIAL_EXTRA], as attention.glsl writes it.
//         With HAS_SINKS, a head's sink counts as one more split, whose value is zero.
// Writes: y as contiguous f32. A fully masked row gives zeros.
// Needs:  THREADS is at least V_HEAD_SIZE / 4.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { ReduceArguments arguments; };

const uint V_VEC4S = V_HEAD_SIZE / 4, STRIDE = V_VEC4S + PARTIAL_EXTRA / 4,
           PARTITIONS = THREADS / V_VEC4S;

struct Partial {
    vec4 acc;
    float row_max, row_sum;
};

shared Partial thread_partials[THREADS];

Partial combine(Partial a, Partial b) {
    float row_max = max(a.row_max, b.row_max), a_correction = exp2(a.row_max - row_max),
          b_correction = exp2(b.row_max - row_max);
    return Partial(a.acc * a_correction + b.acc * b_correction, row_max,
                   a.row_sum * a_correction + b.row_sum * b_correction);
}

void main() {
    const uint IN_FLIGHT = 4; // loads in flight
    uint row = workgroup_index(), splits = arguments.splits;
    uint vector = gl_LocalInvocationIndex % V_VEC4S,
         partition_index = gl_LocalInvocationIndex / V_VEC4S;
    Floats4 partials = Floats4(arguments.partials + row * splits * STRIDE * 16);
    Partial result = Partial(vec4(0), EMPTY_MAX, 0);
    if ((FLAGS & HAS_SINKS) != 0 && partition_index == 0) {
        float sink = Floats(arguments.sinks).at[row % arguments.heads];
        result = Partial(vec4(0), max(sink * LOG2_E, EMPTY_MAX), 1);
    }
    for (uint first = partition_index; first < splits; first += IN_FLIGHT * PARTITIONS) {
        Partial loaded[IN_FLIGHT];
        UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
            uint at = min(first + i * PARTITIONS, splits - 1) * STRIDE;
            loaded[i] = Partial(partials.at[at + vector], partials.at[at + V_VEC4S].x,
                                partials.at[at + V_VEC4S].y);
        }
        UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
            if (first + i * PARTITIONS >= splits) loaded[i] = Partial(vec4(0), EMPTY_MAX, 0);
            result = combine(result, loaded[i]);
        }
    }
    thread_partials[gl_LocalInvocationIndex] = result;
    barrier();
    if (partition_index != 0) return;
    UNROLL for (uint other = 1; other < PARTITIONS; other++)
        result = combine(result, thread_partials[other * V_VEC4S + vector]);
    Floats4(arguments.y).at[row * V_VEC4S + vector] =
        result.row_sum != 0 ? result.acc / result.row_sum : vec4(0);
}
