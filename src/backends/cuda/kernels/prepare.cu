// Converts x to K_OPERAND_TYPE, with one dense row for each item, in the order of the list if there
// is one. A row gets a prescale if the type changes, and is padded with zeros to a multiple of 8. A
// block takes one row, unless K_ROW_LANES adjacent lanes are enough for one.
#include "elements.cuh"

using Run = Elements<K_X_TYPE, K_X_ALIGNED, 8>;

KERNEL(1024, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    wait_for_earlier_kernels();
    uint32_t row = args.first_block + blockIdx.x;
    uint32_t threads = K_ROW_LANES ? K_ROW_LANES : blockDim.x, stride = 8 * threads;
    uint32_t own = 8 * (K_ROW_LANES ? threadIdx.x % threads : threadIdx.x);
    if (K_ROW_LANES) row = row * (blockDim.x / threads) + threadIdx.x / threads;
    // Lanes past the last row take part in the shuffles, but touch no column.
    if (row >= args.n * args.batch) row = 0, own = divide_up(args.k, 8) * 8;
    const char *x = row_of(args.x, K_X_TYPE,
                           split_item(args, args.list ? global<uint32_t>(args.list)[row] : row));
    // A thread's first runs stay in its registers, and the rest of a long row is read twice.
    Run kept[PREPARE_KEPT_RUNS], run;
    UNROLLED_FOR (uint32_t i = 0; i < PREPARE_KEPT_RUNS; i++)
        kept[i].load(x, own + i * stride, args.k);
    float prescale = 1;
    if constexpr (K_X_TYPE != K_OPERAND_TYPE) {
        float amax = 0;
        for (uint32_t at = own + PREPARE_KEPT_RUNS * stride; at < args.k; at += stride)
            run.load(x, at, args.k), amax = fmaxf(amax, run.amax());
        UNROLLED_FOR (const Run &each : kept) amax = fmaxf(amax, each.amax());
        UNROLLED_FOR (uint32_t mask = K_ROW_LANES / 2; mask > 0; mask /= 2)
            amax = fmaxf(amax, warp_xor(amax, mask));
        prescale = prescale_for(K_ROW_LANES ? amax : block_max(amax));
        if (own == 0) global<float>(args.token_unscales)[row] = unscale_of(prescale);
    }
    uint4 *target = (uint4 *)row_of(args.x16, K_OPERAND_TYPE, {0, row});
    UNROLLED_FOR (uint32_t i = 0; i < PREPARE_KEPT_RUNS; i++) {
        uint32_t at = own + i * stride;
        if (at < args.k) target[at / 8] = kept[i].to_16_bits(K_OPERAND_TYPE, prescale);
    }
    for (uint32_t at = own + PREPARE_KEPT_RUNS * stride; at < args.k; at += stride)
        run.load(x, at, args.k), target[at / 8] = run.to_16_bits(K_OPERAND_TYPE, prescale);
}
