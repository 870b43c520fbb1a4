// CUMSUM, ARGMAX and TOP_K, for rows of any length.
//
// Grid:   A workgroup takes one of `count` rows, THREADS columns at a time.
// Reads:  a has contiguous rows of f32, with at most 2^24 columns, which floats count exactly.
// Writes: y, contiguously, with `results` elements for each row. ARGMAX gives the last of several
//         largest, as ggml does. TOP_K gives the first of equal ones, and does not sort its result.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "row_reduce.glsl"

layout(push_constant) uniform Push { ScanArguments arguments; };

const uint DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

shared vec2 subgroup_totals[THREADS / SUBGROUP_SIZE];
shared uint histogram[DIGITS];
shared uvec2 chosen_digit; // and how many of the keys that have it are still wanted

Floats row;
Address result;
uint columns;

// It returns `total` plus the values of all threads up to this one, and adds all to `total`.
vec2 running_sum(vec2 value, inout vec2 total) {
    value = subgroupInclusiveAdd(value);
    barrier();
    if (gl_SubgroupInvocationID == SUBGROUP_SIZE - 1) subgroup_totals[gl_SubgroupID] = value;
    barrier();
    vec2 before = vec2(0);
    for (uint i = 0; i < THREADS / SUBGROUP_SIZE; i++) {
        if (i == gl_SubgroupID) before = total;
        total += subgroup_totals[i];
    }
    return before + value;
}

void cumsum() {
    vec2 total = vec2(0);
    for (uint first = 0; first < columns; first += THREADS) {
        uint column = first + thread_in_row();
        float sum = running_sum(vec2(column < columns ? row.at[column] : 0, 0), total).x;
        if (column < columns) Floats(result).at[column] = sum;
    }
}

void argmax() {
    float largest = MINUS_INFINITY, place = 0;
    for (uint column = thread_in_row(); column < columns; column += THREADS) {
        float value = row.at[column];
        if (value >= largest) largest = value, place = column;
    }
    place = row_max(largest == row_max(largest) ? place : 0);
    if (thread_in_row() == 0) Words(result).at[0] = uint(place);
}

// Larger values have smaller keys.
uint key_at(uint column) { return ~ascending_key(row.at[column]); }

// A radix select. It gives the key of the last result, and how many results have that key.
uvec2 find_last_key() {
    uint prefix = 0, wanted = arguments.results;
    for (int shift = 32 - int(DIGIT_BITS); shift >= 0; shift -= int(DIGIT_BITS)) {
        for (uint digit = thread_in_row(); digit < DIGITS; digit += THREADS) histogram[digit] = 0;
        barrier();
        for (uint column = thread_in_row(); column < columns; column += THREADS) {
            uint digits = key_at(column) >> shift;
            if (digits / DIGITS == prefix) atomicAdd(histogram[digits % DIGITS], 1);
        }
        barrier();
        vec2 total = vec2(0);
        for (uint first = 0; first < DIGITS; first += THREADS) {
            uint digit = first + thread_in_row(), count = digit < DIGITS ? histogram[digit] : 0;
            uint before = uint(running_sum(vec2(count, 0), total).x) - count;
            if (before < wanted && wanted <= before + count)
                chosen_digit = uvec2(digit, wanted - before);
        }
        barrier();
        prefix = prefix * DIGITS + chosen_digit.x;
        wanted = chosen_digit.y;
    }
    return uvec2(prefix, wanted);
}

// Running sums place the results, where atomic counters would give another order in each run.
void top_k() {
    uvec2 last = find_last_key();
    vec2 total = vec2(0);
    for (uint first = 0; first < columns; first += THREADS) {
        uint column = first + thread_in_row(), key = key_at(min(column, columns - 1));
        bool is_larger = column < columns && key < last.x;
        bool is_tie = column < columns && key == last.x;
        uvec2 counts = uvec2(running_sum(vec2(is_larger, is_tie), total));
        if (is_larger) Words(result).at[counts.x - 1] = column;
        if (is_tie && counts.y <= last.y)
            Words(result).at[arguments.results - last.y + counts.y - 1] = column;
    }
}

void main() {
    if (row_index() >= arguments.count) return;
    row = Floats(
        row_address(arguments.a, row_coordinates(row_index(), VECTOR_OF(arguments.shape))));
    result = arguments.y + uint64_t(row_index()) * arguments.results * 4;
    columns = arguments.shape[0];
    if (VARIANT == CUMSUM) cumsum();
    if (VARIANT == ARGMAX) argmax();
    if (VARIANT == TOP_K) top_k();
}
