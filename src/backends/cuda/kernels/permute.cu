// PM_JOB_PERMUTE, or with K_UNDOES PM_JOB_UNPERMUTE. A block takes one item, so that its scattered
// loads find their row in one multiprocessor's cache. The job's `repeat` is in gather_rows.
#include "elements.cuh"

template <typename Element>
DEVICE void permute_row(const uint32_t *order, uint32_t k, const Element *x, Element *y) {
    // All loads go before the stores, which the compiler must assume to change x.
    constexpr uint32_t IN_FLIGHT = 4;
    for (uint32_t first = threadIdx.x; first < k; first += IN_FLIGHT * blockDim.x) {
        uint32_t targets[IN_FLIGHT];
        Element elements[IN_FLIGHT];
        UNROLLED_FOR (uint32_t i = 0; i < IN_FLIGHT; i++) {
            uint32_t column = min(first + i * blockDim.x, k - 1);
            targets[i] = K_UNDOES ? order[column] : column;
            elements[i] = x[K_UNDOES ? column : order[column]];
        }
        UNROLLED_FOR (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (first + i * blockDim.x < k) y[targets[i]] = elements[i];
    }
}

KERNEL(1024, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    wait_for_earlier_kernels();
    const pm_cuda_part &part = args.parts[0];
    Item item = split_item(args, args.first_block + blockIdx.x);
    uint64_t id_at = (uint64_t)item.token * args.ids.row_stride + item.batch;
    uint32_t choice = args.ids.address ? global<uint32_t>(args.ids.address)[id_at] : item.batch;
    uint32_t matrix = min(choice / args.gather_rows, args.matrices - 1);
    const uint32_t *order = global<uint32_t>(part.w + matrix * part.matrix_bytes);
    char *x = row_of(args.x, K_X_TYPE, item), *y = row_of(part.y, K_X_TYPE, item);
    if (K_X_TYPE == TYPE_F32)
        permute_row(order, args.k, (const uint32_t *)x, (uint32_t *)y);
    else
        permute_row(order, args.k, (const uint16_t *)x, (uint16_t *)y);
}
