// PM_JOB_COPY. A block takes one item.
#include "elements.cuh"

KERNEL(ROW_THREADS, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    wait_for_earlier_kernels();
    Item item = split_item(args, args.first_block + blockIdx.x);
    const uint16_t *x = (const uint16_t *)row_of(args.x, K_X_TYPE, item);
    uint16_t *y = (uint16_t *)row_of(args.parts[0].y, K_X_TYPE, item);
    for (uint32_t i = threadIdx.x; i < args.k * (size_of(K_X_TYPE) / 2); i += blockDim.x)
        y[i] = x[i];
}
