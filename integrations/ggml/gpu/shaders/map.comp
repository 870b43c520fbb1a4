// Arithmetic on each element of a, and of b where there is one.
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
    if (VARIANT == SUBTRACT) return a - b;
    if (VARIANT == MULTIPLY) return a * b;
    if (VARIANT == DIVIDE) return a / b;
    if (VARIANT == SCALE) return a * arguments.first + arguments.second;
    if (VARIANT == CLAMP) return max(min(a, arguments.second), arguments.first);
    if (VARIANT == RELU) return max(a, 0) * b;
    if (VARIANT == SILU) return a * sigmoid(a) * b;
    if (VARIANT == GELU) return a * sigmoid(2 * ROOT_OF_2_OVER_PI * a * (1 + 0.044715 * a * a)) * b;
    return (VARIANT == TANH ? safe_tanh(a) : sigmoid(a)) * b;
}

void main() {
    uint thread = workgroup_number() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uvec4 at = coordinates(thread * WIDTH, VECTOR_OF(arguments.shape));
    vec4 a = load(A_TYPE, arguments.a, find_row(arguments.a, at.yzw), at.x), b = vec4(1);
    if (B_TYPE != ABSENT) {
        uvec4 b_at = at % VECTOR_OF(arguments.other_shape);
        b = load(B_TYPE, arguments.b, find_row(arguments.b, b_at.yzw), b_at.x);
    }
    store(Y_TYPE, arguments.y, find_row(arguments.y, at.yzw), at.x, apply(a, b));
}
