// ROPE with YaRN, and ROPE_BACK. It can apply RMS_NORM and its scale first, and do the SET_ROWS
// that follows.
//
// Grid:   A subgroup takes one head of one token, of which there are `count`.
// Reads:  a is [token][head][ROW_LENGTH] of A_TYPE, and `positions` is one i32 for each token.
//         Modes with sections have four such planes: time, height, width and a spare. FLAGS says
//         whether the f32 arrays freq_factors and norm_scale are there.
// Writes: y, which may be a itself. Only the N_DIMS columns from ROPE_OFFSET on are rotated. Unless
//         IDS_TYPE is ABSENT, a token goes to the row that its id names, and is skipped if that is
//         id_limit or more.
// Needs:  Rows are contiguous, and ROW_LENGTH and ROPE_OFFSET are even.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "row_reduce.glsl"

layout(push_constant) uniform Push { RopeArguments arguments; };

// Vulkan promises the accuracy of sin and cos only from -pi to pi. 2 pi is taken in three parts, of
// which the first two multiply exactly.
float reduce_angle(float theta) {
    float turns = round(theta * 0.15915494);
    precise float rest = theta - turns * 6.28125 - turns * 1.9378662e-3 - turns * -2.5590314e-6;
    return rest;
}

const bool HAS_SECTIONS = VARIANT >= ROPE_SECTIONS;

// It gives the plane of a pair's position, and the pair's place in its run of that plane.
uvec2 section_of(uint pair) {
    uvec4 sizes = uvec4(SECTION_0, SECTION_1, SECTION_2, SECTION_3);
    uint place = pair % max(sizes.x + sizes.y + sizes.z + sizes.w, 1), plane = 0;
    if (VARIANT == ROPE_INTERLEAVED) return uvec2(place / 3 < sizes[place % 3] ? place % 3 : 3, 0);
    UNROLL for (uint i = 0; i + 1 < SECTION_COUNT; i++) {
        if (plane == i && place >= sizes[i]) place -= sizes[i], plane++;
    }
    return uvec2(plane, place);
}

// With YaRN, pairs of high frequency keep it and the others are scaled.
float theta_of(uint pair, vec4 positions, float factor) {
    uvec2 section = HAS_SECTIONS ? section_of(pair) : uvec2(0);
    uint steps = VARIANT == ROPE_VISION ? section.y : pair;
    float theta = positions[section.x] * exp2(steps * arguments.log2_theta_scale) / factor;
    if ((FLAGS & TURNS_BACK) != 0) theta = -theta;
    float ramp_mix = 1 - clamp((pair - arguments.ramp_start) * arguments.ramp_slope, 0, 1);
    return reduce_angle(theta * mix(arguments.freq_scale, 1, ramp_mix * arguments.ext_factor));
}

// A lane loads all that two pairs need before it uses any, which is a whole head of 128 on most
// GPUs. With one token the kernel is nothing but that wait.
const uint IN_FLIGHT = 2;

struct Pair {
    vec2 x, scale;
    float factor;
};

Pair pairs[IN_FLIGHT];

// The rotated pairs come first, and then the columns on both sides of them.
uvec2 columns_of(uint pair) {
    if (pair >= N_DIMS / 2)
        return uvec2(2 * pair, 2 * pair + 1) - (2 * pair - N_DIMS < ROPE_OFFSET ? N_DIMS : 0);
    if (VARIANT == ROPE_NORMAL) return ROPE_OFFSET + uvec2(2 * pair, 2 * pair + 1);
    return ROPE_OFFSET + uvec2(pair, pair + N_DIMS / 2);
}

vec2 load_vec2(uint type, Address row, uvec2 columns) {
    return vec2(load_scalar(type, row, columns.x), load_scalar(type, row, columns.y));
}

void load_pairs(Address row, uint first) {
    UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
        uint pair = min(first + i * SUBGROUP_SIZE, ROW_LENGTH / 2 - 1);
        pairs[i] = Pair(load_vec2(A_TYPE, row, columns_of(pair)), vec2(1), 1);
        if ((FLAGS & HAS_NORM) != 0)
            pairs[i].scale = load_vec2(F32, arguments.norm_scale, columns_of(pair));
        if ((FLAGS & HAS_FREQ_FACTORS) != 0 && pair < N_DIMS / 2)
            pairs[i].factor = Floats(arguments.freq_factors).at[pair];
    }
}

// It expects the first pairs to be loaded.
float inverse_rms(Address row) {
    float squares = 0;
    UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
        if (thread_in_row() + i * SUBGROUP_SIZE < ROW_LENGTH / 2)
            squares += dot(pairs[i].x, pairs[i].x);
    }
    for (uint pair = thread_in_row() + IN_FLIGHT * SUBGROUP_SIZE; pair < ROW_LENGTH / 2;
         pair += SUBGROUP_SIZE) {
        vec2 x = load_vec2(A_TYPE, row, columns_of(pair));
        squares += dot(x, x);
    }
    return inversesqrt(subgroupAdd(squares) / ROW_LENGTH + arguments.epsilon);
}

void store_pairs(Address row, uint first, vec4 positions, float inverse_norm) {
    UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
        uint pair = first + i * SUBGROUP_SIZE;
        vec2 x = pairs[i].x * inverse_norm * pairs[i].scale;
        if (pair < N_DIMS / 2) {
            float theta = theta_of(pair, positions, pairs[i].factor);
            float c = cos(theta), s = sin(theta);
            x = arguments.attn_factor * vec2(x.x * c - x.y * s, x.x * s + x.y * c);
        }
        if (pair >= ROW_LENGTH / 2) break;
        store_scalar(Y_TYPE, row, columns_of(pair).x, x.x);
        store_scalar(Y_TYPE, row, columns_of(pair).y, x.y);
    }
}

void main() {
    if (row_index() >= arguments.count) return;
    uvec3 at = row_coordinates(row_index(), uvec4(0, arguments.heads, arguments.tokens, 0));
    Address source = row_address(arguments.a, at);
    load_pairs(source, thread_in_row());
    vec4 positions = vec4(0);
    UNROLL for (uint plane = 0; plane < (HAS_SECTIONS ? SECTION_COUNT : 1); plane++)
        positions[plane] = load_scalar(I32, arguments.positions, plane * arguments.tokens + at.y);
    if (IDS_TYPE != ABSENT) at.y = load_id(arguments.ids + at.y * (IDS_TYPE == I64 ? 8 : 4));
    float inverse_norm = (FLAGS & HAS_NORM) != 0 ? inverse_rms(source) : 1;
    if (IDS_TYPE != ABSENT && at.y >= arguments.id_limit) return;
    Address target = row_address(arguments.y, at);
    store_pairs(target, thread_in_row(), positions, inverse_norm);
    for (uint first = thread_in_row() + IN_FLIGHT * SUBGROUP_SIZE; first < ROW_LENGTH / 2;
         first += IN_FLIGHT * SUBGROUP_SIZE) {
        load_pairs(source, first);
        store_pairs(target, first, positions, inverse_norm);
    }
}
