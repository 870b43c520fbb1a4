// Decoding slots to f16, two weights an instruction. Each row comes out times its gain.

// Two integers of up to 10 - shift bits, at `shift` in each half. The last place of the f16
// 2^(10 - shift) is worth 2^-shift, so setting its exponent over them converts both. The bits of
// `flip` are inverted first.
f16vec2 integers_minus(uint fields, uint shift, uint zero, uint flip) {
    uint exponent = (25 - shift) << 10;
    precise f16vec2 difference = unpackFloat2x16(fields ^ opaque((exponent | flip) * 0x00010001u)) -
                                 unpackFloat2x16((exponent | zero << shift) * 0x00010001u);
    return difference;
}

const uint GAINS_KIND = SCALE == SCALE_F16 || TWO_LEVELS ? F16_GAINS : BF16_GAINS;

struct HalfScales {
    f16vec2 scale, offset;
};

HalfScales half_scales(Slot slot, uint pair_index, uint gains) {
    f16vec2 half_gains = unpackFloat2x16(gains);
    if (SCALE == SCALE_F16) {
        precise f16vec2 scale = unpackFloat2x16(slot.record.x) * half_gains;
        precise f16vec2 offset = unpackFloat2x16(slot.record.y) * half_gains;
        return HalfScales(scale, offset);
    }
    if (TWO_LEVELS) {
        uvec2 bytes = record_bytes_of(slot, pair_index);
        uint zero = SCALE == SCALE_INT8 ? 128 : 0;
        precise f16vec2 scale = unpackFloat2x16(slot.outer.x) * half_gains;
        precise f16vec2 offset = unpackFloat2x16(slot.outer.y) * -half_gains;
        scale *= integers_minus(bytes.x, 0, zero, zero);
        offset *= integers_minus(bytes.y, 0, 0, 0);
        return HalfScales(scale, offset);
    }
    Scales scales = slot_scales(slot, pair_index);
    vec2 wide_gains = widen(TYPE_BF16, gains);
    return HalfScales(f16vec2(scales.scale * wide_gains), f16vec2(scales.offset * wide_gains));
}

// T(code) of a quad's first two columns, or with a shift of 8 its last two.
f16vec2 half_codes(Slot slot, uint row, uint four, uint byte_shift) {
    if (CODE == CODE_E4M3)
        return unpackFloat2x16(e4m3_as_halves(quad_codes(slot, row, four) >> byte_shift)) * 256.0hf;
    if (HIGH_BITS != 0 || BITS == 8)
        return integers_minus(quad_codes(slot, row, four) >> byte_shift & 0x00ff00ffu, 0, ZERO, 0);
    // Codes of one field convert where they lie in their byte, so a word needs one shift in all.
    uint quad = 2 * four + row, shift = quad * BITS % 8;
    uint word = slot.low[quad * BITS / 8 % 4] >> byte_shift;
    return integers_minus(word & (((1u << BITS % 16) - 1) << shift) * 0x00010001u, shift, ZERO, 0);
}

f16vec2 apply_scales(f16vec2 codes, f16vec2 scale, f16vec2 offset) {
    return HAS_OFFSET != 0 ? fma(codes, scale, offset) : codes * scale;
}

// The weights of four columns, for each row.
f16mat2x4 half_weights(Slot slot, HalfScales scales, uint gains, uint four) {
    f16mat2x4 weights;
    if (CODE == CODE_TABLE) {
        uvec4 entries = look_up(slot, four);
        UNROLL for (uint column = 0; column < 4; column++) {
            f16vec2 both = apply_scales(unpackFloat2x16(entries[column]), scales.scale, scales.offset);
            weights[0][column] = both.x;
            weights[1][column] = both.y;
        }
        return weights;
    }
    UNROLL for (uint row = 0; row < 2; row++) {
        Eight eight = slot.dense[2 * row + four / 2];
        f16vec2 scale = f16vec2(scales.scale[row]), offset = f16vec2(scales.offset[row]);
        if (CODE == CODE_F16)
            weights[row] = f16vec4(unpackFloat2x16(eight.low[four % 2 * 2]), unpackFloat2x16(eight.low[four % 2 * 2 + 1]));
        else if (DENSE)
            weights[row] = f16vec4(four_of(DENSE_TYPE, eight, four % 2) * widen(TYPE_BF16, gains)[row]);
        else
            weights[row] = f16vec4(apply_scales(half_codes(slot, row, four, 0), scale, offset),
                                   apply_scales(half_codes(slot, row, four, 8), scale, offset));
    }
    return weights;
}
