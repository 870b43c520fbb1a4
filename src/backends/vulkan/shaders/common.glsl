// The constants and arguments of every kernel, and access to memory by address.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_KHR_memory_scope_semantics : require

#if INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif

#include "interface.h"

#if WIDE_ADDRESSES
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define Address uint64_t
#else
// Many phones have no 64-bit integers.
#define Address uvec2
#endif

#define DECLARE_CONSTANT(id, name) layout(constant_id = id) const uint name = 1;
CONSTANTS(DECLARE_CONSTANT)
layout(local_size_x_id = 0) in;
layout(push_constant) uniform Arguments { ARGUMENT_FIELDS } arguments;

// NVIDIA's compiler moves read-only loads across barriers, which undoes a kernel's staging.
#if STAGED
#define READ_ONLY
#else
#define READ_ONLY readonly
#endif

layout(buffer_reference, buffer_reference_align = 16) READ_ONLY buffer Words4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) READ_ONLY buffer Words2 { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 4) READ_ONLY buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 2) READ_ONLY buffer Halves { uint16_t at[]; };
layout(buffer_reference, buffer_reference_align = 16) writeonly buffer OutWords4 { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) writeonly buffer OutWords2 { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 4) writeonly buffer OutWords { uint at[]; };
layout(buffer_reference, buffer_reference_align = 2) writeonly buffer OutHalves { uint16_t at[]; };

#define UNROLL [[unroll]]

// The plain atomics have device scope, which would need a feature of its own.
#define shared_add(variable, value) atomicAdd(variable, uint(value), gl_ScopeWorkgroup, 0, 0)
#define shared_or(variable, value) atomicOr(variable, value, gl_ScopeWorkgroup, 0, 0)
#define shared_max(variable, value) atomicMax(variable, value, gl_ScopeWorkgroup, 0, 0)

// These advance an address by bytes, or by count * stride units of 2^shift bytes, which may pass 4
// GiB. The shift must not be 0.
#if WIDE_ADDRESSES
Address advance(Address address, uint bytes) { return address + bytes; }

Address advance(Address address, uint count, uint stride, uint shift) {
    return address + (uint64_t(count) * stride << shift);
}
#else
Address advance(Address address, uint bytes) {
    uint carry, low = uaddCarry(address.x, bytes, carry);
    return Address(low, address.y + carry);
}

Address advance(Address address, uint count, uint stride, uint shift) {
    uint high, low;
    umulExtended(count, stride, high, low);
    return advance(address, low << shift) + Address(0, high << shift | low >> (32 - shift));
}
#endif

// Returns `value` in a form that the compiler cannot fold. NVIDIA's logic instruction takes three
// inputs but only one constant, so (a & mask) ^ bits is one instruction only if `bits` stays in a
// register.
uint opaque(uint value) { return value + (gl_LocalInvocationIndex & arguments.k >> 31); }

uvec3 workgroup() {
    return gl_WorkGroupID + uvec3(arguments.first_x, arguments.first_y, arguments.first_z);
}

uint type_shift(uint type) { return type == TYPE_F32 ? 2 : 1; }

// Converts the two f16s or bf16s in a word.
vec2 to_f32(uint type, uint halves) {
    if (type == TYPE_F16) return unpackHalf2x16(halves);
    return uintBitsToFloat(uvec2(halves << 16, halves & 0xffff0000u));
}

// Returns the bits of the nearest f16 or bf16, with ties to even. It rounds by hand, because
// packHalf2x16 may round toward zero.
uint from_f32(uint type, float value) {
    uint bits = floatBitsToUint(value), size = bits & 0x7fffffffu;
    bool is_nan = size > 0x7f800000u;
    if (type == TYPE_BF16) return is_nan ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    // The last place of 0.5 is worth 2^-24, the step of a subnormal f16.
    uint subnormal = floatBitsToUint(abs(value) + 0.5) & 0x7ffu;
    uint normal = min((size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13, 0x7c00u);
    return (bits >> 16 & 0x8000u) | (is_nan ? 0x7e00u : size < (113u << 23) ? subnormal : normal);
}

float load_float(uint type, Address row, uint column) {
    if (type == TYPE_F32) return uintBitsToFloat(Words(row).at[column]);
    return to_f32(type, uint(Halves(row).at[column])).x;
}

void store_float(uint type, Address row, uint column, float value) {
    if (type == TYPE_F32) OutWords(row).at[column] = floatBitsToUint(value);
    else OutHalves(row).at[column] = uint16_t(from_f32(type, value));
}

// A Vec8 holds eight elements as they lie in memory. 16-bit elements fill only `low`.
struct Vec8 {
    uvec4 low, high;
};

// A lane's 16 columns of a step are two vec8s, which start VEC8_GAP columns apart. The two halves
// of a vec8 start VEC4_GAP columns apart.
const uint VEC8_GAP = COLUMN_ORDER == ORDER_CHUNKS ? 8 : 32,
           VEC4_GAP = COLUMN_ORDER == ORDER_VEC4 ? 16 : 4;

// Returns a lane's first column. `chunk` counts from the start of the row.
uint first_column(uint chunk) {
    if (COLUMN_ORDER == ORDER_CHUNKS) return chunk * CHUNK_COLUMNS;
    return chunk / STEP_CHUNKS * STEP_COLUMNS +
           chunk % STEP_CHUNKS * (COLUMN_ORDER == ORDER_VEC8 ? 8 : 4);
}

// Loads from column `first + further` on. An aligned row must hold all eight elements, and any
// other row gives zeros past k.
Vec8 load_vec8(uint type, bool aligned, Address row, uint first, uint further) {
    if (aligned) {
        // A constant `further` goes into the load instruction.
        Address place = advance(row, first << type_shift(type));
        if (type == TYPE_F32)
            return Vec8(Words4(place).at[further / 4], Words4(place).at[(further + VEC4_GAP) / 4]);
        return Vec8(Words4(place).at[further / 8], uvec4(0));
    }
    Vec8 vec8 = Vec8(uvec4(0), uvec4(0));
    UNROLL for (uint i = 0; i < 8; i++) {
        uint column = first + further + i / 4 * VEC4_GAP + i % 4,
             inside = min(column, arguments.k - 1);
        uint bits = type == TYPE_F32 ? Words(row).at[inside] : uint(Halves(row).at[inside]);
        if (column != inside) bits = 0;
        if (type != TYPE_F32) vec8.low[i / 2] |= bits << (i % 2 * 16);
        else if (i < 4) vec8.low[i % 4] = bits;
        else vec8.high[i % 4] = bits;
    }
    return vec8;
}

// Returns the first or the second four elements as f32.
vec4 vec4_of(uint type, Vec8 vec8, uint which) {
    if (type == TYPE_F32) return uintBitsToFloat(which == 0 ? vec8.low : vec8.high);
    uvec2 halves = which == 0 ? vec8.low.xy : vec8.low.zw;
    return vec4(to_f32(type, halves.x), to_f32(type, halves.y));
}

// Returns the bits of the largest magnitude. Unlike max() on floats, this lets a NaN win.
uint amax_of(vec4 values) {
    uvec4 sizes = floatBitsToUint(values) & 0x7fffffffu;
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

// A prescale is a power of two, so negating its exponent inverts it exactly.
float inverse_prescale(float prescale) {
    return uintBitsToFloat(0x7f000000u - floatBitsToUint(prescale));
}
