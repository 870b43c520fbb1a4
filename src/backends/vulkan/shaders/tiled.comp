// The kernel for many tokens on a GPU with no matrix units. It uses no subgroup operation.
//
// The workgroup decodes a slice of k into shared memory, as floats or with INTEGER_DOT as bytes.
// Each thread then keeps 2 * LANE_PAIRS rows by LANE_TOKENS tokens of sums. Its rows and its tokens
// come in fours, a team's width apart, so that neighbours read consecutive 16 bytes.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "weights.glsl"
#include "output.glsl"
#include "share.glsl"

const uint ROW_FOURS = LANE_PAIRS / 2, TOKEN_FOURS = LANE_TOKENS / 4;
const uint TILE_PAIRS = TILE_ROWS / 2;

vec4 sums[ROW_FOURS * LANE_TOKENS];

// NVIDIA serves 16-byte reads of shared memory faster where neighbours ask for the same place. So
// four threads in a row form a square of two by two, except in large integer tiles, which lose by it.
bool forms_squares() {
    if (INTEGER_DOT != 0 && LANE_TOKENS >= 8) return false;
    return (ROW_TEAMS | TOKEN_TEAMS) % 2 == 0;
}

// Places in a tile's fours.
uint row_four(uint i) {
    uint thread = gl_LocalInvocationIndex;
    uint team = forms_squares() ? thread / 4 * 2 % ROW_TEAMS + thread % 2 : thread % ROW_TEAMS;
    return team + i * ROW_TEAMS;
}

uint token_four(uint i) {
    uint thread = gl_LocalInvocationIndex;
    uint team =
        forms_squares() ? thread / (2 * ROW_TEAMS) * 2 + thread / 2 % 2 : thread / ROW_TEAMS;
    return team + i * TOKEN_TEAMS;
}

#if INTEGER_DOT
#include "bytes.glsl"

// Activations are rounded in blocks of two runs, and most weights' groups span as many.
const uint SLICE_RUNS = TILED_BYTE_COLUMNS / RUN_COLUMNS, BLOCKS = SLICE_RUNS / 2;
const uint RUNS_PER_SCALE = SLICE_RUNS / TILED_SCALES;
const uint X_PIECES = TILE_TOKENS * BLOCKS, PIECE_EIGHTS = 4;

shared ivec4 w_bytes[SLICE_RUNS * TILE_ROWS], x_bytes[SLICE_RUNS * TILE_TOKENS];
shared ivec4 x_remainders[SLICE_RUNS * TILE_TOKENS];
shared vec4 w_scales[TILED_SCALES * TILE_ROWS / 4], w_offsets[TILED_SCALES * TILE_ROWS / 4];
shared vec2 x_blocks[TILED_SCALES * TILE_TOKENS]; // the peak, and the sum of what a scale covers

// The rows of a four lie apart, so that neighbouring threads read neighbouring places.
uint spread(uint index, uint count) { return index % 4 * (count / 4) + index / 4; }

void stage_slot(Slot slot, uint pair, uint run) {
    Scales scales = slot_scales(slot, pair % BAND_PAIRS);
    uvec4 bytes[2];
    UNROLL for (uint four = 0; four < 4; four++) {
        uvec2 both = code_bytes(slot, four);
        bytes[0][four] = both.x;
        bytes[1][four] = both.y;
    }
    UNROLL for (uint which = 0; which < 2; which++) {
        uint row = row_of(pair, which), place = run / RUNS_PER_SCALE * TILE_ROWS + row;
        // Subtracts from each byte, with no borrow between them.
        uvec4 centred = bytes[which];
        if (BITS < 8 && BYTE_ZERO != 0)
            centred = (centred + (128 - BYTE_ZERO) * 0x01010101u) ^ 0x80808080u;
        w_bytes[run * TILE_ROWS + spread(row, TILE_ROWS)] = ivec4(centred);
        if (run % RUNS_PER_SCALE != 0) continue;
        w_scales[place / 4][place % 4] = scales.scale[which];
        float offset = HAS_OFFSET != 0 ? scales.offset[which] : 0;
        w_offsets[place / 4][place % 4] =
            offset - (BITS == 8 ? BYTE_ZERO * scales.scale[which] : 0);
    }
}

