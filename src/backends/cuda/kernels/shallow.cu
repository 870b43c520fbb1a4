// A product with many tokens and a short k, such as attention's keys or the second matrix of a
// LoRA, in one launch. Writing y is most of the work there.
//
// A warp decodes all of its W into registers, and x is one panel. The warp then stores the sums of
// 16 tokens at a time straight from its fragments, so that some warps multiply while others store.
//
//   K_STEPS   the steps that k has
#include "decoder.cuh"
#include "panel.cuh"

static_assert(K_PARTITIONS == 1 && !K_GATED && !Decoder<TYPE_F16>::FINDS_PRESCALES);

// x is operand A here, so a lane gets two adjacent rows from each half of a band. By trading with
// its neighbour, an even lane gets four rows of the upper half, and an odd lane four of the lower.
DEVICE uint32_t own_row_of_band() {
    return lane_index() % 2 * BAND_PAIRS + lane_index() / 2 % 2 * 4;
}

DEVICE float4 trade_rows(const float *upper, const float *lower) {
    bool is_odd = lane_index() % 2;
    float first = warp_xor(is_odd ? upper[0] : lower[0], 1),
          second = warp_xor(is_odd ? upper[1] : lower[1], 1);
    return is_odd ? float4{first, second, lower[0], lower[1]}
                  : float4{upper[0], upper[1], first, second};
}

struct Band {
    uint32_t weights[K_STEPS][STEP_REGISTERS];
    float unscales[4]; // of the rows that the lane stores

    DEVICE void find_unscales(const Decoder<TYPE_F16> &decoder) {
        float own = lane_index() % 2 ? decoder.unscale(1) : decoder.unscale(0);
        UNROLLED_FOR (uint32_t i = 0; i < 4; i++) {
            uint32_t row = own_row_of_band() + i, owner = row % BAND_PAIRS * 4 + row / BAND_PAIRS;
            unscales[i] = decoder.HAS_PRESCALES ? as_float(warp_read(as_bits(own), owner)) : 1;
        }
    }

    DEVICE void multiply(uint32_t chunk, const uint32_t *x, float (&sums)[2][4]) const {
        const uint32_t *w = weights[chunk / 4] + chunk % 4 * 4;
        UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
            const uint32_t rows[] = {w[half], w[half + 2]};
            mma<false>(sums[half], x, rows);
        }
    }

    DEVICE float4 unscaled(float4 sums, float token) const {
        return {sums.x * unscales[0] * token, sums.y * unscales[1] * token,
                sums.z * unscales[2] * token, sums.w * unscales[3] * token};
    }
};

DEVICE void decode_bands(const pm_cuda_arguments &args, WeightRing &ring,
                         Decoder<TYPE_F16> *decoders, Band *bands) {
    const char *stage;
    UNROLLED_FOR (uint32_t step = 0; step < K_STEPS; step++) {
        if (step > 0 && step % STAGE_STEPS == 0) ring.release(args);
        if (step % STAGE_STEPS == 0) stage = ring.acquire();
        UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) {
            if (step % STAGE_STEPS == 0) decoders[i].start_stage(stage + i * STAGE_BYTES);
            decoders[i].decode(stage + i * STAGE_BYTES, step % STAGE_STEPS, bands[i].weights[step]);
        }
    }
    UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) bands[i].find_unscales(decoders[i]);
    wait_for_copies<0>();
}

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    uint32_t warp = warp_index(), lane = lane_index();
    WeightRing ring(args, tile, shared_memory() + HEADER_BYTES, warp);
    Decoder<TYPE_F16> decoders[WARP_BANDS];
    UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) decoders[i].open(args, ring.bands[i]);
    ring.start_early(args);
    Panel panel(args, tile, shared_memory() + HEADER_BYTES + WeightRing::BYTES);
    wait_for_earlier_kernels();
    panel.load(args, tile, ring, 0, args.k, warp);
    Band bands[WARP_BANDS];
    decode_bands(args, ring, decoders, bands);
    if (ring.rows_left == 0) return;

    const pm_cuda_part &part = args.parts[tile.part];
    uint32_t row = tile.first_row + warp * WARP_BANDS * BAND_ROWS + own_row_of_band();
    static_assert(WARP_BANDS <= 2);
    const Epilogue epilogues[] = {{args, part, tile.matrix, row},
                                  {args, part, tile.matrix, row + BAND_ROWS}};
    ROLLED_FOR (uint32_t first = 0; first < tile.count; first += 16) {
        // Tokens past the count repeat the last, and their sums are never used.
        const char *x_row =
            panel.rows + min(first + lane % 16, tile.count - 1) * panel.pitch + lane / 16 * 16;
        float sums[WARP_BANDS][2][4] = {};
        UNROLLED_FOR (uint32_t chunk = 0; chunk < 4 * K_STEPS; chunk++) {
            uint32_t x[4];
            load_matrices(x, x_row + 2 * CHUNK_COLUMNS * chunk);
            UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) bands[i].multiply(chunk, x, sums[i]);
        }
        UNROLLED_FOR (uint32_t later = 0; later < 2; later++) {
            uint32_t token = first + 8 * later + lane / 4;
            Item item = split_item(args, tile.item(token));
            float unscale = SCALES_X ? panel.unscales_at(0)[min(token, tile.count - 1)] : 1;
            UNROLLED_FOR (uint32_t i = 0; i < WARP_BANDS; i++) {
                float4 four = bands[i].unscaled(
                    trade_rows(sums[i][0] + 2 * later, sums[i][1] + 2 * later), unscale);
                if (token < tile.count && epilogues[i].first_row < part.m)
                    epilogues[i].store(item, &four, epilogues[i].load_extra(item));
            }
        }
    }
}
