// The product for few tokens, without matrix units. It serves the families vector_f32 and
// vector_i8, and reads each weight once for all of the tile's tokens.
//
// Grid:   A workgroup computes TILE_ROWS rows by TILE_TOKENS tokens; see scheduler.glsl.
// Reads:  W is packed or plain dense rows; with INTEGER_DOT it must have integer or table codes. x
//         is rows of X_TYPE. The epilogue reads the bias and `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue, or with SPLIT_K f32 partial sums for finish.comp.
// Needs:  The workgroup is WARPS_M * WARPS_K warps of 32 threads, and the tile has at most 8
//         tokens. Operands need only their elements' alignment, except that ROUNDING needs one
//         token of aligned f32.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored,
//         and x counts as zero past k.
//
// A warp takes one step of LANE_PAIRS bands at a time. Each thread takes one packet of each band,
// so the loads are contiguous whatever the subgroup size. The warps along k take the k tiles in
// turn.
//
// With INTEGER_DOT, each warp quantizes its own columns of x, which saves a dispatch. It rounds
// them to 16 bits, and takes one dot product with the high bytes and one with the low bytes. That
// leaves an outlier's neighbours enough bits, and here it costs less than a branch for the chunks
// that have an outlier. PREFETCH then loads the weights one k tile ahead.
#version 460
#extension GL_GOOGLE_include_directive : require
#if SUBGROUPS
#define WIDE_ADDRESSES 1
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

#include "common.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "scheduler.glsl"

#if SUBGROUPS
// Subgroups are full and hold at least four lanes, so the four chunks of a step lie in one.
#define thread_index (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
const uint WARP_PARTIALS = 1, TOKENS_AT_ONCE = TILE_TOKENS;
#else
#define thread_index gl_LocalInvocationIndex
const uint WARP_PARTIALS = STEP_CHUNKS, TOKENS_AT_ONCE = 1;
#endif

shared float partial_sums[VECTOR_PARTIAL_WORDS(WARP_PARTIALS, TOKENS_AT_ONCE)];

// These are a thread's registers. multiply_tile() sets its position and its pairs once.
uint warp_k, first_pair, chunk_in_step;
Pair pairs[LANE_PAIRS];
Packet packets[K_TILE_STEPS * LANE_PAIRS];
vec2 sums[LANE_PAIRS * TILE_TOKENS];

// All steps of a k tile use the first one's super-block scales. They are not copied here, because a
// copy would wait for the load.
void load_k_tile(uint k_tile) {
    UNROLL for (uint i = 0; i < K_TILE_STEPS * LANE_PAIRS; i++)
        packets[i] = load_packet(pairs[i % LANE_PAIRS], k_tile * K_TILE_STEPS, i / LANE_PAIRS,
                                 chunk_in_step);
}

#if INTEGER_DOT
#include "quantize_x.glsl"
#include "rounding.glsl"

// ---- The main loop with integer dot products.
//
// A stage holds STAGE_CHUNKS quantized chunks of each token, for a warp's next STAGE_K_TILES k
// tiles. Each thread quantizes one chunk at a time.
const uint STAGED_AT_ONCE = WARP_THREADS / STAGE_CHUNKS; // tokens
const uint STAGE_K_TILES = STAGE_CHUNKS / STEP_CHUNKS / K_TILE_STEPS;
shared ivec4 staged_highs[VECTOR_STAGED_CHUNKS], staged_lows[VECTOR_STAGED_CHUNKS];
shared uvec2 staged_blocks[VECTOR_STAGED_CHUNKS]; // the scale, and the sum of the rounded elements

// With PREFETCH, `packets` receives the next k tile while this copy is being multiplied.
Packet current_packets[K_TILE_STEPS * LANE_PAIRS];

// A barrier for the whole workgroup would leave memory idle while the last warp waits for its
// loads, so this waits only for the warp where it can.
void warp_barrier() {
#if SUBGROUPS
    if (WARP_IN_SUBGROUP != 0) subgroupBarrier();
    else
#endif
        barrier();
}

