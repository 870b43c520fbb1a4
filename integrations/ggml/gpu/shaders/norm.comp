// RMS_NORM and NORM, each with the ops that scale it and add to it, and L2_NORM, SUM_ROWS and MEAN.
//
// Grid:   THREADS_PER_ROW threads take each of `count` rows.
// Reads:  All is f32. A norm is multiplied by `factor`, and by `scale` unless B_TYPE is ABSENT. `last`
//         then multiplies it with HAS_GATE, or is added with HAS_RESIDUAL. Strides of 0 broadcast.
// Writes: y, which may be any of those itself. SUM_ROWS and MEAN write one element of each row.
// Needs:  Rows are not empty. If VEC_SIZE is 4, they are contiguous, aligned to 4 elements and a
//         multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "row_reduce.glsl"

layout(push_constant) uniform Push { NormArguments arguments; };

Address a_row, scale_row, last_row, y_row;

vec4 value_at(uint column) { return load(F32, arguments.a, a_row, column); }

vec4 scale_at(uint column) {
    return B_TYPE == ABSENT ? vec4(1) : load(F32, arguments.scale, scale_row, column);
}

vec4 last_at(uint column) {
    return FLAGS == 0 ? vec4(0) : load(F32, arguments.last, last_row, column);
}

void finish(uint column, vec4 scaled, vec4 last) {
    store(F32, arguments.y, y_row, column,
          FLAGS == HAS_GATE ? scaled * last : FLAGS == HAS_RESIDUAL ? scaled + last : scaled);
}

void main() {
    if (row_index() >= arguments.count) return;
    uvec3 at = row_coordinates(row_index(), VECTOR_OF(arguments.shape));
    a_row = row_address(arguments.a, at);
    scale_row = row_address(arguments.scale, at);
    last_row = row_address(arguments.last, at);
    y_row = row_address(arguments.y, at);
    uint length = arguments.shape[0], first = thread_in_row() * VEC_SIZE,
         stride = THREADS_PER_ROW * VEC_SIZE;
    // For one token these are all of a thread's loads, and they wait for memory together.
    uint column0 = min(first, length - VEC_SIZE);
    vec4 value0 = value_at(column0), scale0 = scale_at(column0), last0 = last_at(column0);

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
    float inverse_norm = VARIANT == L2_NORM ? 1 / max(sqrt(squares), arguments.epsilon)
                                            : inversesqrt(squares / length + arguments.epsilon);
    inverse_norm *= arguments.factor;
    if (first < length) finish(first, value0 * inverse_norm * scale0, last0);
    for (uint column = first + stride; column < length; column += stride)
        finish(column, (value_at(column) - mean) * inverse_norm * scale_at(column),
               last_at(column));
}
