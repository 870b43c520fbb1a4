// Finds a token's rows of x and y, and stores results through the epilogue: the bias, and then a
// residual or a GLU.

#include "../../glu.h"

// A token is a row of x and of y. With experts, `batch` is the index of one of the token's slots.
struct Token {
    uint row, batch;
};

Address find_row(Address base, uint type, Token token, uint stride, uint batch_stride) {
    if (BATCHED != 0) base = advance(base, token.batch, batch_stride, type_shift(type));
    return advance(base, token.row, stride, type_shift(type));
}

Address find_x(Token token) {
    return find_row(arguments.x, X_TYPE, token, arguments.x_stride, arguments.x_batch_stride);
}

Address find_y(Token token) {
    return find_row(arguments.y, Y_TYPE, token, arguments.y_stride, arguments.y_batch_stride);
}

// Loads eight activations, with zeros past k. With `inside`, the caller promises that an aligned
// row holds them all.
Vec8 load_x(Address row, uint first, uint further, bool inside) {
    if (X_ALIGNED != 0 && !inside && first + further >= arguments.k)
        return Vec8(uvec4(0), uvec4(0));
    return load_vec8(X_TYPE, X_ALIGNED != 0, row, first, further);
}

float apply_epilogue(Token token, uint matrix, uint feature, float value) {
    if (BIAS_TYPE != TYPE_ABSENT && matrix < arguments.matrices) {
        Address bias =
            advance(arguments.bias, matrix, arguments.bias_stride, type_shift(BIAS_TYPE));
        value += load_float(BIAS_TYPE, bias, feature);
    }
    if (EPILOGUE == EPILOGUE_NONE) return value;
    Address row = find_row(arguments.extra, EXTRA_TYPE, token, arguments.extra_stride,
                           arguments.extra_batch_stride);
    float extra = load_float(EXTRA_TYPE, row, feature);
    if (EPILOGUE == EPILOGUE_ADD) return value + extra;
    return apply_glu(GLU_KIND, GLU_LIMIT != 0, uintBitsToFloat(GLU_LIMIT),
                     uintBitsToFloat(GLU_ALPHA), value, extra);
}

// Rows past m are dropped.
void store_output(Token token, uint matrix, uint feature, float value) {
    if (feature >= arguments.m) return;
    store_float(Y_TYPE, find_y(token), feature, apply_epilogue(token, matrix, feature, value));
}

// Stores the results of four rows of W. `first` must be a multiple of four.
void store_outputs(Token token, uint matrix, uint first, vec4 values) {
    if (Y_ALIGNED == 0) {
        [[dont_unroll]] for (uint i = 0; i < 4; i++) {
            store_output(token, matrix, first + i, values.x);
            values = values.yzwx;
        }
        return;
    }
    if (first >= arguments.m) return;
    UNROLL for (uint i = 0; i < 4; i++)
        values[i] = apply_epilogue(token, matrix, first + i, values[i]);
    if (Y_TYPE == TYPE_F32) {
        OutWords4(find_y(token)).at[first / 4] = floatBitsToUint(values);
        return;
    }
    uvec2 halves = uvec2(from_f32(Y_TYPE, values.x), from_f32(Y_TYPE, values.z));
    halves |= uvec2(from_f32(Y_TYPE, values.y), from_f32(Y_TYPE, values.w)) << 16;
    OutWords2(find_y(token)).at[first / 4] = halves;
}
