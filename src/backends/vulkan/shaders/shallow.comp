// The product on matrix units for f16 weights with a short k, such as attention's keys. Writing y
// is most of the work there.
//
// Grid:   A workgroup computes TILE_ROWS rows by TILE_TOKENS tokens; see scheduler.glsl.
// Reads:  W is f16, packed or in plain rows, and x is rows of X_TYPE. The epilogue reads the bias
//         and `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue.
// Needs:  k is at most 256 and is not split. The workgroup is WARPS_M * WARPS_N full subgroups.
//         Operands need only their elements' alignment.
// Edges:  Rows and tokens past the end repeat the last one and are not stored, and x counts as zero
//         past k.
//
// The workgroup converts all of its x to f16 in shared memory once. Each warp then works through
// ROW_BLOCKS blocks of rows with no workgroup barrier, so that some warps multiply while others
// store.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "common.glsl"
#include "weights.glsl"
#include "dequant_f16.glsl"
#include "token_prescale.glsl"
#include "epilogue.glsl"
#include "scheduler.glsl"
#include "mma.glsl"

const uint LANES = THREADS / (WARPS_M * WARPS_N);
const uint ROW_BLOCKS = TILE_ROWS / WARP_ROWS / WARPS_M, STRIDE = SHALLOW_SUMS_STRIDE / 4;

shared uvec4 x_f16[K_STEPS * PREPARED_STEP_VEC8S];
shared float inverse_token_prescales[TILE_TOKENS];
shared uvec4 warp_sums[SHALLOW_SUMS_WORDS / 4];

// Four threads convert a token, each taking one chunk of every step. Subgroups hold at least four
// lanes, so those threads can find the token's amax by shuffles.
const uint TOKENS_AT_ONCE = THREADS / STEP_CHUNKS, OWN_VEC8S = 2 * K_STEPS;
const uint OWN_TOKENS = (TILE_TOKENS + TOKENS_AT_ONCE - 1) / TOKENS_AT_ONCE;
Vec8 vec8s[OWN_TOKENS * OWN_VEC8S];

uint own_token(uint own) {
    return (gl_SubgroupID * LANES + gl_SubgroupInvocationID) / STEP_CHUNKS + own * TOKENS_AT_ONCE;
}

void load_token(uint own) {
    Address row = find_x(tile_token(own_token(own)));
    uint first = first_column(gl_SubgroupInvocationID % STEP_CHUNKS);
    UNROLL for (uint i = 0; i < OWN_VEC8S; i++)
        vec8s[own * OWN_VEC8S + i] = load_x(row, first, i / 2 * STEP_COLUMNS + i % 2 * VEC8_GAP,
                                            WHOLE_STEPS != 0 && K_BLOCK_CHUNKS <= STEP_CHUNKS);
}

void convert_token(uint own) {
    uint token = own_token(own), chunk = gl_SubgroupInvocationID % STEP_CHUNKS,
         first = own * OWN_VEC8S;
    float prescale = 1;
    if (X_TYPE != TYPE_F16) {
        float amax = 0;
        UNROLL for (uint i = 0; i < OWN_VEC8S; i++) amax = max(amax, amax_of(vec8s[first + i]));
        amax = max(amax, subgroupShuffleXor(amax, 1));
        prescale = token_prescale_for(max(amax, subgroupShuffleXor(amax, 2)));
    }
    if (token >= TILE_TOKENS) return;
    UNROLL for (uint i = 0; i < OWN_VEC8S; i++)
        x_f16[(i * TILE_TOKENS + token) * STEP_CHUNKS + chunk] = to_f16(vec8s[first + i], prescale);
    if (chunk == 0) inverse_token_prescales[token] = inverse_prescale(prescale);
}

void multiply_k_block(uint k_tile, uint k_block) {
    UNROLL for (uint k_slice = 0; k_slice < K_SLICES; k_slice++) {
        decode_k_slice(k_block, k_slice);
        UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
            UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++) {
                uvec2 place = prepared_place(t * B_LINES + X_FRAG_LINE(i), k_tile, k_block,
                                             x_chunk + X_FRAG_CHUNK(i),
                                             k_slice * K_SLICE_VEC8S + i % K_SLICE_VEC8S);
                x_frag_f16[i] = x_f16[place.x + place.y];
            }
            multiply_x_frag(t);
        }
    }
}

void warp_barrier() {
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared,
                   gl_SemanticsAcquireRelease);
}

// Stores one token fragment of the warp's sums, through the warp's own area of shared memory.
void store_fragment(uint first_line, uint t) {
    const uint VEC4S = WARP_ROWS / 4;
    uint area = gl_SubgroupID * FRAGMENT_TOKENS * STRIDE;
    warp_barrier();
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++)
        coopMatStore(sums[t * ROW_FRAGMENTS + r], warp_sums, area + r * FRAGMENT_ROWS / 4, STRIDE,
                     gl_CooperativeMatrixLayoutColumnMajor);
    warp_barrier();
    const uint OWN = FRAGMENT_TOKENS * VEC4S / LANES;
    precise vec4 results[OWN];
    uint first = warp_n * WARP_TOKENS + t * FRAGMENT_TOKENS;
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * LANES + gl_SubgroupInvocationID % LANES;
        results[own] = uintBitsToFloat(warp_sums[area + i / VEC4S * STRIDE + i % VEC4S]) *
                       matrix_factor(matrix_index) * inverse_token_prescales[first + i / VEC4S];
    }
    UNROLL for (uint own = 0; own < OWN; own++) {
        uint i = own * LANES + gl_SubgroupInvocationID % LANES;
        if (first + i / VEC4S < tile_token_count)
            store_lines(first + i / VEC4S, first_line + i % VEC4S * 4, results[own]);
    }
}

void start_row_block(uint row_block) {
    uint first = first_row / 2 + row_block * (WARPS_M * WARP_ROWS / 2) + first_pair;
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++)
        pairs[p] = find_pair(find_matrix(matrix_index), first, p * ROW_CLASSES);
    UNROLL_K_TILE(load_packets, 0)
}

void multiply_tile() {
    locate_lane();
    UNROLL for (uint own = 0; own < OWN_TOKENS; own++) load_token(own);
    UNROLL for (uint own = 0; own < OWN_TOKENS; own++) convert_token(own);
    start_row_block(0);
    barrier();
    [[dont_unroll]] for (uint row_block = 0; row_block < ROW_BLOCKS; row_block++) {
        uint first_line = (row_block * WARPS_M + warp_m) * WARP_ROWS;
        if (first_row + first_line / BAND_ROWS * BAND_ROWS >= arguments.m) break;
        UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = FragC(0);
        const uint K_TILES = K_STEPS * STEP_CHUNKS / K_BLOCK_CHUNKS / K_TILE_STEPS;
        [[dont_unroll]] for (uint k_tile = 0; k_tile < K_TILES; k_tile++) {
            UNROLL_K_TILE(multiply_k_block, k_tile)
            if (k_tile + 1 == K_TILES) break;
            UNROLL_K_TILE(load_packets, k_tile + 1)
        }
        if (row_block + 1 < ROW_BLOCKS) start_row_block(row_block + 1);
        // This is unrolled by hand, because a loop around barriers would stay rolled.
#define STORE(t) if (t < TOKEN_FRAGMENTS) store_fragment(first_line, t % TOKEN_FRAGMENTS);
        STORE(0) STORE(1) STORE(2) STORE(3) STORE(4) STORE(5) STORE(6) STORE(7)
    }
}
