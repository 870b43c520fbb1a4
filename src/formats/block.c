#include "formats/block.h"

/* The blocks of one strip. */
typedef struct span {
    size_t offset; /* of the first, in the array */
    size_t count, bytes, weights;
} span;

static pm_sizes measure(const pm_shape *shape, uint64_t rows) {
    const pm_format *format = &shape->format;
    return (pm_sizes){.data =
                          rows * (shape->k / format->k_multiple) * format->importer->block->bytes};
}

static inline span find_span(const pm_shape *shape, pm_place place) {
    /* A block's weights are a power of two, and a division would show in the time of a strip. */
    int shift = __builtin_ctz(shape->format.k_multiple);
    size_t bytes = shape->format.importer->block->bytes;
    return (span){.offset = ((place.row * shape->k + place.column) >> shift) * bytes,
                  .count = pm_strip_columns(shape, place) >> shift,
                  .bytes = bytes,
                  .weights = shape->format.k_multiple};
}

/* Up to two words at once, which compilers turn into one vector. */
static inline void read_words(uint32_t bits, size_t run, uint32_t shift,
                              const uint8_t *restrict bytes, uint8_t *restrict codes) {
    size_t size = run < 16 ? 8 : 16;
    uint8_t packed[16];
    memcpy(packed, bytes, size);
    for (uint32_t f = 0; f < 8 / bits; f++, codes += run) {
        for (size_t i = 0; i < size; i += 8) {
            uint64_t fields = pm_load(packed + i, 8) >> f * bits & PM_EACH_BYTE((1u << bits) - 1);
            pm_store(codes + i, 8, shift ? pm_load(codes + i, 8) | fields << shift : fields);
        }
    }
}

static inline void read_runs(pm_plane plane, span blocks, const uint8_t *restrict bytes,
                             uint8_t *restrict codes) {
    size_t fields = 8 / plane.bits;
    for (size_t b = 0; b < blocks.count; b++, bytes += blocks.bytes) {
        for (size_t at = 0; at < blocks.weights / fields; at += plane.run) {
            for (size_t i = 0; i < plane.run; i += 16)
                read_words(plane.bits, plane.run, plane.shift, bytes + at + i, codes + i);
            codes += plane.run * fields;
        }
    }
}

static inline void read_streams(pm_plane plane, span blocks, const uint8_t *restrict bytes,
                                uint8_t *restrict codes) {
    for (size_t b = 0; b < blocks.count; b++, bytes += blocks.bytes, codes += blocks.weights) {
        if (plane.shift == 0) {
            pm_read_stream(bytes, plane.bits, (uint32_t)blocks.weights, codes);
            continue;
        }
        for (size_t i = 0; i < blocks.weights / 8; i++)
            pm_store_or(codes + 8 * i, 8, pm_spread_bits[bytes[i]] << plane.shift);
    }
}

#define PLANE_KEY(bits, run, shift) ((bits) << 16 | (run) << 8 | (shift))
#define READ_WITH_CONSTANTS(bits, run, shift)                                                      \
    case PLANE_KEY(bits, run, shift):                                                              \
        read_runs((pm_plane){0, bits, run, shift}, blocks, bytes, codes);                          \
        break

static void read_plane(pm_plane plane, span blocks, const uint8_t *first, uint8_t *codes) {
    const uint8_t *bytes = first + plane.at;
    if (plane.run == 1) {
        read_streams(plane, blocks, bytes, codes);
        return;
    }
    /* The cases are only for speed. */
    switch (PLANE_KEY(plane.bits, plane.run, plane.shift)) {
        READ_WITH_CONSTANTS(4, 8, 0);
        READ_WITH_CONSTANTS(4, 16, 0);
        READ_WITH_CONSTANTS(4, 32, 0);
        READ_WITH_CONSTANTS(4, 64, 0);
        READ_WITH_CONSTANTS(2, 32, 0);
        READ_WITH_CONSTANTS(2, 32, 4);
        READ_WITH_CONSTANTS(1, 32, 2);
        READ_WITH_CONSTANTS(1, 32, 4);
    default: read_runs(plane, blocks, bytes, codes);
    }
}

