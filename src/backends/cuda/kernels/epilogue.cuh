// From four rows' sums to y.
//
//   K_Y_TYPE, K_EPILOGUE, K_EXTRA_TYPE   as in the job
//   K_Y_ALIGNED   whether y and the epilogue's operand can be moved four elements at a time
//   K_GATED       whether the first half of a tile's rows are a gate's, and the second its up's
//   K_GLU, K_GLU_LIMITED   the kind of GLU, and whether it has a limit
#pragma once

#include "elements.cuh"

constexpr uint32_t HALVES = K_GATED ? 2 : 1;

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// The first part that has rows in this tile.
DEVICE uint32_t part_of(const pm_cuda_arguments &args, uint32_t row_tile) {
    uint32_t index = 0;
    UNROLLED_FOR (uint32_t i = 1; !K_GATED && i < MOST_PARTS; i++)
        index += i < args.part_count && row_tile >= args.parts[i].first_tile;
    return index;
}

// `row` counts through all tiles.
DEVICE float4 *partials_of(const pm_cuda_arguments &args, uint32_t split, uint32_t item,
                           uint32_t row) {
    uint64_t line = (uint64_t)split * args.n * args.batch + item;
    return global<float4>(args.partials + (line * args.partial_rows + row) * sizeof(float));
}

// Comparisons apply the limit, so that a NaN stays one.
DEVICE float apply_glu(float limit, float alpha, float value, float gate) {
    if (K_GLU_LIMITED) {
        gate = gate > limit ? limit : gate;
        value = value > limit ? limit : value < -limit ? -limit : value;
    }
    if (K_GLU == GLU_REGLU) return value * (gate < 0 ? 0 : gate);
    if (K_GLU == GLU_GEGLU_ERF) return value * (0.5f * gate * erfcf(-0.707106781f * gate));
    if (K_GLU == GLU_SWIGLU_OAI) value += 1;
    float logit = K_GLU == GLU_SWIGLU  ? gate
                  : K_GLU == GLU_GEGLU ? 1.59576912f * gate * (1 + 0.044715f * gate * gate)
                                       : alpha * gate;
    return value * (gate / (1 + expf(-logit)));
}

struct Epilogue {
    using Extra = Elements<K_EXTRA_TYPE, K_Y_ALIGNED, 4>;
    const pm_cuda_part &output;
    uint32_t first_row;
    float glu_limit, glu_alpha;
    float factors[HALVES] = {}, biases[HALVES][4] = {};

    DEVICE Epilogue(const pm_cuda_arguments &args, const pm_cuda_part &first, uint32_t matrix,
                    uint32_t row)
        : output((&first)[HALVES - 1]), first_row(row), glu_limit(args.glu_limit),
          glu_alpha(args.glu_alpha) {
        if (matrix == args.matrices) return;
        UNROLLED_FOR (uint32_t half = 0; half < HALVES; half++) {
            const pm_cuda_part &part = (&first)[half];
            factors[half] = factor_of(part, matrix);
            if (!part.bias.address) continue;
            const char *bias = row_of(part.bias, part.bias_type, {0, matrix});
            UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
                biases[half][i] = load_element(part.bias_type, bias, min(row + i, part.m - 1));
        }
    }

    DEVICE Extra load_extra(Item item) const {
        Extra extra;
        if (K_EPILOGUE != EPILOGUE_NONE)
            extra.load(row_of(output.extra, K_EXTRA_TYPE, item), first_row, output.m);
        return extra;
    }

    DEVICE float value_of(const float4 *sums, uint32_t half, uint32_t i) const {
        const float four[] = {sums[half].x, sums[half].y, sums[half].z, sums[half].w};
        return fmaf(four[i], factors[half], biases[half][i]);
    }

    // There are sums for each half.
    DEVICE void store(Item item, const float4 *sums, const Extra &extra) const {
        float values[4];
        UNROLLED_FOR (uint32_t i = 0; i < 4; i++) {
            values[i] = value_of(sums, HALVES - 1, i);
            if (K_EPILOGUE == EPILOGUE_ADD) values[i] += extra[i];
            if (K_EPILOGUE != EPILOGUE_GLU && !K_GATED) continue;
            float gate = K_GATED ? value_of(sums, 0, i) : extra[i];
            values[i] = apply_glu(glu_limit, glu_alpha, values[i], gate);
        }
        char *y = row_of(output.y, K_Y_TYPE, item);
        if (!K_Y_ALIGNED) {
            UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
                if (first_row + i < output.m) store_element(K_Y_TYPE, y, first_row + i, values[i]);
        } else if (K_Y_TYPE == TYPE_F32) {
            ((float4 *)y)[first_row / 4] = {values[0], values[1], values[2], values[3]};
        } else {
            ((uint2 *)y)[first_row / 4] = {to_word(K_Y_TYPE, values[0], values[1]),
                                           to_word(K_Y_TYPE, values[2], values[3])};
        }
    }
};
