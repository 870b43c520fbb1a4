// PM_JOB_ROUND, which rounds x to int8 values and back as ExecuTorch does. A block takes one item.
#include "elements.cuh"

DEVICE float clamp_to_int8(float value) { return value < -128 ? -128 : value > 127 ? 127 : value; }

KERNEL(1024, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    wait_for_earlier_kernels();
    Item item = split_item(args, args.first_block + blockIdx.x);
    const char *x = row_of(args.x, K_X_TYPE, item);
    float *y = (float *)row_of(args.parts[0].y, TYPE_F32, item);
    float scale = args.rounding_scale, zero_point = args.rounding_zero_point;
    if (scale == 0) {
        // The 255 intervals span the token's range, widened to hold 0.
        constexpr float DEGENERATE_SCALE = 0.1f, SMALLEST_SCALE = 6.1e-5f;
        float below = 0, above = 0;
#pragma unroll 8
        for (uint32_t i = threadIdx.x; i < args.k; i += blockDim.x) {
            float value = load_element(K_X_TYPE, x, i);
            below = fmaxf(below, -value), above = fmaxf(above, value);
        }
        below = block_max(fabsf(below));
        block_sync();
        scale = (block_max(fabsf(above)) + below) / 255;
        if (as_bits(1 / scale) == 0x7f800000) scale = DEGENERATE_SCALE;
        if (scale < SMALLEST_SCALE)
            below = rounded_product(below, SMALLEST_SCALE / scale), scale = SMALLEST_SCALE;
        zero_point = rintf(clamp_to_int8(-128 + below / scale));
    }
    float inverse = 1 / scale;
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < args.k; i += blockDim.x)
        y[i] = scale * (clamp_to_int8(rintf(load_element(K_X_TYPE, x, i) * inverse) + zero_point) -
                        zero_point);
}