static void write_plane(pm_plane plane, size_t weights, const uint8_t *codes, uint8_t *block) {
    if (!plane.bits) return;
    uint8_t *bytes = block + plane.at;
    if (plane.run == 1) {
        pm_write_stream(codes, plane.bits, plane.shift, (uint32_t)weights, bytes);
        return;
    }
    uint64_t mask = PM_EACH_BYTE((1u << plane.bits) - 1);
    for (const uint8_t *end = codes + weights; codes < end; bytes += plane.run) {
        for (uint32_t up = 0; up < 8; up += plane.bits, codes += plane.run) {
            for (size_t i = 0; i < plane.run; i += 8)
                pm_store_or(bytes + i, 8, (pm_load(codes + i, 8) >> plane.shift & mask) << up);
        }
    }
}

static void read_halves(span blocks, const uint8_t *restrict bytes, uint32_t *restrict halves) {
    for (size_t b = 0; b < blocks.count; b++)
        halves[b] = (uint32_t)pm_load(bytes + b * blocks.bytes, 2);
}

static void read_scales(const pm_scheme *scheme, const pm_block *form, span blocks,
                        const uint8_t *first, pm_strip *strip) {
    if (form->scale_at == PM_SCATTERED) return;
    if (scheme->scale == PM_SCALE_F16) {
        read_halves(blocks, first + form->scale_at, strip->scales);
        if (scheme->has_offset) read_halves(blocks, first + form->offset_at, strip->offsets);
    } else if (pm_scheme_has_two_levels(scheme)) {
        strip->outer_scale = (uint16_t)pm_load(first + form->scale_at, 2);
        if (scheme->has_offset) strip->outer_offset = (uint16_t)pm_load(first + form->offset_at, 2);
    }
}

static void write_scales(const pm_scheme *scheme, const pm_block *form, const pm_strip *strip,
                         size_t index, uint8_t *block) {
    bool outer = pm_scheme_has_two_levels(scheme);
    if (form->scale_at == PM_SCATTERED || (!outer && scheme->scale != PM_SCALE_F16)) return;
    pm_store(block + form->scale_at, 2, outer ? strip->outer_scale : strip->scales[index]);
    if (scheme->has_offset)
        pm_store(block + form->offset_at, 2, outer ? strip->outer_offset : strip->offsets[index]);
}

/* Packing reads a band's rows side by side, which the processor does not foresee, and would wait
 * for memory half of its time. */
static inline void fetch_next_band(const pm_shape *shape, const pm_source *source, pm_place place) {
    enum { LINE_BYTES = 64, INTO_LEVEL_2 = 2 };
    place.row += PM_TILE_ROWS;
    if (place.row >= place.rows) return;
    span blocks = find_span(shape, place);
    for (size_t at = 0; at < blocks.count * blocks.bytes; at += LINE_BYTES)
        __builtin_prefetch((const char *)source->data + blocks.offset + at, 0, INTO_LEVEL_2);
}

static void read_blocks(const pm_shape *shape, const pm_source *source, pm_place place,
                        pm_strip *strip) {
    const pm_block *form = shape->format.importer->block;
    span blocks = find_span(shape, place);
    const uint8_t *block = (const uint8_t *)source->data + blocks.offset;
    fetch_next_band(shape, source, place);
    for (size_t p = 0; p < 2 && form->planes[p].bits; p++)
        read_plane(form->planes[p], blocks, block, strip->codes);
    read_scales(&shape->format.scheme, form, blocks, block, strip);
    if (!form->read) return;
    for (size_t b = 0; b < blocks.count; b++) form->read(block + b * blocks.bytes, b, strip);
}

static void write_blocks(const pm_shape *shape, const pm_strip *strip, pm_place place,
                         const pm_target *target) {
    const pm_block *form = shape->format.importer->block;
    span blocks = find_span(shape, place);
    uint8_t *block = (uint8_t *)target->data + blocks.offset;
    memset(block, 0, blocks.count * blocks.bytes);
    for (size_t b = 0; b < blocks.count; b++, block += blocks.bytes) {
        for (size_t p = 0; p < 2; p++)
            write_plane(form->planes[p], blocks.weights, strip->codes + b * blocks.weights, block);
        write_scales(&shape->format.scheme, form, strip, b, block);
        if (form->write) form->write(strip, b, block);
    }
}

const pm_source_layout pm_block_layout = {
    .measure = measure, .read = read_blocks, .write = write_blocks};
