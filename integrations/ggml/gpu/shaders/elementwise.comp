// The ops of ELEMENTWISE_OPS in interface.h. A GLU's gate is a. `params` are the op's own numbers,
// without those that choose its function. With HAS_GATE, a function of a alone is multiplied by b.
//
// Grid:   A thread computes VEC_SIZE elements, and `count` threads have work.
// Reads:  a has y's shape, and b is broadcast from b_shape. Each is of any float type, or ABSENT.
// Writes: y, which may be a or b itself.
// Needs:  If VEC_SIZE is 4, rows are contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

vec4 gelu(vec4 x) {
    const float ROOT_OF_2_OVER_PI = 0.79788456;
    return x * sigmoid(2 * ROOT_OF_2_OVER_PI * x * (1 + 0.044715 * x * x));
}

// The normal distribution's tail is from formula 26.2.17 of Abramowitz and Stegun, within 1e-7.
vec4 gelu_erf(vec4 x) {
    vec4 t = 1 / (1 + 0.2316419 * abs(x));
    vec4 series =
        t * (0.31938153 + t * (-0.35656378 + t * (1.7814779 + t * (-1.821256 + t * 1.3302744))));
    vec4 tail = 0.39894228 * exp(-0.5 * x * x) * series;
    return x * mix(tail, 1 - tail, greaterThan(x, vec4(0)));
}

// A function that is also a GLU's is multiplied by b, which is 1 if it is absent.
vec4 apply(vec4 a, vec4 b, vec4 params) {
    bvec4 is_positive = greaterThan(a, vec4(0));
    // Two GLUs have a limit as their second parameter.
    vec4 gate = min(a, params[1]), up = max(min(b, params[1]), -params[1]);
    switch (VARIANT) {
    case ADD: return a + b;
    case MUL: return a * b;
    case SUB: return a - b;
    case DIV: return a / b;
    case SCALE: return a * params[0] + params[1];
    case CLAMP: return max(min(a, params[1]), params[0]);
    case FILL: return vec4(params[0]);
    case REPEAT: return b;
    case SQR: return a * a;
    case SQRT: return sqrt(a);
    case LOG: return mix(log(a), vec4(MINUS_INFINITY), equal(a, vec4(0)));
    case EXP: return exp(a);
    case ABS: return abs(a);
    case SGN: return sign(a);
    case NEG: return -a;
    case STEP: return vec4(is_positive);
    case FLOOR: return floor(a);
    case CEIL: return ceil(a);
    case TANH: return safe_tanh(a);
    case SIGMOID: return sigmoid(a);
    case SOFTPLUS: return softplus(a);
    case LEAKY_RELU: return mix(a * params[0], a, is_positive);
    case XIELU:
        return a * params[2] +
               mix(params[0] * (exp(min(a, params[3])) - 1 - a), params[1] * a * a, is_positive);
    case RELU:
    case REGLU: return max(a, 0) * b;
    case SILU:
    case SWIGLU: return a * sigmoid(a) * b;
    case GELU:
    case GEGLU: return gelu(a) * b;
    case GELU_ERF:
    case GEGLU_ERF: return gelu_erf(a) * b;
    case GELU_QUICK:
    case GEGLU_QUICK: return a * sigmoid(1.702 * a) * b;
    case SWIGLU_OAI: return gate * sigmoid(params[0] * gate) * (up + 1);
    case SWIGLU_CLAMP: return gate * sigmoid(gate) * up;
    }
    return vec4(0);
}

void main() {
    uint thread = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uvec4 at = coordinates(thread * VEC_SIZE, VECTOR_OF(arguments.shape));
    vec4 a = vec4(0), b = vec4(1);
    if (A_TYPE != ABSENT) a = load(A_TYPE, arguments.a, row_address(arguments.a, at.yzw), at.x);
    if (B_TYPE != ABSENT) {
        uvec4 b_at = at % VECTOR_OF(arguments.b_shape);
        b = load(B_TYPE, arguments.b, row_address(arguments.b, b_at.yzw), b_at.x);
    }
    vec4 params =
        vec4(arguments.params[0], arguments.params[1], arguments.params[2], arguments.params[3]);
    vec4 y = (FLAGS & HAS_GATE) != 0 ? apply(a, vec4(1), params) * b : apply(a, b, params);
    store(Y_TYPE, arguments.y, row_address(arguments.y, at.yzw), at.x, y);
}
