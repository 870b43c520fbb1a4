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
float angle_of(uint pair, float position, float factor) {
    float angle = position * exp2(pair * arguments.log2_ratio) / factor;
    float kept = 1 - clamp((pair - arguments.ramp_start) * arguments.ramp_slope, 0, 1);
    return reduce_angle(angle * mix(arguments.frequency_scale, 1, kept * arguments.extrapolation));
}

// A lane loads all that two pairs need before it uses any, which is a whole head of 128 on most
// GPUs. With one token the kernel is nothing but that wait.
const uint AT_ONCE = 2;

struct Pair {
    vec2 x, scale;
    float factor;
};

Pair pairs[AT_ONCE];

uvec2 columns_of(uint pair) {
    if (VARIANT == HALVES && pair < OTHER_LENGTH / 2) return uvec2(pair, pair + OTHER_LENGTH / 2);
    return uvec2(2 * pair, 2 * pair + 1);
}

vec2 load_two(uint type, Address row, uvec2 columns) {
    return vec2(load_one(type, row, columns.x), load_one(type, row, columns.y));
}

void load_pairs(Address row, uint first) {
    UNROLL for (uint i = 0; i < AT_ONCE; i++) {
        uint pair = min(first + i * LANES, LENGTH / 2 - 1);
        pairs[i] = Pair(load_two(A_TYPE, row, columns_of(pair)), vec2(1), 1);
        if ((FLAGS & HAS_NORM) != 0)
            pairs[i].scale = load_two(F32, arguments.norm_scale, columns_of(pair));
        if ((FLAGS & HAS_FACTORS) != 0 && pair < OTHER_LENGTH / 2)
            pairs[i].factor = Floats(arguments.factors).at[pair];
    }
}

// The first pairs are loaded.
float norm_gain(Address row) {
    float squares = 0;
    UNROLL for (uint i = 0; i < AT_ONCE; i++) {
        if (team_member() + i * LANES < LENGTH / 2) squares += dot(pairs[i].x, pairs[i].x);
    }
    for (uint pair = team_member() + AT_ONCE * LANES; pair < LENGTH / 2; pair += LANES) {
        vec2 x = load_two(A_TYPE, row, columns_of(pair));
        squares += dot(x, x);
    }
    return inversesqrt(subgroupAdd(squares) / LENGTH + arguments.epsilon);
}

void store_pairs(Address row, uint first, float position, float gain) {
    UNROLL for (uint i = 0; i < AT_ONCE; i++) {
        uint pair = first + i * LANES;
        vec2 x = pairs[i].x * gain * pairs[i].scale;
        if (pair < OTHER_LENGTH / 2) {
            float angle = angle_of(pair, position, pairs[i].factor), c = cos(angle), s = sin(angle);
            x = arguments.magnitude * vec2(x.x * c - x.y * s, x.x * s + x.y * c);
        }
        if (pair >= LENGTH / 2) break;
        store_one(Y_TYPE, row, columns_of(pair).x, x.x);
        store_one(Y_TYPE, row, columns_of(pair).y, x.y);
    }
}

void main() {
    if (team_number() >= arguments.count) return;
    uvec3 at = row_coordinates(team_number(), uvec4(0, arguments.heads, arguments.tokens, 0));
    Address source = find_row(arguments.a, at);
    load_pairs(source, team_member());
    float position = int(Words(arguments.positions).at[at.y]);
    if (IDS_TYPE != ABSENT) at.y = load_id(arguments.ids + at.y * (IDS_TYPE == I64 ? 8 : 4));
    float gain = (FLAGS & HAS_NORM) != 0 ? norm_gain(source) : 1;
    if (IDS_TYPE != ABSENT && at.y >= arguments.id_limit) return;
    Address target = find_row(arguments.y, at);
    store_pairs(target, team_member(), position, gain);
    for (uint first = team_member() + AT_ONCE * LANES; first < LENGTH / 2;
         first += AT_ONCE * LANES) {
        load_pairs(source, first);
        store_pairs(target, first, position, gain);
    }
}
