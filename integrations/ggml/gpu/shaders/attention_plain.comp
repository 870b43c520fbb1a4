// Attention without matrix units. A crew of TILE threads owns a few rows. Each of them takes one
// position for the scores, and then some columns for the sums.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

#include "attention.glsl"

const uint OWN_ROWS = ROWS / (THREADS / TILE), Q_QUADS = LENGTH / 4, V_QUADS = OTHER_LENGTH / 4;
const uint OWN_QUADS = (V_QUADS + TILE - 1) / TILE;

shared vec4 queries[ROWS * Q_QUADS];
shared float scores[ROWS * TILE], weights[ROWS * TILE];

uint member, first_row;
vec4 sums[OWN_ROWS * OWN_QUADS];
float peaks[OWN_ROWS], totals[OWN_ROWS];

vec4 widen(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

void compute_scores(uint first) {
    float dots[OWN_ROWS], masks[OWN_ROWS];
    UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
        dots[r] = 0;
        masks[r] = unpackHalf2x16(load_mask(find_mask(query_at(first_row + r)), first + member)).x;
    }
    for (uint eight = 0; eight < K_EIGHTS; eight++) {
        uvec4 key = tiles[member * K_PITCH + eight];
        UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
            uint quad = (first_row + r) * Q_QUADS + 2 * eight;
            dots[r] += dot(widen(key.xy), queries[quad]) + dot(widen(key.zw), queries[quad + 1]);
        }
    }
    UNROLL for (uint r = 0; r < OWN_ROWS; r++) scores[(first_row + r) * TILE + member] =
        score_of(vec4(dots[r]), vec4(masks[r])).x;
}

void compute_weights() {
    float rescale = rescale_sums();
    UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
        uint row = (first_row + r) * TILE;
        float peak = peaks[r];
        for (uint i = 0; i < TILE; i++) peak = max(peak, scores[row + i]);
        weights[row + member] = exp2(scores[row + member] - peak);
        float shrink = exp2(peaks[r] - peak);
        peaks[r] = peak;
        totals[r] *= shrink;
        UNROLL for (uint q = 0; q < OWN_QUADS; q++) sums[r * OWN_QUADS + q] *= shrink * rescale;
    }
}

void add_values() {
    for (uint position = 0; position < TILE; position++) {
        UNROLL for (uint q = 0; q < OWN_QUADS; q++) {
            uint quad = min(q * TILE + member, V_QUADS - 1);
            uvec4 eight = tiles[FIRST_VALUE + position * V_PITCH + quad / 2];
            vec4 value = widen(quad % 2 == 0 ? eight.xy : eight.zw);
            UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
                float weight = weights[(first_row + r) * TILE + position];
                sums[r * OWN_QUADS + q] += weight * value;
                if (q == 0) totals[r] += weight;
            }
        }
    }
}

void main() {
    member = gl_LocalInvocationIndex % TILE;
    first_row = gl_LocalInvocationIndex / TILE * OWN_ROWS;
    find_cache();
    fetch_tile(first_position());
    for (uint i = gl_LocalInvocationIndex; i < ROWS * Q_QUADS; i += THREADS)
        queries[i] = Floats4(find_query(query_at(i / Q_QUADS))).at[i % Q_QUADS];
    UNROLL for (uint r = 0; r < OWN_ROWS; r++) peaks[r] = NO_PEAK, totals[r] = 0;
    UNROLL for (uint i = 0; i < OWN_ROWS * OWN_QUADS; i++) sums[i] = vec4(0);

    for (uint first = first_position(); first < end_position(); first += TILE) {
        measure_tile(first);
        barrier();
        publish_tile(first);
        barrier();
        if (first + TILE < end_position()) fetch_tile(first + TILE);
        compute_scores(first);
        barrier();
        compute_weights();
        barrier();
        add_values();
    }

    UNROLL for (uint r = 0; r < OWN_ROWS; r++) {
        Query query = query_at(first_row + r);
        UNROLL for (uint q = 0; q < OWN_QUADS; q++) {
            if (query.is_real && q * TILE + member < V_QUADS)
                Floats4(find_result(query)).at[q * TILE + member] =
                    sums[r * OWN_QUADS + q] * result_gain(totals[r]);
        }
        if (member == 0) store_weights(query, peaks[r], totals[r]);
    }
}
