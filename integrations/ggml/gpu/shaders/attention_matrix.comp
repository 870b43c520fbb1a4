// Attention on matrix units. A subgroup owns one fragment of rows, whose queries and sums stay in
// registers. With few rows, several subgroups take the same ones and share out the values' columns.
// Which lane holds which element of a fragment is unknown here, so scores go through shared memory,
// where PARTS lanes share the softmax of each row.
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
const uint SUBGROUPS = THREADS / LANES, ROW_TEAMS = ROWS / FRAGMENT_ROWS;
const uint OWN_COLUMNS = OTHER_LENGTH / (SUBGROUPS / ROW_TEAMS);
const uint Q_FRAGMENTS = LENGTH / FRAGMENT_DEPTH, SUM_FRAGMENTS = OWN_COLUMNS / FRAGMENT_COLUMNS;
const uint SCORE_FRAGMENTS = TILE / FRAGMENT_COLUMNS, WEIGHT_FRAGMENTS = TILE / FRAGMENT_DEPTH;
const uint SCORE_PITCH = TILE / 4 + 1, WEIGHT_PITCH = TILE / 8 + 1;

// Each subgroup has lines of its own.
const uint LINES = SUBGROUPS * FRAGMENT_ROWS;
shared vec4 scores[LINES * SCORE_PITCH];
shared uvec4 weights[LINES * WEIGHT_PITCH];
shared float shrinks[LINES];
shared uint seen_tile; // the last that any row has had a use for

Left queries[Q_FRAGMENTS];
Sums sums[SUM_FRAGMENTS];
uint first_line, line, part, first_column;
float peak = NO_PEAK, total = 0, query_scale = 1;
Address mask_row;
uvec4 mask[OWN_EIGHTS], next_mask[OWN_EIGHTS];

// Shows each lane what the others have written to shared memory.
void meet() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                   gl_SemanticsAcquireRelease);
}

uvec4 narrow(vec4 low, vec4 high) {
    return uvec4(packFloat2x16(f16vec2(low.xy)), packFloat2x16(f16vec2(low.zw)),
                 packFloat2x16(f16vec2(high.xy)), packFloat2x16(f16vec2(high.zw)));
}

// They borrow the tiles' memory, which holds as many lines as two tiles of keys.
void load_queries(Query query) {
    Floats4 source = Floats4(find_query(query));
    const uint LOADS = (K_EIGHTS + PARTS - 1) / PARTS;
    // With an f16 cache, ggml rounds the queries to f16 as they are, too.
    if (A_TYPE != F16) {
        uint largest = 0;
        for (uint quad = part; quad < 2 * K_EIGHTS; quad += PARTS)
            largest = max(largest, finite_magnitude(source.at[quad]));
        UNROLL for (uint bit = 1; bit < PARTS; bit *= 2) largest =
            max(largest, subgroupShuffleXor(largest, bit));
        query_scale = scale_for(largest);
    }
    uvec4 eights[LOADS];
    UNROLL for (uint i = 0; i < LOADS; i++) {
        uint eight = min(i * PARTS + part, K_EIGHTS - 1);
        eights[i] = narrow(source.at[2 * eight] * query_scale, source.at[2 * eight + 1] * query_scale);
    }
    UNROLL for (uint i = 0; i < LOADS; i++) {
        if (i * PARTS + part < K_EIGHTS) tiles[line * K_PITCH + i * PARTS + part] = eights[i];
    }
    meet();
    UNROLL for (uint i = 0; i < Q_FRAGMENTS; i++) coopMatLoad(
        queries[i], tiles, first_line * K_PITCH + i * FRAGMENT_DEPTH / 8, K_PITCH, BY_ROWS);
}

void fetch_mask(uint first) {
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) {
        uint position = first + 8 * (part * OWN_EIGHTS + i);
        if ((FLAGS & MASK_IS_ALIGNED) != 0) {
            next_mask[i] = Words4(mask_row).at[min(position, end_position() - 1) / 8];
            continue;
        }
        UNROLL for (uint j = 0; j < 4; j++) next_mask[i][j] =
            load_mask(mask_row, position + 2 * j) | load_mask(mask_row, position + 2 * j + 1) << 16;
    }
}

// Brings a tile and its mask in, and returns whether any row sees some of it. Causal attention has
// no use for half of its tiles, and a cache of several sequences for more.
bool take_tile(uint first) {
    uvec4 unmasked = uvec4(0);
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) {
        mask[i] = next_mask[i];
        unmasked |= mask[i] ^ MASKED_HALF * 0x10001u;
    }
    measure_tile(first);
    barrier();
    if (unmasked != uvec4(0)) atomicStore(seen_tile, first, gl_ScopeWorkgroup, 0, 0);
    publish_tile(first);
    barrier();
    // Any earlier, NVIDIA's compiler loads into other registers, and waits to copy them over.
    fetch_tile(first + TILE);
    fetch_mask(first + TILE);
    meet();
    return seen_tile == first;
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
        dots[s], scores, first_line * SCORE_PITCH + s * FRAGMENT_COLUMNS / 4, SCORE_PITCH, BY_ROWS);
}