void stage_piece(Eight eights[PIECE_EIGHTS], uint token, uint block) {
    vec4 values[8];
    uint largest = 0, smallest = ~0u, place = 2 * block * TILE_TOKENS + token;
    UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++) {
        values[2 * i] = four_of(X_TYPE, eights[i], 0);
        values[2 * i + 1] = four_of(X_TYPE, eights[i], 1);
        uint own_peak = max(peak_of(values[2 * i]), peak_of(values[2 * i + 1]));
        largest = max(largest, own_peak);
        // Zeros round without loss, so eight of them wrap around and do not count as the smallest.
        smallest = min(smallest, own_peak - 1);
    }
    float peak = block_peak(largest), inverse = 1 / peak;
    ivec4 bytes[2];
    vec2 totals;
    UNROLL for (uint run = 0; run < 2; run++) {
        UNROLL for (uint i = 0; i < 4; i++)
            bytes[run][i] = round_to_bytes(values[4 * run + i], inverse);
        x_bytes[place + run * TILE_TOKENS] = bytes[run];
        totals[run] = float(sum_run(bytes[run]));
    }
    [[dont_flatten]] if (has_outlier(largest, smallest)) {
        largest = 0;
        UNROLL for (uint i = 0; i < 8; i++) {
            values[i] = remainder_of(values[i], inverse, bytes[i / 4][i % 4]);
            largest = max(largest, peak_of(values[i]));
        }
        inverse = note_remainder(peak, largest);
        UNROLL for (uint run = 0; run < 2; run++) {
            UNROLL for (uint i = 0; i < 4; i++)
                bytes[run][i] = round_to_bytes(values[4 * run + i], inverse);
            x_remainders[place + run * TILE_TOKENS] = bytes[run];
            totals[run] += float(sum_run(bytes[run])) * inverse_gain(inverse);
        }
    }
    if (RUNS_PER_SCALE == 2) totals.x += totals.y;
    UNROLL for (uint i = 0; i < 2 / RUNS_PER_SCALE; i++)
        x_blocks[(2 * block / RUNS_PER_SCALE + i) * TILE_TOKENS + token] =
            vec2(peak, totals[i] * peak);
}

uint lane_token(uint t) { return 4 * token_four(t / 4) + t % 4; }

// Four rows' codes over the runs that share a scale: a group.
ivec4 codes[4 * RUNS_PER_SCALE];

// Returns their scales.
vec4 read_rows(uint group, uint r) {
    UNROLL for (uint i = 0; i < 4 * RUNS_PER_SCALE; i++)
        codes[i] = w_bytes[(group * RUNS_PER_SCALE + i / 4) * TILE_ROWS +
                           spread(4 * row_four(r) + i % 4, TILE_ROWS)];
    return w_scales[group * TILE_ROWS / 4 + row_four(r)];
}

vec4 dot_rows(uint group, uint t, bool remainders) {
    ivec4 dots = ivec4(0);
    UNROLL for (uint i = 0; i < 4 * RUNS_PER_SCALE; i++) {
        uint place = (group * RUNS_PER_SCALE + i / 4) * TILE_TOKENS + lane_token(t);
        dots[i % 4] =
            dot_run(codes[i], remainders ? x_remainders[place] : x_bytes[place], dots[i % 4]);
    }
    return vec4(dots);
}

// This is a loop of its own, since a branch for each token would slow the main one down.
void multiply_remainders(uint group) {
    UNROLL for (uint r = 0; r < ROW_FOURS; r++) {
        vec4 scale = read_rows(group, r);
        UNROLL for (uint t = 0; t < LANE_TOKENS; t++) {
            float peak = x_blocks[group * TILE_TOKENS + lane_token(t)].x;
            [[dont_flatten]] if (has_remainder(peak))
                sums[r * LANE_TOKENS + t] +=
                    dot_rows(group, t, true) * scale * remainder_peak(peak);
        }
    }
}

