// Multiplying on matrix units. Codes decode in registers straight into the fragments, in the
// element order that probe.comp found, so weights never pass through shared memory.
//
// A product's sum does not care about the order of k, as long as both operands agree on it. So the
// lanes that hold different columns of a fragment simply take different runs, and each feeds its
// run of 16 columns to the matrix unit LANE_COLUMNS at a time. That is a pass. A team is a subgroup,
// and loads a haul of K_TILE_STEPS passes at once.

#define FragA coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA>
#define FragB coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_TOKENS, gl_MatrixUseB>
#define FragC                                                                                      \
    coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_TOKENS, gl_MatrixUseAccumulator>

const uint K_BLOCK_CHUNKS = FRAGMENT_DEPTH / LANE_COLUMNS;
const uint ROW_CLASSES = FRAGMENT_ROWS / A_LINES, TOKEN_CLASSES = FRAGMENT_TOKENS / B_LINES;
const uint ROW_FRAGMENTS = 2 * LANE_PAIRS / A_LINES, TOKEN_FRAGMENTS = LANE_TOKENS / B_LINES;
const uint WARP_ROWS = ROW_FRAGMENTS * FRAGMENT_ROWS,
           WARP_TOKENS = TOKEN_FRAGMENTS * FRAGMENT_TOKENS;

// A run is decoded in parts of 8 columns, or 16 where a fragment takes as many, to spare registers.
// A piece is one part of one token fragment.
const uint K_SLICE_VEC8S = LANE_COLUMNS > 8 ? 2 : 1, K_SLICES = 2 / K_SLICE_VEC8S;
const uint K_SLICE_MMAS = 8 * K_SLICE_VEC8S / LANE_COLUMNS;
const uint K_BLOCK_X_FRAGS = K_SLICES * TOKEN_FRAGMENTS, X_FRAG_VEC8S = B_LINES * K_SLICE_VEC8S;

// Passes of other lengths than a step come one to a haul.
const bool K_BLOCK_IS_STEP = K_BLOCK_CHUNKS == STEP_CHUNKS;

uint warp_m, warp_n, warp_k, first_pair, first_token, w_chunk, x_chunk;
Pair pairs[LANE_PAIRS];
uint prescales[LANE_PAIRS];
Packet packets[K_TILE_STEPS * LANE_PAIRS];
#if STAGED
Packet
    current_packets[K_TILE_STEPS * LANE_PAIRS]; // while `slots` are being loaded for the next haul
#else
#define current_packets packets
#endif
FragC sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS];

// A part of each row, two columns at a time.
const uint K_SLICE_VEC2S = 4 * K_SLICE_VEC8S;
f16vec2 decoded[2 * LANE_PAIRS * K_SLICE_VEC2S];
HalfScales scales[LANE_PAIRS];

void locate_lane() {
    uint lane = gl_SubgroupInvocationID;
    warp_m = gl_SubgroupID % WARPS_M;
    warp_n = gl_SubgroupID / WARPS_M % WARPS_N;
    warp_k = gl_SubgroupID / (WARPS_M * WARPS_N) % WARPS_K;
    first_pair = warp_m * (WARP_ROWS / 2) + lane / A_LINE_PERIOD % ROW_CLASSES;
    first_token = warp_n * WARP_TOKENS + lane / B_LINE_PERIOD % TOKEN_CLASSES;
    w_chunk = lane / A_COLUMN_PERIOD % K_BLOCK_CHUNKS;
    x_chunk = lane / B_COLUMN_PERIOD % K_BLOCK_CHUNKS;
}

uint k_tile_count() {
    return divide_up(arguments.k, K_TILE_STEPS * K_BLOCK_CHUNKS * CHUNK_COLUMNS);
}

void load_packets(uint k_tile, uint k_block) {
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        uint i = k_block * LANE_PAIRS + p;
        if (K_BLOCK_IS_STEP)
            packets[i] = load_packet(pairs[p], k_tile * K_TILE_STEPS, k_block, w_chunk);
        else packets[i] = load_packet(pairs[p], k_tile * K_BLOCK_CHUNKS + w_chunk);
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

// An element's line in its lane, times LANE_COLUMNS, plus its column.
uint element_place(uvec4 order, uint element) {
    return order[element / 4 % 4] >> element % 4 * 8 & 0xff;
}

uvec4 x_frag_f16[X_FRAG_VEC8S]; // [line][eight of the part]

void multiply_columns(uint token_fragment, uint first_column) {
    FragB tokens;
    UNROLL for (uint e = 0; e < B_LINES * LANE_COLUMNS; e++) {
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

// The decoded part times x_frag_f16.
void multiply_x_frag(uint token_fragment) {
    if (K_SLICE_MMAS <= 2) {
        UNROLL for (uint i = 0; i < K_SLICE_MMAS; i++)
            multiply_columns(token_fragment, i * LANE_COLUMNS);
        return;
    }
    // Lavapipe's lanes hold one column, and each product in the code takes it 0.4 s to compile.
    [[dont_unroll]] for (uint i = 0; i < K_SLICE_MMAS; i++)
        multiply_columns(token_fragment, i * LANE_COLUMNS);
}

// Where a token's half of a run lies among activations in the prepared order of interface.h. The
// second part is a constant.
uvec2 prepared_place(uint own, uint k_tile, uint k_block, uint chunk, uint vec8) {
    uint first_chunk = k_tile * K_TILE_STEPS * K_BLOCK_CHUNKS + chunk;
    uint first = K_BLOCK_IS_STEP
                     ? k_tile * K_TILE_STEPS * PREPARED_STEP_VEC8S + chunk
                     : first_chunk / STEP_CHUNKS * PREPARED_STEP_VEC8S + first_chunk % STEP_CHUNKS;
    uint further = k_block * PREPARED_STEP_VEC8S + vec8 * TILE_TOKENS * STEP_CHUNKS;
    return uvec2(first + first_token * STEP_CHUNKS, further + own * TOKEN_CLASSES * STEP_CHUNKS);
}

// The tile's row that lies at a line of the sums, once they are stored in shared memory.
uint row_at(uint line) {
    if (ROW_CLASSES == BAND_PAIRS && A_LINES == 2) return line;
    uint fragment = line / FRAGMENT_ROWS % ROW_FRAGMENTS, in_fragment = line % FRAGMENT_ROWS;
    uint in_lane = fragment * A_LINES + in_fragment / ROW_CLASSES;
    uint pair =
        line / WARP_ROWS * (WARP_ROWS / 2) + in_fragment % ROW_CLASSES + in_lane / 2 * ROW_CLASSES;
    return row_of(pair, in_lane % 2);
}

// Four lines of the sums, from a multiple of four.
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
