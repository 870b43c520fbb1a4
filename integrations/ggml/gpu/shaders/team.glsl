// The threads that share one row: a subgroup for a short row, or else the whole workgroup.

shared float subgroup_results[THREADS / LANES];

uint team_number() {
    return workgroup_number() * (THREADS / TEAM) + (TEAM == LANES ? gl_SubgroupID : 0);
}

uint team_member() { return gl_SubgroupInvocationID + (TEAM == LANES ? 0 : gl_SubgroupID * LANES); }

// Every member gets the same bits.
float team_reduce(bool adds, float value) {
    value = adds ? subgroupAdd(value) : subgroupMax(value);
    if (TEAM == LANES) return value;
    barrier();
    if (subgroupElect()) subgroup_results[gl_SubgroupID] = value;
    barrier();
    value = adds ? 0 : subgroup_results[0];
    for (uint i = gl_SubgroupInvocationID; i < THREADS / LANES; i += LANES)
        value = adds ? value + subgroup_results[i] : max(value, subgroup_results[i]);
    return adds ? subgroupAdd(value) : subgroupMax(value);
}

float team_sum(float value) { return team_reduce(true, value); }

float team_max(float value) { return team_reduce(false, value); }