void multiply_slice() {
    const bool OFFSETS = HAS_OFFSET != 0 || (BITS == 8 && BYTE_ZERO != 0);
    uint all_peaks = 0;
    [[dont_unroll]] for (uint group = 0; group < TILED_SCALES; group++) {
        UNROLL for (uint r = 0; r < ROW_FOURS; r++) {
            vec4 scale = read_rows(group, r);
            vec4 offset = w_offsets[group * TILE_ROWS / 4 + row_four(r)];
            UNROLL for (uint t = 0; t < LANE_TOKENS; t++) {
                vec2 block = x_blocks[group * TILE_TOKENS + lane_token(t)];
                all_peaks |= floatBitsToUint(block.x);
                sums[r * LANE_TOKENS + t] += dot_rows(group, t, false) * scale * block.x;
                if (OFFSETS) sums[r * LANE_TOKENS + t] += offset * block.y;
            }
        }
    }
    if (!has_remainder(uintBitsToFloat(all_peaks))) return;
    [[dont_unroll]] for (uint group = 0; group < TILED_SCALES; group++) multiply_remainders(group);
}

#define RESULT_FACTOR (matrix_factor(matrix_index) / LARGEST_BYTE)
#else
const uint SLICE_RUNS = TILED_FLOAT_COLUMNS / RUN_COLUMNS;
const uint X_PIECES = TILE_TOKENS * TILED_FLOAT_COLUMNS / 8, PIECE_EIGHTS = 1;

shared vec4 w_values[TILED_FLOAT_WORDS(TILE_ROWS) / 4];
shared vec4 x_values[TILED_FLOAT_WORDS(TILE_TOKENS) / 4];

// Where a column starts, in fours. What one thread stages is followed by a gap.
uint w_column(uint column) { return column * (TILE_ROWS / 4) + column / RUN_COLUMNS * (TILED_GAP / 4); }
uint x_column(uint column) { return column * (TILE_TOKENS / 4) + column / 8 * (TILED_GAP / 4); }

void stage_slot(Slot slot, uint pair, uint run) {
    Scales scales = slot_scales(slot, pair % BAND_PAIRS);
    UNROLL for (uint four = 0; four < 4; four++) {
        mat2x4 values = weight_values(slot, scales, four);
        UNROLL for (uint i = 0; i < 8; i++) {
            uint start = run * w_column(RUN_COLUMNS) + w_column(4 * four + i / 2);
            uint row = row_of(pair, i % 2);
            w_values[start + row / 4][row % 4] = values[i % 2][i / 2];
        }
    }
}

void stage_piece(Eight eights[PIECE_EIGHTS], uint token, uint piece) {
    UNROLL for (uint i = 0; i < 8; i++) {
        uint start = piece * x_column(8) + x_column(i);
        x_values[start + token / 4][token % 4] = four_of(X_TYPE, eights[0], i / 4)[i % 4];
    }
}

void multiply_four(uint run, uint first) {
    uint w_run = run * w_column(RUN_COLUMNS), x_run = run * x_column(RUN_COLUMNS);
    UNROLL for (uint c = 0; c < 4; c++) {
        UNROLL for (uint t = 0; t < TOKEN_FOURS; t++) {
            vec4 x = x_values[x_run + x_column(first + c) + token_four(t)];
            UNROLL for (uint i = 0; i < 4 * ROW_FOURS; i++) {
                vec4 w = w_values[w_run + w_column(first + c) + row_four(i / 4)];
                sums[i / 4 * LANE_TOKENS + 4 * t + i % 4] += w * x[i % 4];
            }
        }
    }
}

