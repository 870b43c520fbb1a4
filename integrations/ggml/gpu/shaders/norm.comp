// RMS_NORM and NORM, each with the MUL that follows it, and L2_NORM, SUM_ROWS and MEAN.
//
// Grid:   THREADS_PER_ROW threads take each of `count` rows.
// Reads:  a is f32. The scale b is broadcast from b_shape, unless B_TYPE is ABSENT. params[0] is
//         epsilon.
// Writes: y as f32, which may be a itself. SUM_ROWS and MEAN write one element of each row.
// Needs:  Rows are not empty. If VEC_SIZE is 4, they are contiguous, aligned to 4 elements and a
//         multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "row_reduce.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

Address a_row, b_row;

vec4 value_at(uint column) { return load(F32, arguments.a, a_row, column); }

vec4 scale_at(uint column) {
    return B_TYPE == ABSENT ? vec4(1) : load(B_TYPE, arguments.b, b_row, column);
}

void main() {
    if (row_index() >= arguments.count) return;
    uvec3 at = row_coordinates(row_index(), VECTOR_OF(arguments.shape));
    a_row = row_address(arguments.a, at);
    b_row = row_address(arguments.b, at % VECTOR_OF(arguments.b_shape).yzw);
    Address y_row = row_address(arguments.y, at);
    uint length = arguments.shape[0], first = thread_in_row() * VEC_SIZE,
         stride = THREADS_PER_ROW * VEC_SIZE;
    // For one token these are all of a thread's loads, and both wait for memory together.
    uint column0 = min(first, length - VEC_SIZE);
    vec4 value0 = value_at(column0), scale0 = scale_at(column0);

    float mean = 0;
    if (VARIANT != RMS_NORM && VARIANT != L2_NORM) {
        float sum = first < length ? sum_of(value0) : 0;
        for (uint column = first + stride; column < length; column += stride)
            sum += sum_of(value_at(column));
        sum = row_sum(sum);
        mean = sum / length;
        if (VARIANT >= SUM_ROWS) {
            if (first == 0) Floats(y_row).at[0] = VARIANT == MEAN ? mean : sum;
            return;
        }
    }
    value0 -= mean;
    float squares = first < length ? sum_of(value0 * value0) : 0;
    for (uint column = first + stride; column < length; column += stride) {
        vec4 value = value_at(column) - mean;
        squares += sum_of(value * value);
    }
    squares = row_sum(squares);
    float inverse_norm = VARIANT == L2_NORM ? 1 / max(sqrt(squares), arguments.params[0])
                                            : inversesqrt(squares / length + arguments.params[0]);
    if (first < length) store(F32, arguments.y, y_row, first, value0 * inverse_norm * scale0);
    for (uint column = first + stride; column < length; column += stride)
        store(F32, arguments.y, y_row, column,
              (value_at(column) - mean) * inverse_norm * scale_at(column));
}
