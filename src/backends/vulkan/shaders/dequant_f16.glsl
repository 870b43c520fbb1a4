// Decodes packets to f16, two weights in each instruction. A row comes out multiplied by its
// prescale and by its row_unit(), and the epilogue divides both out again.
//
// Integer codes decode in one of two ways:
//
// Quick:  The codes are masked where they lie, which makes them subnormal f16s, and one
//         multiply-add gives the weights. Scale and offset are each rounded to f16, and weights
//         under 2^-6 of their row's largest lose bits to the subnormals' spacing. That is far
//         within the int8 precision, but not within the f16 one.
// EXACT:  The group's code that is nearest to zero is subtracted first, and the scales are worked
//         out in f32. Each weight's error is then in proportion to that weight. It takes half as
//         many instructions again.

const bool SUBNORMAL_CODES = CODE == CODE_INTEGER && EXACT == 0;

// Returns whether the scales are worked out in f16. This is a function, because glslang writes
// invalid SPIR-V for a constant with nested logic.
bool scales_stay_f16() {
    if (EXACT != 0) return false;
    if (SCALE == SCALE_F16) return HAS_OFFSET == 0;
    return TWO_LEVELS;
}

// Returns the bit of a half at which a row's codes are put. Codes of a single field go to the top
// of their byte, where the two rows lie side by side and so share their shifts.
uint code_shift(uint row) { return HIGH_BITS == 0 && BITS < 8 ? 8 - (2 - row) * BITS : 0; }

// The prescale brings scales to the top of f16's range, so the codes are multiplied by this small
// unit to keep the weights in range.
float row_unit(uint row) {
    if (DENSE) return 1;
    if (CODE == CODE_E2M1) return 1.0 / 32768;
    return SUBNORMAL_CODES        ? float(1u << code_shift(row)) / 16777216
           : CODE == CODE_INTEGER ? 1.0 / 512
                                  : TABLE_UNIT;
}

// The last place of 1024 is worth 1 in f16, so setting these exponent bits over two integers gives
// 1024 more than each.
const uint TWO_1024S = 0x64006400u;

struct HalfScales {
    f16vec2 scale, offset;
    f16vec2 zero; // for EXACT: 1024 more than the code to subtract
};

HalfScales scales_in_f16(Packet packet, uint pair_index, f16vec2 root) {
    precise f16vec2 scale =
        unpackFloat2x16(TWO_LEVELS ? packet.outer.x : packet.record.x) * root * root;
    precise f16vec2 offset = f16vec2(0);
    vec2 units = vec2(row_unit(0), row_unit(1));
    if (TWO_LEVELS) {
        uvec2 bytes = record_bytes_of(packet, pair_index);
        uint biased = TWO_1024S | (SCALE == SCALE_INT8 ? 0x00800080u : 0);
        scale *= unpackFloat2x16(bytes.x ^ opaque(biased)) - unpackFloat2x16(biased);
        f16vec2 small_offset =
            SUBNORMAL_CODES ? unpackFloat2x16(bytes.y) * f16vec2(units * 16777216)
                            : (unpackFloat2x16(bytes.y | TWO_1024S) - 1024.0hf) * f16vec2(units);
        if (HAS_OFFSET != 0) offset = unpackFloat2x16(packet.outer.y) * root * -root * small_offset;
    }
    if (ZERO != 0 && HAS_OFFSET != 0) offset -= scale * f16vec2(units * ZERO);
    if (ZERO != 0 && HAS_OFFSET == 0) offset = scale * f16vec2(units * -float(ZERO));
    return HalfScales(scale, offset, f16vec2(0));
}

HalfScales half_scales(Packet packet, uint pair_index, uint prescale_bits) {
    if (scales_stay_f16()) return scales_in_f16(packet, pair_index, unpackFloat2x16(prescale_bits));
    Scales in_f32 = packet_scales(packet, pair_index);
    vec2 prescales = to_f32(TYPE_BF16, prescale_bits),
         unit_prescales = prescales * vec2(row_unit(0), row_unit(1));
    if (LIFTS_SCALES) prescales *= in_f32.code_unit;
    if (HAS_OFFSET == 0) in_f32.offset = vec2(0);
    if (CODE != CODE_INTEGER || SUBNORMAL_CODES) {
        vec2 offset = ZERO != 0 ? in_f32.offset - in_f32.scale * ZERO : in_f32.offset;
        return HalfScales(f16vec2(in_f32.scale * prescales), f16vec2(offset * unit_prescales),
                          f16vec2(0));
    }
    vec2 nearest = vec2(0);
    if (HAS_OFFSET != 0) {
        nearest = clamp(roundEven(-in_f32.offset / in_f32.scale), vec2(0), vec2(1u << BITS));
        nearest = mix(nearest, vec2(0), lessThan(abs(in_f32.scale), vec2(1e-37)));
    }
    precise vec2 offset = in_f32.offset + nearest * in_f32.scale;
    return HalfScales(f16vec2(in_f32.scale * unit_prescales), f16vec2(offset * unit_prescales),
                      f16vec2(nearest + (1024 + ZERO)));
}

