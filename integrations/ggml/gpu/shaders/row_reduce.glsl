// Reductions over the THREADS_PER_ROW threads that share a row. Those are one subgroup for a short
// row, or else the whole workgroup.

shared float subgroup_results[THREADS / SUBGROUP_SIZE];

uint row_index() {
    return workgroup_index() * (THREADS / THREADS_PER_ROW) +
           (THREADS_PER_ROW == SUBGROUP_SIZE ? gl_SubgroupID : 0);
}

uint thread_in_row() {
    return gl_SubgroupInvocationID +
           (THREADS_PER_ROW == SUBGROUP_SIZE ? 0 : gl_SubgroupID * SUBGROUP_SIZE);
}

// All of the row's threads must call it, and all get the same bits.
float reduce_row(bool adds, float value) {
    value = adds ? subgroupAdd(value) : subgroupMax(value);
    if (THREADS_PER_ROW == SUBGROUP_SIZE) return value;
    barrier();
    if (subgroupElect()) subgroup_results[gl_SubgroupID] = value;
    barrier();
    value = adds ? 0 : subgroup_results[0];
    for (uint i = gl_SubgroupInvocationID; i < THREADS / SUBGROUP_SIZE; i += SUBGROUP_SIZE)
        value = adds ? value + subgroup_results[i] : max(value, subgroup_results[i]);
    return adds ? subgroupAdd(value) : subgroupMax(value);
}

float row_sum(float value) { return reduce_row(true, value); }

float row_max(float value) { return reduce_row(false, value); }
