// Cooperative matrices in software, in the layout of Intel's DPAS: words of two columns, dealt out
// to the lanes in turn. Subgroups have 8 lanes, and a product has 8 rows, 4 tokens and 16 columns.
// So a lane holds two columns of A, and four such sets of one token of B, as on Xe2 with 32 lanes.
#define DpasA float16_t[16]
#define DpasB float16_t[8]
// A lane holds four rows of one token.
#define DpasC vec4

// Both return the element's row or token, and its column.
uvec2 dpas_place(DpasA unused, uint e) { return uvec2(e / 2, gl_SubgroupInvocationID * 2 + e % 2); }
uvec2 dpas_place(DpasB unused, uint e) {
    uint word = e / 2 * 8 + gl_SubgroupInvocationID;
    return uvec2(word % 4, word / 4 * 2 + e % 2);
}

DpasC dpas_multiply(DpasA a, DpasB b, DpasC sums) {
    uint token = gl_SubgroupInvocationID % 4;
    bool is_lower = gl_SubgroupInvocationID >= 4;
    vec4 rows[4];
    for (uint e = 0; e < 16; e++) rows[e / 8 * 2 + e % 2][e / 2 % 4] = float(a[e]);
    [[dont_unroll]] for (uint pair = 0; pair < 8; pair++) {
        for (uint i = 0; i < 2; i++) {
            float x = subgroupShuffle(float(b[pair / 2 * 2 + i]), pair % 2 * 4 + token);
            vec4 upper = subgroupShuffle(rows[i], pair), lower = subgroupShuffle(rows[2 + i], pair);
            sums += (is_lower ? lower : upper) * x;
        }
    }
    return sums;
}

#define coopMatMulAdd dpas_multiply
// The kernels load only lines of columns, and store only tokens of rows into arrays of uvec4.
#define coopMatLoad(matrix, array, first, stride, order)                                           \
    for (uint e = 0; e < matrix.length(); e++)                                                     \
        matrix[e] = array[first + dpas_place(matrix, e).x * stride + dpas_place(matrix, e).y]
#define coopMatStore(sums, array, first, stride, order)                                            \
    array[first + gl_SubgroupInvocationID % 4 * (stride) + gl_SubgroupInvocationID / 4] =          \
        floatBitsToUint(sums)
