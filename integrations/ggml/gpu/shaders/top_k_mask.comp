// TOP_K_MASK: y is the mask at the chosen positions, and minus infinity elsewhere.
//
// Grid:   A workgroup takes one of `count` rows. A position may be chosen twice, so the choices
//         are first gathered as bits in shared memory.
// Reads:  The mask is of Y_TYPE, and is broadcast from mask_shape. The rest is contiguous. Each row
//         has k i32 in top_k, which name candidates. A candidate is a position, or a row of
//         block_size positions in `blocks`. One whose f32 in the row's `scores` is minus infinity
//         does not count. Each row has extra_count more positions in `extra`.
// Writes: y, contiguously. Candidates and positions that are out of range are ignored.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { TopKMaskArguments arguments; };

const uint WORDS = 2048, SPAN = 32 * WORDS;

shared uint chosen[WORDS];

// The bits stand for the positions from `first` on.
void choose(uint position, uint first) {
    uint bit = position - first;
    if (bit < SPAN) atomicOr(chosen[bit / 32], 1u << bit % 32);
}

void gather_choices(uint64_t row, uint first) {
    uint size = arguments.block_size;
    for (uint i = gl_LocalInvocationIndex; i < arguments.k * size; i += THREADS) {
        uint candidate = Words(arguments.top_k + row * arguments.k * 4).at[i / size];
        if (candidate >= arguments.candidates) continue;
        Floats scores = Floats(arguments.scores + row * arguments.candidates * 4);
        if (arguments.scores != 0 && !(scores.at[candidate] > MINUS_INFINITY)) continue;
        if (arguments.blocks != 0)
            choose(Words(arguments.blocks).at[candidate * size + i % size], first);
        else
            choose(candidate, first);
    }
    for (uint i = gl_LocalInvocationIndex; i < arguments.extra_count; i += THREADS)
        choose(Words(arguments.extra + row * arguments.extra_count * 4).at[i], first);
}

void main() {
    uint row = workgroup_index(), columns = arguments.shape[0];
    if (row >= arguments.count) return;
    uvec3 at = row_coordinates(row, VECTOR_OF(arguments.shape));
    Address mask = row_address(arguments.mask, at % VECTOR_OF(arguments.mask_shape).yzw);
    Address y = arguments.y + uint64_t(row) * columns * (Y_TYPE == F32 ? 4 : 2);
    for (uint first = 0; first < columns; first += SPAN) {
        for (uint i = gl_LocalInvocationIndex; i < WORDS; i += THREADS) chosen[i] = 0;
        barrier();
        gather_choices(row, first);
        barrier();
        for (uint i = gl_LocalInvocationIndex; i < min(SPAN, columns - first); i += THREADS) {
            bool is_chosen = (chosen[i / 32] >> i % 32 & 1) != 0;
            store_scalar(Y_TYPE, y, first + i,
                         is_chosen ? load_scalar(Y_TYPE, mask, first + i) : MINUS_INFINITY);
        }
        barrier();
    }
}
