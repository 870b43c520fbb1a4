// Flash attention on matrix units; attention.glsl has the contract. It also needs K_HEAD_SIZE to be
// a multiple of MMA_K, and the queries of all warps to fit in the shared memory of one tile.
//
// A warp owns MMA_M queries, which stay in registers with their accumulators. With few queries,
// several warps take the same ones and divide the values' columns. Vulkan does not say which lane
// holds which element of a fragment, so the scores go through shared memory, where LANES_PER_ROW
// lanes share the softmax of each row.
//
// Long heads fit in neither shared memory nor one warp's registers. With IN_STRIPS, all warps take
// the same queries, and divide the keys' columns too. Each stages its own strips, of which it has
// at most 6 of keys and 4 of values, and they meet only to add up their scores.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_shuffle : require
#pragma use_vulkan_memory_model

#include "common.glsl"

#define STRIP_THREADS SUBGROUP_SIZE
#define STRIP_THREAD gl_SubgroupInvocationID
#include "attention.glsl"

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, MMA_M, MMA_K, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, MMA_K, MMA_N, gl_MatrixUseB>
#define FragmentC coopmat<float, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

const uint LANES_PER_ROW = SUBGROUP_SIZE / MMA_M, LANE_VEC8S = KV_TILE / 8 / LANES_PER_ROW;
const uint WARPS = THREADS / SUBGROUP_SIZE, WARPS_M = Q_TILE / MMA_M;
const uint WARP_COLUMNS = V_HEAD_SIZE / (WARPS / WARPS_M);
// The warps that divide a key, and what each has of it.
const uint WARPS_K = IN_STRIPS ? WARPS : 1, Q_VEC8S = K_VEC8S / WARPS_K, Q_STRIDE = Q_VEC8S + 1;
const uint Q_FRAGMENTS = K_HEAD_SIZE / WARPS_K / MMA_K, ACC_FRAGMENTS = WARP_COLUMNS / MMA_N;
const uint SCORE_FRAGMENTS = KV_TILE / MMA_N, PROB_FRAGMENTS = KV_TILE / MMA_K;
const uint SCORE_STRIDE = KV_TILE / 4 + 1, PROB_STRIDE = KV_TILE / 8 + 1;

// Each warp has its own rows of these.
const uint SHARED_ROWS = WARPS * MMA_M;
shared vec4 scores[SHARED_ROWS * SCORE_STRIDE];
shared uvec4 probs[SHARED_ROWS * PROB_STRIDE];
shared float corrections[SHARED_ROWS];
shared uint last_unmasked_tile;

FragmentA queries[Q_FRAGMENTS];
FragmentC acc[ACC_FRAGMENTS];
uint warp_row, lane_row, lane_in_row, first_column;
float row_max = EMPTY_MAX, row_sum = 0, query_prescale = 1;
Address mask_row;
uvec4 mask[LANE_VEC8S], next_mask[LANE_VEC8S];

// It shows each lane what the others have written to shared memory.
void warp_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                   gl_SemanticsAcquireRelease);
}

uvec4 to_f16(vec4 low, vec4 high) {
    return uvec4(packFloat2x16(f16vec2(low.xy)), packFloat2x16(f16vec2(low.zw)),
                 packFloat2x16(f16vec2(high.xy)), packFloat2x16(f16vec2(high.zw)));
}

// ---- Loads ----

uint first_key_vec8() { return gl_SubgroupID % WARPS_K * Q_VEC8S; }

// Where this warp's queries, and then its strips, are in kv_tile.
uint warp_offset() { return gl_SubgroupID * (IN_STRIPS ? TILE_VEC8S / WARPS : MMA_M * Q_STRIDE); }

