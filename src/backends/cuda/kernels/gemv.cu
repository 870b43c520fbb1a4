// A product of quantized weights with one token for each tile. It has the shape of skinny.cu, but
// takes about a quarter fewer instructions, which matters where memory is as fast as Hopper's.
//
// One token leaves seven of mma.sync's eight columns free. So each column gets x in only one chunk
// and zeros in the others, and the sums come out apart for each chunk. The codes can then go in as
// they are, and a few f32 operations apply the scales. The columns 2 * s and 2 * s + 1 take the
// chunks of step s, which leaves each of a pair's four lanes with the sums of one step.
#include "panel.cuh"

// What is added to all codes, for their zero point or their table's bias.
constexpr uint32_t BIAS = K_CODE == CODE_TABLE && !IS_E2M1 ? 128 : K_ZERO;

// The operands are this times T + BIAS. Integers and bytes are read as subnormal f16s.
DEVICE constexpr uint32_t shift_of(uint32_t row) {
    return K_CODE == CODE_INTEGER ? bit_of(row) : 0;
}

DEVICE constexpr float unit_of(uint32_t row) {
    return K_CODE == CODE_E4M3 ? 1 : IS_E2M1 ? 0x1p-15f : 0x1p-24f * (1 << shift_of(row));
}

// The same unit as an f16.
DEVICE constexpr uint32_t one_of(uint32_t row) {
    return K_CODE == CODE_E4M3 ? 0x3c00 : IS_E2M1 ? 0x0200 : 1 << shift_of(row);
}

DEVICE void load_operands(const char *stage, uint32_t step, uint32_t *a) {
    Codes codes(stage, step, lane_index());
    if (K_CODE == CODE_TABLE && !IS_E2M1) codes.table_entries(a, 0);
    UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++) {
        if (K_CODE == CODE_INTEGER) a[i] = codes.integers(i, 0);
        if (K_CODE == CODE_E4M3) a[i] = codes.e4m3_values(i);
        if (IS_E2M1) a[i] = codes.e2m1_values(i);
    }
}

// Adds each chunk's sum of x, times the f16s `top` and `bottom` for the pair's rows.
DEVICE void add_sums_of_x(float *sums, const uint32_t *x, uint32_t top, uint32_t bottom) {
    const uint32_t a[] = {twice(top), twice(bottom), twice(top), twice(bottom)};
    mma<false>(sums, a, x);
    mma<false>(sums + 4, a, x + 2);
}

// The lane's sums are those of chunks 0 and 1 and then of 2 and 3, each for both rows.
DEVICE float sum_of_group(const float *sums, uint32_t group, uint32_t row) {
    constexpr uint32_t CHUNKS = 4 / UNIT_GROUPS;
    float total;
    UNROLLED_FOR (uint32_t i = 0; i < CHUNKS; i++) {
        uint32_t chunk = group * CHUNKS + i;
        float sum = sums[chunk / 2 * 4 + 2 * row + chunk % 2];
        total = i ? total + sum : sum;
    }
    return total;
}

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    static_assert(K_TOKENS == 1 && WARP_BANDS == 1 && !DENSE);
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    uint32_t warp = warp_index(), lane = lane_index();
    WeightRing ring(args, tile, shared_memory() + HEADER_BYTES, warp);
    ring.start_early(args);
    Panel panel(args, tile, shared_memory() + HEADER_BYTES + WeightRing::BYTES);
    wait_for_earlier_kernels();

    // A multiplication masks x, since the logic unit is the busiest. A stage of two steps gives the
    // other four columns the same x again, and their lanes' results are dropped.
    uint32_t masks[2 * STAGE_STEPS];
    UNROLLED_FOR (uint32_t i = 0; i < 2 * STAGE_STEPS; i++) masks[i] = lane / 4 == i, pin(masks[i]);
    const char *own_x = panel.rows + lane % 8 / 2 % STAGE_STEPS * 128 + lane % 2 * 32 +
                        lane / 16 * 64 + lane / 8 % 2 * 16;
    const char *row_scales = ring.bands[0] + blocks_bytes(FORMAT, args.k);
    const float lifts[] = {1 / unit_of(0), 1 / unit_of(1)};
    float totals[2] = {};
    uint32_t column = tile.first_column + warp / K_ROW_WARPS * STAGE_COLUMNS;
    for (uint32_t first = tile.first_column; first < tile.end_column; first += panel.columns) {
        uint32_t end = min(first + panel.columns, tile.end_column);
        panel.load(args, tile, ring, first, end, warp);
        ROLLED_FOR (; column < end && ring.rows_left; column += K_PARTITIONS * STAGE_COLUMNS) {
            const char *stage = ring.acquire();
            uint32_t x[4];
            load_matrices(x, own_x + panel.offset_of(column - first));
            float sums[8] = {}, x_sums[8] = {};
            if (BIAS)
                add_sums_of_x(sums, x, 0x8000 | BIAS << shift_of(0), 0x8000 | BIAS << shift_of(1));
            UNROLLED_FOR (uint32_t step = 0; step < STAGE_STEPS; step++) {
                uint32_t a[STEP_REGISTERS];
                load_operands(stage, step, a);
                UNROLLED_FOR (uint32_t chunk = 0; chunk < 4; chunk++) {
                    uint32_t mask = masks[2 * step + chunk % 2], half = chunk / 2;
                    const uint32_t b[] = {x[2 * half] * mask, x[2 * half + 1] * mask};
                    mma<false>(sums + 4 * half, a + 4 * chunk, b);
                }
            }
            const Records records(K_GROUP ? stage : row_scales, K_GROUP ? lane % STAGE_STEPS : 0,
                                  lane / 4);
            ring.release(args);

            if (K_HAS_OFFSET) add_sums_of_x(x_sums, x, one_of(0), one_of(1));
            float unscale = SCALES_X ? *panel.unscales_at(column - first) : 1;
            UNROLLED_FOR (uint32_t row = 0; row < 2; row++) {
                float sum = 0;
                UNROLLED_FOR (uint32_t group = 0; group < UNIT_GROUPS; group++) {
                    Scales scales = records.scales(group, lifts);
                    sum = fmaf(scales.scale[row], sum_of_group(sums, group, row), sum);
                    if (K_HAS_OFFSET)
                        sum = fmaf(scales.offset[row], sum_of_group(x_sums, group, row), sum);
                }
                totals[row] = fmaf(sum, unscale, totals[row]);
            }
        }
    }

    float *place = claim_sums(warp);
    UNROLLED_FOR (uint32_t row = 0; row < 2; row++) {
        UNROLLED_FOR (uint32_t mask = 1; mask < STAGE_STEPS; mask *= 2)
            totals[row] += warp_xor(totals[row], mask);
        if (lane % 4 == 0) place[row * BAND_PAIRS] = totals[row];
    }
    finish_tile<false>(args);
}
