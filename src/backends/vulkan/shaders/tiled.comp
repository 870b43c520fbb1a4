// The product for many tokens on a GPU without matrix units. It serves the families tiled_f32 and
// tiled_i8, and uses no subgroup operation.
//
// Grid:   A workgroup computes TILE_ROWS rows by TILE_TOKENS tokens; see scheduler.glsl.
// Reads:  W is packed or plain dense rows; with INTEGER_DOT it must have integer or table codes. x
//         is rows of X_TYPE. The epilogue reads the bias and `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue, or with SPLIT_K f32 partial sums for finish.comp.
// Needs:  The workgroup is THREADS_M * THREADS_N threads, and a thread's rows and tokens are
//         multiples of four. Operands need only their elements' alignment.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored,
//         and x counts as zero past k.
//
// The workgroup decodes a k tile of both operands into shared memory, as floats or with INTEGER_DOT
// as bytes. Each thread then accumulates 2 * LANE_PAIRS rows by LANE_TOKENS tokens. The threads
// interleave in units of four rows or tokens, so that neighbours read consecutive 16 bytes. With
// PREFETCH, the next k tile is loaded into registers while this one is multiplied.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "scheduler.glsl"

// This kernel has no warps: the same two constants count single threads.
#define THREADS_M WARPS_M
#define THREADS_N WARPS_N

const uint ROW_VEC4S = LANE_PAIRS / 2, TOKEN_VEC4S = LANE_TOKENS / 4;
const uint TILE_PAIRS = TILE_ROWS / 2;

vec4 sums[ROW_VEC4S * LANE_TOKENS];

// NVIDIA serves 16-byte reads of shared memory faster where neighbours ask for the same address. So
// four consecutive threads form a square of two by two, except in large integer tiles, which lose
// by it.
bool forms_squares() {
    if (INTEGER_DOT != 0 && LANE_TOKENS >= 8) return false;
    return (THREADS_M | THREADS_N) % 2 == 0;
}

// These return where the thread's i-th four rows, or four tokens, lie in the tile, in units of
// four.
uint row_vec4(uint i) {
    uint thread = gl_LocalInvocationIndex;
    uint position = forms_squares() ? thread / 4 * 2 % THREADS_M + thread % 2 : thread % THREADS_M;
    return position + i * THREADS_M;
}

uint token_vec4(uint i) {
    uint thread = gl_LocalInvocationIndex;
    uint position =
        forms_squares() ? thread / (2 * THREADS_M) * 2 + thread / 2 % 2 : thread / THREADS_M;
    return position + i * THREADS_N;
}

#if INTEGER_DOT
#include "quantize_x.glsl"

// ---- Staging and multiplying a k tile of bytes.
//
// Activations are quantized in blocks of two chunks, and the groups of most weights span as many.
const uint K_TILE_CHUNKS = TILED_BYTE_COLUMNS / CHUNK_COLUMNS, BLOCKS = K_TILE_CHUNKS / 2;
const uint CHUNKS_PER_SCALE = K_TILE_CHUNKS / TILED_SCALES;
const uint X_LOADS = TILE_TOKENS * BLOCKS, LOAD_VEC8S = 4;

shared ivec4 w_bytes[K_TILE_CHUNKS * TILE_ROWS], x_bytes[K_TILE_CHUNKS * TILE_TOKENS];
shared ivec4 x_remainders[K_TILE_CHUNKS * TILE_TOKENS];
shared vec4 w_scales[TILED_SCALES * TILE_ROWS / 4], w_offsets[TILED_SCALES * TILE_ROWS / 4];
shared vec2 x_blocks[TILED_SCALES * TILE_TOKENS]; // the amax, and the sum over a group

// A thread's four consecutive rows are stored apart, so that neighbouring threads read neighbouring
// addresses.
uint spread(uint index, uint count) { return index % 4 * (count / 4) + index / 4; }