// Without a barrier, NVIDIA's compiler moves loads down to their first use.
void hold_loads() {
    if (WARP_IN_SUBGROUP != 0) warp_barrier();
}

struct Chunk {
    Vec8 vec8s[2];
};

Chunk load_chunk(uint token, uint first_k_tile) {
    const uint K_TILE_CHUNKS = K_TILE_STEPS * STEP_CHUNKS;
    Address row = find_x(tile_token(token));
    uint lane = thread_index % STAGE_CHUNKS;
    uint chunk =
        (first_k_tile + lane / K_TILE_CHUNKS * WARPS_K) * K_TILE_CHUNKS + lane % K_TILE_CHUNKS;
    if (WHOLE_STEPS != 0) chunk = min(chunk, chunk_count() - 1);
    return Chunk(Vec8[2](load_x(row, first_column(chunk), 0, WHOLE_STEPS != 0),
                         load_x(row, first_column(chunk), VEC8_GAP, WHOLE_STEPS != 0)));
}

// With ROUNDING, the tile has one token, of aligned f32 elements.
QParams qparams;

// Rounding by token makes every workgroup read all of x before its first product. This returns the
// range of the thread's share of the columns beyond the first stage, which are thus read twice.
vec2 find_later_range() {
    const uint AT_ONCE = 4; // loads in flight
    const uint HELD_VEC4S = SPLIT_K == 1 ? WARPS_K * STAGE_CHUNKS * CHUNK_COLUMNS / 4 : 0;
    Words4 x = Words4(find_x(tile_token(0)));
    uint vec4s = arguments.k / 4;
    vec2 range = vec2(0);
    for (uint first = HELD_VEC4S + gl_LocalInvocationIndex; first < vec4s;
         first += AT_ONCE * THREADS) {
        UNROLL for (uint i = 0; i < AT_ONCE; i++)
            range = extend_range(range, uintBitsToFloat(x.at[min(first + i * THREADS, vec4s - 1)]));
    }
    return range;
}

uint staged_place(uint token, uint chunk) {
    return token * VECTOR_TOKEN_CHUNKS + thread_index / WARP_THREADS * STAGE_CHUNKS + chunk;
}

void stage_chunk(uint token, Chunk chunk) {
    vec4 values[4];
    uint amax_bits = 0;
    UNROLL for (uint i = 0; i < 4; i++) {
        values[i] = vec4_of(X_TYPE, chunk.vec8s[i / 2], i % 2);
        if (ROUNDING != 0) values[i] = fake_quantize(values[i], qparams);
        amax_bits = max(amax_bits, amax_of(values[i]));
    }
    float scale = short_scale(amax_bits);
    ivec4 highs, lows;
    UNROLL for (uint i = 0; i < 4; i++) round_to_shorts(values[i], 1 / scale, highs[i], lows[i]);
    int sum = dot_shorts(ivec4(0x01010101), highs, lows, 0);
    if (TILE_TOKENS % STAGED_AT_ONCE != 0 && token >= TILE_TOKENS) return;
    uint place = staged_place(token, thread_index % STAGE_CHUNKS);
    staged_highs[place] = highs;
    staged_lows[place] = lows;
    staged_blocks[place] = uvec2(floatBitsToUint(scale), sum);
}

