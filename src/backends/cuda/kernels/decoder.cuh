
// Turns stages of W into the operands of matrix instructions. Codes become f16 in one of two ways:
//
// Quick:    Integers are masked where they lie, which makes them subnormal f16s, and one
//           multiply-add gives two weights. S and O are each rounded to f16, and the weights to
//           2^-14 or less of their row's largest. That is far within the int8 precision.
// K_EXACT:  A small weight is the difference of S * T and O, and would inherit their errors. So
//           the code that is nearest to a weight of zero is subtracted first, which is exact, and
//           each weight's error is in proportion to that weight. It takes a third more
//           instructions.
#pragma once

#include "weights.cuh"

constexpr bool QUICK = !K_EXACT && (K_CODE == CODE_INTEGER || IS_E2M1);
constexpr bool CENTERS = !QUICK && K_CODE == CODE_INTEGER && K_HAS_OFFSET;

// The quick way's codes are `code_unit` times T. They are so small that the scales themselves, and
// not the weights, go to the top of f16's range, which takes this factor besides the prescale.
constexpr float SCALE_LIFT = !QUICK ? 1 : IS_E2M1 ? 8 : 1 << K_BITS % 16;

DEVICE constexpr float code_unit(uint32_t row) {
    return !QUICK ? 1 : IS_E2M1 ? 0x1p-15f : 0x1p-24f * (1 << bit_of(row));
}

// A group's decoding is (code - zero) * scale + offset. Each is a half2 with the pair's two rows.
struct HalfScales {
    uint32_t zero, scale, offset;
};

DEVICE HalfScales to_half_scales(Scales scales) {
    constexpr float ROUNDER = 0x1.8p23f, LOWEST = -K_ZERO,
                    HIGHEST = (1 << K_BITS % 16) - 1 - K_ZERO;
    float zeros[2] = {};
    UNROLLED_FOR (uint32_t row = 0; row < 2; row++) {
        float &offset = scales.offset[row], scale = scales.scale[row];
        if (QUICK) offset = (K_ZERO ? offset - K_ZERO * scale : offset) * code_unit(row);
        if (!CENTERS) continue;
        float nearest =
            fminf(fmaxf(-offset * quick_reciprocal(scale), LOWEST), HIGHEST) + ROUNDER - ROUNDER;
        offset = fmaf(nearest, scale, offset);
        zeros[row] = nearest + (K_ZERO + (1024 >> bit_of(row)));
    }
    return {floats_to_half2(zeros[0], zeros[1]), floats_to_half2(scales.scale[0], scales.scale[1]),
            floats_to_half2(scales.offset[0], scales.offset[1])};
}

