#include "formats/bits.h"

const uint64_t pm_spread_bits[256] = {PM_TIMES_256(PM_SPREAD_BITS)};

#define SPREAD_PAIRS(byte)                                                                         \
    ((byte) % 4 | (byte) / 4 % 4 << 8 | (byte) / 16 % 4 << 16 | (byte) / 64 << 24)
static const uint32_t spread_pairs[256] = {PM_TIMES_256(SPREAD_PAIRS)};

/* Calls `function` with a constant width, which turns its masks into constants and its copies into
 * single loads and stores. */
#define WITH_CONSTANT_BITS(function, bits, ...)                                                    \
    switch (bits) {                                                                                \
    case 1: function(1, __VA_ARGS__); break;                                                       \
    case 2: function(2, __VA_ARGS__); break;                                                       \
    case 3: function(3, __VA_ARGS__); break;                                                       \
    case 4: function(4, __VA_ARGS__); break;                                                       \
    case 5: function(5, __VA_ARGS__); break;                                                       \
    case 6: function(6, __VA_ARGS__); break;                                                       \
    default: function(8, __VA_ARGS__); break;                                                      \
    }

/* Fields that straddle bytes. Whole words are loaded for as long as they end inside the stream. */
static inline void read_odd_fields(uint32_t bits, const uint8_t *restrict stream, size_t octets,
                                   uint8_t *restrict codes) {
    size_t i = 0;
    for (; i * bits + 8 <= octets * bits; i++)
        pm_store(codes + 8 * i, 8, pm_load(stream + i * bits, 8));
    for (; i < octets; i++) {
        const uint8_t *last = stream + i * bits;
        pm_store(codes + 8 * i, 8, pm_load(last, 2) | pm_load(last + 2, bits - 2) << 16);
    }
    /* Apart from the loads, this is vectorized. */
    for (i = 0; i < octets; i++)
        pm_store(codes + 8 * i, 8, pm_spread(pm_load(codes + 8 * i, 8), bits));
}

static inline void read_fields(uint32_t bits, const uint8_t *restrict stream, size_t count,
                               uint8_t *restrict codes) {
    if (8 % bits) {
        read_odd_fields(bits, stream, count / 8, codes);
    } else if (bits == 1) {
        for (size_t i = 0; i < count / 8; i++)
            pm_store(codes + 8 * i, 8, pm_spread_bits[stream[i]]);
    } else if (bits == 2) {
        for (size_t i = 0; i < count / 4; i++) pm_store(codes + 4 * i, 4, spread_pairs[stream[i]]);
    } else if (bits == 4) {
        for (size_t i = 0; i < count / 2; i++) {
            codes[2 * i] = stream[i] & 15;
            codes[2 * i + 1] = stream[i] >> 4;
        }
    } else {
        memcpy(codes, stream, count);
    }
}

static inline void write_fields(uint32_t bits, const uint8_t *restrict codes, uint32_t shift,
                                size_t count, uint8_t *restrict stream) {
    for (size_t i = 0; i < count / 8; i++)
        pm_store(stream + i * bits, bits,
                 pm_gather_fields(pm_load(codes + 8 * i, 8) >> shift, bits));
}

void pm_read_stream(const uint8_t *stream, uint32_t bits, uint32_t count, uint8_t *codes) {
    WITH_CONSTANT_BITS(read_fields, bits, stream, count, codes)
}

void pm_write_stream(const uint8_t *codes, uint32_t bits, uint32_t shift, uint32_t count,
                     uint8_t *stream) {
    WITH_CONSTANT_BITS(write_fields, bits, codes, shift, count, stream)
}