void stage_packet(Packet packet, uint pair, uint chunk) {
    Scales scales = packet_scales(packet, pair % BAND_PAIRS);
    uvec4 bytes[2];
    UNROLL for (uint vec4_index = 0; vec4_index < 4; vec4_index++) {
        uvec2 both = code_bytes(packet, vec4_index);
        bytes[0][vec4_index] = both.x;
        bytes[1][vec4_index] = both.y;
    }
    UNROLL for (uint which = 0; which < 2; which++) {
        uint row = row_of(pair, which), place = chunk / CHUNKS_PER_SCALE * TILE_ROWS + row;
        // This subtracts the zero from each byte, with no borrow between the bytes.
        uvec4 centred = bytes[which];
        if (BITS < 8 && BYTE_ZERO != 0)
            centred = (centred + (128 - BYTE_ZERO) * 0x01010101u) ^ 0x80808080u;
        w_bytes[chunk * TILE_ROWS + spread(row, TILE_ROWS)] = ivec4(centred);
        if (chunk % CHUNKS_PER_SCALE != 0) continue;
        w_scales[place / 4][place % 4] = scales.scale[which];
        float offset = HAS_OFFSET != 0 ? scales.offset[which] : 0;
        w_offsets[place / 4][place % 4] =
            offset - (BITS == 8 ? BYTE_ZERO * scales.scale[which] : 0);
    }
}

void stage_x(Vec8 vec8s[LOAD_VEC8S], uint token, uint block) {
    vec4 values[8];
    uint largest = 0, smallest = ~0u, place = 2 * block * TILE_TOKENS + token;
    UNROLL for (uint i = 0; i < LOAD_VEC8S; i++) {
        values[2 * i] = vec4_of(X_TYPE, vec8s[i], 0);
        values[2 * i + 1] = vec4_of(X_TYPE, vec8s[i], 1);
        uint own_amax = max(amax_of(values[2 * i]), amax_of(values[2 * i + 1]));
        largest = max(largest, own_amax);
        // Zeros round without loss. Subtracting 1 wraps an amax of 0 around, so that it is not the
        // smallest.
        smallest = min(smallest, own_amax - 1);
    }
    float amax = block_amax(largest), inverse = 1 / amax;
    ivec4 bytes[2];
    vec2 totals;
    UNROLL for (uint chunk = 0; chunk < 2; chunk++) {
        UNROLL for (uint i = 0; i < 4; i++)
            bytes[chunk][i] = round_to_bytes(values[4 * chunk + i], inverse);
        x_bytes[place + chunk * TILE_TOKENS] = bytes[chunk];
        totals[chunk] = float(sum_chunk(bytes[chunk]));
    }
    [[dont_flatten]] if (has_outlier(largest, smallest)) {
        largest = 0;
        UNROLL for (uint i = 0; i < 8; i++) {
            values[i] = remainder_of(values[i], inverse, bytes[i / 4][i % 4]);
            largest = max(largest, amax_of(values[i]));
        }
        inverse = note_remainder(amax, largest);
        UNROLL for (uint chunk = 0; chunk < 2; chunk++) {
            UNROLL for (uint i = 0; i < 4; i++)
                bytes[chunk][i] = round_to_bytes(values[4 * chunk + i], inverse);
            x_remainders[place + chunk * TILE_TOKENS] = bytes[chunk];
            totals[chunk] += float(sum_chunk(bytes[chunk])) * inverse_prescale(inverse);
        }
    }
    if (CHUNKS_PER_SCALE == 2) totals.x += totals.y;
    UNROLL for (uint i = 0; i < 2 / CHUNKS_PER_SCALE; i++)
        x_blocks[(2 * block / CHUNKS_PER_SCALE + i) * TILE_TOKENS + token] =
            vec2(amax, totals[i] * amax);
}

uint lane_token(uint t) { return 4 * token_vec4(t / 4) + t % 4; }

// These are the codes of four rows over one group, which is the chunks that share a scale.
ivec4 codes[4 * CHUNKS_PER_SCALE];

// Fills `codes`, and returns the four rows' scales.
vec4 read_rows(uint group, uint r) {
    UNROLL for (uint i = 0; i < 4 * CHUNKS_PER_SCALE; i++)
        codes[i] = w_bytes[(group * CHUNKS_PER_SCALE + i / 4) * TILE_ROWS +
                           spread(4 * row_vec4(r) + i % 4, TILE_ROWS)];
    return w_scales[group * TILE_ROWS / 4 + row_vec4(r)];
}

vec4 dot_rows(uint group, uint t, bool remainders) {
    ivec4 dots = ivec4(0);
    UNROLL for (uint i = 0; i < 4 * CHUNKS_PER_SCALE; i++) {
        uint place = (group * CHUNKS_PER_SCALE + i / 4) * TILE_TOKENS + lane_token(t);
        dots[i % 4] =
            dot_chunk(codes[i], remainders ? x_remainders[place] : x_bytes[place], dots[i % 4]);
    }
    return vec4(dots);
}

