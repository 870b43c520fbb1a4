// PM_JOB_ROUND and, with no ROUNDING, PM_JOB_COPY. The grid is tokens by batches.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "output.glsl"

shared uint lowest_size, highest_size;

const uint AT_ONCE = 8; // loads in flight: one token is nothing but the wait for them
float values[AT_ONCE];

// Past the row's end they repeat its last element.
void load_values(Address x, uint first) {
    UNROLL for (uint i = 0; i < AT_ONCE; i++)
        values[i] = load_float(X_TYPE, x, min(first + i * THREADS, arguments.k - 1));
}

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
    for (uint first = gl_LocalInvocationIndex; first < arguments.k; first += AT_ONCE * THREADS) {
        load_values(x, first);
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            low = values[i] < low ? values[i] : low;
            high = values[i] > high ? values[i] : high;
        }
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

void round_row(Address x, Address y) {
    vec2 grid = vec2(arguments.factor, int(arguments.rounding_zero_point));
    if (ROUNDING == ROUNDING_PER_TOKEN) grid = choose_grid(x);
    float inverse = divide(1, grid.x);
    for (uint first = gl_LocalInvocationIndex; first < arguments.k; first += AT_ONCE * THREADS) {
        load_values(x, first);
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            precise float code = clamp(roundEven(values[i] * inverse) + grid.y, -128, 127);
            precise float rounded = grid.x * (code - grid.y);
            uint column = first + i * THREADS;
            if (column < arguments.k)
                store_float(TYPE_F32, y, column, isnan(values[i]) ? values[i] : rounded);
        }
    }
}

void copy_row(Address x, Address y) {
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS) {
        if (X_TYPE == TYPE_F32) OutWords(y).at[column] = Words(x).at[column];
        else OutHalves(y).at[column] = Halves(x).at[column];
    }
}

void main() {
    Token token = Token(workgroup().x, workgroup().y);
    if (ROUNDING == 0) copy_row(find_x(token), find_y(token));
    else round_row(find_x(token), find_y(token));
}
