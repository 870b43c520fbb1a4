// The product on matrix units, for weights of any format. It serves the families direct, fragment,
// fenced and staged_direct. The operands are f16 and the sums are f32.
//
// Grid:   A workgroup computes TILE_ROWS rows by TILE_TOKENS tokens; see scheduler.glsl.
// Reads:  W is packed, or is plain rows of f16. x is rows of X_TYPE, or with X_PREPARED the f16
//         copy that prepare.comp wrote. The epilogue reads the bias and `extra`, and experts read
//         `ids`.
// Writes: It writes y through the epilogue, or with SPLIT_K f32 partial sums for finish.comp.
// Needs:  The workgroup is WARPS_M * WARPS_N * WARPS_K full subgroups, with at least one thread for
//         each token. Operands need only their elements' alignment; the _ALIGNED constants allow
//         wider loads and stores.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored,
//         and x counts as zero past k.
//
// The k tiles are dealt out in turn to K_PARTITIONS separate sums, which are added in order at the
// end. WARPS_K partitions are computed at a time. A tile with few warps along k can therefore give
// the same bits as one with many.
//
// The file has the parameters and the state, the loads of x and their conversion, one of two main
// loops, the epilogue, and at the end multiply_tile(), which calls them in that order. The loads of
// the weights and the matrix instructions are in mma.glsl, which shallow.comp uses too.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "weights.glsl"
#include "dequant_f16.glsl"
#include "token_prescale.glsl"
#include "epilogue.glsl"
#include "scheduler.glsl"
#include "mma.glsl"

// ---- Parameters and state.

// Each warp computes this many partitions, one after another.
const uint WARP_PARTITIONS = K_PARTITIONS / WARPS_K;

// Unless prepare.comp has run, activations in f32 or bf16 are converted to f16 here.
const bool CONVERTS_X = X_PREPARED == 0 && X_TYPE != TYPE_F16;

// This holds the staged activations during the main loop, and the sums during the epilogue.
shared uvec4 smem[FRAGMENT_SMEM_WORDS / 4];
// The epilogue takes the prescales out of the sums with these.
shared vec4 inverse_row_prescales[TILE_ROWS / 4];
shared float token_prescales[TILE_TOKENS];

// multiply_tile() sets this to the range [x, y) of the workgroup's k tiles.
uvec2 k_tiles;

// ---- Loading x.

// A load for a k tile past the end reads the last one again.
uint clamp_k_tile(uint k_tile) { return min(k_tile, k_tile_count() - 1); }

// A thread loads OWN_TOKENS tokens: its share of the staging, or else those of its own fragments.
#if STAGED
const uint STAGING_THREADS = THREADS / WARPS_K, TOKEN_VEC8S = K_BLOCK_CHUNKS * K_SLICE_VEC8S;
const uint OWN_TOKENS = (TILE_TOKENS * TOKEN_VEC8S + STAGING_THREADS - 1) / STAGING_THREADS;
uint own_vec8(uint i) {
    return (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID) % STAGING_THREADS +
           i * STAGING_THREADS;
}
uint own_token(uint i) {
    return TILE_TOKENS * TOKEN_VEC8S % STAGING_THREADS == 0
               ? own_vec8(i) / TOKEN_VEC8S
               : min(own_vec8(i) / TOKEN_VEC8S, TILE_TOKENS - 1);
}
#else
const uint OWN_TOKENS = LANE_TOKENS;
uint own_token(uint i) { return first_token + i * TOKEN_CLASSES; }
#endif

// multiply_tile() sets the block of prepared activations, or else the rows of x.
Address x_block, x_rows[OWN_TOKENS];

// Loads the first or the second half of one chunk of a k block, for one of this thread's tokens.
Vec8 load_activations(uint own, uint k_tile, uint k_block, uint chunk, uint vec8_index) {
    uint first_chunk = k_tile * K_TILE_STEPS * K_BLOCK_CHUNKS + chunk;
    if (X_PREPARED == 0)
        return load_x(x_rows[own],
                      K_BLOCK_IS_STEP ? k_tile * K_TILE_STEPS * STEP_COLUMNS + first_column(chunk)
                                      : first_column(first_chunk),
                      k_block * STEP_COLUMNS + vec8_index * VEC8_GAP,
                      WHOLE_STEPS != 0 && K_BLOCK_CHUNKS <= STEP_CHUNKS);
    uvec2 place = prepared_place(own, k_tile, k_block, chunk, vec8_index);
    return Vec8(Words4(advance(x_block, 16 * place.x)).at[place.y], uvec4(0));
}

