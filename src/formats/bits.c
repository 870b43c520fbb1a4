#include "formats/bits.h"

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

/* Odd sizes are put together in registers: a copy through memory would stall the load after it. */
static inline uint64_t load_fields(const uint8_t *stream, uint32_t bits) {
    if (bits == 3) return pm_load(stream, 2) | pm_load(stream + 2, 1) << 16;
    if (bits == 5 || bits == 6) return pm_load(stream, 4) | pm_load(stream + 4, bits - 4) << 32;
    return pm_load(stream, bits);
}

static inline void read_fields(uint32_t bits, const uint8_t *restrict stream, uint32_t shift,
                               size_t count, uint8_t *restrict codes) {
    for (size_t i = 0; i < count / 8; i++)
        pm_store_or(codes + 8 * i, 8,
                    pm_spread(load_fields(stream + i * bits, bits), bits) << shift);
}

static inline void write_fields(uint32_t bits, const uint8_t *restrict codes, uint32_t shift,
                                size_t count, uint8_t *restrict stream) {
    for (size_t i = 0; i < count / 8; i++)
        pm_store(stream + i * bits, bits,
                 pm_gather_fields(pm_load(codes + 8 * i, 8) >> shift, bits));
}

void pm_read_stream(const uint8_t *stream, uint32_t bits, uint32_t shift, uint32_t count,
                    uint8_t *codes) {
    WITH_CONSTANT_BITS(read_fields, bits, stream, shift, count, codes)
}

void pm_write_stream(const uint8_t *codes, uint32_t bits, uint32_t shift, uint32_t count,
                     uint8_t *stream) {
    WITH_CONSTANT_BITS(write_fields, bits, codes, shift, count, stream)
}

void pm_flip_signs(const uint8_t *from, uint32_t count, uint8_t *to) {
    for (uint32_t i = 0; i < count; i++) to[i] = from[i] ^ 0x80;
}