// Turns a band's stages in shared memory into operands of TYPE, times each row's prescale.
template <uint32_t TYPE> struct Decoder {
    // Weights that may change have no stored prescales, so each stage finds its own.
    static constexpr bool FINDS_PRESCALES = !K_PACKED && DENSE_TYPE != TYPE;
    static constexpr bool HAS_PRESCALES = !DENSE || DENSE_TYPE != TYPE;
    float prescales[2] = {1, 1};
    // The four lanes of a pair need the same scales, so each works out those of one step.
    HalfScales own[UNIT_GROUPS];

    DEVICE void open(const pm_cuda_arguments &args, const char *band) {
        uint32_t pair = lane_index() / 4;
        if constexpr (HAS_PRESCALES && K_PACKED) {
            const float *stored = (const float *)(band + args.band_bytes - PRESCALE_BYTES);
            UNROLLED_FOR (uint32_t row = 0; row < 2; row++)
                prescales[row] = stored[pair + row * BAND_PAIRS] * SCALE_LIFT;
        }
        if constexpr (!DENSE && K_GROUP == 0) {
            Records records(band + blocks_bytes(FORMAT, args.k), 0, pair);
            own[0] = to_half_scales(records.scales(0, prescales));
        }
    }

    DEVICE float unscale(uint32_t row) const {
        return HAS_PRESCALES ? unscale_of(prescales[row] * code_unit(row)) : 1;
    }

    DEVICE void start_stage(const char *stage) {
        if constexpr (!DENSE && K_GROUP != 0) {
            Records records(stage, lane_index() % STAGE_STEPS, lane_index() / 4);
            UNROLLED_FOR (uint32_t group = 0; group < UNIT_GROUPS; group++)
                own[group] = to_half_scales(records.scales(group, prescales));
        }
    }

    DEVICE HalfScales scales_of(uint32_t step, uint32_t group) const {
        HalfScales scales = own[group];
        if (K_GROUP != 0 && UNIT_STEPS < STAGE_STEPS) {
            uint32_t lane = lane_index() / 4 * 4 + step / UNIT_STEPS * UNIT_STEPS;
            scales.scale = warp_read(scales.scale, lane);
            if (K_HAS_OFFSET) scales.offset = warp_read(scales.offset, lane);
            if (CENTERS) scales.zero = warp_read(scales.zero, lane);
        }
        // The subnormals -K_ZERO * code_unit().
        constexpr uint32_t MINUS_ZEROS = twice(0x8000) | K_ZERO | K_ZERO << bit_of(1) << 16;
        if (QUICK && !K_HAS_OFFSET) scales.offset = half2_mul(scales.scale, MINUS_ZEROS);
        return scales;
    }

    DEVICE void decode_quantized(const char *stage, uint32_t step, uint32_t *a) {
        Codes codes(stage, step, lane_index());
        HalfScales groups[UNIT_GROUPS];
        UNROLLED_FOR (uint32_t i = 0; i < UNIT_GROUPS; i++) groups[i] = scales_of(step, i);
        if (!QUICK && !CENTERS) codes.values(a);
        UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++) {
            const HalfScales &group = groups[group_of(i)];
            uint32_t row = i % 2, scale = half2_broadcast(group.scale, row);
            if (QUICK) a[i] = IS_E2M1 ? codes.e2m1_values(i) : codes.integers(i, 0);
            if (CENTERS)
                a[i] = half2_sub(codes.integers(i, magic(bit_of(row))),
                                 half2_broadcast(group.zero, row));
            a[i] = K_HAS_OFFSET || (QUICK && K_ZERO)
                       ? half2_fma(a[i], scale, half2_broadcast(group.offset, row))
                       : half2_mul(a[i], scale);
            if (TYPE == TYPE_BF16) {
                float2 two = half2_to_floats(a[i]);
                a[i] = floats_to_bfloat2(two.x, two.y);
            }
        }
    }

    DEVICE void decode_dense(const char *stage, uint32_t *a) {
        constexpr uint32_t PITCH = dense_pitch(FORMAT);
        uint32_t lane = lane_index();
        UNROLLED_FOR (uint32_t chunk = 0; K_BITS == 16 && chunk < 4; chunk++)
            load_matrices(a + 4 * chunk, stage + lane % 16 * PITCH + lane / 16 * 16 + chunk * 32);
        if (DENSE_TYPE == TYPE) return;
        float2 values[STEP_REGISTERS];
        const char *first = stage + lane / 4 * PITCH + lane % 4 * 8;
        UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++)
            values[i] = K_BITS == 16 ? to_floats(DENSE_TYPE, a[i])
                                     : *(const float2 *)(first + i % 2 * 8 * PITCH + i / 2 * 32);
        UNROLLED_FOR (uint32_t row = 0; FINDS_PRESCALES && row < 2; row++) {
            float amax = 0;
            UNROLLED_FOR (uint32_t i = row; i < STEP_REGISTERS; i += 2)
                amax = fmaxf(amax, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
            amax = fmaxf(amax, warp_xor(amax, 1));
            prescales[row] = prescale_for(fmaxf(amax, warp_xor(amax, 2)));
        }
        UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++)
            a[i] = to_word(TYPE, values[i].x * prescales[i % 2], values[i].y * prescales[i % 2]);
    }

    // Fills 16 registers, four for each chunk.
    DEVICE void decode(const char *stage, uint32_t step, uint32_t *a) {
        if constexpr (DENSE)
            decode_dense(stage, a);
        else
            decode_quantized(stage, step, a);
    }
};
