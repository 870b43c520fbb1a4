// The reduction after a product whose k was split over SPLIT_K workgroups.
//
// Grid:   Its first axis has a thread for each of the m * n outputs of a batch, and its second axis
//         counts the batches.
// Reads:  x holds the f32 partial sums, as [batch][split][token][row]. The epilogue reads the bias
//         and `extra`.
// Writes: It adds the splits in a fixed order, and writes y through the epilogue.
// Edges:  Threads past the last output do nothing. Operands need only their elements' alignment.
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
