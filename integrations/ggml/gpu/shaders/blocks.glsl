// The quantized types that llama.cpp allows for its KV cache, in ggml's own layout: an f16 scale,
// perhaps an f16 minimum, perhaps the high bits of 5-bit codes, and the codes. Byte j of 4-bit
// codes holds those of elements j and j + 16. Blocks are aligned to two bytes.

const float IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                              1,    13,   25,  38,  53,  69,  89,  113};

bool is_quantized(uint type) { return type != F32 && type != F16 && type != BF16 && type != I32; }

bool has_minimum(uint type) { return type == Q4_1 || type == Q5_1; }

bool has_high_bits(uint type) { return type == Q5_0 || type == Q5_1; }

// It counts in units of two bytes.
uint codes_offset(uint type) { return 1 + uint(has_minimum(type)) + 2 * uint(has_high_bits(type)); }

Address block_address(uint type, Address row, uint column) {
    return row + column / BLOCK_SIZE * (2 * codes_offset(type) + (type == Q8_0 ? 32 : 16));
}

uint load_word(Address block, uint first_short) {
    return uint(Shorts(block).at[first_short]) | uint(Shorts(block).at[first_short + 1]) << 16;
}

vec4 dequantize_vec4(uint type, Address row, uint column) {
    Address block = block_address(type, row, column);
    uint at = column % BLOCK_SIZE;
    float scale = load_scalar(F16, block, 0);
    if (type == Q8_0)
        return scale * vec4(ivec4(load_word(block, 1 + at / 2)) << ivec4(24, 16, 8, 0) >> 24);
    uvec4 codes = uvec4(load_word(block, codes_offset(type) + at % 16 / 2) >> at / 16 * 4) >>
                      uvec4(0, 8, 16, 24) &
                  15;
    if (has_high_bits(type))
        codes |= (uvec4(load_word(block, codes_offset(type) - 2) >> at) >> uvec4(0, 1, 2, 3) & 1)
                 << 4;
    if (has_minimum(type)) return scale * vec4(codes) + load_scalar(F16, block, 1);
    if (type != IQ4_NL) return scale * (vec4(codes) - (type == Q5_0 ? 16 : 8));
    return scale *
           vec4(IQ4_VALUES[codes.x], IQ4_VALUES[codes.y], IQ4_VALUES[codes.z], IQ4_VALUES[codes.w]);
}

uint nearest_iq4_code(float value) {
    uint code = 0;
    UNROLL for (uint i = 1; i < 16; i++)
        code += uint(2 * value >= IQ4_VALUES[i - 1] + IQ4_VALUES[i]);
    return code;
}

float high_part(float value) { return uintBitsToFloat(floatBitsToUint(value) & 0xfffff000u); }

// The quotient, rounded as on a CPU. A GPU's own may be two ulps off, which would break the many
// ties of 16-bit inputs differently from ggml. Products of 12-bit parts are exact, with or without
// FMA.
float divide_exactly(float a, float b) {
    precise float rough = a / b, rough_low = rough - high_part(rough), b_low = b - high_part(b);
    precise float rest = a - high_part(rough) * high_part(b) - high_part(rough) * b_low -
                         rough_low * high_part(b) - rough_low * b_low;
    precise float quotient = rough + rest / b;
    return isinf(rough) ? rough : quotient;
}

// ggml has several ways to break the ties of Q8_0. This is that of its code for x86.
void quantize_block(uint type, Address row, uint column, float values[BLOCK_SIZE]) {
    float lowest = values[0], highest = values[0], signed_amax = 0;
    UNROLL for (uint i = 0; i < BLOCK_SIZE; i++) {
        lowest = min(lowest, values[i]);
        highest = max(highest, values[i]);
        if (abs(values[i]) > abs(signed_amax)) signed_amax = values[i];
    }
    float levels = has_high_bits(type) ? 32 : 16;
    float scale = type == Q8_0        ? divide_exactly(abs(signed_amax), 127)
                  : type == IQ4_NL    ? divide_exactly(signed_amax, IQ4_VALUES[0])
                  : has_minimum(type) ? divide_exactly(highest - lowest, levels - 1)
                                      : signed_amax / (-levels / 2);
    float inverse = scale == 0     ? 0
                    : type == Q8_0 ? divide_exactly(127, abs(signed_amax))
                                   : divide_exactly(1, scale);
    float fit = 0, norm = 0;
    uint codes[BLOCK_SIZE], high_bits = 0;
    UNROLL for (uint i = 0; i < BLOCK_SIZE; i++) {
        float x = values[i];
        precise float level = type == Q8_0        ? roundEven(x * inverse)
                              : has_minimum(type) ? (x - lowest) * inverse + 0.5
                                                  : x * inverse + (levels / 2 + 0.5);
        if (type == Q8_0)
            codes[i] = uint(int(level)) & 0xff;
        else if (type == IQ4_NL)
            codes[i] = nearest_iq4_code(x * inverse);
        else
            codes[i] = uint(clamp(level, 0, levels - 1));
        high_bits |= (codes[i] >> 4 & 1) << i;
        if (type != IQ4_NL) continue;
        // Its scale is then fitted by least squares, weighted by the values' squares.
        fit += x * x * x * IQ4_VALUES[codes[i]];
        norm += x * x * IQ4_VALUES[codes[i]] * IQ4_VALUES[codes[i]];
    }
    Address block = block_address(type, row, column);
    store_scalar(F16, block, 0, norm > 0 ? fit / norm : scale);
    if (has_minimum(type)) store_scalar(F16, block, 1, lowest);
    if (has_high_bits(type)) {
        Shorts(block).at[codes_offset(type) - 2] = uint16_t(high_bits & 0xffff);
        Shorts(block).at[codes_offset(type) - 1] = uint16_t(high_bits >> 16);
    }
    UNROLL for (uint i = 0; i < BLOCK_SIZE; i += 2) {
        uint pair = codes[i] | codes[i + 1] << 8;
        if (type != Q8_0 && i >= 16) continue;
        if (type != Q8_0)
            pair = pair & 0x0f0f | ((codes[i % 16 + 16] | codes[i % 16 + 17] << 8) & 0x0f0f) << 4;
        Shorts(block).at[codes_offset(type) + i / 2] = uint16_t(pair);
    }
}
