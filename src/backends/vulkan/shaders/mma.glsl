// The inner loop of the kernels for matrix units: it loads a warp's weights, decodes them and
// multiplies. Codes decode in registers straight into the fragments, in the element order that
// probe.comp found, so weights never pass through shared memory.
//
// A dot product does not depend on the order of k, as long as both operands agree on it. So the
// lanes that hold different columns of a fragment simply take different chunks of 16 columns, and
// each lane feeds its chunk to the matrix unit LANE_COLUMNS at a time. The units of k are:
//
//     k tile   What a warp loads at once: K_TILE_STEPS k blocks.
//     k block  One chunk for each lane. On NVIDIA that is a step, of 64 columns.
//     k slice  What is decoded at once: half of each chunk, which spares registers, or all of it
//              where a lane holds more than 8 columns of a fragment.
//
// A kernel calls locate_lane(), and sets `pairs`, `prescales` and `sums`. For each k block it calls
// load_packets(). For each k slice it calls decode_k_slice(), and then for each token fragment it
// fills `x_frag_f16` and calls multiply_x_frag().

#define FragA coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA>
#define FragB coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_TOKENS, gl_MatrixUseB>
#define FragC                                                                                      \
    coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_TOKENS, gl_MatrixUseAccumulator>

const uint K_BLOCK_CHUNKS = FRAGMENT_DEPTH / LANE_COLUMNS;
// A lane's rows lie ROW_CLASSES apart in a fragment, and its tokens lie TOKEN_CLASSES apart.
const uint ROW_CLASSES = FRAGMENT_ROWS / A_LINES, TOKEN_CLASSES = FRAGMENT_TOKENS / B_LINES;
// These are the sizes of a warp's tile.
const uint ROW_FRAGMENTS = 2 * LANE_PAIRS / A_LINES, TOKEN_FRAGMENTS = LANE_TOKENS / B_LINES;
const uint WARP_ROWS = ROW_FRAGMENTS * FRAGMENT_ROWS,
           WARP_TOKENS = TOKEN_FRAGMENTS * FRAGMENT_TOKENS;

// An x frag is a lane's activations for one k slice of one token fragment.
const uint K_SLICE_VEC8S = LANE_COLUMNS > 8 ? 2 : 1, K_SLICES = 2 / K_SLICE_VEC8S;
const uint K_SLICE_MMAS = 8 * K_SLICE_VEC8S / LANE_COLUMNS;
const uint K_BLOCK_X_FRAGS = K_SLICES * TOKEN_FRAGMENTS, X_FRAG_VEC8S = B_LINES * B_SETS * K_SLICE_VEC8S;
// A lane takes B_SETS chunks of each of its tokens, which lie this far apart.
const uint CHUNK_CLASSES = K_BLOCK_CHUNKS / B_SETS;

// Where a k block is not a step, the host sets K_TILE_STEPS to 1.
const bool K_BLOCK_IS_STEP = K_BLOCK_CHUNKS == STEP_CHUNKS;

const uint K_SLICE_VEC2S = 4 * K_SLICE_VEC8S;

// ---- A lane's registers. GLSL copies array arguments, so they are globals.

// locate_lane() sets these, and they do not change afterwards.
uint warp_m, warp_n, warp_k;  // the warp's position in the workgroup
uint first_pair, first_token; // the lane's first pair of rows and first token in the tile
uint w_chunk, x_chunk;        // the lane's chunk of a k block in W, and its first in x

// The kernel sets these before it loads any weights.
Pair pairs[LANE_PAIRS];
uint prescales[LANE_PAIRS];

// load_packets() fills these with one k tile. The staged main loop decodes from a copy, while the
// next k tile is being loaded.
Packet packets[K_TILE_STEPS * LANE_PAIRS];
#if STAGED
Packet current_packets[K_TILE_STEPS * LANE_PAIRS];
#else
#define current_packets packets
#endif

// decode_k_slice() fills these with one k slice of each row, two columns in each entry.
f16vec2 decoded[2 * LANE_PAIRS * K_SLICE_VEC2S];
HalfScales scales[LANE_PAIRS];

// The kernel fills this before each multiply_x_frag(), as [token][chunk][vec8 of the k slice].
uvec4 x_frag_f16[X_FRAG_VEC8S];
// These give the lane's token, and the distance from x_chunk, that an entry of it belongs to.
#define X_FRAG_LINE(i) ((i) / (B_SETS * K_SLICE_VEC8S))
#define X_FRAG_CHUNK(i) ((i) / K_SLICE_VEC8S % B_SETS * CHUNK_CLASSES)

// These are the accumulators, as [token fragment][row fragment].
FragC sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS];

// ---- Loading, decoding and multiplying.

void locate_lane() {
    uint lane = gl_SubgroupInvocationID;
    warp_m = gl_SubgroupID % WARPS_M;
    warp_n = gl_SubgroupID / WARPS_M % WARPS_N;
    warp_k = gl_SubgroupID / (WARPS_M * WARPS_N) % WARPS_K;
    first_pair = warp_m * (WARP_ROWS / 2) + lane / A_LINE_PERIOD % ROW_CLASSES;
    first_token = warp_n * WARP_TOKENS + lane / B_LINE_PERIOD % TOKEN_CLASSES;
    w_chunk = lane / A_COLUMN_PERIOD % K_BLOCK_CHUNKS;
    x_chunk = lane / B_COLUMN_PERIOD % CHUNK_CLASSES;
}

uint k_tile_count() {
    return divide_up(arguments.k, K_TILE_STEPS * K_BLOCK_CHUNKS * CHUNK_COLUMNS);
}

