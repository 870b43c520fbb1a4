// Writes to y the order of each row of a. To route experts, it also writes to b the softmax of the
// OTHER_LENGTH largest. Each element counts those before it, which needs no rounds and no barriers.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "team.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

const uint QUADS = (LENGTH + 3) / 4, OWN = (4 * QUADS + THREADS - 1) / THREADS;

shared uvec4 keys[QUADS];
shared float in_order[LENGTH];

// Integers order NaNs too, so that the result is always a permutation.
uint key_of(float value) {
    uint bits = floatBitsToUint(value), key = bits >> 31 != 0 ? ~bits : bits | 0x80000000u;
    return VARIANT == ASCENDING ? key : ~key;
}

uint rank_of(uint key, uint index) {
    const uint AT_ONCE = 8; // reads in flight
    uvec4 counts = uvec4(0);
    for (uint first = 0; first < QUADS; first += AT_ONCE) {
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            if (QUADS % AT_ONCE != 0 && first + i >= QUADS) break;
            uvec4 four = keys[first + i];
            UNROLL for (uint j = 0; j < 4; j++) counts[j] +=
                uint(4 * (first + i) + j < index ? four[j] <= key : four[j] < key);
        }
    }
    return counts.x + counts.y + counts.z + counts.w;
}

// By one subgroup.
void weigh_chosen() {
    float total = 0, of_chosen = 0;
    for (uint rank = gl_SubgroupInvocationID; rank < LENGTH; rank += LANES) {
        float weight = exp(in_order[rank] - in_order[0]);
        total += weight;
        if (rank < OTHER_LENGTH) of_chosen += weight;
    }
    total = subgroupAdd(total);
    if (VARIANT == ROUTE_AND_NORMALIZE)
        total *= max(min(subgroupAdd(of_chosen) / total, arguments.second), arguments.first);
    for (uint rank = gl_SubgroupInvocationID; rank < OTHER_LENGTH; rank += LANES)
        Floats(arguments.b.address).at[team_number() * OTHER_LENGTH + rank] =
            exp(in_order[rank] - in_order[0]) / total;
}

void main() {
    if (team_number() >= arguments.count) return;
    uvec3 at = row_coordinates(team_number(), VECTOR_OF(arguments.shape));
    float values[OWN];
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * THREADS + team_member();
        values[own] = Floats(find_row(arguments.a, at)).at[min(i, LENGTH - 1)];
        if (i < 4 * QUADS) keys[i / 4][i % 4] = i < LENGTH ? key_of(values[own]) : ~0u;
    }
    barrier();
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * THREADS + team_member();
        if (i >= LENGTH) break;
        uint rank = rank_of(key_of(values[own]), i);
        if (VARIANT >= ROUTE) in_order[rank] = values[own];
        Words(find_row(arguments.y, at)).at[rank] = i;
    }
    if (VARIANT < ROUTE) return;
    barrier();
    if (gl_SubgroupID == 0) weigh_chosen();
}
