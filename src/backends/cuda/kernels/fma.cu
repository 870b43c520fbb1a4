// Any product, in f32 throughout and with no scratch. It has the shape of skinny.cu, but each lane
// multiplies the weights that it decodes by itself, and x stays in f32.
#include "tile.cuh"

// Within a chunk, the panel has the columns in the order of the lanes that use them.
DEVICE void load_panel(const pm_cuda_arguments &args, const Tile &tile, float *panel,
                       uint32_t first, uint32_t end) {
    uint32_t runs = divide_up(end - first, SPAN_COLUMNS) * SPAN_COLUMNS / 8;
#pragma unroll 2
    for (uint32_t task = threadIdx.x; task < tile.count * runs; task += THREADS) {
        uint32_t token = task / runs, run = task % runs;
        Elements<K_X_TYPE, K_X_ALIGNED, 8> x;
        x.load(row_of(args.x, K_X_TYPE, split_item(args, tile.item(token))), first + 8 * run, end);
        float2 *chunk = (float2 *)(panel + (run / 2 * K_TOKENS + token) * CHUNK_COLUMNS);
        UNROLLED_FOR (uint32_t i = 0; i < 4; i++) chunk[2 * i + run % 2] = {x[2 * i], x[2 * i + 1]};
    }
}

// Gives the lane's 32 weights of a step, in the order of the registers.
DEVICE void decode(const pm_cuda_arguments &args, const char *stage, uint32_t step,
                   const char *band, float2 *w) {
    uint32_t lane = lane_index();
    if constexpr (DENSE) {
        UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++) {
            const char *place = stage + (lane / 4 + i % 2 * BAND_PAIRS) * dense_pitch(FORMAT) +
                                (i / 2 * 8 + lane % 4 * 2) * size_of(DENSE_TYPE);
            w[i] = K_BITS == 32 ? *(const float2 *)place
                                : to_floats(DENSE_TYPE, *(const uint32_t *)place);
        }
    } else {
        FloatStep codes(stage, step, band + blocks_bytes(FORMAT, args.k), lane);
        UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++) {
            Scales scales = codes.scales(i);
            float2 values = half2_to_floats(codes.values[i]);
            w[i] = {fmaf(values.x, scales.scale[i % 2], scales.offset[i % 2]),
                    fmaf(values.y, scales.scale[i % 2], scales.offset[i % 2])};
        }
    }
}

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    uint32_t warp = warp_index(), lane = lane_index();
    WeightRing ring(args, tile, shared_memory() + HEADER_BYTES, warp);
    // [chunk][K_TOKENS][16]. Tokens past the count hold anything, and their sums are never used.
    float *panel = (float *)(shared_memory() + HEADER_BYTES + WeightRing::BYTES);
    ring.start(args);
    wait_for_earlier_kernels();

    float sums[WARP_BANDS][2][K_TOKENS] = {};
    uint32_t column = tile.first_column + warp / K_ROW_WARPS * STAGE_COLUMNS;
    uint32_t panel_columns = args.panel_tasks / K_TOKENS * SPAN_COLUMNS;
    for (uint32_t first = tile.first_column; first < tile.end_column; first += panel_columns) {
        uint32_t end = min(first + panel_columns, tile.end_column);
        if (first != tile.first_column) block_sync();
        load_panel(args, tile, panel, first, end);
        block_sync();
        ROLLED_FOR (; column < end && ring.rows_left; column += K_PARTITIONS * STAGE_COLUMNS) {
            const char *stage = ring.acquire();
            ROLLED_FOR (uint32_t step = 0; step < STAGE_STEPS; step++) {
                float2 w[WARP_BANDS][STEP_REGISTERS];
                UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++)
                    decode(args, stage + band * STAGE_BYTES, step, ring.bands[band], w[band]);
                const float4 *x =
                    (const float4 *)(panel + (column - first + step * STEP_COLUMNS) * K_TOKENS) +
                    lane % 4;
                UNROLLED_FOR (uint32_t i = 0; i < 4 * K_TOKENS; i++) {
                    uint32_t chunk = i / K_TOKENS, token = i % K_TOKENS;
                    float4 four = x[4 * i];
                    UNROLLED_FOR (uint32_t j = 0; j < 2 * WARP_BANDS; j++) {
                        float2 low = w[j / 2][4 * chunk + j % 2],
                               high = w[j / 2][4 * chunk + 2 + j % 2];
                        float &sum = sums[j / 2][j % 2][token];
                        sum = fmaf(low.y, four.y, fmaf(low.x, four.x, sum));
                        sum = fmaf(high.y, four.w, fmaf(high.x, four.z, sum));
                    }
                }
            }
            ring.release(args);
        }
    }

    float *place = claim_sums(warp);
    UNROLLED_FOR (uint32_t i = 0; i < 2 * WARP_BANDS * K_TOKENS; i++) {
        uint32_t j = i / K_TOKENS, token = i % K_TOKENS;
        float sum = sums[j / 2][j % 2][token];
        sum += warp_xor(sum, 1);
        sum += warp_xor(sum, 2);
        if (lane % 4 == 0) place[token * SUMS_PITCH + j * BAND_PAIRS] = sum;
    }
    finish_tile<false>(args);
}