// The queries pass through kv_tile, which the main loop has not begun to use.
void load_queries(Query query) {
    Floats4 source = Floats4(query_address(query));
    const uint LOADS = (Q_VEC8S + LANES_PER_ROW - 1) / LANES_PER_ROW;
    // With an f16 cache, ggml rounds the queries to f16 as they are, too.
    if (K_TYPE != F16) {
        uint amax = 0;
        for (uint vector = lane_in_row; vector < 2 * K_VEC8S; vector += LANES_PER_ROW)
            amax = max(amax, finite_amax(source.at[vector]));
        UNROLL for (uint bit = 1; bit < LANES_PER_ROW; bit *= 2)
            amax = max(amax, subgroupShuffleXor(amax, bit));
        query_prescale = prescale_for(amax);
    }
    uvec4 vec8s[LOADS];
    UNROLL for (uint i = 0; i < LOADS; i++) {
        uint vec8 = first_key_vec8() + min(i * LANES_PER_ROW + lane_in_row, Q_VEC8S - 1);
        vec8s[i] =
            to_f16(source.at[2 * vec8] * query_prescale, source.at[2 * vec8 + 1] * query_prescale);
    }
    UNROLL for (uint i = 0; i < LOADS; i++) {
        uint vec8 = i * LANES_PER_ROW + lane_in_row;
        if (vec8 < Q_VEC8S) kv_tile[warp_offset() + lane_row % MMA_M * Q_STRIDE + vec8] = vec8s[i];
    }
    warp_barrier();
    UNROLL for (uint i = 0; i < Q_FRAGMENTS; i++)
        coopMatLoad(queries[i], kv_tile, warp_offset() + i * MMA_K / 8, Q_STRIDE, ROW_MAJOR);
}

void prefetch_mask(uint first) {
    UNROLL for (uint i = 0; i < LANE_VEC8S; i++) {
        uint position = first + 8 * (lane_in_row * LANE_VEC8S + i);
        if ((FLAGS & MASK_IS_ALIGNED) != 0) {
            next_mask[i] = Words4(mask_row).at[min(position, end_position() - 1) / 8];
            continue;
        }
        UNROLL for (uint j = 0; j < 4; j++)
            next_mask[i][j] = load_mask(mask_row, position + 2 * j) |
                              load_mask(mask_row, position + 2 * j + 1) << 16;
    }
}

// It takes the prefetched mask, and returns whether this lane has an unmasked position in it.
bool advance_mask() {
    uvec4 unmasked = uvec4(0);
    UNROLL for (uint i = 0; i < LANE_VEC8S; i++) {
        mask[i] = next_mask[i];
        unmasked |= mask[i] ^ MASKED_HALF * 0x10001u;
    }
    return unmasked != uvec4(0);
}

// It stages a tile, and returns whether any query sees some of it. Causal attention masks half of
// its tiles fully, and a cache of several sequences masks more.
bool load_tile(uint first) {
    bool is_seen = advance_mask();
    find_tile_amax(first);
    barrier();
    if (is_seen) atomicStore(last_unmasked_tile, first, gl_ScopeWorkgroup, 0, 0);
    stage_tile(first);
    barrier();
    // Any earlier, NVIDIA's compiler loads into other registers, and waits to copy them over.
    prefetch_tile(first + KV_TILE);
    prefetch_mask(first + KV_TILE);
    warp_barrier();
    return last_unmasked_tile == first;
}

// ---- The steps of the main loop ----

FragmentC dots[SCORE_FRAGMENTS];

// It takes so many fragments of the queries from first_fragment on, and keys from kv_tile[offset].
void multiply_qk(uint first_fragment, uint fragments, uint offset, uint stride) {
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) {
        if (first_fragment == 0) dots[s] = FragmentC(0);
    }
    UNROLL for (uint i = 0; i < fragments; i++) {
        UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) {
            FragmentB keys;
            coopMatLoad(keys, kv_tile, offset + s * MMA_N * stride + i * MMA_K / 8, stride,
                        COLUMN_MAJOR);
            dots[s] = coopMatMulAdd(queries[(first_fragment + i) % Q_FRAGMENTS], keys, dots[s]);
        }
    }
}

void store_dots() {
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++)
        coopMatStore(dots[s], scores, warp_row * SCORE_STRIDE + s * MMA_N / 4, SCORE_STRIDE,
                     ROW_MAJOR);
}

vec4 load_dots(uint vector) {
    if (!IN_STRIPS) return scores[lane_row * SCORE_STRIDE + vector];
    vec4 sum = vec4(0);
    UNROLL for (uint warp = 0; warp < WARPS; warp++)
        sum += scores[(warp * MMA_M + lane_row % MMA_M) * SCORE_STRIDE + vector];
    return sum;
}