// `staged` is the k tile's index in its stage, and `step` is the step's index in the k tile.
void multiply_step(uint staged, uint step) {
    ivec4 codes[2 * LANE_PAIRS];
    Scales scales[LANE_PAIRS];
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        Packet packet = current_packets[step * LANE_PAIRS + p];
        packet.outer = current_packets[p].outer;
        scales[p] = packet_scales(packet, pairs[p].index);
        UNROLL for (uint vec4_index = 0; vec4_index < 4; vec4_index++) {
            uvec2 both = code_bytes(packet, vec4_index);
            codes[2 * p][vec4_index] = int(both.x);
            codes[2 * p + 1][vec4_index] = int(both.y);
        }
    }
    UNROLL for (uint t = 0; t < TILE_TOKENS; t++) {
        uint place = staged_place(t, (staged * K_TILE_STEPS + step) * STEP_CHUNKS + chunk_in_step);
        ivec4 highs = staged_highs[place], lows = staged_lows[place];
        uvec2 block = staged_blocks[place];
        int sum = int(block.y), start = -BYTE_ZERO * sum;
        UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
            vec2 dots = vec2(dot_shorts(codes[2 * p], highs, lows, start),
                             dot_shorts(codes[2 * p + 1], highs, lows, start));
            dots *= scales[p].scale;
            if (HAS_OFFSET != 0) dots += scales[p].offset * float(sum);
            sums[p * TILE_TOKENS + t] += dots * uintBitsToFloat(block.x);
        }
    }
}

// Where decoding is slow, as with a table, it pays to prefetch the next k tile.
void take_packets(uint next_k_tile, uint end) {
    UNROLL for (uint i = 0; i < K_TILE_STEPS * LANE_PAIRS; i++) current_packets[i] = packets[i];
    if (PREFETCH == 0) return;
    if (next_k_tile < end) load_k_tile(next_k_tile);
    hold_loads();
}

void main_loop(uvec2 k_tiles) {
    const bool NEEDS_RANGE = ROUNDING == ROUNDING_PER_TOKEN;
    if (NEEDS_RANGE) clear_range();
    [[dont_unroll]] for (uint first = k_tiles.x; first < k_tiles.y;
                         first += STAGE_K_TILES * WARPS_K) {
        // Loads return in order, so x goes first and is rounded while the weights are on their way.
        uint k_tile = first + warp_k, own_token = thread_index % WARP_THREADS / STAGE_CHUNKS;
        Chunk chunk = load_chunk(own_token, k_tile);
        vec2 range = NEEDS_RANGE && first == k_tiles.x ? find_later_range() : vec2(0);
        if (PREFETCH == 0 || first == k_tiles.x) load_k_tile(min(k_tile, k_tiles.y - 1));
        hold_loads();
        if (first == k_tiles.x) fill_code_table(true);
        if (first == k_tiles.x && ROUNDING != 0)
            qparams = NEEDS_RANGE ? token_qparams(extend_range(extend_range(range, chunk.vec8s[0]),
                                                               chunk.vec8s[1]))
                                  : static_qparams();
        UNROLL for (uint t = 0; t < TILE_TOKENS; t += STAGED_AT_ONCE) {
            Chunk current = chunk;
            if (t + STAGED_AT_ONCE < TILE_TOKENS)
                chunk = load_chunk(t + STAGED_AT_ONCE + own_token, k_tile);
            stage_chunk(t + own_token, current);
        }
        warp_barrier();
        [[dont_unroll]] for (uint staged = 0; k_tile < k_tiles.y;) {
            take_packets(k_tile + WARPS_K, k_tiles.y);
            UNROLL_K_TILE(multiply_step, staged)
            k_tile += WARPS_K;
            if (++staged == STAGE_K_TILES || k_tile >= k_tiles.y) break;
            if (PREFETCH == 0) load_k_tile(k_tile);
        }
        warp_barrier();
    }
}
#else
// ---- The main loop in f32.

void multiply_step(uint k_tile, uint step) {
    UNROLL for (uint vec8 = 0; vec8 < 2; vec8++) {
        mat2x4 weights[2 * LANE_PAIRS];
        UNROLL for (uint i = 0; i < 2 * LANE_PAIRS; i++) {
            Packet packet = packets[step * LANE_PAIRS + i / 2];
            packet.outer = packets[i / 2].outer;
            weights[i] =
                dequant_f32(packet, packet_scales(packet, pairs[i / 2].index), 2 * vec8 + i % 2);
        }
        UNROLL for (uint t = 0; t < TILE_TOKENS; t++) {
            Vec8 x = load_x(find_x(tile_token(t)),
                            k_tile * K_TILE_STEPS * STEP_COLUMNS + first_column(chunk_in_step),
                            step * STEP_COLUMNS + vec8 * VEC8_GAP, WHOLE_STEPS != 0);
            UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
                vec2 dots = vec4_of(X_TYPE, x, 0) * weights[2 * p];
                sums[p * TILE_TOKENS + t] += dots + vec4_of(X_TYPE, x, 1) * weights[2 * p + 1];
            }
        }
    }
}

