// Compiles only with a compiler that knows the extensions of the fast kernels.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_integer_dot_product : require

layout(local_size_x = 32) in;
layout(binding = 0) buffer Words { int words[]; };

void main() {
    int dot = dotPacked4x8EXT(words[0], words[1]);
    coopmat<int, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator> sums =
        coopmat<int, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>(dot);
    coopMatStore(sums, words, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
}
