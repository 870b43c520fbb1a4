// PM_JOB_ROUND and, with no ROUNDING, PM_JOB_COPY. The grid is tokens by batches.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "output.glsl"

shared uint lowest_size, highest_size;

// Vulkan's division may be 2.5 places off, which would move codes. One Newton step mends that.
float divide(float a, float b) {
    precise float quotient = a / b, remainder = fma(-quotient, b, a);
    precise float better = fma(remainder, 1 / b, quotient);
    return isnan(better) ? quotient : better;
}

// ExecuTorch's scale and zero point: 255 steps over the token's range, widened to hold 0.
vec2 choose_grid(Address x) {
    const float DEGENERATE_SCALE = 0.1, SMALLEST_SCALE = 6.1e-5, SMALLEST_NORMAL = 1.17549435e-38;
    if (gl_LocalInvocationIndex == 0) lowest_size = highest_size = 0;
    barrier();
    float low = 0, high = 0;
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS) {
        float value = load_float(X_TYPE, x, column);
        low = value < low ? value : low;
        high = value > high ? value : high;
    }
    shared_max(lowest_size, floatBitsToUint(abs(low)));
    shared_max(highest_size, floatBitsToUint(high));
    barrier();
    low = -uintBitsToFloat(lowest_size);
    float scale = divide(uintBitsToFloat(highest_size) - low, 255);
    if (scale < SMALLEST_NORMAL) scale = DEGENERATE_SCALE;
    if (scale < SMALLEST_SCALE) {
        low *= divide(SMALLEST_SCALE, scale);
        scale = SMALLEST_SCALE;
    }
    return vec2(scale, roundEven(clamp(-128 - divide(low, scale), -128, 127)));
}

void main() {
    Token token = Token(workgroup().x, workgroup().y);
    Address x = find_x(token), y = find_y(token);
    vec2 grid = vec2(arguments.factor, int(arguments.rounding_zero_point));
    if (ROUNDING == ROUNDING_PER_TOKEN) grid = choose_grid(x);
    float inverse = divide(1, grid.x);
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS) {
        if (ROUNDING == 0) {
            if (X_TYPE == TYPE_F32) OutWords(y).at[column] = Words(x).at[column];
            else OutHalves(y).at[column] = Halves(x).at[column];
            continue;
        }
        float value = load_float(X_TYPE, x, column);
        precise float code = clamp(roundEven(value * inverse) + grid.y, -128, 127);
        precise float rounded = grid.x * (code - grid.y);
        store_float(TYPE_F32, y, column, isnan(value) ? value : rounded);
    }
}
