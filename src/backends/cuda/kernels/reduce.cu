// Adds the partial sums of a split k in order, and applies the epilogue. A thread takes four rows of
// one item.
#include "epilogue.cuh"

KERNEL(ROW_THREADS, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    uint32_t block = args.first_block + blockIdx.x, across = divide_up(args.m, 4 * blockDim.x);
    uint32_t index = block / across, row = 4 * (block % across * blockDim.x + threadIdx.x);
    Item item = split_item(args, index);
    wait_for_earlier_kernels();
    if (row >= args.m) return;
    Epilogue epilogue(args, args.ids.address ? expert_of(args, index) : index / args.matrix_items, row);
    Epilogue::Extra extra = epilogue.load_extra(args, item);
    float4 sums = {};
    _Pragma("unroll 4") for (uint32_t split = 0; split < args.splits; split++)
        sums = sums + *partials_of(args, split, index, row);
    epilogue.store(args, item, sums, extra);
}
