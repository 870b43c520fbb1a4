// The power of two by which a token is multiplied before it is narrowed to f16. It depends on the
// token alone, so every route that narrows gives the same bits.

// It suits peaks from 2^-11 to 4094.
const float USUAL_GAIN = 16;
// An f16 of 2^-7 or more has one of these bits. Under a lower peak, the subnormals' step of 2^-24
// would show in a sum over a long k.
const uint LARGE_ENOUGH = 0x60006000u;

float peak_of(Eight eight) {
    vec4 sizes = max(abs(four_of(X_TYPE, eight, 0)), abs(four_of(X_TYPE, eight, 1)));
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

float token_gain_for(float peak) {
    uint narrowed = packFloat2x16(f16vec2(peak * USUAL_GAIN)),
         exponent = floatBitsToUint(peak) >> 23;
    bool suits = (narrowed & LARGE_ENOUGH) != 0 && (narrowed & 0x7fffu) < 0x7c00u;
    // No gain helps zeros or an infinity.
    if (suits || peak == 0 || exponent >= 255) return USUAL_GAIN;
    // To [2^14, 2^15), the top of f16's range, or as near as an f32 gain gets.
    return uintBitsToFloat(min(2 * 127 + 14 - exponent, 253) << 23);
}

uvec4 narrow_eight(Eight eight, float gain) {
    if (X_TYPE == TYPE_F16) return eight.low;
    f16vec4 low = f16vec4(four_of(X_TYPE, eight, 0) * gain),
            high = f16vec4(four_of(X_TYPE, eight, 1) * gain);
    return uvec4(packFloat2x16(low.xy), packFloat2x16(low.zw), packFloat2x16(high.xy),
                 packFloat2x16(high.zw));
}
