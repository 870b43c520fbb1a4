// Adds the partial sums of the SPLIT_K workgroups that split k, in a fixed order, and applies the
// epilogue. x is the partial sums. The grid is outputs by batches.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "epilogue.glsl"

void main() {
    uint index = workgroup().x * THREADS + gl_LocalInvocationIndex, batch = workgroup().y;
    uint row = index / arguments.m, feature = index % arguments.m;
    if (row >= arguments.n) return;
    float sum = 0;
    UNROLL for (uint split = 0; split < SPLIT_K; split++)
        sum += load_float(TYPE_F32, find_x(Token(row, batch * SPLIT_K + split)), feature);
    store_output(Token(row, batch), batch / arguments.repeat, feature, sum);
}
