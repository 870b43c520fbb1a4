// Joins the splits of one row of attention. y is the result, and q the splits' sums and weights.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "team.glsl"

layout(push_constant) uniform Push { AttentionArguments arguments; };

const uint QUADS = OTHER_LENGTH / 4, PITCH = QUADS + PARTIAL_EXTRA / 4, CREWS = THREADS / QUADS;

shared vec4 crew_sums[THREADS];

void main() {
    uint row = team_number(), splits = arguments.splits, member = team_member();
    Floats4 partials = Floats4(arguments.q + row * splits * PITCH * 16);
    float peak = partials.at[QUADS].x, total = 0;
    for (uint split = member; split < splits; split += THREADS)
        peak = max(peak, partials.at[split * PITCH + QUADS].x);
    peak = team_max(peak);

    uint quad = member % QUADS, crew = member / QUADS;
    vec4 sum = vec4(0);
    for (uint split = crew; split < splits && crew < CREWS; split += CREWS) {
        vec4 weights = partials.at[split * PITCH + QUADS];
        float shrink = exp2(weights.x - peak);
        sum += shrink * partials.at[split * PITCH + quad];
        if (quad == 0) total += shrink * weights.y;
    }
    crew_sums[member] = sum;
    barrier();
    total = team_sum(total);
    if (crew != 0) return;
    for (uint other = 1; other < CREWS; other++) sum += crew_sums[other * QUADS + quad];
    Floats4(arguments.y).at[row * QUADS + quad] = total != 0 ? sum / total : vec4(0);
}