void main_loop(uvec2 k_tiles) {
    fill_code_table(false);
    [[dont_unroll]] for (uint k_tile = k_tiles.x + warp_k; k_tile < k_tiles.y; k_tile += WARPS_K) {
        load_k_tile(k_tile);
        UNROLL_K_TILE(multiply_step, k_tile)
    }
}
#endif

// ---- The epilogue.

// Adds up the sums of all threads along k in a fixed order, for the tokens from `first` on.
void reduce_and_store(uint first, float factor) {
    if (first > 0) barrier();
    UNROLL for (uint i = 0; i < LANE_PAIRS * TOKENS_AT_ONCE; i++) {
        uint p = i / TOKENS_AT_ONCE, t = i % TOKENS_AT_ONCE;
        vec2 both = sums[p * TILE_TOKENS + first + t];
        uint partial = warp_k * WARP_PARTIALS + chunk_in_step % WARP_PARTIALS,
             pair = first_pair + p * BAND_PAIRS;
        uint place = (partial * TOKENS_AT_ONCE + t) * TILE_ROWS;
#if SUBGROUPS
        // Even lanes collect the first row and odd lanes the second, which halves the shuffles.
        bool odd = chunk_in_step % 2 != 0;
        float sum = (odd ? both.y : both.x) + subgroupShuffleXor(odd ? both.x : both.y, 1);
        sum += subgroupShuffleXor(sum, 2);
        if (chunk_in_step < 2) partial_sums[place + row_of(pair, chunk_in_step)] = sum;
#else
        partial_sums[place + row_of(pair, 0)] = both.x;
        partial_sums[place + row_of(pair, 1)] = both.y;
#endif
    }
    barrier();
    const uint OUTPUTS = TOKENS_AT_ONCE * TILE_ROWS;
    for (uint i = thread_index; i < OUTPUTS; i += THREADS) {
        uint token = first + i / TILE_ROWS;
        if (token >= tile_token_count) break;
        float sum = 0;
        UNROLL for (uint partial = 0; partial < WARPS_K * WARP_PARTIALS; partial++)
            sum += partial_sums[partial * OUTPUTS + i];
        store_output(output_token(token), matrix_index, first_row + i % TILE_ROWS, sum * factor);
    }
}

void multiply_tile() {
    uint warp = thread_index / WARP_THREADS;
    warp_k = warp % WARPS_K;
    chunk_in_step = thread_index % STEP_CHUNKS;
    first_pair = warp / WARPS_K * LANE_PAIRS * BAND_PAIRS + thread_index / STEP_CHUNKS % BAND_PAIRS;
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++)
        pairs[p] = find_pair(find_matrix(matrix_index), first_row / 2 + first_pair, p * BAND_PAIRS);
    UNROLL for (uint i = 0; i < LANE_PAIRS * TILE_TOKENS; i++) sums[i] = vec2(0);
    main_loop(k_range(step_count() / K_TILE_STEPS));
    float factor = matrix_factor(matrix_index);
    // This is unrolled by hand. NVIDIA's compiler leaves a loop around barriers rolled, and the
    // sums then live in local memory.
#define REDUCE(t)                                                                                  \
    if (t * TOKENS_AT_ONCE < TILE_TOKENS) reduce_and_store(t % TILE_TOKENS, factor);
    REDUCE(0) REDUCE(1) REDUCE(2) REDUCE(3) REDUCE(4) REDUCE(5) REDUCE(6) REDUCE(7)
}
