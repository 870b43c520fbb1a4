// A product with few tokens in one launch, on mma.sync with f16 operands. x has any type and
// strides, and W may be unpacked.
//
// Such a product is bound by reading W, so the warps start on that before the earlier kernel has
// ended. The block then converts its part of x into shared memory, a panel at a time. Within a
// panel the warps run free of each other.
//
//   K_X_TYPE, K_X_ALIGNED   x's type, and whether it can be read 8 elements at a time
//   K_RESIDENT              blocks that must fit in a multiprocessor's registers
#include "decoder.cuh"
#include "tile.cuh"

constexpr uint32_t FRAGMENTS = K_TOKENS / 8;
// An f16 needs no prescale.
constexpr bool SCALES_X = K_X_TYPE != TYPE_F16;
static_assert(SPAN_COLUMNS == 8 * LANES && SPAN_COLUMNS % STAGE_COLUMNS == 0);

struct Panel {
    using Run = Elements<K_X_TYPE, K_X_ALIGNED, 8>;
    // Converting x is bound by the loads' latency, so they get as many registers as are free.
    static constexpr uint32_t REGISTERS = 65536 / (THREADS * K_RESIDENT);
    static constexpr uint32_t FREE_BYTES = REGISTERS >= 128 && FRAGMENTS < 4 ? 192 : REGISTERS >= 80 ? 128 : 64;
    static constexpr uint32_t TOGETHER = !K_X_ALIGNED ? 1 : FREE_BYTES / sizeof(Run) < 8 ? FREE_BYTES / sizeof(Run) : 8;
    uint64_t *sources; // [K_TOKENS]
    float *unscales;   // [span][K_TOKENS]
    char *rows;
    uint32_t pitch;

    DEVICE Panel(const pm_cuda_arguments &args, const Tile &tile, char *memory) {
        sources = (uint64_t *)memory;
        unscales = (float *)(sources + K_TOKENS);
        rows = (char *)(unscales + args.panel_columns / SPAN_COLUMNS * K_TOKENS);
        pitch = (args.panel_columns + PANEL_PADDING) * 2;
        for (uint32_t token = threadIdx.x; token < tile.count; token += THREADS)
            sources[token] = (uint64_t)row_of(args.x, K_X_TYPE, split_item(args, tile.item(token)));
    }

    // A warp's task is one span of one token.
    DEVICE void load(const Tile &tile, uint32_t first, uint32_t end, uint32_t warp) const {
        uint32_t spans = divide_up(end - first, SPAN_COLUMNS), own = 8 * lane_index();
        // Multiplying by this divides such small numbers exactly.
        uint32_t tasks = tile.count * spans, reciprocal = (1U << 31) / spans + 1;
        auto token_of = [=](uint32_t task) { return (uint32_t)((uint64_t)task * reciprocal >> 31); };
        NO_UNROLL for (uint32_t next = warp; next < tasks; next += TOGETHER * WARPS) {
            Run runs[TOGETHER];
            UNROLL for (uint32_t i = 0; i < TOGETHER; i++) {
                uint32_t task = next + i * WARPS, token = token_of(task);
                if (task < tasks)
                    runs[i].load(global<char>(sources[token]), first + (task - token * spans) * SPAN_COLUMNS + own, end);
            }
            UNROLL for (uint32_t i = 0; i < TOGETHER; i++) {
                uint32_t task = next + i * WARPS, token = token_of(task), span = task - token * spans;
                if (task >= tasks) break;
                float prescale = SCALES_X ? prescale_for(as_float(warp_max(as_bits(runs[i].amax())))) : 1;
                *(uint4 *)(rows + token * pitch + 2 * (span * SPAN_COLUMNS + own)) = runs[i].to_16_bits(TYPE_F16, prescale);
                if (SCALES_X && own == 0) unscales[span * K_TOKENS + token] = unscale_of(prescale);
            }
        }
    }
};

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    uint32_t warp = warp_index(), lane = lane_index();
    WeightRing ring(args, tile, shared_memory() + HEADER_BYTES, warp);
    ring.start(args);
    const Panel panel(args, tile, shared_memory() + HEADER_BYTES + WeightRing::BYTES);
    Decoder<TYPE_F16> decoders[WARP_BANDS];
    UNROLL for (uint32_t band = 0; band < WARP_BANDS; band++) decoders[band].open(args, ring.bands[band]);
    wait_for_earlier_kernels();

    // Tokens past the count repeat the last, and their sums are never used.
    const char *x_rows[FRAGMENTS];
    UNROLL for (uint32_t i = 0; i < FRAGMENTS; i++)
        x_rows[i] = panel.rows + min(8 * i + lane % 8, tile.count - 1) * panel.pitch + lane / 8 * 16;
    float totals[WARP_BANDS][4 * FRAGMENTS] = {};
    uint32_t column = tile.first_column + warp / K_ROW_WARPS * STAGE_COLUMNS;
    for (uint32_t first = tile.first_column; first < tile.end_column; first += args.panel_columns) {
        uint32_t end = min(first + args.panel_columns, tile.end_column);
        block_sync();
        panel.load(tile, first, end, warp);
        block_sync();
        NO_UNROLL for (; column < end && ring.rows_left; column += K_PARTITIONS * STAGE_COLUMNS) {
            const char *stage = ring.acquire();
            float sums[WARP_BANDS][4 * FRAGMENTS] = {};
            uint32_t x_at = 2 * (column - first);
            UNROLL for (uint32_t band = 0; band < WARP_BANDS; band++)
                decoders[band].start_stage(stage + band * STAGE_BYTES);
            UNROLL for (uint32_t step = 0; step < STAGE_STEPS; step++) {
                uint32_t a[WARP_BANDS][STEP_REGISTERS];
                UNROLL for (uint32_t band = 0; band < WARP_BANDS; band++)
                    decoders[band].decode(stage + band * STAGE_BYTES, step, a[band]);
                UNROLL for (uint32_t half = 0; half < 2; half++) {
                    UNROLL for (uint32_t i = 0; i < FRAGMENTS; i++) {
                        uint32_t b[4];
                        load_matrices(b, x_rows[i] + x_at + 2 * (step * STEP_COLUMNS + 32 * half));
                        UNROLL for (uint32_t j = 0; j < 2 * WARP_BANDS; j++)
                            mma<false>(sums[j / 2] + 4 * i, a[j / 2] + 8 * half + j % 2 * 4, b + j % 2 * 2);
                    }
                }
            }
            ring.release(args);
            const float *unscales = panel.unscales + (column - first) / SPAN_COLUMNS * K_TOKENS + lane % 4 * 2;
            UNROLL for (uint32_t i = 0; i < FRAGMENTS; i++) {
                float2 tokens = SCALES_X ? *(const float2 *)(unscales + 8 * i) : float2{1, 1};
                UNROLL for (uint32_t j = 0; j < 4 * WARP_BANDS; j++) {
                    float sum = sums[j / 4][4 * i + j % 4] * decoders[j / 4].unscale(j / 2 % 2);
                    float &total = totals[j / 4][4 * i + j % 4];
                    total = fmaf(sum, j % 2 ? tokens.y : tokens.x, total);
                }
            }
        }
    }

    float *place = claim_sums(warp);
    UNROLL for (uint32_t band = 0; band < WARP_BANDS; band++) put_sums(place, band, totals[band], 1, 1);
    finish_tile<false>(args);
}