// ---- Converting x to f16.
//
// The kernel converts x before it knows how large x is. It multiplies with the usual prescale, and
// notes whether that suited each token. If a token overflowed or sank toward the subnormals, the
// workgroup finds its true prescale and multiplies again. So extreme inputs cost twice the time,
// and ordinary ones need no dispatch to find their amax.

const uint SUITED_WORDS = (TILE_TOKENS + 31) / 32;
shared uint suited_tokens[SUITED_WORDS]; // a bit for each token with a large enough element
shared uint overflowed, true_amax;

float x_prescales[OWN_TOKENS];
uint x_bits[OWN_TOKENS]; // the bitwise or of all converted activations of each token

// Starts every token with the usual prescale. There is at least one thread for each token.
void guess_prescales() {
    UNROLL for (uint t = 0; t < OWN_TOKENS; t++) {
        x_prescales[t] = USUAL_PRESCALE;
        x_bits[t] = 0;
    }
    if (gl_LocalInvocationIndex < TILE_TOKENS)
        token_prescales[gl_LocalInvocationIndex] = USUAL_PRESCALE;
    if (gl_LocalInvocationIndex < SUITED_WORDS) suited_tokens[gl_LocalInvocationIndex] = 0;
    if (gl_LocalInvocationIndex == 0) overflowed = 0;
    barrier();
}

uvec4 to_f16(Vec8 vec8, uint own) {
    if (!CONVERTS_X) return vec8.low;
    uvec4 halves = to_f16(vec8, x_prescales[own]);
    x_bits[own] |= halves.x | halves.y | halves.z | halves.w;
    return halves;
}

// The workgroup finds a token's true amax together, and returns whether its prescale had to change.
bool correct_prescale(uint token) {
    barrier();
    if (gl_LocalInvocationIndex == 0) true_amax = 0;
    barrier();
    Address row = find_x(tile_token(token));
    float amax = 0;
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS)
        amax = max(amax, abs(load_float(X_TYPE, row, column)));
    shared_max(true_amax, floatBitsToUint(amax));
    barrier();
    float prescale = token_prescale_for(uintBitsToFloat(true_amax));
    if (gl_LocalInvocationIndex == 0) token_prescales[token] = prescale;
    return prescale != USUAL_PRESCALE;
}

// An activation that overflowed has spoilt every sum of its token, so one row fragment shows it.
void note_overflow() {
    uint largest = 0;
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
        UNROLL for (uint e = 0; e < sums[0].length(); e++)
            largest = max(largest, floatBitsToUint(sums[t * ROW_FRAGMENTS][e]) << 1);
    }
    if (largest >= 0xff000000u) shared_max(overflowed, 1);
}

void report_guess() {
    UNROLL for (uint word = 0; word < SUITED_WORDS; word++) {
        uint suited = 0;
        UNROLL for (uint t = 0; t < OWN_TOKENS; t++) {
            bool in_word = SUITED_WORDS == 1 || own_token(t) / 32 == word;
            if (in_word && (x_bits[t] & LARGE_ENOUGH) != 0) suited |= 1u << own_token(t) % 32;
        }
        shared_or(suited_tokens[word], suited);
    }
    barrier();
}

// Returns a bit for each of 32 tokens that the usual prescale may not have suited.
uint doubtful_tokens(uint word) {
    uint count = tile_token_count - min(32 * word, tile_token_count);
    return (overflowed != 0 ? ~0u : ~suited_tokens[word]) & (count >= 32 ? ~0u : (1u << count) - 1);
}

// Returns whether the sums are valid. If they are not, the prescales are now the true ones.
bool guess_held() {
    report_guess();
    uint any_doubt = 0;
    UNROLL for (uint word = 0; word < SUITED_WORDS; word++) any_doubt |= doubtful_tokens(word);
    if (any_doubt == 0) return true;

    bool changed = false;
    [[dont_unroll]] for (uint token = 0; token < tile_token_count; token++) {
        if ((doubtful_tokens(token / 32) >> token % 32 & 1) != 0)
            changed = correct_prescale(token) || changed;
    }
    barrier();
    UNROLL for (uint t = 0; t < OWN_TOKENS; t++) x_prescales[t] = token_prescales[own_token(t)];
    return !changed;
}