void load_packets(uint k_tile, uint k_block) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        uint i = k_block * LANE_PAIRS + p;
        if (K_BLOCK_IS_STEP)
            packets[i] = load_packet(pairs[p], k_tile * K_TILE_STEPS, k_block, w_chunk);
        else
            packets[i] = load_packet(pairs[p], k_tile * K_BLOCK_CHUNKS + w_chunk);
        packets[i].outer = packets[p].outer;
    }
}

void decode_k_slice(uint k_block, uint k_slice) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        Packet packet = current_packets[k_block * LANE_PAIRS + p];
        if (k_slice == 0) scales[p] = half_scales(packet, pairs[p].index, prescales[p]);
        UNROLL for (uint vec4_index = 0; vec4_index < K_SLICE_VEC2S / 2; vec4_index++) {
            f16mat2x4 both = dequant_f16(packet, scales[p], prescales[p], 2 * k_slice + vec4_index);
            UNROLL for (uint row = 0; row < 2; row++) {
                decoded[(2 * p + row) * K_SLICE_VEC2S + 2 * vec4_index] = both[row].xy;
                decoded[(2 * p + row) * K_SLICE_VEC2S + 2 * vec4_index + 1] = both[row].zw;
            }
        }
    }
}

// Returns which of the lane's rows, or of its tokens' chunks, an element belongs to, times
// LANE_COLUMNS, plus its column.
uint element_place(uvec4 order, uint element) {
    return order[element / 4 % 4] >> element % 4 * 8 & 0xff;
}

// Issues one matrix instruction for each row fragment, on LANE_COLUMNS columns of each lane.
void multiply_columns(uint token_fragment, uint first_column) {
    FragB tokens;
    UNROLL for (uint e = 0; e < B_LINES * B_SETS * LANE_COLUMNS; e++) {
        uint place = element_place(uvec4(B_ORDER_0, B_ORDER_1, B_ORDER_2, B_ORDER_3), e);
        uint column = first_column + place % LANE_COLUMNS;
        uvec4 vec8 = x_frag_f16[place / LANE_COLUMNS * K_SLICE_VEC8S + column / 8 % K_SLICE_VEC8S];
        tokens[e] = unpackFloat2x16(vec8[column / 2 % 4])[column % 2];
    }
    UNROLL for (uint r = 0; r < ROW_FRAGMENTS; r++) {
        FragA weights;
        UNROLL for (uint e = 0; e < A_LINES * LANE_COLUMNS; e++) {
            uint place = element_place(uvec4(A_ORDER_0, A_ORDER_1, A_ORDER_2, A_ORDER_3), e);
            uint row = r * A_LINES + place / LANE_COLUMNS,
                 column = first_column + place % LANE_COLUMNS;
            weights[e] = decoded[row * K_SLICE_VEC2S + column / 2][column % 2];
        }
        uint i = token_fragment * ROW_FRAGMENTS + r;
        sums[i] = coopMatMulAdd(weights, tokens, sums[i]);
    }
}

// Adds the product of the decoded k slice and x_frag_f16 to the sums of one token fragment.
void multiply_x_frag(uint token_fragment) {
    if (K_SLICE_MMAS <= 4) {
        UNROLL for (uint i = 0; i < K_SLICE_MMAS; i++)
            multiply_columns(token_fragment, i * LANE_COLUMNS);
        return;
    }
    // Lavapipe's lanes hold one column, and each product in the code takes it 0.4 s to compile.
    [[dont_unroll]] for (uint i = 0; i < K_SLICE_MMAS; i++)
        multiply_columns(token_fragment, i * LANE_COLUMNS);
}

// Returns the index of a vec8 among activations in the prepared order of interface.h, as two terms.
// The second is a constant, so it can become an immediate offset.
uvec2 prepared_place(uint own, uint k_tile, uint k_block, uint chunk, uint vec8) {
    uint first_chunk = k_tile * K_TILE_STEPS * K_BLOCK_CHUNKS + chunk;
    uint first = K_BLOCK_IS_STEP
                     ? k_tile * K_TILE_STEPS * PREPARED_STEP_VEC8S + chunk
                     : first_chunk / STEP_CHUNKS * PREPARED_STEP_VEC8S + first_chunk % STEP_CHUNKS;
    uint further = k_block * PREPARED_STEP_VEC8S + vec8 * TILE_TOKENS * STEP_CHUNKS;
    return uvec2(first + first_token * STEP_CHUNKS, further + own * TOKEN_CLASSES * STEP_CHUNKS);
}

// Once the sums are stored in shared memory, their rows are in the order in which the lanes took
// them. This returns the tile's row that lies at a given line there.
uint row_at(uint line) {
    if (ROW_CLASSES == BAND_PAIRS && A_LINES == 2) return line;
    uint fragment = line / FRAGMENT_ROWS % ROW_FRAGMENTS, in_fragment = line % FRAGMENT_ROWS;
    uint in_lane = fragment * A_LINES + in_fragment / ROW_CLASSES;
    uint pair =
        line / WARP_ROWS * (WARP_ROWS / 2) + in_fragment % ROW_CLASSES + in_lane / 2 * ROW_CLASSES;
    return row_of(pair, in_lane % 2);
}

// Stores four lines of the sums. `first_line` must be a multiple of four.
void store_lines(uint token, uint first_line, vec4 values) {
    Token place = output_token(token);
    if (ROW_CLASSES % 4 == 0) {
        store_outputs(place, matrix_index, first_row + row_at(first_line), values);
        return;
    }
    [[dont_unroll]] for (uint i = 0; i < 4; i++) {
        store_output(place, matrix_index, first_row + row_at(first_line + i), values.x);
        values = values.yzwx;
    }
}
