// Joins the splits of one row of attention. y is the result, and q the splits' sums and weights.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { AttentionArguments arguments; };

const uint QUADS = OTHER_LENGTH / 4, PITCH = QUADS + PARTIAL_EXTRA / 4, CREWS = THREADS / QUADS;

struct Part {
    vec4 sum;
    float peak, total;
};

shared Part crew_parts[THREADS];

Part join(Part a, Part b) {
    float peak = max(a.peak, b.peak), of_a = exp2(a.peak - peak), of_b = exp2(b.peak - peak);
    return Part(a.sum * of_a + b.sum * of_b, peak, a.total * of_a + b.total * of_b);
}

void main() {
    const uint AT_ONCE = 4; // loads in flight
    uint row = workgroup_number(), splits = arguments.splits;
    uint quad = gl_LocalInvocationIndex % QUADS, crew = gl_LocalInvocationIndex / QUADS;
    Floats4 partials = Floats4(arguments.q + row * splits * PITCH * 16);
    Part own = Part(vec4(0), NO_PEAK, 0);
    for (uint first = crew; first < splits; first += AT_ONCE * CREWS) {
        Part parts[AT_ONCE];
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            uint at = min(first + i * CREWS, splits - 1) * PITCH;
            parts[i] =
                Part(partials.at[at + quad], partials.at[at + QUADS].x, partials.at[at + QUADS].y);
        }
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            if (first + i * CREWS >= splits) parts[i] = Part(vec4(0), NO_PEAK, 0);
            own = join(own, parts[i]);
        }
    }
    crew_parts[gl_LocalInvocationIndex] = own;
    barrier();
    if (crew != 0) return;
    UNROLL for (uint other = 1; other < CREWS; other++) own =
        join(own, crew_parts[other * QUADS + quad]);
    Floats4(arguments.y).at[row * QUADS + quad] = own.total != 0 ? own.sum / own.total : vec4(0);
}
