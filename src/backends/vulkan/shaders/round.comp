// PM_JOB_ROUND, which rounds x as rounding.glsl says. Without ROUNDING it is PM_JOB_COPY, or one
// of the two jobs that permute.
//
// Grid:   It is tokens by batches, so a workgroup takes one token.
// Reads:  x is rows of k elements of X_TYPE. A static rounding's parameters are in
//         rounding_qparams. A permutation's orders are in w, and with EXPERTS it reads `ids`.
// Writes: y receives the rounded rows as f32, or the copied rows as X_TYPE.
// Edges:  k is free, and a NaN stays a NaN. Operands need only their elements' alignment.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "epilogue.glsl"
#include "rounding.glsl"

// With a single token the time is all latency, so each thread has this many loads in flight.
const uint VEC4S = 4, AT_ONCE = 4 * VEC4S;
vec4 values[VEC4S];

// Past the row's end, the values repeat its last element.
void load_values(Address x, uint first) {
    UNROLL for (uint i = 0; i < AT_ONCE; i++)
        values[i / 4][i % 4] = load_float(X_TYPE, x, min(first + i * THREADS, arguments.k - 1));
}

// This goes through the row backwards, so that the thread's first values are still loaded
// afterwards.
QParams find_qparams(Address x) {
    clear_range();
    vec2 range = vec2(0);
    for (uint block = divide_up(arguments.k, AT_ONCE * THREADS); block > 0; block--) {
        load_values(x, (block - 1) * AT_ONCE * THREADS + gl_LocalInvocationIndex);
        UNROLL for (uint i = 0; i < VEC4S; i++) range = extend_range(range, values[i]);
    }
    return token_qparams(range);
}

void round_row(Address x, Address y) {
    QParams qparams = ROUNDING == ROUNDING_PER_TOKEN ? find_qparams(x) : static_qparams();
    for (uint first = gl_LocalInvocationIndex; first < arguments.k; first += AT_ONCE * THREADS) {
        if (ROUNDING != ROUNDING_PER_TOKEN || first >= THREADS) load_values(x, first);
        UNROLL for (uint i = 0; i < VEC4S; i++) values[i] = fake_quantize(values[i], qparams);
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            if (first + i * THREADS < arguments.k)
                store_float(TYPE_F32, y, first + i * THREADS, values[i / 4][i % 4]);
        }
    }
}

Words find_order(Token token) {
    uint choice = token.batch;
    if (EXPERTS != EXPERTS_NONE)
        choice = Words(advance(arguments.ids, token.row, arguments.ids_stride, 2)).at[token.batch];
    uint matrix = min(choice / arguments.repeat, arguments.matrices - 1);
    return Words(advance(arguments.w, matrix, arguments.w_matrix_stride, 2));
}

// Past the row's end a thread loads the last column again, so that no load waits for a branch.
void copy_row(Token token, Address x, Address y) {
    const uint COUNT = 4;
    for (uint first = gl_LocalInvocationIndex; first < arguments.k; first += COUNT * THREADS) {
        uint targets[COUNT], bits[COUNT];
        UNROLL for (uint i = 0; i < COUNT; i++) {
            uint source = targets[i] = min(first + i * THREADS, arguments.k - 1);
            if (PERMUTATION == PERMUTATION_FORWARD) source = find_order(token).at[source];
            if (PERMUTATION == PERMUTATION_BACK) targets[i] = find_order(token).at[source];
            bits[i] = X_TYPE == TYPE_F32 ? Words(x).at[source] : uint(Halves(x).at[source]);
        }
        UNROLL for (uint i = 0; i < COUNT; i++) {
            if (first + i * THREADS >= arguments.k) continue;
            if (X_TYPE == TYPE_F32) OutWords(y).at[targets[i]] = bits[i];
            else OutHalves(y).at[targets[i]] = uint16_t(bits[i]);
        }
    }
}

void main() {
    Token token = Token(workgroup().x, workgroup().y);
    if (ROUNDING == 0) copy_row(token, find_x(token), find_y(token));
    else round_row(find_x(token), find_y(token));
}
