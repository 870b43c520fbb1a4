// ADD_ID: adds to the result of each expert its bias.
//
// Grid:   A thread computes VEC_SIZE elements, and `count` threads have work.
// Reads:  a is f32 [token][slot][column], `ids` is i32 [token][slot], and `biases` has a row of
//         B_TYPE for each id below id_limit. Any other id, such as -1, adds nothing.
// Writes: y as f32, which may be a itself.
// Needs:  If VEC_SIZE is 4, rows are contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { AddIdArguments arguments; };

void main() {
    uint thread = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uvec4 at = coordinates(thread * VEC_SIZE, VECTOR_OF(arguments.shape));
    uint id = load_id(row_address(arguments.ids, uvec3(at.z, 0, 0)) +
                      uint64_t(at.y) * arguments.ids.stride[0]);
    vec4 sum = load(F32, arguments.a, row_address(arguments.a, at.yzw), at.x);
    if (id < arguments.id_limit)
        sum += load(B_TYPE, arguments.biases, row_address(arguments.biases, uvec3(id, 0, 0)), at.x);
    store(F32, arguments.y, row_address(arguments.y, at.yzw), at.x, sum);
}