void compute_weights() {
    vec4 own[2 * OWN_EIGHTS];
    float highest = peak;
    UNROLL for (uint i = 0; i < 2 * OWN_EIGHTS; i++) {
        uvec2 halves = i % 2 == 0 ? mask[i / 2].xy : mask[i / 2].zw;
        vec4 dots = scores[line * SCORE_PITCH + part * 2 * OWN_EIGHTS + i];
        own[i] = score_of(A_TYPE != F16 ? dots * inverse_of(query_scale) : dots,
                          vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)));
        highest = max(highest, largest_of(own[i]));
    }
    UNROLL for (uint bit = 1; bit < PARTS; bit *= 2) highest =
        max(highest, subgroupShuffleXor(highest, bit));
    float shrink = exp2(peak - highest);
    float rescale = rescale_sums();
    if (part == 0) shrinks[line] = shrink * rescale;
    total *= shrink;
    peak = highest;
    UNROLL for (uint i = 0; i < OWN_EIGHTS; i++) {
        vec4 low = exp2(own[2 * i] - peak), high = exp2(own[2 * i + 1] - peak);
        total += dot(low + high, vec4(1));
        weights[line * WEIGHT_PITCH + part * OWN_EIGHTS + i] = narrow(low, high);
    }
}

void add_values() {
    // With no stride, every column of the fragment is the same.
    Sums factors;
    coopMatLoad(factors, shrinks, first_line, 0, BY_COLUMNS);
    UNROLL for (uint i = 0; i < SUM_FRAGMENTS; i++) sums[i] *= factors;
    UNROLL for (uint w = 0; w < WEIGHT_FRAGMENTS; w++) {
        Left left;
        coopMatLoad(left, weights, first_line * WEIGHT_PITCH + w * FRAGMENT_DEPTH / 8, WEIGHT_PITCH,
                    BY_ROWS);
        uint first = FIRST_VALUE + w * FRAGMENT_DEPTH * V_PITCH + first_column / 8;
        UNROLL for (uint i = 0; i < SUM_FRAGMENTS; i++) {
            Right values;
            coopMatLoad(values, tiles, first + i * FRAGMENT_COLUMNS / 8, V_PITCH, BY_ROWS);
            sums[i] = coopMatMulAdd(left, values, sums[i]);
        }
    }
}

// Rows are not evenly spaced in the result, so sums leave through the scores' memory, a TILE of
// columns at a time. Called with constants, since NVIDIA's compiler unrolls no loop with a barrier.
void store_columns(Query query, uint first) {
    if (first >= OWN_COLUMNS) return;
    meet();
    UNROLL for (uint s = 0; s < SCORE_FRAGMENTS; s++) {
        uint fragment = first / FRAGMENT_COLUMNS + s;
        // With min() in place of %, NVIDIA's compiler would keep the sums in memory.
        if (fragment < SUM_FRAGMENTS)
            coopMatStore(sums[fragment % SUM_FRAGMENTS], scores,
                         first_line * SCORE_PITCH + s * FRAGMENT_COLUMNS / 4, SCORE_PITCH, BY_ROWS);
    }
    meet();
    UNROLL for (uint i = 0; i < 2 * OWN_EIGHTS; i++) {
        uint quad = i * PARTS + part;
        if (query.is_real && first + 4 * quad < OWN_COLUMNS)
            Floats4(find_result(query)).at[(first_column + first) / 4 + quad] =
                scores[line * SCORE_PITCH + quad] * result_gain(total);
    }
}

#define STORE_FOUR_TIMES(first)                                                                    \
    store_columns(query, first), store_columns(query, first + TILE),                               \
        store_columns(query, first + 2 * TILE), store_columns(query, first + 3 * TILE)

void main() {
    first_line = gl_SubgroupID * FRAGMENT_ROWS;
    line = first_line + gl_SubgroupInvocationID / PARTS;
    part = gl_SubgroupInvocationID % PARTS;
    first_column = gl_SubgroupID / ROW_TEAMS * OWN_COLUMNS;
    find_cache();
    fetch_tile(first_position());
    Query query = query_at(line % ROWS);
    mask_row = find_mask(query);
    fetch_mask(first_position());
    load_queries(query);
    if (gl_LocalInvocationIndex == 0) seen_tile = ~0u;
    UNROLL for (uint i = 0; i < SUM_FRAGMENTS; i++) sums[i] = Sums(0);

    [[dont_unroll]] for (uint first = first_position(); first < end_position(); first += TILE) {
        if (!take_tile(first)) continue;
        compute_dots();
        meet();
        compute_weights();
        meet();
        add_values();
    }

    UNROLL for (uint bit = 1; bit < PARTS; bit *= 2) total += subgroupShuffleXor(total, bit);
    STORE_FOUR_TIMES(0);
    STORE_FOUR_TIMES(4 * TILE);
    if (part == 0 && first_column == 0) store_weights(query, peak, total);
}
