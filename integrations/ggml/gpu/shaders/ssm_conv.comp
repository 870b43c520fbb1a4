// SSM_CONV: a short causal convolution along time, with its own taps for each channel. With
// HAS_RESIDUAL it adds each channel's bias, and with HAS_SILU it then applies that function.
//
// Grid:   A workgroup takes one of `count` tiles of TOKEN_TILE tokens and CHANNEL_TILE channels.
//         A thread keeps to one channel. a runs along time and y along the channels, so a tile of
//         several tokens passes through shared memory.
// Reads:  a is f32 [sequence][channel][TAPS - 1 + tokens], and `taps` is f32 [channel][TAPS].
// Writes: y as f32 [sequence][token][channel], of `shape`.
// Needs:  Rows are contiguous, and CHANNEL_TILE divides THREADS.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

layout(push_constant) uniform Push { ConvolutionArguments arguments; };

const bool IS_TILED = TOKEN_TILE > 1;
// An odd stride spreads the channels over the banks of shared memory.
const uint SPAN = TOKEN_TILE + TAPS - 1, STRIDE = SPAN | 1;
const uint LOADS = (CHANNEL_TILE * SPAN + THREADS - 1) / THREADS;

shared float tile[IS_TILED ? CHANNEL_TILE * STRIDE : 1];

// Past the end it repeats the last channel or token, whose results are not stored.
float input_at(uvec3 at) {
    at.xy = min(at.xy, uvec2(arguments.shape[0] - 1, arguments.shape[1] + TAPS - 2));
    return Floats(row_address(arguments.a, uvec3(at.xz, 0))).at[at.y];
}

void main() {
    if (workgroup_index() >= arguments.count) return;
    uvec4 shape = VECTOR_OF(arguments.shape);
    uvec2 sides = uvec2(CHANNEL_TILE, TOKEN_TILE);
    uvec3 corner =
        coordinates(workgroup_index(), uvec4((shape.xy + sides - 1) / sides, shape.zw)).xyz *
        uvec3(sides, 1);
    uint own = gl_LocalInvocationIndex % CHANNEL_TILE, channel = corner.x + own;
    float taps[TAPS];
    uint clamped = min(channel, shape.x - 1);
    UNROLL for (uint i = 0; i < TAPS; i++)
        taps[i] = Floats(row_address(arguments.taps, uvec3(clamped, 0, 0))).at[i];
    float bias = (FLAGS & HAS_RESIDUAL) != 0 ? Floats(arguments.bias).at[clamped] : 0;
    if (IS_TILED) {
        UNROLL for (uint step = 0; step < LOADS; step++) {
            uint i = step * THREADS + gl_LocalInvocationIndex;
            uvec3 at = uvec3(i / SPAN, i % SPAN, 0);
            if (at.x < CHANNEL_TILE) tile[at.x * STRIDE + at.y] = input_at(corner + at);
        }
        barrier();
    }
    if (channel >= shape.x) return;
    for (uint token = gl_LocalInvocationIndex / CHANNEL_TILE;
         token < min(TOKEN_TILE, shape.y - corner.y); token += THREADS / CHANNEL_TILE) {
        float sum = bias;
        UNROLL for (uint i = 0; i < TAPS; i++)
            sum += taps[i] * (IS_TILED ? tile[own * STRIDE + token + i]
                                       : input_at(corner + uvec3(own, i, 0)));
        if ((FLAGS & HAS_SILU) != 0) sum *= sigmoid(vec4(sum)).x;
        Floats(row_address(arguments.y, uvec3(corner.y + token, corner.z, 0))).at[channel] = sum;
    }
}
