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

/* Eight consecutive fields of `bits` bits become eight bytes, by halving three times. */
static inline uint64_t pm_spread(uint64_t fields, uint32_t bits) {
    if (bits == 8) return fields;
    /* A copy in each byte, of which byte i keeps bit i and carries it to the top. */
    if (bits == 1)
        return ((PM_EACH_BYTE(fields) & 0x8040201008040201) + PM_EACH_BYTE(0x7f)) >> 7 &
               PM_EACH_BYTE(1);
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

/* A stream holds consecutive fields from the lowest bit up. `count` is a multiple of 8. This adds
 * each field to its code, `shift` bits up. */
void pm_read_stream(const uint8_t *stream, uint32_t bits, uint32_t shift, uint32_t count,
                    uint8_t *codes);
void pm_write_stream(const uint8_t *codes, uint32_t bits, uint32_t shift, uint32_t count,
                     uint8_t *stream);

/* Turns two's complement bytes into codes with a zero of 128, and back. */
void pm_flip_signs(const uint8_t *from, uint32_t count, uint8_t *to);

#endif
