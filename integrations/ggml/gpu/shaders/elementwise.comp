// ggml's elementwise ops: y = a + b and its like, SCALE, CLAMP, and activations. An activation is
// multiplied by b if there is one, which makes it a GLU.
//
// Grid:   A thread computes VEC_SIZE elements, and `count` threads have work.
// Reads:  a has y's shape, and b is broadcast from b_shape. All three may be of any float type.
// Writes: y, which may be a or b itself.
// Needs:  If VEC_SIZE is 4, rows are contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

// In this form exp() cannot overflow.
vec4 sigmoid(vec4 x) {
    vec4 decay = exp(-abs(x));
    return mix(decay, vec4(1), greaterThanEqual(x, vec4(0))) / (1 + decay);
}

vec4 apply(vec4 a, vec4 b) {
    const float ROOT_OF_2_OVER_PI = 0.79788456;
    if (VARIANT == ADD) return a + b;
    if (VARIANT == SUB) return a - b;
    if (VARIANT == MUL) return a * b;
    if (VARIANT == DIV) return a / b;
    if (VARIANT == SCALE) return a * arguments.param0 + arguments.param1;
    if (VARIANT == CLAMP) return max(min(a, arguments.param1), arguments.param0);
    if (VARIANT == RELU) return max(a, 0) * b;
    if (VARIANT == SILU) return a * sigmoid(a) * b;
    if (VARIANT == GELU) return a * sigmoid(2 * ROOT_OF_2_OVER_PI * a * (1 + 0.044715 * a * a)) * b;
    return (VARIANT == TANH ? safe_tanh(a) : sigmoid(a)) * b;
}

void main() {
    uint thread = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uvec4 at = coordinates(thread * VEC_SIZE, VECTOR_OF(arguments.shape));
    vec4 a = load(A_TYPE, arguments.a, row_address(arguments.a, at.yzw), at.x), b = vec4(1);
    if (B_TYPE != ABSENT) {
        uvec4 b_at = at % VECTOR_OF(arguments.b_shape);
        b = load(B_TYPE, arguments.b, row_address(arguments.b, b_at.yzw), b_at.x);
    }
    store(Y_TYPE, arguments.y, row_address(arguments.y, at.yzw), at.x, apply(a, b));
}
