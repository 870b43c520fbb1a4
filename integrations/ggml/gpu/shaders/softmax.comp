// SOFT_MAX: y = softmax(a * scale + mask) along each row, with a running maximum.
//
// Grid:   THREADS_PER_ROW threads take each of `count` rows.
// Reads:  a is f32. The mask is broadcast from mask_shape, unless B_TYPE is ABSENT. With
//         HAS_SINKS, each head has one more f32 score, which takes a share but has no column.
// Writes: y as f32, which may be a itself.
// Needs:  If VEC_SIZE is 4, rows are contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "row_reduce.glsl"

layout(push_constant) uniform Push { SoftmaxArguments arguments; };

// Finite, so that a thread whose elements are all masked subtracts no infinity from another.
const float LOWEST = -3e38;

Address a_row, mask_row;
float slope = 1;

vec4 score_at(uint column) {
    vec4 score = load(F32, arguments.a, a_row, column) * arguments.scale;
    if (B_TYPE == ABSENT) return score;
    return score + slope * load(B_TYPE, arguments.mask, mask_row, column);
}

void main() {
    if (row_index() >= arguments.count) return;
    uvec3 at = row_coordinates(row_index(), VECTOR_OF(arguments.shape));
    a_row = row_address(arguments.a, at);
    mask_row = row_address(arguments.mask, at % VECTOR_OF(arguments.mask_shape).yzw);
    if ((FLAGS & HAS_ALIBI) != 0) slope = alibi_slope(at.y, arguments.shape[2], arguments.max_bias);
    uint length = arguments.shape[0], first = thread_in_row() * VEC_SIZE,
         stride = THREADS_PER_ROW * VEC_SIZE;

    float thread_max = LOWEST, thread_sum = 0;
    if ((FLAGS & HAS_SINKS) != 0 && first == 0) {
        thread_max = max(Floats(arguments.sinks).at[at.y], LOWEST);
        thread_sum = 1;
    }
    for (uint column = first; column < length; column += stride) {
        vec4 score = score_at(column);
        float new_max = max(thread_max, max_of(score));
        thread_sum = thread_sum * exp(thread_max - new_max) + sum_of(exp(score - new_max));
        thread_max = new_max;
    }
    float max_score = row_max(thread_max),
          inverse_sum = 1 / row_sum(thread_sum * exp(thread_max - max_score));
    Address y_row = row_address(arguments.y, at);
    for (uint column = first; column < length; column += stride)
        store(F32, arguments.y, y_row, column, exp(score_at(column) - max_score) * inverse_sum);
}
