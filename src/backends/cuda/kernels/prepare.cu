// Converts x to K_OPERAND_TYPE, with one dense row for each item, in the order of the list if there
// is one. A row gets a prescale if the type changes, and is padded with zeros to a multiple of 8. A
// block takes one row, or with K_SHORT_ROWS each of its warps does.
#include "elements.cuh"

using Run = Elements<K_X_TYPE, K_X_ALIGNED, 8>;

KERNEL(1024, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    wait_for_earlier_kernels();
    uint32_t row = args.first_block + blockIdx.x;
    uint32_t own = 8 * (K_SHORT_ROWS ? lane_index() : threadIdx.x),
             stride = 8 * (K_SHORT_ROWS ? LANES : blockDim.x);
    if (K_SHORT_ROWS) row = row * (blockDim.x / LANES) + threadIdx.x / LANES;
    if (row >= args.n * args.batch) return;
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
        prescale = prescale_for(K_SHORT_ROWS ? as_float(warp_max(as_bits(amax))) : block_max(amax));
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
