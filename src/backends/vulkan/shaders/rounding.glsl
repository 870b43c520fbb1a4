// Rounds x to int8 values and back, as ExecuTorch's fake quantization does. ROUNDING says whether
// the scale and the zero point are given, or are chosen for each token.

struct QParams {
    float scale, inverse, zero_point;
};

shared uint lowest_size, highest_size;

// Vulkan's division may be 2.5 places off, which would move codes. One Newton step mends that.
float divide(float a, float b) {
    precise float quotient = a / b, remainder = fma(-quotient, b, a);
    precise float better = fma(remainder, 1 / b, quotient);
    return isnan(better) ? quotient : better;
}

QParams make_qparams(float scale, float zero_point) {
    return QParams(scale, divide(1, scale), zero_point);
}

QParams static_qparams() {
#if WIDE_ADDRESSES
    uvec2 words = unpackUint2x32(arguments.rounding_qparams);
#else
    uvec2 words = arguments.rounding_qparams;
#endif
    return make_qparams(uintBitsToFloat(words.x), int(words.y));
}

// Extends a range, which starts as two zeros, to hold these values. A NaN is ignored.
vec2 extend_range(vec2 range, vec4 values) {
    UNROLL for (uint i = 0; i < 4; i++)
        range = vec2(values[i] < range.x ? values[i] : range.x,
                     values[i] > range.y ? values[i] : range.y);
    return range;
}

// All threads of the workgroup must call this before token_qparams().
void clear_range() {
    if (gl_LocalInvocationIndex == 0) lowest_size = highest_size = 0;
    barrier();
}

// Chooses the scale and the zero point that spread 255 intervals over all threads' ranges.
QParams token_qparams(vec2 range) {
    const float DEGENERATE_SCALE = 0.1, SMALLEST_SCALE = 6.1e-5, SMALLEST_NORMAL = 1.17549435e-38;
    shared_max(lowest_size, floatBitsToUint(abs(range.x)));
    shared_max(highest_size, floatBitsToUint(range.y));
    barrier();
    float low = -uintBitsToFloat(lowest_size);
    float scale = divide(uintBitsToFloat(highest_size) - low, 255);
    if (scale < SMALLEST_NORMAL) scale = DEGENERATE_SCALE;
    if (scale < SMALLEST_SCALE) {
        low *= divide(SMALLEST_SCALE, scale);
        scale = SMALLEST_SCALE;
    }
    return make_qparams(scale, roundEven(clamp(-128 - divide(low, scale), -128, 127)));
}

vec4 fake_quantize(vec4 values, QParams qparams) {
    precise vec4 codes = clamp(roundEven(values * qparams.inverse) + qparams.zero_point, -128, 127);
    precise vec4 rounded = qparams.scale * (codes - qparams.zero_point);
    return mix(rounded, values, isnan(values));
}

// The vec8 must hold f32 elements, here and below.
vec2 extend_range(vec2 range, Vec8 vec8) {
    return extend_range(extend_range(range, uintBitsToFloat(vec8.low)), uintBitsToFloat(vec8.high));
}

Vec8 fake_quantize(Vec8 vec8, QParams qparams) {
    return Vec8(floatBitsToUint(fake_quantize(uintBitsToFloat(vec8.low), qparams)),
                floatBitsToUint(fake_quantize(uintBitsToFloat(vec8.high), qparams)));
}
