/* Reading a packed tile's codes and scales into vectors. */
#ifndef PM_BACKENDS_CPU_KERNELS_DECODE_H
#define PM_BACKENDS_CPU_KERNELS_DECODE_H

#include "backends/cpu/kernels/vectors.h"

/* The operands of one step of a chunk, for the rows of one vector. */
INLINE words load_operands(const pm_cpu_form *form, uint32_t bits, bool table, uint8_t flip,
                           const uint8_t *chunk, size_t step, size_t vector) {
    const uint8_t *plane = chunk + vector * VECTOR_BYTES;
    if (bits == 8) return load_words(plane + step * PM_LINE_BYTES) ^ flip * 0x01010101u;
    words codes = {0};
    uint32_t shift = 0;
    EACH (i, 3) {
        uint32_t width = 4u >> i, place = step * width % 8;
        if (!(bits & width)) continue;
        words line = load_words(plane + (shift + step * width / 8) * PM_LINE_BYTES);
        line = place >= shift ? line >> (place - shift) : line << (shift - place);
        codes |= line & (((1u << width) - 1) << shift) * 0x01010101u;
        shift += width;
    }
    return table ? look_up(form->operands, codes) : codes;
}

/* Runs call(bits, table) with the form's values as constants. */
#define FOR_CODES(form, call)                                                                      \
    do {                                                                                           \
        bool is_table = (form)->scheme.code == PM_CODE_TABLE;                                      \
        switch ((form)->scheme.bits) {                                                             \
        case 1: is_table ? call(1, true) : call(1, false); break;                                  \
        case 2: is_table ? call(2, true) : call(2, false); break;                                  \
        case 3: is_table ? call(3, true) : call(3, false); break;                                  \
        case 4: is_table ? call(4, true) : call(4, false); break;                                  \
        case 5: call(5, false); break;                                                             \
        case 6: call(6, false); break;                                                             \
        default: call(8, false); break;                                                            \
        }                                                                                          \
    } while (0)

INLINE floats decode_e4m3(words bytes) {
    words size = bytes & 0x7f, normal = (size << 20) + ((127 - 7) << 23);
    words subnormal = (words)(to_floats(size) * 0x1p-9f);
    return (floats)(choose((ints)size < 8, subnormal, normal) | (bytes & 0x80) << 24);
}

INLINE floats decode_e8m0(words bytes) {
    return (floats)choose((ints)bytes < 2, (bytes + 1) << 21, (bytes - 1) << 23);
}

/* By group. With two levels a scale is an integer, which a paired form holds in both halves. */
typedef struct tile_scales {
    words scales[PM_STRIP_GROUPS * BAND_VECTORS];
    floats offsets[PM_STRIP_GROUPS * BAND_VECTORS];
    floats outer[BAND_VECTORS];
} tile_scales;

/* `levels` has an element for each band that the vectors are counted through. */
INLINE words scale_at(const tile_scales *levels, size_t group, size_t vector) {
    return levels[vector / BAND_VECTORS].scales[group * BAND_VECTORS + vector % BAND_VECTORS];
}

INLINE floats offset_at(const tile_scales *levels, size_t group, size_t vector) {
    return levels[vector / BAND_VECTORS].offsets[group * BAND_VECTORS + vector % BAND_VECTORS];
}

/* Vector `index` of an array of scales or offsets. */
INLINE words load_scales(pm_scale_kind kind, const uint8_t *array, size_t index) {
    size_t first = index * LANES;
    switch (kind) {
    case PM_SCALE_F16: return (words)load_typed(PM_F16, array, first);
    case PM_SCALE_BF16: return (words)load_typed(PM_BF16, array, first);
    case PM_SCALE_F32: return (words)load_typed(PM_F32, array, first);
    case PM_SCALE_E8M0: return (words)decode_e8m0(load_bytes(array + first));
    case PM_SCALE_E4M3: return (words)decode_e4m3(load_bytes(array + first));
    case PM_SCALE_INT8: return (words)((ints)(load_bytes(array + first) << 24) >> 24);
    default: return load_bytes(array + first);
    }
}

