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

static span find_span(const pm_shape *shape, pm_place place) {
    /* A block's weights are a power of two, and a division would show in the time of a strip. */
    int shift = __builtin_ctz(shape->format.k_multiple);
    size_t bytes = shape->format.importer->block->bytes;
    return (span){.offset = ((place.row * shape->k + place.column) >> shift) * bytes,
                  .count = pm_strip_columns(shape, place) >> shift,
                  .bytes = bytes,
                  .weights = shape->format.k_multiple};
}

static inline void read_runs(uint32_t bits, pm_plane plane, span blocks,
                             const uint8_t *restrict bytes, uint8_t *restrict codes) {
    uint64_t mask = PM_EACH_BYTE((1u << bits) - 1);
    size_t run = plane.run, fields = 8 / bits;
    for (size_t b = 0; b < blocks.count; b++, bytes += blocks.bytes) {
        for (size_t at = 0; at < blocks.weights / fields; at += run, codes += run * fields) {
            for (size_t i = 0; i < run; i += 8) {
                uint64_t word = pm_load(bytes + at + i, 8);
                for (size_t f = 0; f < fields; f++)
                    pm_store_or(codes + f * run + i, 8, (word >> f * bits & mask) << plane.shift);
            }
        }
    }
}

static void read_plane(pm_plane plane, span blocks, const uint8_t *first, uint8_t *codes) {
    const uint8_t *bytes = first + plane.at;
    if (plane.run == 1) {
        for (size_t b = 0; b < blocks.count; b++)
            pm_read_stream(bytes + b * blocks.bytes, plane.bits, plane.shift,
                           (uint32_t)blocks.weights, codes + b * blocks.weights);
    } else if (plane.bits == 4) {
        read_runs(4, plane, blocks, bytes, codes);
    } else if (plane.bits == 2) {
        read_runs(2, plane, blocks, bytes, codes);
    } else if (plane.bits == 1) {
        read_runs(1, plane, blocks, bytes, codes);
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

static void read_scales(const pm_scheme *scheme, const pm_block *form, const uint8_t *block,
                        size_t index, pm_strip *strip) {
    if (form->scale_at == PM_SCATTERED) return;
    if (scheme->scale == PM_SCALE_F16) {
        strip->scales[index] = (uint32_t)pm_load(block + form->scale_at, 2);
        if (scheme->has_offset)
            strip->offsets[index] = (uint32_t)pm_load(block + form->offset_at, 2);
    } else if (pm_scheme_has_two_levels(scheme)) {
        strip->outer_scale = (uint16_t)pm_load(block + form->scale_at, 2);
        if (scheme->has_offset) strip->outer_offset = (uint16_t)pm_load(block + form->offset_at, 2);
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

static void read_blocks(const pm_shape *shape, const pm_source *source, pm_place place,
                        pm_strip *strip) {
    const pm_block *form = shape->format.importer->block;
    span blocks = find_span(shape, place);
    const uint8_t *block = (const uint8_t *)source->data + blocks.offset;
    for (size_t p = 0; p < 2; p++) read_plane(form->planes[p], blocks, block, strip->codes);
    for (size_t b = 0; b < blocks.count; b++, block += blocks.bytes) {
        read_scales(&shape->format.scheme, form, block, b, strip);
        if (form->read) form->read(block, b, strip);
    }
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

const pm_layout pm_block_layout = {.measure = measure, .read = read_blocks, .write = write_blocks};
