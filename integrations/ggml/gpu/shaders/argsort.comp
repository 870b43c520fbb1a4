// ARGSORT, and a router's choice of experts (ROUTING), which fuses SOFT_MAX, ARGSORT and GET_ROWS.
// It is a rank sort: each element counts those before it, which takes no rounds of barriers.
//
// Grid:   A workgroup takes one of `count` rows.
// Reads:  a has contiguous rows of ROW_LENGTH f32.
// Writes: y gets the sorted indices as i32, with ties in their first order. ROUTING sorts
//         descending, and writes the softmax of the N_EXPERT_USED largest to b, contiguously.
//         ROUTING_NORMALIZED divides those by their sum, clamped between the first two of params.
// Needs:  Shared memory holds two words for each element of a row.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "row_reduce.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

const uint ROW_VEC4S = (ROW_LENGTH + 3) / 4,
           ITEMS_PER_THREAD = (4 * ROW_VEC4S + THREADS - 1) / THREADS;

shared uvec4 keys[ROW_VEC4S];
shared float sorted[ROW_LENGTH];

uint key_of(float value) {
    return VARIANT == ASCENDING ? ascending_key(value) : ~ascending_key(value);
}

uint rank_of(uint key, uint index) {
    const uint IN_FLIGHT = 8; // reads in flight
    uvec4 counts = uvec4(0);
    for (uint first = 0; first < ROW_VEC4S; first += IN_FLIGHT) {
        UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
            if (ROW_VEC4S % IN_FLIGHT != 0 && first + i >= ROW_VEC4S) break;
            uvec4 others = keys[first + i];
            UNROLL for (uint j = 0; j < 4; j++)
                counts[j] += uint(4 * (first + i) + j < index ? others[j] <= key : others[j] < key);
        }
    }
    return counts.x + counts.y + counts.z + counts.w;
}

// One subgroup calls this.
void store_top_k_weights() {
    float total = 0, top_k_total = 0;
    for (uint rank = gl_SubgroupInvocationID; rank < ROW_LENGTH; rank += SUBGROUP_SIZE) {
        float weight = exp(sorted[rank] - sorted[0]);
        total += weight;
        if (rank < N_EXPERT_USED) top_k_total += weight;
    }
    total = subgroupAdd(total);
    if (VARIANT == ROUTING_NORMALIZED)
        total *=
            max(min(subgroupAdd(top_k_total) / total, arguments.params[1]), arguments.params[0]);
    for (uint rank = gl_SubgroupInvocationID; rank < N_EXPERT_USED; rank += SUBGROUP_SIZE)
        Floats(arguments.b.address).at[row_index() * N_EXPERT_USED + rank] =
            exp(sorted[rank] - sorted[0]) / total;
}

void main() {
    if (row_index() >= arguments.count) return;
    uvec3 at = row_coordinates(row_index(), VECTOR_OF(arguments.shape));
    float values[ITEMS_PER_THREAD];
    UNROLL for (uint item = 0; item < ITEMS_PER_THREAD; item++) {
        uint i = item * THREADS + thread_in_row();
        values[item] = Floats(row_address(arguments.a, at)).at[min(i, ROW_LENGTH - 1)];
        if (i < 4 * ROW_VEC4S) keys[i / 4][i % 4] = i < ROW_LENGTH ? key_of(values[item]) : ~0u;
    }
    barrier();
    UNROLL for (uint item = 0; item < ITEMS_PER_THREAD; item++) {
        uint i = item * THREADS + thread_in_row();
        if (i >= ROW_LENGTH) break;
        uint rank = rank_of(key_of(values[item]), i);
        if (VARIANT >= ROUTING) sorted[rank] = values[item];
        Words(row_address(arguments.y, at)).at[rank] = i;
    }
    if (VARIANT < ROUTING) return;
    barrier();
    if (gl_SubgroupID == 0) store_top_k_weights();
}