INLINE void decode_scales_of(pm_scale_kind kind, bool has_offset, const pm_tile_product *product,
                             tile_scales *restrict out) {
    const pm_tile_plan plan = *product->plan;
    const uint8_t *tile = product->w;
    bool two_levels = kind >= PM_SCALE_INT8;
    bool flattened = two_levels && !product->form->two_levels;
    bool paired = IN_PAIRS && two_levels && product->form->paired;
    floats outer_offsets[BAND_VECTORS] = {0};
    EACH (v, BAND_VECTORS) {
        if (two_levels) out->outer[v] = load_typed(PM_F16, tile, v * LANES);
        if (two_levels && has_offset)
            outer_offsets[v] = -load_typed(PM_F16, tile + PM_OUTER_BYTES, v * LANES);
    }
    for (size_t first = 0; first < plan.groups * BAND_VECTORS; first += BAND_VECTORS) {
        EACH (v, BAND_VECTORS) {
            words scale = load_scales(kind, tile + plan.scales, first + v), offset = scale >> 4;
            if (kind == PM_SCALE_UINT4)
                scale &= 0xf;
            else if (has_offset)
                offset = load_scales(kind, tile + plan.offsets, first + v);
            if (flattened)
                scale = (words)(to_floats(scale) * out->outer[v]);
            else if (paired)
                scale = (kind == PM_SCALE_INT8 ? scale & 0xffff : scale) | scale << 16;
            out->scales[first + v] = scale;
            if (has_offset)
                out->offsets[first + v] =
                    two_levels ? to_floats(offset) * outer_offsets[v] : (floats)offset;
        }
    }
}

APART void decode_scales(const pm_tile_product *product, tile_scales *out) {
    bool has_offset = product->form->scheme.has_offset;
    switch (product->form->scheme.scale) {
    case PM_SCALE_NONE: break;
    case PM_SCALE_F16: decode_scales_of(PM_SCALE_F16, has_offset, product, out); break;
    case PM_SCALE_BF16: decode_scales_of(PM_SCALE_BF16, has_offset, product, out); break;
    case PM_SCALE_F32: decode_scales_of(PM_SCALE_F32, has_offset, product, out); break;
    case PM_SCALE_E8M0: decode_scales_of(PM_SCALE_E8M0, false, product, out); break;
    case PM_SCALE_E4M3: decode_scales_of(PM_SCALE_E4M3, false, product, out); break;
    case PM_SCALE_INT8: decode_scales_of(PM_SCALE_INT8, false, product, out); break;
    case PM_SCALE_UINT8: decode_scales_of(PM_SCALE_UINT8, true, product, out); break;
    case PM_SCALE_UINT4: decode_scales_of(PM_SCALE_UINT4, true, product, out); break;
    }
}

/* A panel is a tile's operands as [step][BAND_VECTORS], just as 8-bit codes are packed. */
enum { PANEL_VECTORS = PM_TILE_COLUMNS / PM_STEP_COLUMNS * BAND_VECTORS };

INLINE void expand_codes_of(uint32_t bits, bool table, const pm_tile_product *product,
                            fetcher *fetch, words *restrict panel) {
    const pm_cpu_form *form = product->form;
    const uint8_t *codes = product->w + product->plan->codes;
    for (size_t chunk = 0; chunk < product->plan->chunks; chunk++, codes += bits * PM_LINE_BYTES) {
        keep_fetching(fetch, 1);
        EACH (step, PM_CHUNK_STEPS)
            EACH (v, BAND_VECTORS)
                *panel++ = load_operands(form, bits, table, form->flip, codes, step, v);
    }
}

/* It is one sweep. The fetcher goes by value, so that the caller's can stay in registers. */
APART fetcher expand_codes(const pm_tile_product *product, fetcher fetch, words *restrict panel) {
#define EXPAND(bits, table) expand_codes_of(bits, table, product, &fetch, panel)
    FOR_CODES(product->form, EXPAND);
#undef EXPAND
    return fetch;
}

#endif
