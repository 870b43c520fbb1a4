// Attention on matrix units. A subgroup owns one fragment of rows, whose queries and sums stay in
// registers. Which lane holds which element of a fragment is unknown here, so scores go through
// shared memory, where PARTS lanes share the softmax of each row.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_shuffle : require
#pragma use_vulkan_memory_model

#include "common.glsl"

#include "attention.glsl"

#define Left coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_COLUMNS, gl_MatrixUseB>
#define Sums                                                                                       \
    coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_COLUMNS, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint PARTS = LANES / FRAGMENT_ROWS, OWN_EIGHTS = TILE / 8 / PARTS;
const uint Q_FRAGMENTS = LENGTH / FRAGMENT_DEPTH, SUM_FRAGMENTS = OTHER_LENGTH / FRAGMENT_COLUMNS;
const uint SCORE_FRAGMENTS = TILE / FRAGMENT_COLUMNS, WEIGHT_FRAGMENTS = TILE / FRAGMENT_DEPTH;
const uint SCORE_PITCH = TILE / 4 + 1, WEIGHT_PITCH = TILE / 8 + 1;
// Sums are rescaled only when a peak grows by more than this, which is seldom after the first tile.
// Weights then reach 256, well within f16.
const float SLACK = 8;

shared vec4 scores[ROWS * SCORE_PITCH];
shared uvec4 weights[ROWS * WEIGHT_PITCH];

Left queries[Q_FRAGMENTS];
Sums sums[SUM_FRAGMENTS];
uint first_row, row, part;
float peak = NO_PEAK, total = 0;
uvec4 next_mask[OWN_EIGHTS];

// Shows each lane what the others have written to shared memory. lavapipe takes a subgroup's
// barrier for one of the workgroup, so subgroups that skip a tile would fall out of step; its lanes
// never do.
void meet() {
    if ((FLAGS & LANES_KEEP_STEP) != 0)
        memoryBarrier(gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    else
        controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                       gl_SemanticsAcquireRelease);
}

uvec4 narrow(vec4 low, vec4 high) {
    return uvec4(packFloat2x16(f16vec2(low.xy)), packFloat2x16(f16vec2(low.zw)),
                 packFloat2x16(f16vec2(high.xy)), packFloat2x16(f16vec2(high.zw)));
}

// They borrow the tiles' memory, which holds as many rows as two tiles of keys.
void load_queries(Query query) {
    Floats4 source = Floats4(find_query(query));
    for (uint eight = part; eight < K_EIGHTS; eight += PARTS)
        tiles[row * K_PITCH + eight] = narrow(source.at[2 * eight], source.at[2 * eight + 1]);
    meet();
    UNROLL for (uint i = 0; i < Q_FRAGMENTS; i++) coopMatLoad(
        queries[i], tiles, first_row * K_PITCH + i * FRAGMENT_DEPTH / 8, K_PITCH, BY_ROWS);
}

void fetch_mask(Query query, uint first) {
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) {
        uint position = first + 8 * (part * OWN_EIGHTS + i);
        if ((FLAGS & MASK_IS_ALIGNED) != 0) {
            next_mask[i] = Words4(find_mask(query)).at[position / 8];
            continue;
        }
        UNROLL for (uint j = 0; j < 4; j++) next_mask[i][j] =
            load_mask(find_mask(query), position + 2 * j) |
            load_mask(find_mask(query), position + 2 * j + 1) << 16;
    }
}

// Causal attention has no use for half of its tiles, and a cache of several sequences for more.
bool sees_tile(Query query, uvec4 mask[OWN_EIGHTS]) {
    uvec4 unmasked = uvec4(0);
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) unmasked |= mask[i] ^ MASKED_HALF * 0x10001u;
    return subgroupOr(uint(query.is_real && unmasked != uvec4(0))) != 0;
}

void compute_dots() {
    Sums dots[SCORE_FRAGMENTS];
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) dots[s] = Sums(0);
    UNROLL for (uint i = 0; i < Q_FRAGMENTS; i++) {
        UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) {
            Right keys;
            coopMatLoad(keys, tiles, s * FRAGMENT_COLUMNS * K_PITCH + i * FRAGMENT_DEPTH / 8,
                        K_PITCH, BY_COLUMNS);
            dots[s] = coopMatMulAdd(queries[i], keys, dots[s]);
        }
    }
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) coopMatStore(
        dots[s], scores, first_row * SCORE_PITCH + s * FRAGMENT_COLUMNS / 4, SCORE_PITCH, BY_ROWS);
}