// Adds the second byte of the blocks that have an outlier. This is a loop of its own, because a
// branch for each token would slow the main one down.
void multiply_remainders(uint group) {
    UNROLL for (uint r = 0; r < ROW_VEC4S; r++) {
        vec4 scale = read_rows(group, r);
        UNROLL for (uint t = 0; t < LANE_TOKENS; t++) {
            float amax = x_blocks[group * TILE_TOKENS + lane_token(t)].x;
            [[dont_flatten]] if (has_remainder(amax))
                sums[r * LANE_TOKENS + t] +=
                    dot_rows(group, t, true) * scale * remainder_amax(amax);
        }
    }
}

void multiply_k_tile() {
    const bool OFFSETS = HAS_OFFSET != 0 || (BITS == 8 && BYTE_ZERO != 0);
    uint all_amaxes = 0;
    [[dont_unroll]] for (uint group = 0; group < TILED_SCALES; group++) {
        UNROLL for (uint r = 0; r < ROW_VEC4S; r++) {
            vec4 scale = read_rows(group, r);
            vec4 offset = w_offsets[group * TILE_ROWS / 4 + row_vec4(r)];
            UNROLL for (uint t = 0; t < LANE_TOKENS; t++) {
                vec2 block = x_blocks[group * TILE_TOKENS + lane_token(t)];
                all_amaxes |= floatBitsToUint(block.x);
                sums[r * LANE_TOKENS + t] += dot_rows(group, t, false) * scale * block.x;
                if (OFFSETS) sums[r * LANE_TOKENS + t] += offset * block.y;
            }
        }
    }
    if (!has_remainder(uintBitsToFloat(all_amaxes))) return;
    [[dont_unroll]] for (uint group = 0; group < TILED_SCALES; group++) multiply_remainders(group);
}

#define RESULT_FACTOR (matrix_factor(matrix_index) / LARGEST_BYTE)
#else
// ---- Staging and multiplying a k tile of floats.

const uint K_TILE_CHUNKS = TILED_FLOAT_COLUMNS / CHUNK_COLUMNS;
const uint X_LOADS = TILE_TOKENS * TILED_FLOAT_COLUMNS / 8, LOAD_VEC8S = 1;

shared vec4 w_values[TILED_FLOAT_WORDS(TILE_ROWS) / 4];
shared vec4 x_values[TILED_FLOAT_WORDS(TILE_TOKENS) / 4];

// These return the vec4 of shared memory at which a column starts. A gap follows the columns that
// one thread stages.
uint w_column(uint column) {
    return column * (TILE_ROWS / 4) + column / CHUNK_COLUMNS * (TILED_GAP / 4);
}
uint x_column(uint column) { return column * (TILE_TOKENS / 4) + column / 8 * (TILED_GAP / 4); }

void stage_packet(Packet packet, uint pair, uint chunk) {
    Scales scales = packet_scales(packet, pair % BAND_PAIRS);
    UNROLL for (uint vec4_index = 0; vec4_index < 4; vec4_index++) {
        mat2x4 values = dequant_f32(packet, scales, vec4_index);
        UNROLL for (uint i = 0; i < 8; i++) {
            uint start = chunk * w_column(CHUNK_COLUMNS) + w_column(4 * vec4_index + i / 2);
            uint row = row_of(pair, i % 2);
            w_values[start + row / 4][row % 4] = values[i % 2][i / 2];
        }
    }
}

void stage_x(Vec8 vec8s[LOAD_VEC8S], uint token, uint x_load) {
    UNROLL for (uint i = 0; i < 8; i++) {
        uint start = x_load * x_column(8) + x_column(i);
        x_values[start + token / 4][token % 4] = vec4_of(X_TYPE, vec8s[0], i / 4)[i % 4];
    }
}

void multiply_vec4(uint chunk, uint first) {
    uint w_chunk = chunk * w_column(CHUNK_COLUMNS), x_chunk = chunk * x_column(CHUNK_COLUMNS);
    UNROLL for (uint c = 0; c < 4; c++) {
        UNROLL for (uint t = 0; t < TOKEN_VEC4S; t++) {
            vec4 x = x_values[x_chunk + x_column(first + c) + token_vec4(t)];
            UNROLL for (uint i = 0; i < 4 * ROW_VEC4S; i++) {
                vec4 w = w_values[w_chunk + w_column(first + c) + row_vec4(i / 4)];
                sums[i / 4 * LANE_TOKENS + 4 * t + i % 4] += w * x[i % 4];
            }
        }
    }
}