void online_softmax(Query query) {
    vec4 lane_scores[2 * LANE_VEC8S];
    float new_max = row_max;
    UNROLL for (uint i = 0; i < 2 * LANE_VEC8S; i++) {
        uvec2 halves = i % 2 == 0 ? mask[i / 2].xy : mask[i / 2].zw;
        vec4 sums = load_dots(lane_in_row * 2 * LANE_VEC8S + i);
        lane_scores[i] = score_of(query, K_TYPE != F16 ? sums * inverse_of(query_prescale) : sums,
                                  vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)));
        new_max = max(new_max, max_of(lane_scores[i]));
    }
    UNROLL for (uint bit = 1; bit < LANES_PER_ROW; bit *= 2)
        new_max = max(new_max, subgroupShuffleXor(new_max, bit));
    float correction = exp2(row_max - new_max);
    float rescale = update_acc_prescale();
    if (lane_in_row == 0) corrections[lane_row] = correction * rescale;
    row_sum *= correction;
    row_max = new_max;
    UNROLL for (uint i = 0; i < LANE_VEC8S; i++) {
        vec4 low = exp2(lane_scores[2 * i] - row_max),
             high = exp2(lane_scores[2 * i + 1] - row_max);
        row_sum += dot(low + high, vec4(1));
        probs[lane_row * PROB_STRIDE + lane_in_row * LANE_VEC8S + i] = to_f16(low, high);
    }
}

void correct_accumulators() {
    // With no stride, every column of the fragment is the same.
    FragmentC factors;
    coopMatLoad(factors, corrections, warp_row, 0, COLUMN_MAJOR);
    UNROLL for (uint i = 0; i < ACC_FRAGMENTS; i++) acc[i] *= factors;
}

// It adds to so many accumulators from first_fragment on, with values from kv_tile[offset].
void multiply_pv(uint first_fragment, uint fragments, uint offset, uint stride) {
    UNROLL for (uint w = 0; w < PROB_FRAGMENTS; w++) {
        FragmentA p;
        coopMatLoad(p, probs, warp_row * PROB_STRIDE + w * MMA_K / 8, PROB_STRIDE, ROW_MAJOR);
        uint first = offset + w * MMA_K * stride;
        UNROLL for (uint i = 0; i < fragments; i++) {
            FragmentB values;
            coopMatLoad(values, kv_tile, first + i * MMA_N / 8, stride, ROW_MAJOR);
            uint fragment = (first_fragment + i) % ACC_FRAGMENTS;
            acc[fragment] = coopMatMulAdd(p, values, acc[fragment]);
        }
    }
}

void attend_to_tile(Query query, uint first) {
    if (!load_tile(first)) return;
    multiply_qk(0, Q_FRAGMENTS, 0, K_STRIDE);
    store_dots();
    warp_barrier();
    online_softmax(query);
    warp_barrier();
    correct_accumulators();
    multiply_pv(0, ACC_FRAGMENTS, V_OFFSET + first_column / 8, V_STRIDE);
}

void prefetch_own_strip(bool of_keys, uint first, uint strip) {
    uint start = of_keys ? first_key_vec8() : first_column / 8;
    uint vec8s = of_keys ? Q_VEC8S : WARP_COLUMNS / 8;
    if (strip * STRIP_WIDTH < vec8s)
        prefetch_strip(of_keys, first, start + strip * STRIP_WIDTH, start + vec8s);
}

// `strip` is a constant, since NVIDIA's compiler unrolls no loop that has a barrier.
void multiply_strip(bool of_keys, uint first, uint strip) {
    uint all = of_keys ? Q_FRAGMENTS : ACC_FRAGMENTS;
    uint in_strip = 8 * STRIP_WIDTH / (of_keys ? MMA_K : MMA_N), done = strip * in_strip;
    if (done >= all) return;
    warp_barrier();
    stage_strip(warp_offset());
    warp_barrier();
    prefetch_own_strip(of_keys, first, strip + 1);
    if (of_keys)
        multiply_qk(done, min(in_strip, all - done), warp_offset(), STRIP_STRIDE);
    else
        multiply_pv(done, min(in_strip, all - done), warp_offset(), STRIP_STRIDE);
}

