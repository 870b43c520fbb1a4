// The ops of PLAIN_OPS in interface.h. Each is a function from a place in y to its value.
//
// Grid:   A thread computes one element.
// Reads:  a and b, of any float type and with any strides. `params` are ggml's op_params.
// Writes: y, which is contiguous and overlaps neither.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { PlainArguments arguments; };

#define PARAM(i) arguments.params[i]
#define FLOAT_PARAM(i) intBitsToFloat(arguments.params[i])
#define PARAM_PAIR(i) ivec2(PARAM(i), PARAM(i + 1))
#define A_SHAPE ivec4(VECTOR_OF(arguments.a_shape))

float element_of(uint type, Operand operand, ivec4 at) {
    return load(type, operand, row_address(operand, uvec3(at.yzw)), uint(at.x)).x;
}

float a_at(ivec4 at) { return element_of(A_TYPE, arguments.a, at); }

float b_at(ivec4 at) { return element_of(B_TYPE, arguments.b, at); }

// The parameters are the zeros before and after each axis.
float pad(ivec4 at) {
    at -= ivec4(PARAM(0), PARAM(2), PARAM(4), PARAM(6));
    return all(lessThan(uvec4(at), uvec4(A_SHAPE))) ? a_at(at) : 0;
}

// A row of y is the patch of the image b under a kernel of a's shape. The parameters are the
// strides, padding and dilation along both axes, and whether the image has a second axis.
float im2col(ivec4 at) {
    bool is_2d = PARAM(6) == 1;
    ivec2 kernel = ivec2(A_SHAPE.x, is_2d ? A_SHAPE.y : 1);
    ivec2 tap = ivec2(at.x % kernel.x, at.x / kernel.x % kernel.y);
    ivec2 pixel =
        ivec2(at.y, is_2d ? at.z : 0) * PARAM_PAIR(0) - PARAM_PAIR(2) + tap * PARAM_PAIR(4);
    uvec2 image = uvec2(arguments.b_shape[0], is_2d ? arguments.b_shape[1] : 1);
    if (any(greaterThanEqual(uvec2(pixel), image))) return 0;
    int channel = at.x / (kernel.x * kernel.y);
    return b_at(is_2d ? ivec4(pixel, channel, at.w) : ivec4(pixel.x, channel, at.z, 0));
}

// The first parameter is 0 for the maximum and 1 for the mean. Only POOL_2D's mean counts padding.
float pool(ivec4 at, ivec2 window, ivec2 stride, ivec2 padding) {
    ivec2 corner = at.xy * stride - padding;
    ivec2 first = max(corner, 0), end = max(min(corner + window, A_SHAPE.xy), first);
    float largest = -3.4028235e38, sum = 0;
    for (int y = first.y; y < end.y; y++) {
        for (int x = first.x; x < end.x; x++) {
            float value = a_at(ivec4(x, y, at.zw));
            largest = max(largest, value);
            sum += value;
        }
    }
    if (PARAM(0) == 0) return largest;
    return sum / (VARIANT == POOL_2D ? window.x * window.y : max(end.x - first.x, 1));
}

// Bilinear interpolation weighs the pixels under a triangle, which antialiasing widens to the
// spacing of y's pixels.
float upscale(ivec4 at) {
    vec2 from = A_SHAPE.xy, to = VECTOR_OF(arguments.shape).xy;
    vec2 spacing = from / to, centre = (at.xy + 0.5) * spacing - 0.5;
    if ((PARAM(0) & ALIGN_CORNERS) != 0) centre = at.xy * (from - 1) / max(to - 1, 1);
    vec2 radius = (PARAM(0) & ANTIALIAS) != 0 ? max(spacing, 1) : vec2(1);
    ivec2 first = max(ivec2(floor(centre - radius)) + 1, 0),
          end = min(ivec2(ceil(centre + radius)), A_SHAPE.xy);
    float sum = 0, total_weight = 0;
    for (int y = first.y; y < end.y; y++) {
        for (int x = first.x; x < end.x; x++) {
            vec2 weights = max(1 - abs(vec2(x, y) - centre) / radius, 0);
            sum += weights.x * weights.y * a_at(ivec4(x, y, at.zw));
            total_weight += weights.x * weights.y;
        }
    }
    return sum / total_weight;
}

// It sums a token's residual streams. b has a weight for each, or a gate for each of its elements.
float sum_streams(ivec4 at) {
    float sum = 0;
    for (int stream = 0; stream < A_SHAPE.y; stream++) {
        ivec4 from = ivec4(at.x, stream, at.y, 0);
        sum += a_at(from) *
               (PARAM(1) != 0 ? sigmoid(vec4(b_at(from))).x : b_at(ivec4(stream, at.y, 0, 0)));
    }
    return sum * FLOAT_PARAM(0);
}

float value_at(ivec4 at) {
    switch (VARIANT) {
    case PAD: return pad(at);
    case ARANGE: return FLOAT_PARAM(0) + FLOAT_PARAM(2) * at.x;
    case IM2COL: return im2col(at);
    case POOL_1D: return pool(at, ivec2(PARAM(1), 1), ivec2(PARAM(2), 1), ivec2(PARAM(3), 0));
    case POOL_2D: return pool(at, PARAM_PAIR(1), PARAM_PAIR(3), PARAM_PAIR(5));
    case UPSCALE: return upscale(at);
    case DSV4_HC_PRE: return sum_streams(at);
    }
    return 0;
}

void main() {
    uint element = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    uvec4 shape = VECTOR_OF(arguments.shape);
    if (element >= shape.x * shape.y * shape.z * shape.w) return;
    Address place = arguments.y + uint64_t(element) * (Y_TYPE == F32 ? 4 : 2);
    store_scalar(Y_TYPE, place, 0, value_at(ivec4(coordinates(element, shape))));
}
