// A product with few tokens in one launch, on mma.sync with f16 operands. x has any type and
// strides, and W may be unpacked.
//
// Such a product is bound by reading W, so the warps start on that before the earlier kernel has
// ended. The block then converts its part of x into shared memory, a panel at a time. Within a
// panel the warps run free of each other.
#include "decoder.cuh"
#include "panel.cuh"

constexpr uint32_t FRAGMENTS = K_TOKENS / 8;

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    uint32_t warp = warp_index(), lane = lane_index();
    WeightRing ring(args, tile, shared_memory() + HEADER_BYTES, warp);
    Decoder<TYPE_F16> decoders[WARP_BANDS];
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
        decoders[band].open(args, ring.bands[band]);
    ring.start_early(args);
    Panel panel(args, tile, shared_memory() + HEADER_BYTES + WeightRing::BYTES);
    wait_for_earlier_kernels();

    // Tokens past the count repeat the last, and their sums are never used.
    const char *x_rows[FRAGMENTS];
    UNROLLED_FOR (uint32_t i = 0; i < FRAGMENTS; i++)
        x_rows[i] =
            panel.rows + min(8 * i + lane % 8, tile.count - 1) * panel.pitch + lane / 8 * 16;
    float totals[WARP_BANDS][4 * FRAGMENTS] = {};
    uint32_t column = tile.first_column + warp / K_ROW_WARPS * STAGE_COLUMNS;
    for (uint32_t first = tile.first_column; first < tile.end_column; first += panel.columns) {
        uint32_t end = min(first + panel.columns, tile.end_column);
        panel.load(args, tile, ring, first, end, warp);
        ROLLED_FOR (; column < end && ring.rows_left; column += K_PARTITIONS * STAGE_COLUMNS) {
            const char *stage = ring.acquire();
            float sums[WARP_BANDS][4 * FRAGMENTS] = {};
            uint32_t x_at = panel.offset_of(column - first);
            UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
                decoders[band].start_stage(stage + band * STAGE_BYTES);
            UNROLLED_FOR (uint32_t step = 0; step < STAGE_STEPS; step++) {
                uint32_t a[WARP_BANDS][STEP_REGISTERS];
                UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
                    decoders[band].decode(stage + band * STAGE_BYTES, step, a[band]);
                UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
                    UNROLLED_FOR (uint32_t i = 0; i < FRAGMENTS; i++) {
                        uint32_t b[4];
                        load_matrices(b, x_rows[i] + x_at + 2 * (step * STEP_COLUMNS + 32 * half));
                        UNROLLED_FOR (uint32_t j = 0; j < 2 * WARP_BANDS; j++)
                            mma<false>(sums[j / 2] + 4 * i, a[j / 2] + 8 * half + j % 2 * 4,
                                       b + j % 2 * 2);
                    }
                }
            }
            ring.release(args);
            const float *unscales = panel.unscales_at(column - first) + lane % 4 * 2;
            UNROLLED_FOR (uint32_t i = 0; i < FRAGMENTS; i++) {
                float2 tokens = SCALES_X ? *(const float2 *)(unscales + 8 * i) : float2{1, 1};
                UNROLLED_FOR (uint32_t j = 0; j < 4 * WARP_BANDS; j++) {
                    float sum = sums[j / 4][4 * i + j % 4] * decoders[j / 4].unscale(j / 2 % 2);
                    float &total = totals[j / 4][4 * i + j % 4];
                    total = fmaf(sum, j % 2 ? tokens.y : tokens.x, total);
                }
            }
        }
    }

    float *place = claim_sums(warp);
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
        put_sums(place, band, totals[band], 1, 1);
    finish_tile<false>(args);
}