#if STAGED
// ---- The staged main loop.
//
// The warps with the same warp_k share their activations, which spares experts a dispatch to gather
// them. They load each k slice together, two slices ahead of its use. Shared memory is
// double-buffered: they write the next k slice to one half while they multiply from the other.

const uint STAGE_VEC8S = TILE_TOKENS * TOKEN_VEC8S, K_TILE_K_SLICES = K_TILE_STEPS * K_SLICES;

Vec8 loaded[OWN_TOKENS]; // the k slice on its way from x to shared memory
uint buffer_in_use;      // the half of shared memory that holds the current k slice

// A k slice past the end of the k tile belongs to one of this warp's next k tiles.
void load_k_slice(uint k_tile, uint k_slice) {
    k_tile = clamp_k_tile(k_tile + k_slice / K_TILE_K_SLICES * WARPS_K);
    UNROLL for (uint i = 0; i < OWN_TOKENS; i++) {
        uint in_token = own_vec8(STAGING_THREADS % TOKEN_VEC8S == 0 ? 0 : i) % TOKEN_VEC8S;
        uint vec8_index = k_slice % K_SLICES * K_SLICE_VEC8S + in_token % K_SLICE_VEC8S;
        loaded[i] = load_activations(i, k_tile, k_slice % K_TILE_K_SLICES / K_SLICES,
                                     in_token / K_SLICE_VEC8S, vec8_index);
    }
}

// All warps go through the same barriers, so one that has run out of k tiles multiplies by zeros.
void stage_k_slice(uint k_tile, uint k_slice, uint target) {
    bool is_idle = EVEN_K_TILES == 0 && k_tile + k_slice / K_TILE_K_SLICES * WARPS_K >= k_tiles.y;
    UNROLL for (uint i = 0; i < OWN_TOKENS; i++) {
        uvec4 halves = to_f16(loaded[i], i);
        if (STAGE_VEC8S % STAGING_THREADS == 0 || own_vec8(i) < STAGE_VEC8S)
            smem[(2 * warp_k + target) * STAGE_VEC8S + own_vec8(i)] =
                is_idle ? uvec4(0) : halves;
    }
}

void multiply_k_slice(uint k_tile, uint k_block, uint k_slice) {
    uint source = K_SLICES == 2 ? k_slice : buffer_in_use;
    stage_k_slice(k_tile, k_block * K_SLICES + k_slice + 1, source ^ 1);
    load_k_slice(k_tile, k_block * K_SLICES + k_slice + 2);
    subgroupBarrier(); // This keeps the compiler from moving the loads down to their use.
    decode_k_slice(k_block, k_slice);
    uint first =
        (2 * warp_k + source) * STAGE_VEC8S + first_token * TOKEN_VEC8S + x_chunk * K_SLICE_VEC8S;
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
        UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++) {
            uint token = (t * B_LINES + X_FRAG_LINE(i)) * TOKEN_CLASSES;
            uint vec8 = X_FRAG_CHUNK(i) * K_SLICE_VEC8S + i % K_SLICE_VEC8S;
            x_frag_f16[i] = smem[first + token * TOKEN_VEC8S + vec8];
        }
        multiply_x_frag(t);
    }
    buffer_in_use = source ^ 1;
    barrier();
}

// This is unrolled by hand, because NVIDIA's compiler leaves a loop with a barrier rolled.
void multiply_k_block(uint k_tile, uint k_block) {
    multiply_k_slice(k_tile, k_block, 0);
    if (K_SLICES > 1) multiply_k_slice(k_tile, k_block, 1);
}

void prologue() {
    uint first = k_tiles.x + warp_k;
    load_k_slice(first, 0);
    UNROLL_K_TILE(load_packets, clamp_k_tile(first))
    fill_code_table(false);
    stage_k_slice(first, 0, buffer_in_use = 0);
    load_k_slice(first, 1);
    barrier();
}

// Each warp has one partition here, and all warps go on for as long as the first one does.
void main_loop(uint first) {
    [[dont_unroll]] for (uint first_k_tile = k_tiles.x; first_k_tile < k_tiles.y;
                         first_k_tile += WARPS_K) {
        UNROLL for (uint i = 0; i < K_TILE_STEPS * LANE_PAIRS; i++) current_packets[i] = packets[i];
        UNROLL_K_TILE(load_packets, clamp_k_tile(first_k_tile + warp_k + WARPS_K))
        subgroupBarrier();
        UNROLL_K_TILE(multiply_k_block, first_k_tile + warp_k)
    }
}
#else
// ---- The main loop without staging.
//
// Each lane loads its own activations, so the loop has no barrier.
//
// Without PREFETCH, all loads of a k tile are issued at its start, and other warps hide their
// latency. With it, the weights are loaded one k tile ahead, and the activations PREFETCH x frags
// ahead into a ring of registers.

