// CONCAT: y is a, and then b from b_origin on.
//
// Grid:   A thread copies VEC_SIZE elements, and `count` threads have work. With TRANSPOSES, a
//         workgroup takes one of `count` square tiles. It reads that along axis 1, where b is
//         dense, and writes it along axis 0.
// Reads:  a and b, of Y_TYPE and with any strides.
// Writes: y, which overlaps neither.
// Needs:  If VEC_SIZE is 4, rows are contiguous, aligned to 4 elements and a multiple of 4 long.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { ConcatArguments arguments; };

const uint SIDE = TRANSPOSED_TILE, TILE_STEPS = (SIDE * SIDE + THREADS - 1) / THREADS;

// The padding spreads a column over the banks of shared memory.
shared float tile[(FLAGS & TRANSPOSES) != 0 ? SIDE * (SIDE + 1) : 1];

vec4 value_at(uvec4 at) {
    uvec4 origin = VECTOR_OF(arguments.b_origin);
    if (any(lessThan(at, origin)))
        return load(Y_TYPE, arguments.a, row_address(arguments.a, at.yzw), at.x);
    at -= origin;
    return load(Y_TYPE, arguments.b, row_address(arguments.b, at.yzw), at.x);
}

void store_at(uvec4 at, vec4 values) {
    store(Y_TYPE, arguments.y, row_address(arguments.y, at.yzw), at.x, values);
}

void copy_tile(uvec4 shape) {
    uvec4 corner = coordinates(workgroup_index(), uvec4((shape.xy + SIDE - 1) / SIDE, shape.zw)) *
                   uvec4(SIDE, SIDE, 1, 1);
    UNROLL for (uint step = 0; step < TILE_STEPS; step++) {
        uint i = step * THREADS + gl_LocalInvocationIndex;
        uvec4 at = min(corner + uvec4(i / SIDE, i % SIDE, 0, 0), shape - 1);
        if (i < SIDE * SIDE) tile[i % SIDE * (SIDE + 1) + i / SIDE] = value_at(at).x;
    }
    barrier();
    UNROLL for (uint step = 0; step < TILE_STEPS; step++) {
        uint i = step * THREADS + gl_LocalInvocationIndex;
        uvec4 at = corner + uvec4(i % SIDE, i / SIDE, 0, 0);
        if (i < SIDE * SIDE && all(lessThan(at, shape)))
            store_at(at, vec4(tile[i / SIDE * (SIDE + 1) + i % SIDE]));
    }
}

void main() {
    uvec4 shape = VECTOR_OF(arguments.shape);
    uint thread = workgroup_index() * THREADS + gl_LocalInvocationIndex;
    if ((FLAGS & TRANSPOSES) != 0) {
        if (workgroup_index() < arguments.count) copy_tile(shape);
    } else if (thread < arguments.count) {
        uvec4 at = coordinates(thread * VEC_SIZE, shape);
        store_at(at, value_at(at));
    }
}
