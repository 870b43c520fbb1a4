// LIGHTNING_INDEXER: y = mask + the sum over a token's heads of weight * max(q . k, 0).
//
// Grid:   A workgroup takes THREADS positions of one token, and adjacent workgroups the same ones
//         of the next tokens. A thread keeps its key in registers, and all read the same queries.
// Reads:  q is f32 [sequence][token][head][K_HEAD_SIZE], and `weights` has an f32 for each head.
//         k has a row of floats or of the blocks of blocks.glsl for each position. The mask is
//         f16, and repeats after `masks` sequences.
// Writes: y as contiguous f32 [sequence][token][n_kv].
// Needs:  Rows are contiguous. Those of q and k are aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

#include "blocks.glsl"

layout(push_constant) uniform Push { IndexerArguments arguments; };

const uint K_VEC4S = K_HEAD_SIZE / 4;

#define ROW_OF(operand, stride, i1, i2, i3)                                                        \
    (arguments.operand + uint64_t(i1) * arguments.stride[0] + uint64_t(i2) * arguments.stride[1] + \
     uint64_t(i3) * arguments.stride[2])

float score_of(uint position, uint token, uint sequence) {
    Address key_row = ROW_OF(k, k_stride, 0, position, sequence);
    vec4 key[K_VEC4S];
    UNROLL for (uint i = 0; i < K_VEC4S; i++)
        key[i] = is_quantized(K_TYPE) ? dequantize_vec4(K_TYPE, key_row, 4 * i)
                                      : load_vec4(K_TYPE, key_row, 4 * i);
    Floats weights = Floats(ROW_OF(weights, weight_stride, token, 0, sequence));
    float score = 0;
    for (uint head = 0; head < arguments.heads; head++) {
        Floats4 query = Floats4(ROW_OF(q, q_stride, head, token, sequence));
        vec4 products = vec4(0);
        UNROLL for (uint i = 0; i < K_VEC4S; i++) products += key[i] * query.at[i];
        score += weights.at[head] * max(dot(products, vec4(1)), 0);
    }
    return score;
}

void main() {
    uint tiles = (arguments.n_kv + THREADS - 1) / THREADS;
    uvec3 at = row_coordinates(workgroup_index(), uvec4(0, arguments.tokens, tiles, 0));
    uint token = at.x, position = at.y * THREADS + gl_LocalInvocationIndex, sequence = at.z;
    if (position >= arguments.n_kv || sequence >= arguments.sequences) return;
    float score =
        load_scalar(F16, ROW_OF(mask, mask_stride, token, 0, sequence % arguments.masks), position);
    if (score != MINUS_INFINITY) score += score_of(position, token, sequence);
    Floats(arguments.y + uint64_t(sequence * arguments.tokens + token) * arguments.n_kv * 4)
        .at[position] = score;
}