// A chunk is unrolled by hand, because NVIDIA's compiler leaves so large a loop rolled. With half
// or twice as many columns in an iteration, the H100 takes 4% to 6% longer.
void multiply_k_tile() {
    [[dont_unroll]] for (uint chunk = 0; chunk < K_TILE_CHUNKS; chunk++) {
        multiply_vec4(chunk, 0);
        multiply_vec4(chunk, 4);
        multiply_vec4(chunk, 8);
        multiply_vec4(chunk, 12);
    }
}

#define RESULT_FACTOR matrix_factor(matrix_index)
#endif

// ---- The main loop.
//
// For each k tile, a thread loads OWN_PACKETS packets of W and OWN_LOADS short stretches of x.
const uint W_PACKETS = TILE_PAIRS * K_TILE_CHUNKS;
const uint OWN_PACKETS = (W_PACKETS + THREADS - 1) / THREADS,
           OWN_LOADS = (X_LOADS + THREADS - 1) / THREADS;
const uint TOKEN_LOADS = X_LOADS / TILE_TOKENS;

struct XLoad {
    Vec8 vec8s[LOAD_VEC8S];
};

Packet packets[OWN_PACKETS];
XLoad x_loads[OWN_LOADS];

uint own(uint i) { return gl_LocalInvocationIndex + i * THREADS; }

// With floats a load is only eight columns, so neighbouring threads take the same token and
// together read whole cache lines.
uint own_token(uint i) { return INTEGER_DOT != 0 ? own(i) % TILE_TOKENS : own(i) / TOKEN_LOADS; }
uint own_load(uint i) { return INTEGER_DOT != 0 ? own(i) / TILE_TOKENS : own(i) % TOKEN_LOADS; }

void load_k_tile(uint k_tile) {
    UNROLL for (uint i = 0; i < OWN_PACKETS; i++) {
        if (W_PACKETS % THREADS != 0 && own(i) >= W_PACKETS) continue;
        Pair pair = find_pair(find_matrix(matrix_index), first_row / 2 + own(i) / K_TILE_CHUNKS, 0);
        packets[i] = load_packet(pair, k_tile * K_TILE_CHUNKS + own(i) % K_TILE_CHUNKS);
    }
    UNROLL for (uint i = 0; i < OWN_LOADS; i++) {
        if (X_LOADS % THREADS != 0 && own(i) >= X_LOADS) continue;
        Address row = find_x(tile_token(own_token(i)));
        uint first = (k_tile * TOKEN_LOADS + own_load(i)) * LOAD_VEC8S;
        UNROLL for (uint e = 0; e < LOAD_VEC8S; e++)
            x_loads[i].vec8s[e] = load_x(row, 8 * first, 8 * e, false);
    }
}

void stage_k_tile() {
    UNROLL for (uint i = 0; i < OWN_PACKETS; i++) {
        if (own(i) < W_PACKETS)
            stage_packet(packets[i], own(i) / K_TILE_CHUNKS, own(i) % K_TILE_CHUNKS);
    }
    UNROLL for (uint i = 0; i < OWN_LOADS; i++) {
        if (own(i) < X_LOADS) stage_x(x_loads[i].vec8s, own_token(i), own_load(i));
    }
}

void multiply_tile() {
    uvec2 k_tiles = k_range(divide_up(arguments.k, K_TILE_CHUNKS * CHUNK_COLUMNS));
    UNROLL for (uint i = 0; i < ROW_VEC4S * LANE_TOKENS; i++) sums[i] = vec4(0);
    fill_code_table(INTEGER_DOT != 0);
    if (PREFETCH != 0) load_k_tile(k_tiles.x);
    [[dont_unroll]] for (uint k_tile = k_tiles.x; k_tile < k_tiles.y; k_tile++) {
        if (PREFETCH == 0) load_k_tile(k_tile);
        stage_k_tile();
        barrier();
        if (PREFETCH != 0) load_k_tile(k_tile + 1);
        multiply_k_tile();
        barrier();
    }
    UNROLL for (uint i = 0; i < ROW_VEC4S * LANE_TOKENS; i++) {
        uint t = i % LANE_TOKENS, token = 4 * token_vec4(t / 4) + t % 4;
        uint row = first_row + 4 * row_vec4(i / LANE_TOKENS);
        if (token < tile_token_count)
            store_outputs(output_token(token), matrix_index, row, sums[i] * RESULT_FACTOR);
    }
}
