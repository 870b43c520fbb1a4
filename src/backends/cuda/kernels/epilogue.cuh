// From four rows' sums to y, with K_Y_TYPE, K_EPILOGUE and K_EXTRA_TYPE. With K_Y_ALIGNED, y and the
// epilogue's operand can be read and written four elements at a time.
#pragma once

#include "elements.cuh"

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float4 *partials_of(const pm_cuda_arguments &args, uint32_t split, uint32_t item, uint32_t row) {
    uint64_t line = (uint64_t)split * args.n * args.batch + item;
    return global<float4>(args.partials) + line * divide_up(args.m, 4) + row / 4;
}

struct Epilogue {
    using Extra = Elements<K_EXTRA_TYPE, K_Y_ALIGNED, 4>;
    uint32_t first_row;
    float factor = 0, bias[4] = {};

    DEVICE Epilogue(const pm_cuda_arguments &args, uint32_t matrix, uint32_t row) : first_row(row) {
        if (matrix == args.matrices) return;
        factor = factor_of(args, matrix);
        if (!args.bias.address) return;
        const char *biases = row_of(args.bias, args.bias_type, {0, matrix});
        UNROLL for (uint32_t i = 0; i < 4; i++)
            bias[i] = load_element(args.bias_type, biases, min(row + i, args.m - 1));
    }

    DEVICE Extra load_extra(const pm_cuda_arguments &args, Item item) const {
        Extra extra;
        if (K_EPILOGUE != EPILOGUE_NONE)
            extra.load(row_of(args.extra, K_EXTRA_TYPE, item), first_row, args.m);
        return extra;
    }

    DEVICE void store(const pm_cuda_arguments &args, Item item, float4 sums, const Extra &extra) const {
        float values[] = {sums.x, sums.y, sums.z, sums.w};
        UNROLL for (uint32_t i = 0; i < 4; i++) {
            values[i] = fmaf(values[i], factor, bias[i]);
            if (K_EPILOGUE == EPILOGUE_ADD) values[i] += extra[i];
            if (K_EPILOGUE == EPILOGUE_SILU_GATE) values[i] *= extra[i] / (1 + expf(-extra[i]));
        }
        char *y = row_of(args.y, K_Y_TYPE, item);
        if (!K_Y_ALIGNED) {
            UNROLL for (uint32_t i = 0; i < 4; i++)
                if (first_row + i < args.m) store_element(K_Y_TYPE, y, first_row + i, values[i]);
        } else if (K_Y_TYPE == TYPE_F32) {
            ((float4 *)y)[first_row / 4] = {values[0], values[1], values[2], values[3]};
        } else {
            ((uint2 *)y)[first_row / 4] = {to_word(K_Y_TYPE, values[0], values[1]),
                                           to_word(K_Y_TYPE, values[2], values[3])};
        }
    }
};
