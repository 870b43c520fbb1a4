// Rounding x to ExecuTorch's grid of int8 values, as ROUNDING says.

struct Grid {
    float scale, inverse, zero_point;
};

shared uint lowest_size, highest_size;

// Vulkan's division may be 2.5 places off, which would move codes. One Newton step mends that.
float divide(float a, float b) {
    precise float quotient = a / b, remainder = fma(-quotient, b, a);
    precise float better = fma(remainder, 1 / b, quotient);
    return isnan(better) ? quotient : better;
}

Grid grid_of(float scale, float zero_point) { return Grid(scale, divide(1, scale), zero_point); }

Grid given_grid() {
#if WIDE_ADDRESSES
    uvec2 words = unpackUint2x32(arguments.rounding_grid);
#else
    uvec2 words = arguments.rounding_grid;
#endif
    return grid_of(uintBitsToFloat(words.x), int(words.y));
}

// The least and the greatest value so far, from zeros on. A NaN is passed over.
vec2 extend_range(vec2 range, vec4 values) {
    UNROLL for (uint i = 0; i < 4; i++)
        range = vec2(values[i] < range.x ? values[i] : range.x,
                     values[i] > range.y ? values[i] : range.y);
    return range;
}

// The workgroup calls this before token_grid().
void clear_range() {
    if (gl_LocalInvocationIndex == 0) lowest_size = highest_size = 0;
    barrier();
}

// 255 steps over the ranges of all threads.
Grid token_grid(vec2 range) {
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
    return grid_of(scale, roundEven(clamp(-128 - divide(low, scale), -128, 127)));
}

vec4 round_to_grid(vec4 values, Grid grid) {
    precise vec4 codes = clamp(roundEven(values * grid.inverse) + grid.zero_point, -128, 127);
    precise vec4 rounded = grid.scale * (codes - grid.zero_point);
    return mix(rounded, values, isnan(values));
}

// Of f32 elements.
vec2 extend_range(vec2 range, Eight eight) {
    return extend_range(extend_range(range, uintBitsToFloat(eight.low)), uintBitsToFloat(eight.high));
}

Eight round_to_grid(Eight eight, Grid grid) {
    return Eight(floatBitsToUint(round_to_grid(uintBitsToFloat(eight.low), grid)),
                 floatBitsToUint(round_to_grid(uintBitsToFloat(eight.high), grid)));
}