const uint K_TILE_X_FRAGS = K_TILE_STEPS * K_BLOCK_X_FRAGS,
           RING = PREFETCH == 0 ? K_TILE_X_FRAGS : PREFETCH;
Vec8 x_frags[RING * X_FRAG_VEC8S];

// Returns the k tile that this warp takes next: the next of the same partition, or else the first
// of its next partition.
uint next_k_tile(uint k_tile) {
    bool ends_partition = WARP_PARTITIONS > 1 && k_tile + K_PARTITIONS >= k_tiles.y;
    return clamp_k_tile(ends_partition ? k_tile % K_PARTITIONS + WARPS_K : k_tile + K_PARTITIONS);
}

// An x frag past the end of the k tile belongs to this warp's next k tile.
void load_x_frag(uint k_tile, uint x_frag) {
    uint k_block = x_frag % K_TILE_X_FRAGS / K_BLOCK_X_FRAGS,
         k_slice = x_frag % K_BLOCK_X_FRAGS / TOKEN_FRAGMENTS;
    if (x_frag >= K_TILE_X_FRAGS) k_tile = next_k_tile(k_tile);
    UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++) {
        uint own = x_frag % TOKEN_FRAGMENTS * B_LINES + X_FRAG_LINE(i);
        x_frags[x_frag % RING * X_FRAG_VEC8S + i] =
            load_activations(own, k_tile, k_block, x_chunk + X_FRAG_CHUNK(i),
                             k_slice * K_SLICE_VEC8S + i % K_SLICE_VEC8S);
    }
}

// This is a macro, because with a function NVIDIA's compiler leaves the loop around it rolled.
#define MULTIPLY_X_FRAGS(k_tile, k_block, k_slice)                                                 \
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {                                            \
        uint x_frag = (k_block * K_SLICES + k_slice) * TOKEN_FRAGMENTS + t;                        \
        UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++)                                             \
            x_frag_f16[i] = to_f16(x_frags[x_frag % RING * X_FRAG_VEC8S + i],                      \
                                   t * B_LINES + X_FRAG_LINE(i));                                  \
        if (PREFETCH != 0) load_x_frag(k_tile, x_frag + PREFETCH);                                 \
        multiply_x_frag(t);                                                                        \
    }

#if FENCED
// Where the sums leave few registers, the compiler moves prefetches down to their use unless a
// subgroup barrier follows them. This is a separate variant of the shader, because the other tiles
// lose a third of their speed to it even as dead code.
void multiply_k_slice(uint k_tile, uint k_block, uint k_slice) {
    decode_k_slice(k_block, k_slice);
    if (PREFETCH != 0 && k_slice == K_SLICES - 1) {
        load_packets(next_k_tile(k_tile), k_block);
        subgroupBarrier();
    }
    MULTIPLY_X_FRAGS(k_tile, k_block, k_slice)
}

// This is unrolled by hand, because a loop around the barrier would stay rolled.
void multiply_k_block(uint k_tile, uint k_block) {
    multiply_k_slice(k_tile, k_block, 0);
    if (K_SLICES > 1) multiply_k_slice(k_tile, k_block, 1);
}
#else
void multiply_k_block(uint k_tile, uint k_block) {
    UNROLL for (uint k_slice = 0; k_slice < K_SLICES; k_slice++) {
        decode_k_slice(k_block, k_slice);
        if (PREFETCH != 0 && k_slice == K_SLICES - 1) load_packets(next_k_tile(k_tile), k_block);
        MULTIPLY_X_FRAGS(k_tile, k_block, k_slice)
    }
}
#endif

void load_k_tile(uint k_tile) {
    UNROLL_K_TILE(load_packets, k_tile)
    UNROLL for (uint x_frag = 0; x_frag < RING; x_frag++) load_x_frag(k_tile, x_frag);
}

