// What every kernel includes first: its constants, and the loads and stores of float tensors.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "interface.h"

#define DECLARE_CONSTANT(id, name) layout(constant_id = id) const uint name = 32;
CONSTANTS(DECLARE_CONSTANT)
layout(local_size_x_id = 0) in;

#define UNROLL [[unroll]]
#define Address uint64_t

// None is readonly: results often take the place of their operands.
layout(buffer_reference, buffer_reference_align = 16) buffer Floats4 { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Halves4 { f16vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Halves { float16_t at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Words4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Shorts { uint16_t at[]; };

const float LOG2_E = 1.44269504;
#define MINUS_INFINITY uintBitsToFloat(0xff800000u)
// Attention uses these in place of minus infinity. They are so far apart that a masked score has no
// weight.
const float EMPTY_MAX = -1e20, MASKED = -1e30;

#define VECTOR_OF(array) uvec4(array[0], array[1], array[2], array[3])

// A grid is folded into two axes, since one may be as short as 65535.
uint workgroup_index() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }

uvec3 row_coordinates(uint row, uvec4 shape) {
    return uvec3(row % shape.y, row / shape.y % shape.z, row / shape.y / shape.z);
}

uvec4 coordinates(uint element, uvec4 shape) {
    return uvec4(element % shape.x, row_coordinates(element / shape.x, shape));
}

Address row_address(Operand operand, uvec3 at) {
    return operand.address + uint64_t(at.x) * operand.stride[1] +
           uint64_t(at.y) * operand.stride[2] + uint64_t(at.z) * operand.stride[3];
}

// An id that fits no uint, such as a negative one, gives the largest uint.
uint load_id(Address place) {
    uint low = Words(place).at[0], high = IDS_TYPE == I64 ? Words(place).at[1] : 0;
    return high != 0 ? ~0u : low;
}

float load_scalar(uint type, Address row, uint column) {
    if (type == F32) return Floats(row).at[column];
    if (type == F16) return float(Halves(row).at[column]);
    if (type == I32) return float(int(Words(row).at[column]));
    return uintBitsToFloat(uint(Shorts(row).at[column]) << 16);
}

void store_scalar(uint type, Address row, uint column, float value) {
    uint bits = floatBitsToUint(value);
    if (type == F32)
        Floats(row).at[column] = value;
    else if (type == F16)
        Halves(row).at[column] = float16_t(value);
    else if (type == I32)
        Words(row).at[column] = uint(int(value));
    else
        Shorts(row).at[column] =
            uint16_t(isnan(value) ? 0x7fc0 : bits + 0x7fff + (bits >> 16 & 1) >> 16);
}

// The row is aligned to four elements, and so is the column.
vec4 load_vec4(uint type, Address row, uint column) {
    if (type == F32) return Floats4(row).at[column / 4];
    if (type == F16) return vec4(Halves4(row).at[column / 4]);
    vec4 values;
    UNROLL for (uint i = 0; i < 4; i++) values[i] = load_scalar(type, row, column + i);
    return values;
}

void store_vec4(uint type, Address row, uint column, vec4 values) {
    if (type == F32)
        Floats4(row).at[column / 4] = values;
    else if (type == F16)
        Halves4(row).at[column / 4] = f16vec4(values);
    else
        UNROLL for (uint i = 0; i < 4; i++) store_scalar(type, row, column + i, values[i]);
}

// This loads four elements of a row. If VEC_SIZE is 1, it repeats one, and the row may be strided.
vec4 load(uint type, Operand operand, Address row, uint column) {
    if (VEC_SIZE >= 4) return load_vec4(type, row, column);
    return vec4(load_scalar(type, row + uint64_t(column) * operand.stride[0], 0));
}

void store(uint type, Operand operand, Address row, uint column, vec4 values) {
    if (VEC_SIZE >= 4)
        store_vec4(type, row, column, values);
    else
        store_scalar(type, row + uint64_t(column) * operand.stride[0], 0, values.x);
}

float sum_of(vec4 values) {
    return VEC_SIZE == 1 ? values.x : values.x + values.y + values.z + values.w;
}

float max_of(vec4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }

// These integers have the order of the floats. They order NaNs too, so that sorting by them always
// gives a permutation.
uint ascending_key(float value) {
    uint bits = floatBitsToUint(value);
    return bits >> 31 != 0 ? ~bits : bits | 0x80000000u;
}

// Some drivers' own tanh overflows into NaN for large values.
vec4 safe_tanh(vec4 x) { return tanh(clamp(x, -15, 15)); }

// In this form exp() cannot overflow.
vec4 sigmoid(vec4 x) {
    vec4 decay = exp(-abs(x));
    return mix(decay, vec4(1), greaterThanEqual(x, vec4(0))) / (1 + decay);
}

// It is max(x, 0) + log(1 + exp(-|x|)). Vulkan's log() may lose all digits of a small result, so
// the logarithm comes from the series of 2 atanh(s), where s is at most 1/3.
vec4 softplus(vec4 x) {
    vec4 decay = exp(-abs(x)), s = decay / (2 + decay), series = vec4(0);
    UNROLL for (int power = 13; power > 0; power -= 2) series = series * s * s + 2.0 / power;
    return max(x, 0) + s * series;
}

// ALiBi multiplies a head's mask by this. Heads past a power of two fall between the earlier ones.
float alibi_slope(uint head, uint heads, float max_bias) {
    uint power_of_two = 1u << findMSB(heads);
    float steps = head < power_of_two ? head + 1.0 : head - power_of_two + 0.5;
    return exp2(-max_bias * steps / power_of_two);
}
