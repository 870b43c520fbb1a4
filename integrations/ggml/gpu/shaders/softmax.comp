// The softmax of each row of a, scaled, plus the mask in b.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "team.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

// Finite, so that a thread whose elements are all masked subtracts no infinity from another.
const float LOWEST = -3e38;

Address a_row, mask_row;

vec4 score_at(uint column) {
    vec4 score = load(F32, arguments.a, a_row, column) * arguments.first;
    return B_TYPE == ABSENT ? score : score + load(B_TYPE, arguments.b, mask_row, column);
}

void main() {
    if (team_number() >= arguments.count) return;
    uvec3 at = row_coordinates(team_number(), VECTOR_OF(arguments.shape));
    a_row = find_row(arguments.a, at);
    mask_row = find_row(arguments.b, at % VECTOR_OF(arguments.other_shape).yzw);
    uint length = arguments.shape[0], first = team_member() * WIDTH, step = TEAM * WIDTH;

    float peak = LOWEST, total = 0;
    for (uint column = first; column < length; column += step) {
        vec4 score = score_at(column);
        float raised = max(peak, largest_of(score));
        total = total * exp(peak - raised) + sum_of(exp(score - raised));
        peak = raised;
    }
    float row_peak = team_max(peak), gain = 1 / team_sum(total * exp(peak - row_peak));
    Address y_row = find_row(arguments.y, at);
    for (uint column = first; column < length; column += step)
        store(F32, arguments.y, y_row, column, exp(score_at(column) - row_peak) * gain);
}
