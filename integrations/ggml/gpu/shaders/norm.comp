// The sum of each row of a, or the row normalized and, where there is a b, multiplied by it.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "team.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

Address a_row, b_row;

vec4 value_at(uint column) { return load(F32, arguments.a, a_row, column); }

vec4 scale_at(uint column) {
    return B_TYPE == ABSENT ? vec4(1) : load(B_TYPE, arguments.b, b_row, column);
}

void main() {
    if (team_number() >= arguments.count) return;
    uvec3 at = row_coordinates(team_number(), VECTOR_OF(arguments.shape));
    a_row = find_row(arguments.a, at);
    b_row = find_row(arguments.b, at % VECTOR_OF(arguments.other_shape).yzw);
    Address y_row = find_row(arguments.y, at);
    uint length = arguments.shape[0], first = team_member() * WIDTH, step = TEAM * WIDTH;
    // For one token these are all of a thread's loads, and both wait for memory together.
    uint inside = min(first, length - WIDTH);
    vec4 own = value_at(inside), own_scale = scale_at(inside);

    float mean = 0;
    if (VARIANT != ROOT_MEAN_SQUARE) {
        float sum = first < length ? sum_of(own) : 0;
        for (uint column = first + step; column < length; column += step)
            sum += sum_of(value_at(column));
        sum = team_sum(sum);
        if (VARIANT == SUM) {
            if (first == 0) Floats(y_row).at[0] = sum;
            return;
        }
        mean = sum / length;
    }
    own -= mean;
    float squares = first < length ? sum_of(own * own) : 0;
    for (uint column = first + step; column < length; column += step) {
        vec4 value = value_at(column) - mean;
        squares += sum_of(value * value);
    }
    float gain = inversesqrt(team_sum(squares) / length + arguments.first);
    if (first < length) store(F32, arguments.y, y_row, first, own * gain * own_scale);
    for (uint column = first + step; column < length; column += step)
        store(F32, arguments.y, y_row, column, (value_at(column) - mean) * gain * scale_at(column));
}
