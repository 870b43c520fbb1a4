// Flash attention without matrix units; attention.glsl has the contract. It also needs THREADS to
// be a multiple of KV_TILE, and Q_TILE a multiple of their quotient.
//
// Each KV_TILE threads share THREAD_ROWS queries. A thread computes the scores of one position, and
// then accumulates some columns of the values.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

#include "attention.glsl"

const uint THREAD_ROWS = Q_TILE / (THREADS / KV_TILE), Q_VEC4S = K_HEAD_SIZE / 4,
           V_VEC4S = V_HEAD_SIZE / 4;
const uint THREAD_VEC4S = (V_VEC4S + KV_TILE - 1) / KV_TILE;

shared vec4 queries[Q_TILE * Q_VEC4S];
shared float scores[Q_TILE * KV_TILE], probs[Q_TILE * KV_TILE];

uint thread_in_row, first_row;
vec4 acc[THREAD_ROWS * THREAD_VEC4S];
float row_maxes[THREAD_ROWS], row_sums[THREAD_ROWS];

vec4 to_f32(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

// ---- The steps of the main loop ----

void compute_scores(uint first) {
    float dots[THREAD_ROWS], masks[THREAD_ROWS];
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
        dots[r] = 0;
        masks[r] =
            unpackHalf2x16(load_mask(mask_address(query_at(first_row + r)), first + thread_in_row))
                .x;
    }
    for (uint vec8 = 0; vec8 < K_VEC8S; vec8++) {
        uvec4 key = kv_tile[thread_in_row * K_STRIDE + vec8];
        UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
            uint vector = (first_row + r) * Q_VEC4S + 2 * vec8;
            dots[r] +=
                dot(to_f32(key.xy), queries[vector]) + dot(to_f32(key.zw), queries[vector + 1]);
        }
    }
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++)
        scores[(first_row + r) * KV_TILE + thread_in_row] =
            score_of(vec4(dots[r]), vec4(masks[r])).x;
}

void online_softmax() {
    float rescale = update_acc_prescale();
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
        uint row = (first_row + r) * KV_TILE;
        float row_max = row_maxes[r];
        for (uint i = 0; i < KV_TILE; i++) row_max = max(row_max, scores[row + i]);
        probs[row + thread_in_row] = exp2(scores[row + thread_in_row] - row_max);
        float correction = exp2(row_maxes[r] - row_max);
        row_maxes[r] = row_max;
        row_sums[r] *= correction;
        UNROLL for (uint q = 0; q < THREAD_VEC4S; q++)
            acc[r * THREAD_VEC4S + q] *= correction * rescale;
    }
}

void multiply_pv() {
    for (uint position = 0; position < KV_TILE; position++) {
        UNROLL for (uint q = 0; q < THREAD_VEC4S; q++) {
            uint vector = min(q * KV_TILE + thread_in_row, V_VEC4S - 1);
            uvec4 vec8 = kv_tile[V_OFFSET + position * V_STRIDE + vector / 2];
            vec4 value = to_f32(vector % 2 == 0 ? vec8.xy : vec8.zw);
            UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
                float prob = probs[(first_row + r) * KV_TILE + position];
                acc[r * THREAD_VEC4S + q] += prob * value;
                if (q == 0) row_sums[r] += prob;
            }
        }
    }
}

void main() {
    thread_in_row = gl_LocalInvocationIndex % KV_TILE;
    first_row = gl_LocalInvocationIndex / KV_TILE * THREAD_ROWS;
    start_kv_cache();
    prefetch_tile(first_position());
    for (uint i = gl_LocalInvocationIndex; i < Q_TILE * Q_VEC4S; i += THREADS)
        queries[i] = Floats4(query_address(query_at(i / Q_VEC4S))).at[i % Q_VEC4S];
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) row_maxes[r] = EMPTY_MAX, row_sums[r] = 0;
    UNROLL for (uint i = 0; i < THREAD_ROWS * THREAD_VEC4S; i++) acc[i] = vec4(0);

    for (uint first = first_position(); first < end_position(); first += KV_TILE) {
        find_tile_amax(first);
        barrier();
        stage_tile(first);
        barrier();
        if (first + KV_TILE < end_position()) prefetch_tile(first + KV_TILE);
        compute_scores(first);
        barrier();
        online_softmax();
        barrier();
        multiply_pv();
    }

    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
        Query query = query_at(first_row + r);
        UNROLL for (uint q = 0; q < THREAD_VEC4S; q++) {
            if (query.is_valid && q * KV_TILE + thread_in_row < V_VEC4S)
                Floats4(result_address(query)).at[q * KV_TILE + thread_in_row] =
                    acc[r * THREAD_VEC4S + q] * output_scale(row_sums[r]);
        }
        if (thread_in_row == 0) store_softmax_state(query, row_maxes[r], row_sums[r]);
    }
}
