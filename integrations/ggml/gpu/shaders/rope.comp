// Rotary position embedding, with a subgroup for each head of each token. It can normalize the head
// first, and write to the rows of a cache that ids name.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "team.glsl"

layout(push_constant) uniform Push { RopeArguments arguments; };

// Vulkan promises the accuracy of sin and cos only from -pi to pi. 2 pi is taken in three parts, of
// which the first two multiply exactly.
float reduce_angle(float angle) {
    float turns = round(angle * 0.15915494);
    precise float rest = angle - turns * 6.28125 - turns * 1.9378662e-3 - turns * -2.5590314e-6;
    return rest;
}

// With YaRN, quick pairs keep their frequency and slow ones are scaled.
float angle_of(uint pair, float position) {
    float angle = position * exp2(pair * arguments.log2_ratio);
    if ((FLAGS & HAS_FACTORS) != 0) angle /= Floats(arguments.factors).at[pair];
    float kept = 1 - clamp((pair - arguments.ramp_start) * arguments.ramp_slope, 0, 1);
    return reduce_angle(angle * mix(arguments.frequency_scale, 1, kept * arguments.extrapolation));
}

float norm_gain(Address row) {
    float squares = 0;
    for (uint column = team_member(); column < LENGTH; column += LANES)
        squares += load_one(A_TYPE, row, column) * load_one(A_TYPE, row, column);
    return inversesqrt(subgroupAdd(squares) / LENGTH + arguments.epsilon);
}

void main() {
    if (team_number() >= arguments.count) return;
    uvec3 at = row_coordinates(team_number(), uvec4(0, arguments.heads, arguments.tokens, 0));
    Address source = find_row(arguments.a, at);
    float position = int(Words(arguments.positions).at[at.y]);
    if (IDS_TYPE != ABSENT) {
        at.y = load_id(arguments.ids + at.y * (IDS_TYPE == I64 ? 8 : 4));
        if (at.y >= arguments.id_limit) return;
    }
    Address target = find_row(arguments.y, at);
    float gain = (FLAGS & HAS_NORM) != 0 ? norm_gain(source) : 1;

    for (uint pair = team_member(); pair < LENGTH / 2; pair += LANES) {
        bool rotates = pair < OTHER_LENGTH / 2;
        uvec2 columns = VARIANT == HALVES && rotates ? uvec2(pair, pair + OTHER_LENGTH / 2)
                                                     : uvec2(2 * pair, 2 * pair + 1);
        vec2 x = vec2(load_one(A_TYPE, source, columns.x), load_one(A_TYPE, source, columns.y));
        if ((FLAGS & HAS_NORM) != 0) {
            Floats scale = Floats(arguments.norm_scale);
            x = x * gain * vec2(scale.at[columns.x], scale.at[columns.y]);
        }
        if (rotates) {
            float angle = angle_of(pair, position), c = cos(angle), s = sin(angle);
            x = arguments.magnitude * vec2(x.x * c - x.y * s, x.x * s + x.y * c);
        }
        store_one(Y_TYPE, target, columns.x, x.x);
        store_one(Y_TYPE, target, columns.y, x.y);
    }
}
