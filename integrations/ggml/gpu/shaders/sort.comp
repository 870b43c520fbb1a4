// Writes to y the order of each row of a. To route experts, it also writes to b the softmax of the
// OTHER_LENGTH largest. Each element counts those before it, which needs no rounds and no barriers.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "team.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

shared uint keys[LENGTH];
shared float chosen[OTHER_LENGTH];

// Integers order NaNs too, so that the result is always a permutation.
uint key_of(float value) {
    uint bits = floatBitsToUint(value), key = bits >> 31 != 0 ? ~bits : bits | 0x80000000u;
    return VARIANT == ASCENDING ? key : ~key;
}

void main() {
    if (team_number() >= arguments.count) return;
    uvec3 at = row_coordinates(team_number(), VECTOR_OF(arguments.shape));
    Floats row = Floats(find_row(arguments.a, at));
    float peak = row.at[0], total = 0;
    for (uint i = team_member(); i < LENGTH; i += THREADS) {
        keys[i] = key_of(row.at[i]);
        peak = max(peak, row.at[i]);
    }
    barrier();
    if (VARIANT >= ROUTE) peak = team_max(peak);

    for (uint i = team_member(); i < LENGTH; i += THREADS) {
        uint key = keys[i], rank = 0;
        for (uint j = 0; j < LENGTH; j++) rank += uint(keys[j] < key || (keys[j] == key && j < i));
        float weight = exp(row.at[i] - peak);
        total += weight;
        if (VARIANT >= ROUTE && rank < OTHER_LENGTH) chosen[rank] = weight;
        Words(find_row(arguments.y, at)).at[rank] = i;
    }
    if (VARIANT < ROUTE) return;
    barrier();
    total = team_sum(total);
    if (VARIANT == ROUTE_AND_NORMALIZE) {
        float sum = 0;
        for (uint rank = 0; rank < OTHER_LENGTH; rank++) sum += chosen[rank];
        total *= max(min(sum / total, arguments.second), arguments.first);
    }
    for (uint rank = team_member(); rank < OTHER_LENGTH; rank += THREADS)
        Floats(arguments.b.address).at[team_number() * OTHER_LENGTH + rank] = chosen[rank] / total;
}
