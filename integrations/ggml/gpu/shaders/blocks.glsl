// The quantized types that llama.cpp allows for its KV cache, in ggml's own layout: an f16 scale,
// perhaps an f16 minimum, perhaps 32 fifth bits, and the codes. Byte j of 4-bit codes holds those
// of elements j and j + 16. Blocks are aligned to two bytes.

const float IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                              1,    13,   25,  38,  53,  69,  89,  113};

bool is_quantized(uint type) { return type != F32 && type != F16 && type != BF16; }

bool has_minimum(uint type) { return type == Q4_1 || type == Q5_1; }

bool has_fifth_bits(uint type) { return type == Q5_0 || type == Q5_1; }

// In units of two bytes.
uint first_codes(uint type) { return 1 + uint(has_minimum(type)) + 2 * uint(has_fifth_bits(type)); }

Address find_block(uint type, Address row, uint column) {
    return row + column / BLOCK_LENGTH * (2 * first_codes(type) + (type == Q8_0 ? 32 : 16));
}

uint load_word(Address block, uint first_short) {
    return uint(Shorts(block).at[first_short]) | uint(Shorts(block).at[first_short + 1]) << 16;
}

vec4 dequantize_four(uint type, Address row, uint column) {
    Address block = find_block(type, row, column);
    uint at = column % BLOCK_LENGTH;
    float scale = load_one(F16, block, 0);
    if (type == Q8_0)
        return scale * vec4(ivec4(load_word(block, 1 + at / 2)) << ivec4(24, 16, 8, 0) >> 24);
    uvec4 codes = uvec4(load_word(block, first_codes(type) + at % 16 / 2) >> at / 16 * 4) >>
                      uvec4(0, 8, 16, 24) &
                  15;
    if (has_fifth_bits(type))
        codes |= (uvec4(load_word(block, first_codes(type) - 2) >> at) >> uvec4(0, 1, 2, 3) & 1)
                 << 4;
    if (has_minimum(type)) return scale * vec4(codes) + load_one(F16, block, 1);
    if (type != IQ4_NL) return scale * (vec4(codes) - (type == Q5_0 ? 16 : 8));
    return scale *
           vec4(IQ4_VALUES[codes.x], IQ4_VALUES[codes.y], IQ4_VALUES[codes.z], IQ4_VALUES[codes.w]);
}

uint nearest_iq4_code(float value) {
    uint code = 0;
    UNROLL for (uint i = 1; i < 16; i++) code +=
        uint(2 * value >= IQ4_VALUES[i - 1] + IQ4_VALUES[i]);
    return code;
}

float upper_digits(float value) { return uintBitsToFloat(floatBitsToUint(value) & 0xfffff000u); }

// Rounded as a CPU does. A GPU's quotient may be two places off, which would break the many ties of
// 16-bit inputs another way than ggml. Products of 12 digits each are exact, with or without FMA.
float divide(float a, float b) {
    precise float rough = a / b, rough_low = rough - upper_digits(rough), b_low = b - upper_digits(b);
    precise float rest = a - upper_digits(rough) * upper_digits(b) - upper_digits(rough) * b_low -
                         rough_low * upper_digits(b) - rough_low * b_low;
    precise float quotient = rough + rest / b;
    return isinf(rough) ? rough : quotient;
}

// ggml has several ways to break the ties of Q8_0. This is that of its code for x86.
void quantize_block(uint type, Address row, uint column, float values[BLOCK_LENGTH]) {
    float least = values[0], most = values[0], extreme = 0;
    UNROLL for (uint i = 0; i < BLOCK_LENGTH; i++) {
        least = min(least, values[i]);
        most = max(most, values[i]);
        if (abs(values[i]) > abs(extreme)) extreme = values[i];
    }
    float levels = has_fifth_bits(type) ? 32 : 16;
    float scale = type == Q8_0        ? divide(abs(extreme), 127)
                  : type == IQ4_NL    ? divide(extreme, IQ4_VALUES[0])
                  : has_minimum(type) ? divide(most - least, levels - 1)
                                      : extreme / (-levels / 2);
    float inverse = scale == 0 ? 0 : type == Q8_0 ? divide(127, abs(extreme)) : divide(1, scale);
    float fit = 0, norm = 0;
    uint codes[BLOCK_LENGTH], fifth_bits = 0;
    UNROLL for (uint i = 0; i < BLOCK_LENGTH; i++) {
        float x = values[i];
        precise float level = type == Q8_0        ? roundEven(x * inverse)
                              : has_minimum(type) ? (x - least) * inverse + 0.5
                                                  : x * inverse + (levels / 2 + 0.5);
        if (type == Q8_0)
            codes[i] = uint(int(level)) & 0xff;
        else if (type == IQ4_NL)
            codes[i] = nearest_iq4_code(x * inverse);
        else
            codes[i] = uint(clamp(level, 0, levels - 1));
        fifth_bits |= (codes[i] >> 4 & 1) << i;
        if (type != IQ4_NL) continue;
        // Its scale is then fitted by least squares, weighted by the values' squares.
        fit += x * x * x * IQ4_VALUES[codes[i]];
        norm += x * x * IQ4_VALUES[codes[i]] * IQ4_VALUES[codes[i]];
    }
    Address block = find_block(type, row, column);
    store_one(F16, block, 0, norm > 0 ? fit / norm : scale);
    if (has_minimum(type)) store_one(F16, block, 1, least);
    if (has_fifth_bits(type)) {
        Shorts(block).at[first_codes(type) - 2] = uint16_t(fifth_bits & 0xffff);
        Shorts(block).at[first_codes(type) - 1] = uint16_t(fifth_bits >> 16);
    }
    UNROLL for (uint i = 0; i < BLOCK_LENGTH; i += 2) {
        uint pair = codes[i] | codes[i + 1] << 8;
        if (type != Q8_0 && i >= 16) continue;
        if (type != Q8_0)
            pair = pair & 0x0f0f | ((codes[i % 16 + 16] | codes[i % 16 + 17] << 8) & 0x0f0f) << 4;
        Shorts(block).at[first_codes(type) + i / 2] = uint16_t(pair);
    }
}