void prologue() {
    if (PREFETCH != 0) load_k_tile(clamp_k_tile(k_tiles.x + warp_k));
    // Without a barrier here, NVIDIA's compiler merges these loads with the loop's prefetches, and
    // puts them all at the top of the loop.
    subgroupBarrier();
    fill_code_table(false);
}

void main_loop(uint first) {
    // The only exit is at the top, so the compiler cannot move the prefetches below one.
    [[dont_unroll]] for (uint k_tile = first; k_tile < k_tiles.y; k_tile += K_PARTITIONS) {
        if (PREFETCH == 0) load_k_tile(k_tile);
        UNROLL_K_TILE(multiply_k_block, k_tile)
    }
}
#endif

// ---- The epilogue.
//
// The sums go through shared memory, where those of the warps along k are added and the order of a
// fragment's elements no longer matters. Each round takes EPILOGUE_FRAGMENTS of every warp's token
// fragments.
//
// On an H100, several fragments in a round save half a microsecond where many warps split k, and
// lose where they take too many registers. Going through shared memory costs 6% where k is 128, and
// nothing from 512 on.

const uint EPILOGUE_ROUNDS = TOKEN_FRAGMENTS / EPILOGUE_FRAGMENTS;
// In shared memory the sums are column-major, with one column for each token of the round.
const uint WARP_COLUMNS = EPILOGUE_FRAGMENTS * FRAGMENT_TOKENS;
const uint COLUMNS = WARPS_N * WARP_COLUMNS;
const uint ROW_VEC4S = TILE_ROWS / 4, OWN_VEC4S = (COLUMNS * ROW_VEC4S + THREADS - 1) / THREADS;

vec4 totals[EPILOGUE_ROUNDS * OWN_VEC4S]; // this thread's share of the tile

// This is unrolled by hand. NVIDIA's compiler leaves a loop around barriers rolled, and the sums
// then live in local memory, which makes the whole kernel ten times slower.
#define IF_ANY(function, i) if (i < EPILOGUE_ROUNDS) function(i % EPILOGUE_ROUNDS);
#define UNROLL_EPILOGUE(f)                                                                         \
    IF_ANY(f, 0) IF_ANY(f, 1) IF_ANY(f, 2) IF_ANY(f, 3)                                            \
    IF_ANY(f, 4) IF_ANY(f, 5) IF_ANY(f, 6) IF_ANY(f, 7)

// Returns the tile's token that lies at a column of shared memory in a round.
uint token_in(uint round, uint column) {
    uint first = round * WARP_COLUMNS;
    return WARPS_N == 1 ? first + column
                        : column / WARP_COLUMNS * WARP_TOKENS + first + column % WARP_COLUMNS;
}

bool is_past_the_round(uint i) {
    return COLUMNS * ROW_VEC4S % THREADS != 0 && i >= COLUMNS * ROW_VEC4S;
}

// Adds the sums of the warps along k to the totals, in a fixed order.
void reduce_warps(uint round) {
    const uint STRIDE = FRAGMENT_SUMS_STRIDE / 4;
    if (round > 0 || WARP_PARTITIONS > 1) barrier();
    uint first = (warp_k * COLUMNS + warp_n * WARP_COLUMNS) * STRIDE + warp_m * WARP_ROWS / 4;
    UNROLL for (uint i = 0; i < EPILOGUE_FRAGMENTS * ROW_FRAGMENTS; i++) {
        uint place =
            i / ROW_FRAGMENTS * FRAGMENT_TOKENS * STRIDE + i % ROW_FRAGMENTS * FRAGMENT_ROWS / 4;
        coopMatStore(sums[round * EPILOGUE_FRAGMENTS * ROW_FRAGMENTS + i], smem, first + place,
                     STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
    }
    barrier();
    UNROLL for (uint own = 0; own < OWN_VEC4S; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, total = round * OWN_VEC4S + own;
        if (is_past_the_round(i)) continue;
        UNROLL for (uint warp = 0; warp < WARPS_K; warp++) {
            precise vec4 sum =
                uintBitsToFloat(smem[(warp * COLUMNS + i / ROW_VEC4S) * STRIDE + i % ROW_VEC4S]);
            if (WARP_PARTITIONS > 1 || warp > 0) sum += totals[total];
            totals[total] = sum;
        }
    }
}

void store_totals(uint round) {
    if (WARP_PARTITIONS == 1) reduce_warps(round);
    // All reads of shared memory come before any store, so that their latencies overlap.
    precise vec4 results[OWN_VEC4S];
    UNROLL for (uint own = 0; own < OWN_VEC4S; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex;
        if (is_past_the_round(i)) continue;
        // In this order no step overflows unless the result does.
        results[own] = totals[round * OWN_VEC4S + own] * inverse_row_prescales[i % ROW_VEC4S] *
                       inverse_prescale(token_prescales[token_in(round, i / ROW_VEC4S)]);
    }
    UNROLL for (uint own = 0; own < OWN_VEC4S; own++) {
        uint i = own * THREADS + gl_LocalInvocationIndex, token = token_in(round, i / ROW_VEC4S);
        uint vec4_index =
            THREADS % ROW_VEC4S == 0 ? gl_LocalInvocationIndex % ROW_VEC4S : i % ROW_VEC4S;
        if (!is_past_the_round(i) && token < tile_token_count)
            store_lines(token, 4 * vec4_index, results[own]);
    }
}

// ---- The whole tile.

// Runs the main loop for each of the warp's partitions.
void multiply_all() {
    prologue();
    UNROLL for (uint i = 0; i < totals.length(); i++) totals[i] = vec4(0);
    uint first_partition = 0;
    [[dont_unroll]] do {
        UNROLL for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++) sums[i] = FragC(0);
        main_loop(k_tiles.x + first_partition + warp_k);
        if (CONVERTS_X) note_overflow();
        if (WARP_PARTITIONS == 1) break;
        UNROLL_EPILOGUE(reduce_warps)
        first_partition += WARPS_K;
    } while (first_partition < min(K_PARTITIONS, k_tiles.y));
}

