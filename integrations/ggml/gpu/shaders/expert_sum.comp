// The end of a mixture of experts: the weighted sum of each token's experts, plus a residual.
//
// Grid:   A thread computes VEC_SIZE columns of one token, and `count` threads have work.
// Reads:  `experts` is f32 [token][N_EXPERT_USED][columns], and `weights` has one f32 for each of
//         those rows. `residual` is of B_TYPE, unless that is ABSENT. HAS_SHARED_EXPERT adds
//         contiguous f32 of y's shape, which HAS_GATE multiplies by one f32 for each token.
// Writes: y as f32 [token][columns], which may be the residual or the shared expert itself.
// Needs:  If VEC_SIZE is 4, rows are contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { ExpertSumArguments arguments; };

void main() {
    uint thread = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uint column = thread * VEC_SIZE % arguments.columns,
         token = thread * VEC_SIZE / arguments.columns;
    vec4 sum = vec4(0);
    UNROLL for (uint slot = 0; slot < N_EXPERT_USED; slot++) {
        uvec3 at = uvec3(slot, token, 0);
        sum += load(F32, arguments.experts, row_address(arguments.experts, at), column) *
               Floats(row_address(arguments.weights, at)).at[0];
    }
    if ((FLAGS & HAS_SHARED_EXPERT) != 0) {
        Address place = arguments.shared_expert + uint64_t(thread) * (4 * VEC_SIZE);
        sum += (VEC_SIZE == 4 ? Floats4(place).at[0] : vec4(Floats(place).at[0])) *
               ((FLAGS & HAS_GATE) != 0 ? Floats(arguments.gates).at[token] : 1);
    }
    uvec3 at = uvec3(token, 0, 0);
    if (B_TYPE != ABSENT)
        sum += load(B_TYPE, arguments.residual, row_address(arguments.residual, at), column);
    store(F32, arguments.y, row_address(arguments.y, at), column, sum);
}
