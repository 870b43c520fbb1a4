/* The kernels for any processor, in the 16-byte vectors that nearly all have. */
#define LANES 4
#define DOT_KIND PM_DOT_SIGNED
#define INTEGER_TOKENS 2
#define FLOAT_TOKENS 2

#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/integers.h"

INLINE words load_bytes(const void *at) {
    const uint8_t *bytes = at;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE words load_shorts(const void *at) {
    uint16_t each[LANES];
    memcpy(each, at, sizeof each);
    return (words){each[0], each[1], each[2], each[3]};
}

INLINE floats load_halves(const void *at) {
    words halves = load_shorts(at), size = halves & 0x7fff;
    words normal = (size << 13) + ((127 - 15) << 23);
    normal |= (words)((ints)size >= 0x7c00) & 0x7f800000;
    words subnormal = (words)(to_floats(size) * 0x1p-24f);
    return (floats)(choose((ints)size < 0x400, subnormal, normal) | (halves & 0x8000) << 16);
}

INLINE floats multiply_add(floats a, floats b, floats sum) { return a * b + sum; }

INLINE ints larger(ints a, ints b) { return (ints)choose(a > b, (words)a, (words)b); }

INLINE int32_t largest_lane(ints values) {
    values = larger(values, (ints){values[2], values[3]});
    return values[0] > values[1] ? values[0] : values[1];
}

INLINE uint32_t lanes_above(ints values, int32_t bound) {
    words bits = (words)(values > bound) & (words){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

APART words look_up_bytes(const uint8_t *table, words codes) {
    uint8_t bytes[VECTOR_BYTES];
    memcpy(bytes, &codes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return load_words(bytes);
}

INLINE words look_up(const uint8_t *table, words codes) { return look_up_bytes(table, codes); }

/* Two products fit in 16 bits, as x is never -128. */
INLINE words dot(words sum, words w, words x) {
    typedef int16_t signs __attribute__((vector_size(VECTOR_BYTES)));
    shorts even = (shorts)((signs)((shorts)w << 8) >> 8) * (shorts)((signs)((shorts)x << 8) >> 8);
    words pairs = (words)(even + (shorts)((signs)w >> 8) * (shorts)((signs)x >> 8));
    return sum + (words)((ints)(pairs << 16) >> 16) + (words)((ints)pairs >> 16);
}

bool pm_install_portable(pm_cpu_kernels *kernels) {
    install_integers(kernels, 1.5);
    install_floats(kernels, 2);
    return true;
}