// A run is written out, since NVIDIA's compiler leaves so large a loop rolled. With half or twice
// as many columns in a turn, the H100 takes 4% to 6% longer.
void multiply_slice() {
    [[dont_unroll]] for (uint run = 0; run < SLICE_RUNS; run++) {
        multiply_four(run, 0);
        multiply_four(run, 4);
        multiply_four(run, 8);
        multiply_four(run, 12);
    }
}

#define RESULT_FACTOR matrix_factor(matrix_index)
#endif

// What each thread stages. It loads the next slice's while the workgroup multiplies this one.
const uint W_PIECES = TILE_PAIRS * SLICE_RUNS;
const uint OWN_SLOTS = (W_PIECES + THREADS - 1) / THREADS,
           OWN_PIECES = (X_PIECES + THREADS - 1) / THREADS;
const uint TOKEN_PIECES = X_PIECES / TILE_TOKENS;

struct Piece {
    Eight eights[PIECE_EIGHTS];
};

Slot slots[OWN_SLOTS];
Piece pieces[OWN_PIECES];

uint own(uint i) { return gl_LocalInvocationIndex + i * THREADS; }

// Neighbours take a token's pieces if they are short, so that together they load whole cache lines.
uint own_token(uint i) { return INTEGER_DOT != 0 ? own(i) % TILE_TOKENS : own(i) / TOKEN_PIECES; }
uint own_piece(uint i) { return INTEGER_DOT != 0 ? own(i) / TILE_TOKENS : own(i) % TOKEN_PIECES; }

void load_slice(uint slice) {
    UNROLL for (uint i = 0; i < OWN_SLOTS; i++) {
        if (W_PIECES % THREADS != 0 && own(i) >= W_PIECES) continue;
        Pair pair = find_pair(find_matrix(matrix_index), first_row / 2 + own(i) / SLICE_RUNS, 0);
        slots[i] = load_slot(pair, slice * SLICE_RUNS + own(i) % SLICE_RUNS);
    }
    UNROLL for (uint i = 0; i < OWN_PIECES; i++) {
        if (X_PIECES % THREADS != 0 && own(i) >= X_PIECES) continue;
        Address row = find_x(tile_token(own_token(i)));
        uint first = (slice * TOKEN_PIECES + own_piece(i)) * PIECE_EIGHTS;
        UNROLL for (uint e = 0; e < PIECE_EIGHTS; e++)
            pieces[i].eights[e] = load_x(row, 8 * first, 8 * e, false);
    }
}

void stage_slice() {
    UNROLL for (uint i = 0; i < OWN_SLOTS; i++) {
        if (own(i) < W_PIECES) stage_slot(slots[i], own(i) / SLICE_RUNS, own(i) % SLICE_RUNS);
    }
    UNROLL for (uint i = 0; i < OWN_PIECES; i++) {
        if (own(i) < X_PIECES) stage_piece(pieces[i].eights, own_token(i), own_piece(i));
    }
}

void multiply_tile() {
    uvec2 slices = k_range(divide_up(arguments.k, SLICE_RUNS * RUN_COLUMNS));
    UNROLL for (uint i = 0; i < ROW_FOURS * LANE_TOKENS; i++) sums[i] = vec4(0);
    fill_code_table(INTEGER_DOT != 0);
    if (X_AHEAD != 0) load_slice(slices.x);
    [[dont_unroll]] for (uint slice = slices.x; slice < slices.y; slice++) {
        if (X_AHEAD == 0) load_slice(slice);
        stage_slice();
        barrier();
        if (X_AHEAD != 0) load_slice(slice + 1);
        multiply_slice();
        barrier();
    }
    UNROLL for (uint i = 0; i < ROW_FOURS * LANE_TOKENS; i++) {
        uint t = i % LANE_TOKENS, token = 4 * token_four(t / 4) + t % 4;
        uint row = first_row + 4 * row_four(i / LANE_TOKENS);
        if (token < tile_token_count)
            store_outputs(output_token(token), matrix_index, row, sums[i] * RESULT_FACTOR);
    }
}
