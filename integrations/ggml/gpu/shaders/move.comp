// Copies a to y, changing its type. Ids in b choose the rows of a, or those of y. For a quantized
// y, WIDTH is a whole block.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

#include "blocks.glsl"

layout(push_constant) uniform Push { Arguments arguments; };

uint id_at(uvec3 at) {
    at %= VECTOR_OF(arguments.other_shape).xyz;
    return load_id(find_row(arguments.b, uvec3(at.yz, 0)) + uint64_t(at.x) * arguments.b.stride[0]);
}

void main() {
    uint thread = workgroup_number() * THREADS + gl_LocalInvocationIndex;
    if (thread >= arguments.count) return;
    uvec4 to = coordinates(thread * WIDTH, VECTOR_OF(arguments.shape)), from = to;
    if (VARIANT == RESHAPING_COPY)
        from = coordinates(thread * WIDTH, VECTOR_OF(arguments.other_shape));
    if (VARIANT == GATHER || VARIANT == SCATTER) {
        uint id = id_at(to.yzw);
        if (id >= arguments.id_limit) return;
        if (VARIANT == GATHER)
            from.y = id;
        else
            to.y = id;
    }
    Address source = find_row(arguments.a, from.yzw), target = find_row(arguments.y, to.yzw);
    if (WIDTH == BLOCK_LENGTH) {
        float values[BLOCK_LENGTH];
        UNROLL for (uint i = 0; i < BLOCK_LENGTH; i++) values[i] =
            load_one(A_TYPE, source + uint64_t(from.x + i) * arguments.a.stride[0], 0);
        quantize_block(Y_TYPE, target, to.x, values);
    } else if (is_quantized(A_TYPE)) {
        vec4 values = dequantize_four(A_TYPE, source, from.x & ~3u);
        store(Y_TYPE, arguments.y, target, to.x, WIDTH == 1 ? vec4(values[from.x % 4]) : values);
    } else {
        store(Y_TYPE, arguments.y, target, to.x, load(A_TYPE, arguments.a, source, from.x));
    }
}
