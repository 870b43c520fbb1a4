// Flash attention without matrix units; attention.glsl has the contract. It also needs THREADS to
// be a multiple of KV_TILE, and Q_TILE a multiple of their quotient. A strip has four columns
// for each of KV_TILE threads.
//
// Each KV_TILE threads share THREAD_ROWS queries. A thread computes the scores of one position, and
// then accumulates some columns of the values.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

#define STRIP_THREADS THREADS
#define STRIP_THREAD gl_LocalInvocationIndex
#include "attention.glsl"

const uint THREAD_ROWS = Q_TILE / (THREADS / KV_TILE), Q_VEC4S = K_HEAD_SIZE / 4,
           V_VEC4S = V_HEAD_SIZE / 4;
const uint THREAD_VEC4S = (V_VEC4S + KV_TILE - 1) / KV_TILE;

shared vec4 queries[Q_TILE * Q_VEC4S];
shared float scores[Q_TILE * KV_TILE], probs[Q_TILE * KV_TILE];

uint thread_in_row, first_row;
vec4 acc[THREAD_ROWS * THREAD_VEC4S];
float dots[THREAD_ROWS], masks[THREAD_ROWS], row_maxes[THREAD_ROWS], row_sums[THREAD_ROWS];

vec4 to_f32(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

// ---- The steps of the main loop ----

void start_scores(uint first) {
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
        dots[r] = 0;
        masks[r] =
            unpackHalf2x16(load_mask(mask_address(query_at(first_row + r)), first + thread_in_row))
                .x;
    }
}

// kv_tile starts with so many vec8s of each key, from first_vec8 on.
void multiply_qk(uint first_vec8, uint vec8s, uint stride) {
    for (uint vec8 = 0; vec8 < vec8s; vec8++) {
        uvec4 key = kv_tile[thread_in_row * stride + vec8];
        UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
            uint vector = (first_row + r) * Q_VEC4S + 2 * (first_vec8 + vec8);
            dots[r] +=
                dot(to_f32(key.xy), queries[vector]) + dot(to_f32(key.zw), queries[vector + 1]);
        }
    }
}

void store_scores() {
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++)
        scores[(first_row + r) * KV_TILE + thread_in_row] =
            score_of(query_at(first_row + r), vec4(dots[r]), vec4(masks[r])).x;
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

// It adds one position's value to this thread's q-th vec4 of accumulators.
void accumulate(uint position, uint q, uint row_offset, uint vector) {
    uvec4 vec8 = kv_tile[row_offset + vector / 2];
    vec4 value = to_f32(vector % 2 == 0 ? vec8.xy : vec8.zw);
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
        float prob = probs[(first_row + r) * KV_TILE + position];
        acc[r * THREAD_VEC4S + q] += prob * value;
        if (q == 0) row_sums[r] += prob;
    }
}

void attend_to_tile(uint first) {
    stage_tile(first);
    barrier();
    if (first + KV_TILE < end_position()) prefetch_tile(first + KV_TILE);
    start_scores(first);
    multiply_qk(0, K_VEC8S, K_STRIDE);
    store_scores();
    barrier();
    online_softmax();
    barrier();
    for (uint position = 0; position < KV_TILE; position++) {
        UNROLL for (uint q = 0; q < THREAD_VEC4S; q++)
            accumulate(position, q, V_OFFSET + position * V_STRIDE,
                       min(q * KV_TILE + thread_in_row, V_VEC4S - 1));
    }
}

// `q` is a constant, since NVIDIA's compiler unrolls no loop that has a barrier.
void multiply_value_strip(uint first, uint q) {
    if (q >= THREAD_VEC4S) return;
    barrier();
    stage_strip(0);
    barrier();
    if (q + 1 < THREAD_VEC4S) prefetch_strip(VALUES, first, (q + 1) * STRIP_WIDTH, V_VEC8S);
    for (uint position = 0; position < KV_TILE; position++)
        accumulate(position, q % THREAD_VEC4S, position * STRIP_STRIDE, thread_in_row);
}

void attend_in_strips(uint first) {
    update_prescales();
    prefetch_strip(KEYS, first, 0, K_VEC8S);
    start_scores(first);
    for (uint vec8 = 0; vec8 < K_VEC8S; vec8 += STRIP_WIDTH) {
        if (vec8 > 0) barrier();
        stage_strip(0);
        barrier();
        if (vec8 + STRIP_WIDTH < K_VEC8S) prefetch_strip(KEYS, first, vec8 + STRIP_WIDTH, K_VEC8S);
        multiply_qk(vec8, min(STRIP_WIDTH, K_VEC8S - vec8), STRIP_STRIDE);
    }
    prefetch_strip(VALUES, first, 0, V_VEC8S);
    store_scores();
    barrier();
    online_softmax();
    multiply_value_strip(first, 0), multiply_value_strip(first, 1);
    multiply_value_strip(first, 2), multiply_value_strip(first, 3);
}

void main() {
    thread_in_row = gl_LocalInvocationIndex % KV_TILE;
    first_row = gl_LocalInvocationIndex / KV_TILE * THREAD_ROWS;
    start_kv_cache();
    if (!IN_STRIPS) prefetch_tile(first_position());
    for (uint i = gl_LocalInvocationIndex; i < Q_TILE * Q_VEC4S; i += THREADS)
        queries[i] = Floats4(query_address(query_at(i / Q_VEC4S))).at[i % Q_VEC4S];
    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) row_maxes[r] = EMPTY_MAX, row_sums[r] = 0;
    UNROLL for (uint i = 0; i < THREAD_ROWS * THREAD_VEC4S; i++) acc[i] = vec4(0);

    for (uint first = first_position(); first < end_position(); first += KV_TILE) {
        find_tile_amax(first);
        barrier();
        if (IN_STRIPS)
            attend_in_strips(first);
        else
            attend_to_tile(first);
    }

    UNROLL for (uint r = 0; r < THREAD_ROWS; r++) {
        Query query = query_at(first_row + r);
        if ((FLAGS & HAS_SINKS) != 0) row_sums[r] += sink_weight(query, row_maxes[r]);
        UNROLL for (uint q = 0; q < THREAD_VEC4S; q++) {
            if (query.is_valid && q * KV_TILE + thread_in_row < V_VEC4S)
                Floats4(result_address(query)).at[q * KV_TILE + thread_in_row] =
                    acc[r * THREAD_VEC4S + q] * output_scale(row_sums[r]);
        }
        if (thread_in_row == 0) store_softmax_state(query, row_maxes[r], row_sums[r]);
    }
}
