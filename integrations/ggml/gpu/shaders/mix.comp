// Adds up a token's OTHER_LENGTH experts by their weights, and the residual if there is one.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { MixArguments arguments; };

void main() {
    uint thread = workgroup_number() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uint column = thread * WIDTH % arguments.columns, token = thread * WIDTH / arguments.columns;
    vec4 sum = vec4(0);
    UNROLL for (uint slot = 0; slot < OTHER_LENGTH; slot++) {
        uvec3 at = uvec3(slot, token, 0);
        sum += load(F32, arguments.experts, find_row(arguments.experts, at), column) *
               Floats(find_row(arguments.weights, at)).at[0];
    }
    uvec3 at = uvec3(token, 0, 0);
    if (B_TYPE != ABSENT)
        sum += load(B_TYPE, arguments.residual, find_row(arguments.residual, at), column);
    store(F32, arguments.y, find_row(arguments.y, at), column, sum);
}
