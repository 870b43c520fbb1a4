// PM_JOB_GATHER. A block takes one id, and every four lanes decode a step of its row at a time. The
// arithmetic is that of pm_strip_values(), so the values are exact.
#include "weights.cuh"

KERNEL(ROW_THREADS, 1)(CONSTANT_ARGUMENT pm_cuda_arguments args) {
    start_next_kernel();
    wait_for_earlier_kernels();
    uint32_t token = args.first_block + blockIdx.x, id = global<uint32_t>(args.ids.address)[token];
    uint32_t matrix = id / args.gather_rows, row = id % args.gather_rows - args.gather_first_row;
    const pm_cuda_part &part = args.parts[0];
    char *y = row_of(part.y, K_Y_TYPE, {0, token});
    if ((int32_t)id < 0 || matrix >= args.matrices) {
        for (uint32_t i = threadIdx.x; i < args.k; i += blockDim.x)
            store_element(K_Y_TYPE, y, i, 0);
        return;
    }
    if (row >= part.m) return;
    const char *band =
        global<char>(part.w + matrix * part.matrix_bytes + row / BAND_ROWS * args.band_bytes);
    float factor = factor_of(part, matrix);
    if constexpr (DENSE) {
        for (uint32_t i = threadIdx.x; i < args.k; i += blockDim.x)
            store_element(K_Y_TYPE, y, i,
                          factor * load_element(DENSE_TYPE,
                                                band + (uint64_t)(i / STEP_COLUMNS) * BLOCK_BYTES,
                                                row % BAND_ROWS * STEP_COLUMNS + i % STEP_COLUMNS));
    } else {
        uint32_t lane = row % BAND_PAIRS * 4 + threadIdx.x % 4;
        bool is_second = row / BAND_PAIRS % 2;
        ROLLED_FOR (uint32_t step = threadIdx.x / 4; step < divide_up(args.k, STEP_COLUMNS);
                    step += blockDim.x / 4) {
            FloatStep codes(band, step, band + blocks_bytes(FORMAT, args.k), lane);
            UNROLLED_FOR (uint32_t i = 0; i < 2 * STEP_REGISTERS; i += 4) {
                Scales scales = codes.scales(i / 2);
                float stored = is_second ? scales.scale[1] : scales.scale[0];
                float scale = K_DIVIDES ? stored / factor : rounded_product(stored, factor);
                float offset =
                    rounded_product(is_second ? scales.offset[1] : scales.offset[0], factor);
                float2 values =
                    half2_to_floats(is_second ? codes.values[i / 2 + 1] : codes.values[i / 2]);
                UNROLLED_FOR (uint32_t j = 0; j < 2; j++) {
                    uint32_t column = step * STEP_COLUMNS + 2 * i + lane % 4 * 2 + j;
                    float value = rounded_product(scale, j ? values.y : values.x);
                    if (column < args.k)
                        store_element(K_Y_TYPE, y, column, K_HAS_OFFSET ? value + offset : value);
                }
            }
        }
    }
}
