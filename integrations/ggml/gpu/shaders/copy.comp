// CPY, CONT, DUP, GET_ROWS and SET_ROWS: copies a to y, and converts its type.
//
// Grid:   A thread copies VEC_SIZE elements of `shape`, and `count` threads have work.
// Reads:  a holds floats, i32 or the blocks of blocks.glsl. In a RESHAPING_COPY its shape is
//         b_shape. The ids in b choose the rows of a in GET_ROWS, and those of y in SET_ROWS.
// Writes: y. A row whose id is id_limit or more is skipped.
// Needs:  VEC_SIZE is BLOCK_SIZE for a quantized y, and a then holds floats. If it is 4, rows are
//         contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

#include "blocks.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

uint id_at(uvec3 at) {
    at %= VECTOR_OF(arguments.b_shape).xyz;
    return load_id(row_address(arguments.b, uvec3(at.yz, 0)) +
                   uint64_t(at.x) * arguments.b.stride[0]);
}

void main() {
    uint thread = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uvec4 to = coordinates(thread * VEC_SIZE, VECTOR_OF(arguments.shape)), from = to;
    if (VARIANT == RESHAPING_COPY)
        from = coordinates(thread * VEC_SIZE, VECTOR_OF(arguments.b_shape));
    if (VARIANT == GET_ROWS || VARIANT == SET_ROWS) {
        uint id = id_at(to.yzw);
        if (id >= arguments.id_limit) return;
        if (VARIANT == GET_ROWS)
            from.y = id;
        else
            to.y = id;
    }
    Address source = row_address(arguments.a, from.yzw), target = row_address(arguments.y, to.yzw);
    if (VEC_SIZE == BLOCK_SIZE) {
        float values[BLOCK_SIZE];
        UNROLL for (uint i = 0; i < BLOCK_SIZE; i++)
            values[i] =
                load_scalar(A_TYPE, source + uint64_t(from.x + i) * arguments.a.stride[0], 0);
        quantize_block(Y_TYPE, target, to.x, values);
    } else if (is_quantized(A_TYPE)) {
        vec4 values = dequantize_vec4(A_TYPE, source, from.x & ~3u);
        store(Y_TYPE, arguments.y, target, to.x, VEC_SIZE == 1 ? vec4(values[from.x % 4]) : values);
    } else {
        store(Y_TYPE, arguments.y, target, to.x, load(A_TYPE, arguments.a, source, from.x));
    }
}