#define TWO_STRIPS(of_keys, strip)                                                                 \
    multiply_strip(of_keys, first, strip), multiply_strip(of_keys, first, strip + 1)

void attend_in_strips(Query query, uint first) {
    // All warps have the same mask, and so skip the same tiles.
    bool is_seen = subgroupOr(advance_mask());
    prefetch_mask(first + KV_TILE);
    if (!is_seen) return;
    find_tile_amax(first);
    barrier();
    update_prescales();
    prefetch_own_strip(KEYS, first, 0);
    TWO_STRIPS(KEYS, 0), TWO_STRIPS(KEYS, 2), TWO_STRIPS(KEYS, 4);
    prefetch_own_strip(VALUES, first, 0);
    store_dots();
    barrier();
    online_softmax(query);
    warp_barrier();
    correct_accumulators();
    TWO_STRIPS(VALUES, 0), TWO_STRIPS(VALUES, 2);
}

// ---- The epilogue ----

// Rows are not evenly spaced in y, so the accumulators leave through `scores`, KV_TILE columns at a
// time. `first` is a constant, since NVIDIA's compiler unrolls no loop that has a barrier.
void store_columns(Query query, uint first) {
    if (first >= WARP_COLUMNS) return;
    warp_barrier();
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) {
        uint fragment = first / MMA_N + s;
        // With min() in place of %, NVIDIA's compiler would keep the sums in memory.
        if (fragment < ACC_FRAGMENTS)
            coopMatStore(acc[fragment % ACC_FRAGMENTS], scores,
                         warp_row * SCORE_STRIDE + s * MMA_N / 4, SCORE_STRIDE, ROW_MAJOR);
    }
    warp_barrier();
    UNROLL for (uint i = 0; i < 2 * LANE_VEC8S; i++) {
        uint vector = i * LANES_PER_ROW + lane_in_row;
        if (query.is_valid && first + 4 * vector < WARP_COLUMNS)
            Floats4(result_address(query)).at[(first_column + first) / 4 + vector] =
                scores[lane_row * SCORE_STRIDE + vector] * output_scale(row_sum);
    }
}

#define STORE_FOUR_TIMES(first)                                                                    \
    store_columns(query, first), store_columns(query, first + KV_TILE),                            \
        store_columns(query, first + 2 * KV_TILE), store_columns(query, first + 3 * KV_TILE)

void main() {
    warp_row = gl_SubgroupID * MMA_M;
    lane_row = warp_row + gl_SubgroupInvocationID / LANES_PER_ROW;
    lane_in_row = gl_SubgroupInvocationID % LANES_PER_ROW;
    first_column = gl_SubgroupID / WARPS_M * WARP_COLUMNS;
    start_kv_cache();
    if (!IN_STRIPS) prefetch_tile(first_position());
    Query query = query_at(lane_row % Q_TILE);
    mask_row = mask_address(query);
    prefetch_mask(first_position());
    load_queries(query);
    if (gl_LocalInvocationIndex == 0) last_unmasked_tile = ~0u;
    UNROLL for (uint i = 0; i < ACC_FRAGMENTS; i++) acc[i] = FragmentC(0);

    [[dont_unroll]] for (uint first = first_position(); first < end_position(); first += KV_TILE) {
        if (IN_STRIPS)
            attend_in_strips(query, first);
        else
            attend_to_tile(query, first);
    }
    // The epilogue overwrites the scores, which other warps may still be reading.
    if (IN_STRIPS) barrier();

    UNROLL for (uint bit = 1; bit < LANES_PER_ROW; bit *= 2)
        row_sum += subgroupShuffleXor(row_sum, bit);
    if ((FLAGS & HAS_SINKS) != 0) row_sum += sink_weight(query, row_max);
    STORE_FOUR_TIMES(0);
    STORE_FOUR_TIMES(4 * KV_TILE);
    if (lane_in_row == 0 && first_column == 0) store_softmax_state(query, row_max, row_sum);
}