#if PLAIN_FORMATS
// Returns a quad's first two codes, or its last two if `byte` is 1. Each lies `shift` bits up in
// its half of the word.
uint code_fields(Packet packet, uint row, uint vec4_index, uint byte, uint shift) {
    if (HIGH_BITS != 0 || BITS == 8)
        return quad_codes(packet, row, vec4_index) >> 8 * byte & 0x00ff00ffu;
    uint quad = 2 * vec4_index + row, from = quad * BITS % 8 + 8 * byte,
         word = packet.low[quad * BITS / 8 % 4];
    word = from >= shift ? word >> (from - shift) % 32 : word << (shift - from) % 32;
    return word & (((1u << BITS % 16) - 1) << shift) * 0x00010001u;
}

f16vec2 dequant_two(Packet packet, HalfScales scales, uint row, uint vec4_index, uint byte) {
    precise f16vec2 codes;
    if (CODE == CODE_E4M3)
        codes = unpackFloat2x16(e4m3_as_halves(quad_codes(packet, row, vec4_index) >> 8 * byte));
    else if (SUBNORMAL_CODES)
        codes = unpackFloat2x16(code_fields(packet, row, vec4_index, byte, code_shift(row)));
    else
        codes = unpackFloat2x16(code_fields(packet, row, vec4_index, byte, 0) ^ opaque(TWO_1024S)) -
                scales.zero[row];
    f16vec2 scale = f16vec2(scales.scale[row]);
    if (HAS_OFFSET == 0 && !(SUBNORMAL_CODES && ZERO != 0)) return codes * scale;
    f16vec2 offset = f16vec2(scales.offset[row]);
    // A small weight is the difference of two large terms, so the product must not be rounded.
    if (UNFUSED_F16 != 0) return f16vec2(vec2(codes) * vec2(scale) + vec2(offset));
    return fma(codes, scale, offset);
}

// Returns a quad's values times 2^-14. With its exponent at the bottom of an f16's exponent, an
// E2M1 is subnormal just when that f16 is.
f16vec4 e2m1_as_halves(uint word, uint row) {
    uint sizes = row == 0 ? word << 1 : word >> 3, signs = row == 0 ? word << 4 : word;
    uint bytes = (sizes & 0x0e0e0e0eu) | (signs & 0x80808080u);
    return f16vec4(unpackFloat2x16(bytes << 8 & 0xff00ff00u), unpackFloat2x16(bytes & 0xff00ff00u));
}

// Returns the weights of four columns, for each row.
f16mat2x4 dequant_f16(Packet packet, HalfScales scales, uint prescale_bits, uint vec4_index) {
    f16mat2x4 weights;
    if (CODE == CODE_TABLE) {
        uvec4 entries = look_up(packet, vec4_index);
        UNROLL for (uint column = 0; column < 4; column++) {
            f16vec2 both = unpackFloat2x16(entries[column]) * scales.scale;
            if (HAS_OFFSET != 0) both += scales.offset;
            weights[0][column] = both.x;
            weights[1][column] = both.y;
        }
        return weights;
    }
    UNROLL for (uint row = 0; row < 2; row++) {
        Vec8 vec8 = packet.dense[2 * row + vec4_index / 2];
        if (CODE == CODE_F16)
            weights[row] = f16vec4(unpackFloat2x16(vec8.low[vec4_index % 2 * 2]),
                                   unpackFloat2x16(vec8.low[vec4_index % 2 * 2 + 1]));
        else if (CODE == CODE_E2M1)
            weights[row] = e2m1_as_halves(packet.low[vec4_index], row) * scales.scale[row];
        else if (DENSE)
            weights[row] = f16vec4(vec4_of(DENSE_TYPE, vec8, vec4_index % 2) *
                                   to_f32(TYPE_BF16, prescale_bits)[row]);
        else
            weights[row] = f16vec4(dequant_two(packet, scales, row, vec4_index, 0),
                                   dequant_two(packet, scales, row, vec4_index, 1));
    }
    return weights;
}
#else
// The formats of vectors.h decode to integers of a byte each, with a zero point and no offset.
f16vec2 dequant_two(uint bytes, HalfScales scales, uint row) {
    uint fields = bytes & 0x00ff00ffu;
    f16vec2 scale = f16vec2(scales.scale[row]), offset = f16vec2(scales.offset[row]);
    precise f16vec2 centered = unpackFloat2x16(fields ^ opaque(TWO_1024S)) - scales.zero[row];
    if (!SUBNORMAL_CODES) return centered * scale;
    if (UNFUSED_F16 != 0) return f16vec2(unpackHalf2x16(fields) * vec2(scale) + vec2(offset));
    return fma(unpackFloat2x16(fields), scale, offset);
}

f16mat2x4 dequant_f16(Packet packet, HalfScales scales, uint prescale_bits, uint vec4_index) {
    f16mat2x4 weights;
    UNROLL for (uint row = 0; row < 2; row++) {
        uint quad = vector_quad(packet.low.xy, packet.high.xy, packet.record, row, vec4_index);
        weights[row] = f16vec4(dequant_two(quad, scales, row), dequant_two(quad >> 8, scales, row));
    }
    return weights;
}
#endif
