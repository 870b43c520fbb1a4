/* Moving fields between packed bytes and one byte each, eight at a time in a 64-bit word. Like the
 * files that it reads, all of this is little-endian. */
#ifndef PM_FORMATS_BITS_H
#define PM_FORMATS_BITS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PM_EACH_BYTE(byte) (UINT64_C(0x0101010101010101) * (byte))

/* `size` bytes, at most 8, at any alignment. */
static inline uint64_t pm_load(const uint8_t *bytes, size_t size) {
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return word;
}

static inline void pm_store(uint8_t *bytes, size_t size, uint64_t word) {
    memcpy(bytes, &word, size);
}

static inline void pm_store_or(uint8_t *bytes, size_t size, uint64_t word) {
    pm_store(bytes, size, pm_load(bytes, size) | word);
}

/* Byte i of an entry is bit i of its index. */
extern const uint64_t pm_spread_bits[256];

/* Eight consecutive fields of up to 7 bits become eight bytes, by halving three times. */
static inline uint64_t pm_spread(uint64_t fields, uint32_t bits) {
    uint64_t four = (1u << 4 * bits) - 1;
    uint64_t two = ((1u << 2 * bits) - 1) * UINT64_C(0x100000001);
    uint64_t one = ((1u << bits) - 1) * UINT64_C(0x1000100010001);
    fields = (fields & four) | (fields >> 4 * bits & four) << 32;
    fields = (fields & two) | (fields >> 2 * bits & two) << 16;
    return (fields & one) | (fields >> bits & one) << 8;
}

/* The reverse, from the low `bits` bits of each byte. */
static inline uint64_t pm_gather_fields(uint64_t bytes, uint32_t bits) {
    if (bits == 8) return bytes;
    bytes &= PM_EACH_BYTE((1u << bits) - 1);
    bytes = (bytes & 0x00ff00ff00ff00ff) | (bytes >> 8 & 0x00ff00ff00ff00ff) << bits;
    bytes = (bytes & 0x0000ffff0000ffff) | (bytes >> 16 & 0x0000ffff0000ffff) << 2 * bits;
    return (bytes & 0xffffffff) | bytes >> 32 << 4 * bits;
}

/* A stream holds consecutive fields from the lowest bit up. `count` is a multiple of 8. */
void pm_read_stream(const uint8_t *stream, uint32_t bits, uint32_t count, uint8_t *codes);
/* It takes each field from `shift` bits up in its code. */
void pm_write_stream(const uint8_t *codes, uint32_t bits, uint32_t shift, uint32_t count,
                     uint8_t *stream);

/* A table's initializer: f(i) for consecutive i. */
#define PM_TIMES_4(f, i) f(i), f((i) + 1), f((i) + 2), f((i) + 3)
#define PM_TIMES_16(f, i)                                                                          \
    PM_TIMES_4(f, i), PM_TIMES_4(f, (i) + 4), PM_TIMES_4(f, (i) + 8), PM_TIMES_4(f, (i) + 12)
#define PM_TIMES_64(f, i)                                                                          \
    PM_TIMES_16(f, i), PM_TIMES_16(f, (i) + 16), PM_TIMES_16(f, (i) + 32), PM_TIMES_16(f, (i) + 48)
#define PM_TIMES_256(f)                                                                            \
    PM_TIMES_64(f, 0), PM_TIMES_64(f, 64), PM_TIMES_64(f, 128), PM_TIMES_64(f, 192)
/* A copy in each byte, of which byte i keeps bit i and carries it to the top. */
#define PM_SPREAD_BITS(byte)                                                                       \
    (((PM_EACH_BYTE(byte) & 0x8040201008040201) + PM_EACH_BYTE(0x7f)) >> 7 & PM_EACH_BYTE(1))

/* Turns two's complement bytes into codes with a zero of 128, and back. */
static inline void pm_flip_signs(const uint8_t *restrict from, size_t count, uint8_t *restrict to) {
    for (size_t i = 0; i < count; i++) to[i] = from[i] ^ 0x80;
}

#endif
