// A product of plain floats with one token for each tile, in f32 throughout. It is meant for a
// matrix of a row or two, where reading x is all the work. So the threads lie along k, load both
// operands straight into registers, and take the rows one after another.
#include "tile.cuh"

KERNEL(THREADS, K_RESIDENT)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    static_assert(K_TOKENS == 1 && K_ROWS == BAND_ROWS && DENSE);
    start_next_kernel();
    const Tile tile(args);
    if (tile.count == 0) return;
    const pm_cuda_part &part = args.parts[tile.part];
    const char *band =
        global<char>(part.w + min(tile.matrix, args.matrices - 1) * part.matrix_bytes +
                     tile.first_row / BAND_ROWS * args.band_bytes);
    const char *x_row = row_of(args.x, K_X_TYPE, split_item(args, tile.item(0)));
    float *sums = (float *)(shared_memory() + HEADER_BYTES) + warp_index() * SUMS_PITCH;
    if (lane_index() < K_ROWS) sums[lane_index()] = 0;
    block_sync();
    wait_for_earlier_kernels();

    constexpr uint32_t SIZE = size_of(DENSE_TYPE), WIDTH = 16 / SIZE;
    ROLLED_FOR (uint32_t row = 0; row < min(part.m - tile.first_row, (uint32_t)K_ROWS); row++) {
        float sum = 0;
#pragma unroll 2
        for (uint32_t column = tile.first_column + WIDTH * threadIdx.x; column < tile.end_column;
             column += WIDTH * THREADS) {
            // A packed band has one step of each row in turn.
            uint64_t skipped = column / STEP_COLUMNS * (BAND_ROWS - 1ULL) + row;
            Elements<DENSE_TYPE, K_W_ALIGNED, WIDTH> w;
            Elements<K_X_TYPE, K_X_ALIGNED, WIDTH> x;
            w.load(band + (K_PACKED ? skipped * STEP_COLUMNS * SIZE : row * args.row_bytes), column,
                   tile.end_column);
            x.load(x_row, column, tile.end_column);
            UNROLLED_FOR (uint32_t i = 0; i < WIDTH; i++) sum = fmaf(w[i], x[i], sum);
        }
        UNROLLED_FOR (uint32_t mask = 1; mask < LANES; mask *= 2) sum += warp_xor(sum, mask);
        if (lane_index() == 0) sums[row] = sum;
    }
    finish_tile<false>(args);
}
