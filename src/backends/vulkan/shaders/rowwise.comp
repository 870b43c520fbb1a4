// The product for dense weights with few rows or one token.
//
// Grid:   A workgroup computes TILE_ROWS rows by TILE_TOKENS tokens; see scheduler.glsl.
// Reads:  W is f32, f16 or bf16, packed or in plain rows, and x is rows of X_TYPE. The epilogue
//         reads the bias and `extra`, and experts read `ids`.
// Writes: It writes y through the epilogue.
// Needs:  The workgroup is full subgroups, with at least one thread for each output, and k is not
//         split across workgroups. Operands need only their elements' alignment.
// Edges:  m, n and k are free. Rows and tokens past the end repeat the last one and are not stored.
//
// All threads lie along k, so both operands are read in plain order and are treated alike. One row
// of W against many tokens therefore runs as fast as many rows against one token. Here K_TILE_STEPS
// counts the vec8s of each row that a thread loads at once.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "scheduler.glsl"

const uint OUTPUTS = TILE_ROWS * TILE_TOKENS;
shared float subgroup_sums[ROWWISE_PARTIAL_WORDS];

Address w_rows[TILE_ROWS], x_rows[TILE_TOKENS];
float sums[OUTPUTS];

// Multiplies `count` vec8s of each row and token, which lie 8 * THREADS columns apart.
void multiply_vec8s(uint column, uint count) {
    Vec8 w[4 * TILE_ROWS], x[4 * TILE_TOKENS];
    UNROLL for (uint i = 0; i < count; i++) {
        UNROLL for (uint r = 0; r < TILE_ROWS; r++)
            w[4 * r + i] =
                load_vec8(DENSE_TYPE, W_ALIGNED != 0, w_rows[r], column, 8 * THREADS * i);
        UNROLL for (uint t = 0; t < TILE_TOKENS; t++)
            x[4 * t + i] = load_x(x_rows[t], column, 8 * THREADS * i, true);
    }
    UNROLL for (uint i = 0; i < count; i++) {
        UNROLL for (uint o = 0; o < OUTPUTS; o++) {
            Vec8 row = w[o % TILE_ROWS * 4 + i], token = x[o / TILE_ROWS * 4 + i];
            sums[o] += dot(vec4_of(DENSE_TYPE, row, 0), vec4_of(X_TYPE, token, 0)) +
                       dot(vec4_of(DENSE_TYPE, row, 1), vec4_of(X_TYPE, token, 1));
        }
    }
}

void multiply_tile() {
    UNROLL for (uint r = 0; r < TILE_ROWS; r++)
        w_rows[r] = find_dense_row(find_matrix(matrix_index), first_row + r);
    UNROLL for (uint t = 0; t < TILE_TOKENS; t++) x_rows[t] = find_x(tile_token(t));
    UNROLL for (uint o = 0; o < OUTPUTS; o++) sums[o] = 0;
    uint column = 8 * gl_LocalInvocationIndex;
    [[dont_unroll]] for (; column + 8 * THREADS * (K_TILE_STEPS - 1) < arguments.k;
                          column += 8 * THREADS * K_TILE_STEPS)
        multiply_vec8s(column, K_TILE_STEPS);
    [[dont_unroll]] for (; K_TILE_STEPS > 1 && column < arguments.k; column += 8 * THREADS)
        multiply_vec8s(column, 1);

    UNROLL for (uint o = 0; o < OUTPUTS; o++) {
        float sum = subgroupAdd(sums[o]);
        if (subgroupElect()) subgroup_sums[gl_SubgroupID * OUTPUTS + o] = sum;
    }
    barrier();
    uint o = gl_LocalInvocationIndex;
    if (o >= OUTPUTS || o / TILE_ROWS >= tile_token_count) return;
    float sum = 0;
    for (uint i = 0; i < gl_NumSubgroups; i++) sum += subgroup_sums[i * OUTPUTS + o];
    if (FACTOR_STRIDE != 0) {
        // The product must not be fused with the bias, or a token's bits could depend on the tile.
        precise float scaled = sum * matrix_factor(matrix_index);
        sum = scaled;
    }
    store_output(output_token(o / TILE_ROWS), matrix_index, first_row + o % TILE_ROWS, sum);
}
