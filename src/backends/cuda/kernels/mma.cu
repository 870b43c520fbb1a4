// A product with many tokens, on mma.sync and cp.async, for every GPU from sm_80 on. x is in 16
// bits with one row for each item. Each warp decodes its own bands once, and multiplies them by all
// the tile's tokens.
//
//   K_OPERAND_TYPE   f16 or bf16
//   K_X_STAGES       steps of x in shared memory
//   K_UNSCALES       whether x was prepared with a prescale for each token
#include "decoder.cuh"
#include "tile.cuh"

constexpr uint32_t X_STAGE_BYTES = K_TOKENS * STEP_COLUMNS * 2;
// A stage of W is copied with a step of x, and must have come by the time that it is needed.
static_assert(K_PARTITIONS == 1 && K_X_STAGES - 1 <= (K_W_STAGES - 1) * STAGE_STEPS);

// Piece p of 16 bytes lies at p ^ token % 8 in its row, so that 8 tokens' pieces are in all banks.
struct InputRing {
    char *slots;
    const char *source;
    // The columns from the thread's piece to the tile's end, and likewise the tokens.
    int32_t columns_left, tokens_left;
    uint32_t filled = 0;

    DEVICE InputRing(const pm_cuda_arguments &args, const Tile &tile, char *memory) {
        uint32_t token = threadIdx.x / 8, piece = threadIdx.x % 8;
        slots = memory + token * 128 + (piece ^ token % 8) * 16;
        uint32_t column = tile.first_column + 8 * piece;
        columns_left = tile.end_column - column, tokens_left = tile.count - token;
        source = row_of(args.x16, TYPE_F16, {0, tile.first + token}) + 2ULL * column;
    }

    DEVICE void fill(const pm_cuda_arguments &args) {
        static_assert(THREADS % 64 == 0 && K_TOKENS % (THREADS / 8) == 0);
        UNROLLED_FOR (uint32_t token = 0; token < K_TOKENS; token += THREADS / 8)
            copy_async(slots + filled + token * 128,
                       source + (uint64_t)(2 * token) * args.x16.row_stride,
                       columns_left > 0 && (int32_t)token < tokens_left);
        commit_copies();
        source += 2 * STEP_COLUMNS, columns_left -= STEP_COLUMNS;
        filled = after(filled);
    }

    static DEVICE uint32_t after(uint32_t slot) {
        return slot == (K_X_STAGES - 1) * X_STAGE_BYTES ? 0 : slot + X_STAGE_BYTES;
    }
};

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    uint32_t warp = warp_index(), lane = lane_index();
    char *x_slots = shared_memory() + HEADER_BYTES;
    InputRing inputs(args, tile, x_slots);
    WeightRing ring(args, tile, x_slots + K_X_STAGES * X_STAGE_BYTES, warp);
    ROLLED_FOR (uint32_t i = 0; i < K_W_STAGES - 1; i++) ring.fill(args);
    Decoder<K_OPERAND_TYPE> decoders[WARP_BANDS];
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
        decoders[band].open(args, ring.bands[band]);
    wait_for_earlier_kernels();
    ROLLED_FOR (uint32_t i = 0; i < K_X_STAGES - 1; i++) inputs.fill(args);
    if (K_UNSCALES) load_token_unscales(args, tile);

    float sums[WARP_BANDS][K_TOKENS / 2] = {};
    uint32_t x_slot = 0;
    ROLLED_FOR (uint32_t left = divide_up(tile.end_column - tile.first_column, STAGE_COLUMNS);
                left > 0; left--) {
        const char *stage = ring.take();
        ROLLED_FOR (uint32_t step = 0; step < STAGE_STEPS; step++) {
            wait_for_copies<K_X_STAGES - 2>();
            block_sync();
            if (step == 0) {
                ring.fill(args);
                UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
                    decoders[band].start_stage(stage + band * STAGE_BYTES);
            }
            inputs.fill(args);
            uint32_t a[WARP_BANDS][STEP_REGISTERS];
            UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
                decoders[band].decode(stage + band * STAGE_BYTES, step, a[band]);
            // One load has a chunk of 16 tokens.
            const char *row = x_slots + x_slot + (lane / 16 * 8 + lane % 8) * 128;
            UNROLLED_FOR (uint32_t chunk = 0; chunk < 4; chunk++) {
                UNROLLED_FOR (uint32_t token = 0; token < K_TOKENS; token += 16) {
                    uint32_t b[4];
                    load_matrices(b,
                                  row + token * 128 + ((2 * chunk + lane / 8 % 2) ^ lane % 8) * 16);
                    UNROLLED_FOR (uint32_t j = 0; j < 2 * WARP_BANDS; j++)
                        mma<K_OPERAND_TYPE == TYPE_BF16>(sums[j / 2] + token / 2 + j % 2 * 4,
                                                         a[j / 2] + 4 * chunk, b + j % 2 * 2);
                }
                // This keeps the compiler from loading so far ahead that it runs out of registers.
                warp_sync();
            }
            x_slot = InputRing::after(x_slot);
        }
    }

    float *place = claim_sums(warp);
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
        put_sums(place, band, sums[band], decoders[band].unscale(0), decoders[band].unscale(1));
    finish_tile<K_UNSCALES>(args);
}
