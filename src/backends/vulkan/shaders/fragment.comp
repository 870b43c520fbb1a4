// The kernel for matrix units, for any weights.
//
// K_PARTITIONS sums take turns at the hauls, and are added in their order at the end. WARPS_K teams work
// on as many chains at a time. So tiles with few teams can sum just as those with many do.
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

const uint WARP_PARTITIONS = K_PARTITIONS / WARPS_K;

// Unless prepare.comp has run, wide activations are narrowed here, on a guess at their gain.
const bool CONVERTS_X = X_PREPARED == 0 && X_TYPE != TYPE_F16;

shared uvec4 smem[FRAGMENT_SMEM_WORDS / 4]; // staged activations, and at the end the sums
shared vec4 inverse_row_prescales[TILE_ROWS / 4];
shared float token_prescales[TILE_TOKENS];

uvec2 k_tiles; // the workgroup's, from x up to y

// Loads for a haul past the end read the last one again.
uint clamp_k_tile(uint k_tile) { return min(k_tile, k_tile_count() - 1); }

// The tokens that this thread loads: those of its fragments, or its share of the staging.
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

Address x_block, x_rows[OWN_TOKENS];

// Eight columns of an own token: in a haul's pass, the first or second half of one of its runs.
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

#include "guessed_gain.glsl"
#if STAGED
#include "fragment_staged.glsl"
#else
#include "fragment_unstaged.glsl"
#endif
#include "fragment_sums.glsl"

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
    // Wanted only after the main loop, but asked for now, so that nothing waits for them.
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
        // A gain of 0 stands for a row of zeros.
        if (line < TILE_ROWS)
            inverse_row_prescales[line / 4][line % 4] =
                prescale == 0
                    ? 0
                    : inverse_prescale(prescale) * inverse_unit * matrix_factor(matrix_index);
    }
    if (WARP_PARTITIONS > 1) barrier();
    UNROLL_EPILOGUE(store_totals)
}
