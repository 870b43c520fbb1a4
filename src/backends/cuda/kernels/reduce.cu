// Adds the partial sums of a split k in order, and applies the epilogue. A thread takes four rows
// of y for one item.
#include "epilogue.cuh"

KERNEL(ROW_THREADS, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    uint32_t block = args.first_block + blockIdx.x, y_rows = args.tile_rows / HALVES;
    uint32_t across = divide_up(args.partial_rows / HALVES, 4 * blockDim.x), index = block / across;
    uint32_t own = 4 * (block % across * blockDim.x + threadIdx.x), row_tile = own / y_rows;
    const pm_cuda_part &part = args.parts[part_of(args, row_tile)];
    uint32_t row = own - part.first_tile * y_rows, first = row_tile * args.tile_rows + own % y_rows;
    Item item = split_item(args, index);
    uint32_t matrix = args.ids.address ? 0 : index / args.matrix_items;
    wait_for_earlier_kernels();
    if (row >= part.m) return;
    Epilogue epilogue(args, part, args.ids.address ? expert_of(args, index) : matrix, row);
    Epilogue::Extra extra = epilogue.load_extra(item);
    // Loads from all splits are in flight together, since the time is their latency.
    float4 sums[HALVES] = {};
    UNROLLED_FOR (uint32_t i = 0; i < K_SPLITS * HALVES; i++)
        sums[i % HALVES] =
            sums[i % HALVES] + *partials_of(args, i / HALVES, index, first + i % HALVES * y_rows);
    epilogue.store(item, sums, extra);
}
