// Finds out what Vulkan leaves to the driver: which elements of a fragment each lane holds, and
// whether fma() on f16 is fused.
//
// Grid:   There is one workgroup, of exactly one subgroup.
// Reads:  It reads no memory.
// Writes: y receives pm_vk_probe_words() words: the indices as [operand][lane][MOST_ELEMENTS], the
//         two fragments' lengths, a product as [token][row], and 1 if fma() rounds twice.
// Edges:  A lane's elements beyond MOST_ELEMENTS are left out, and the host then turns `matrix`
//         off.
//
// It loads matrices whose elements are their own indices. It then replaces the elements one by one,
// as mma.glsl does, and multiplies. The weights are subnormal, as decoded codes are, so a driver
// that flushes them gets the product wrong.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require

#include "common.glsl"

const uint INDICES =
    (FRAGMENT_ROWS > FRAGMENT_TOKENS ? FRAGMENT_ROWS : FRAGMENT_TOKENS) * FRAGMENT_DEPTH;
const uint RESULTS = FRAGMENT_ROWS * FRAGMENT_TOKENS;
shared float16_t indices[INDICES];
shared uvec4 results[RESULTS / 4];

void main() {
    uint lane = gl_SubgroupInvocationID;
    OutWords y = OutWords(arguments.y);
    for (uint i = lane; i < INDICES; i += THREADS) indices[i] = float16_t(i);
    barrier();

    // In both, an index is its row or token times the depth, plus its place along k.
    coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_DEPTH, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_DEPTH, FRAGMENT_TOKENS, gl_MatrixUseB> b;
    coopMatLoad(a, indices, 0, FRAGMENT_DEPTH, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, indices, 0, FRAGMENT_DEPTH, gl_CooperativeMatrixLayoutColumnMajor);
    for (uint e = 0; e < min(a.length(), MOST_ELEMENTS); e++) {
        y.at[lane * MOST_ELEMENTS + e] = uint(a[e]);
        a[e] = unpackFloat2x16(probe_value(uint(a[e]))).x * 2.0hf;
    }
    for (uint e = 0; e < min(b.length(), MOST_ELEMENTS); e++) {
        y.at[(THREADS + lane) * MOST_ELEMENTS + e] = uint(b[e]);
        b[e] = float16_t(probe_value(uint(b[e]) + INDICES));
    }
    uint lengths = 2 * THREADS * MOST_ELEMENTS;
    if (lane < 2) y.at[lengths + lane] = lane == 0 ? a.length() : b.length();

    coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_TOKENS, gl_MatrixUseAccumulator> sums =
        coopmat<float, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_TOKENS, gl_MatrixUseAccumulator>(
            0);
    sums = coopMatMulAdd(a, b, sums);
    coopMatStore(sums, results, 0, FRAGMENT_ROWS / 4, gl_CooperativeMatrixLayoutColumnMajor);
    barrier();
    for (uint i = lane; i < RESULTS; i += THREADS)
        y.at[lengths + 2 + i] = uint(uintBitsToFloat(results[i / 4][i % 4]) * 8388608);

    // (1 + 2^-10)^2 is 2^-20 more than 1 + 2^-9, unless the product is rounded first.
    f16vec2 factor = unpackFloat2x16(opaque(0x3c013c01u));
    f16vec2 rest = fma(factor, factor, unpackFloat2x16(opaque(0xbc02bc02u)));
    if (lane == 0) y.at[lengths + 2 + RESULTS] = uint(packFloat2x16(rest) == 0);
}