// The factors, each repeated along its row, are loaded as a fragment to meet the sums' order.
void scale_sums(float factor) {
    meet();
    for (uint quad = part; quad < FRAGMENT_COLUMNS / 4; quad += PARTS)
        scores[row * SCORE_PITCH + quad] = vec4(factor);
    meet();
    Sums factors;
    coopMatLoad(factors, scores, first_row * SCORE_PITCH, SCORE_PITCH, BY_ROWS);
    UNROLL for (uint i = 0; i < SUM_FRAGMENTS; i++) sums[i] *= factors;
}

void compute_weights(uvec4 mask[OWN_EIGHTS]) {
    vec4 own[2 * OWN_EIGHTS];
    float highest = peak;
    UNROLL for (uint i = 0; i < 2 * OWN_EIGHTS; i++) {
        uvec2 halves = i % 2 == 0 ? mask[i / 2].xy : mask[i / 2].zw;
        own[i] = score_of(scores[row * SCORE_PITCH + part * 2 * OWN_EIGHTS + i],
                          vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)));
        highest = max(highest, largest_of(own[i]));
    }
    if (subgroupOr(uint(highest > peak + SLACK)) != 0) {
        UNROLL for (uint bit = 1; bit < PARTS; bit *= 2) highest =
            max(highest, subgroupShuffleXor(highest, bit));
        float shrink = exp2(peak - highest);
        scale_sums(shrink);
        total *= shrink;
        peak = highest;
    }
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) {
        vec4 low = exp2(own[2 * i] - peak), high = exp2(own[2 * i + 1] - peak);
        total += dot(low + high, vec4(1));
        weights[row * WEIGHT_PITCH + part * OWN_EIGHTS + i] = narrow(low, high);
    }
}

void add_values() {
    UNROLL for (uint w = 0; w < WEIGHT_FRAGMENTS; w++) {
        Left left;
        coopMatLoad(left, weights, first_row * WEIGHT_PITCH + w * FRAGMENT_DEPTH / 8, WEIGHT_PITCH,
                    BY_ROWS);
        UNROLL for (uint i = 0; i < SUM_FRAGMENTS; i++) {
            Right values;
            coopMatLoad(values, tiles,
                        FIRST_VALUE + w * FRAGMENT_DEPTH * V_PITCH + i * FRAGMENT_COLUMNS / 8,
                        V_PITCH, BY_ROWS);
            sums[i] = coopMatMulAdd(left, values, sums[i]);
        }
    }
}

// Rows are not evenly spaced in the result, so sums leave through the scores' memory, a TILE of
// columns at a time. Called with constants, since NVIDIA's compiler unrolls no loop with a barrier.
void store_columns(Query query, uint first) {
    if (first >= OTHER_LENGTH) return;
    meet();
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) {
        uint fragment = first / FRAGMENT_COLUMNS + s;
        if (fragment < SUM_FRAGMENTS)
            coopMatStore(sums[min(fragment, SUM_FRAGMENTS - 1)], scores,
                         first_row * SCORE_PITCH + s * FRAGMENT_COLUMNS / 4, SCORE_PITCH, BY_ROWS);
    }
    meet();
    UNROLL for (uint i = 0; i < 2 * OWN_EIGHTS; i++) {
        uint quad = i * PARTS + part;
        if (query.is_real && first + 4 * quad < OTHER_LENGTH)
            Floats4(find_result(query)).at[first / 4 + quad] =
                scores[row * SCORE_PITCH + quad] * result_gain(total);
    }
}

#define STORE_FOUR_TIMES(first)                                                                    \
    store_columns(query, first), store_columns(query, first + TILE),                               \
        store_columns(query, first + 2 * TILE), store_columns(query, first + 3 * TILE)

void main() {
    first_row = gl_SubgroupID * FRAGMENT_ROWS;
    row = first_row + gl_SubgroupInvocationID / PARTS;
    part = gl_SubgroupInvocationID % PARTS;
    Query query = query_at(row);
    fetch_tile(first_position());
    fetch_mask(query, first_position());
    load_queries(query);
    UNROLL for (uint i = 0; i < SUM_FRAGMENTS; i++) sums[i] = Sums(0);

    for (uint first = first_position(); first < end_position(); first += TILE) {
        publish_tile();
        uvec4 mask[OWN_EIGHTS];
        UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) mask[i] = next_mask[i];
        if (first + TILE < end_position()) {
            fetch_tile(first + TILE);
            fetch_mask(query, first + TILE);
        }
        if (!sees_tile(query, mask)) continue;
        compute_dots();
        meet();
        compute_weights(mask);
        meet();
        add_values();
    }

    UNROLL for (uint bit = 1; bit < PARTS; bit *= 2) total += subgroupShuffleXor(total, bit);
    STORE_FOUR_TIMES(0);
    STORE_FOUR_TIMES(4 * TILE);
    if (part == 0) store_weights(query, peak, total);
}
