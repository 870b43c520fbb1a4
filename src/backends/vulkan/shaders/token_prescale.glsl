// A token's prescale is the power of two by which it is multiplied before it is converted to f16.
// It depends on that token alone, so every route that converts x gives the same bits.

// This prescale suits a token whose amax is from 2^-11 to 4094.
const float USUAL_PRESCALE = 16;
// An f16 of 2^-7 or more has one of these bits. With a lower amax, the subnormals' spacing of 2^-24
// would show in a sum over a long k.
const uint LARGE_ENOUGH = 0x60006000u;

float amax_of(Vec8 vec8) {
    vec4 sizes = max(abs(vec4_of(X_TYPE, vec8, 0)), abs(vec4_of(X_TYPE, vec8, 1)));
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

float token_prescale_for(float amax) {
    uint as_f16 = packFloat2x16(f16vec2(amax * USUAL_PRESCALE)),
         exponent = floatBitsToUint(amax) >> 23;
    bool suits = (as_f16 & LARGE_ENOUGH) != 0 && (as_f16 & 0x7fffu) < 0x7c00u;
    // No prescale helps zeros or an infinity.
    if (suits || amax == 0 || exponent >= 255) return USUAL_PRESCALE;
    // This brings the amax into [2^14, 2^15), the top of f16's range, or as near as an f32 prescale
    // can.
    return uintBitsToFloat(min(2 * 127 + 14 - exponent, 253) << 23);
}

uvec4 to_f16(Vec8 vec8, float prescale) {
    if (X_TYPE == TYPE_F16) return vec8.low;
    f16vec4 low = f16vec4(vec4_of(X_TYPE, vec8, 0) * prescale),
            high = f16vec4(vec4_of(X_TYPE, vec8, 1) * prescale);
    return uvec4(packFloat2x16(low.xy), packFloat2x16(low.zw), packFloat2x16(high.xy),
                 packFloat2x16(high.zw));
}
