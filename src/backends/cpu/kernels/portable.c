/* The kernels for any processor, in the 16-byte vectors that nearly all have. */
#define LANES 4
#define DOT_KIND PM_DOT_SIGNED
#define INT8_TOKENS 2
#define FLOAT_TOKENS 2

#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/int8.h"

INLINE v_u32 load_u8(const void *at) {
    const uint8_t *bytes = at;
    return (v_u32){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE v_u32 load_u16(const void *at) {
    uint16_t each[LANES];
    memcpy(each, at, sizeof each);
    return (v_u32){each[0], each[1], each[2], each[3]};
}

INLINE v_f32 load_f16(const void *at) {
    v_u32 halves = load_u16(at), size = halves & 0x7fff;
    v_u32 normal = (size << 13) + ((127 - 15) << 23);
    normal |= (v_u32)((v_i32)size >= 0x7c00) & 0x7f800000;
    v_u32 subnormal = (v_u32)(to_f32(size) * 0x1p-24f);
    return (v_f32)(blend((v_i32)size < 0x400, subnormal, normal) | (halves & 0x8000) << 16);
}

INLINE v_f32 fmadd(v_f32 a, v_f32 b, v_f32 sum) { return a * b + sum; }

INLINE v_i32 max_i32(v_i32 a, v_i32 b) { return (v_i32)blend(a > b, (v_u32)a, (v_u32)b); }

INLINE int32_t reduce_max(v_i32 values) {
    values = max_i32(values, (v_i32){values[2], values[3]});
    return values[0] > values[1] ? values[0] : values[1];
}

INLINE uint32_t mask_above(v_i32 values, int32_t bound) {
    v_u32 bits = (v_u32)(values > bound) & (v_u32){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

NOINLINE v_u32 shuffle_bytes(const uint8_t *table, v_u32 codes) {
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &codes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return load_u32(bytes);
}

INLINE v_u32 shuffle_table(const uint8_t *table, v_u32 codes) {
    return shuffle_bytes(table, codes);
}

/* Two products fit in 16 bits, as x is never -128. */
INLINE v_u32 dot_i8(v_u32 sum, v_u32 w, v_u32 x) {
    typedef int16_t v_i16 __attribute__((vector_size(VECTOR_BYTES)));
    v_u16 even = (v_u16)((v_i16)((v_u16)w << 8) >> 8) * (v_u16)((v_i16)((v_u16)x << 8) >> 8);
    v_u32 pairs = (v_u32)(even + (v_u16)((v_i16)w >> 8) * (v_u16)((v_i16)x >> 8));
    return sum + (v_u32)((v_i32)(pairs << 16) >> 16) + (v_u32)((v_i32)pairs >> 16);
}

bool pm_install_portable(pm_cpu_kernels *kernels) {
    install_integers(kernels, 1.5);
    install_floats(kernels, 2);
    return true;
}