void multiply_tile() {
    locate_lane();
    k_tiles = k_range(k_tile_count());

    Address matrix = find_matrix(matrix_index);
    UNROLL for (uint p = 0; p < LANE_PAIRS; p++) {
        pairs[p] = find_pair(matrix, first_row / 2 + first_pair, p * ROW_CLASSES);
        prescales[p] = load_prescales(matrix, first_row + row_of(first_pair + p * ROW_CLASSES, 0),
                                      scales_stay_f16() ? F16_ROOTS : BF16_PRESCALES);
    }
    // The epilogue needs these prescales. They are loaded now, so that the main loop hides their
    // latency.
    const uint OWN_ROWS = (TILE_ROWS + THREADS - 1) / THREADS;
    uint row_prescales[OWN_ROWS];
    float token_prescale = 1;
    UNROLL for (uint i = 0; i < OWN_ROWS; i++)
        row_prescales[i] = load_prescales(
            matrix, first_row + row_at((gl_LocalInvocationIndex + i * THREADS) % TILE_ROWS),
            BF16_PRESCALES);

    if (X_PREPARED != 0) {
        x_block = find_row(arguments.x, TYPE_F32, prepared_block(), arguments.x_stride,
                           arguments.x_batch_stride);
        uint first_prescale = prepared_steps(arguments.k) * PREPARED_STEP_VEC8S * 4;
        token_prescale =
            load_float(TYPE_F32, x_block, first_prescale + gl_LocalInvocationIndex % TILE_TOKENS);
    } else {
        UNROLL for (uint t = 0; t < OWN_TOKENS; t++) x_rows[t] = find_x(tile_token(own_token(t)));
    }

    if (CONVERTS_X) {
        guess_prescales();
        [[dont_unroll]] for (uint attempt = 0;; attempt++) {
            multiply_all();
            if (attempt > 0 || guess_held()) break;
        }
    } else {
        multiply_all();
        if (gl_LocalInvocationIndex < TILE_TOKENS)
            token_prescales[gl_LocalInvocationIndex] = token_prescale;
    }

    UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
        uint line = gl_LocalInvocationIndex + i * THREADS;
        vec2 both = to_f32(TYPE_BF16, row_prescales[i]);
        bool is_first = row_at(line) % BAND_ROWS < BAND_PAIRS;
        float prescale = is_first ? both.x : both.y,
              inverse_unit = is_first ? 1 / row_unit(0) : 1 / row_unit(1);
        // A prescale of 0 stands for a row of zeros.
        if (line < TILE_ROWS)
            inverse_row_prescales[line / 4][line % 4] =
                prescale == 0
                    ? 0
                    : inverse_prescale(prescale) * inverse_unit * matrix_factor(matrix_index);
    }
    if (WARP_PARTITIONS > 1) barrier();
    UNROLL_EPILOGUE(store_totals)
}
