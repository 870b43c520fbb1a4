/* Decodes a packed tile's codes into the bytes that dot_i8() multiplies, and its scales and offsets
 * into vectors. The int8 and the f32 kernels share it. */
#ifndef PM_BACKENDS_CPU_KERNELS_DECODE_H
#define PM_BACKENDS_CPU_KERNELS_DECODE_H

#include "backends/cpu/kernels/vectors.h"

/* The operands of one step of a chunk, for the rows of one vector. */
INLINE v_u32 load_operands(const pm_cpu_form *form, uint32_t bits, bool table, uint8_t flip,
                           const uint8_t *chunk, size_t step, size_t vector) {
    const uint8_t *plane = chunk + vector * VECTOR_BYTES;
    if (bits == 8) return load_u32(plane + step * PM_LINE_BYTES) ^ flip * 0x01010101u;
    v_u32 codes = {0};
    uint32_t shift = 0;
    EACH (i, 3) {
        uint32_t width = 4u >> i, place = step * width % 8;
        if (!(bits & width)) continue;
        v_u32 line = load_u32(plane + (shift + step * width / 8) * PM_LINE_BYTES);
        line = place >= shift ? line >> (place - shift) : line << (shift - place);
        codes |= line & (((1u << width) - 1) << shift) * 0x01010101u;
        shift += width;
    }
    return table ? shuffle_table(form->operands, codes) : codes;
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

INLINE v_f32 decode_e4m3(v_u32 bytes) {
    v_u32 size = bytes & 0x7f, normal = (size << 20) + ((127 - 7) << 23);
    v_u32 subnormal = (v_u32)(to_f32(size) * 0x1p-9f);
    return (v_f32)(blend((v_i32)size < 8, subnormal, normal) | (bytes & 0x80) << 24);
}

INLINE v_f32 decode_e8m0(v_u32 bytes) {
    return (v_f32)blend((v_i32)bytes < 2, (bytes + 1) << 21, (bytes - 1) << 23);
}

/* By group. With two levels a scale is an integer, which a paired form holds in both halves. */
typedef struct tile_scales {
    v_u32 scales[PM_STRIP_GROUPS * BAND_VECTORS];
    v_f32 offsets[PM_STRIP_GROUPS * BAND_VECTORS];
    v_f32 outer[BAND_VECTORS];
} tile_scales;

/* `scales` has an element for each band that the vectors are counted through. */
INLINE v_u32 scale_at(const tile_scales *scales, size_t group, size_t vector) {
    return scales[vector / BAND_VECTORS].scales[group * BAND_VECTORS + vector % BAND_VECTORS];
}

INLINE v_f32 offset_at(const tile_scales *scales, size_t group, size_t vector) {
    return scales[vector / BAND_VECTORS].offsets[group * BAND_VECTORS + vector % BAND_VECTORS];
}

/* Vector `index` of an array of scales or offsets. */
INLINE v_u32 load_scales(pm_scale_kind kind, const uint8_t *array, size_t index) {
    size_t first = index * LANES;
    switch (kind) {
    case PM_SCALE_F16: return (v_u32)load_as_f32(PM_F16, array, first);
    case PM_SCALE_BF16: return (v_u32)load_as_f32(PM_BF16, array, first);
    case PM_SCALE_F32: return (v_u32)load_as_f32(PM_F32, array, first);
    case PM_SCALE_E8M0: return (v_u32)decode_e8m0(load_u8(array + first));
    case PM_SCALE_E4M3: return (v_u32)decode_e4m3(load_u8(array + first));
    case PM_SCALE_INT8: return (v_u32)((v_i32)(load_u8(array + first) << 24) >> 24);
    default: return load_u8(array + first);
    }
}

INLINE void decode_scales_of(pm_scale_kind kind, bool has_offset, const pm_tile_product *product,
                             tile_scales *restrict out) {
    const pm_tile_plan plan = *product->plan;
    const uint8_t *tile = product->w;
    bool two_levels = kind >= PM_SCALE_INT8;
    bool flattened = two_levels && !product->form->two_levels;
    bool paired = HAS_I16_SUMS && two_levels && product->form->paired;
    v_f32 outer_offsets[BAND_VECTORS] = {0};
    EACH (v, BAND_VECTORS) {
        if (two_levels) out->outer[v] = load_as_f32(PM_F16, tile, v * LANES);
        if (two_levels && has_offset)
            outer_offsets[v] = -load_as_f32(PM_F16, tile + PM_OUTER_BYTES, v * LANES);
    }
    for (size_t first = 0; first < plan.groups * BAND_VECTORS; first += BAND_VECTORS) {
        EACH (v, BAND_VECTORS) {
            v_u32 scale = load_scales(kind, tile + plan.scales, first + v), offset = scale >> 4;
            if (kind == PM_SCALE_UINT4)
                scale &= 0xf;
            else if (has_offset)
                offset = load_scales(kind, tile + plan.offsets, first + v);
            if (flattened)
                scale = (v_u32)(to_f32(scale) * out->outer[v]);
            else if (paired)
                scale = (kind == PM_SCALE_INT8 ? scale & 0xffff : scale) | scale << 16;
            out->scales[first + v] = scale;
            if (has_offset)
                out->offsets[first + v] =
                    two_levels ? to_f32(offset) * outer_offsets[v] : (v_f32)offset;
        }
    }
}

/* The offsets that a group's zero points stand for. */
INLINE v_f32 load_zero_points(uint32_t bits, const uint8_t *array, size_t group, size_t vector,
                              v_f32 scale) {
    v_u32 bytes = load_u8(array + group * bits / 8 * PM_TILE_ROWS + vector * LANES);
    return to_f32(bytes >> (uint32_t)(group * bits % 8) & ((1u << bits) - 1)) * -scale;
}

INLINE void decode_with_zero_points(pm_scale_kind kind, const pm_tile_product *product,
                                    tile_scales *restrict out) {
    const pm_tile_plan plan = *product->plan;
    uint32_t bits = product->form->scheme.zero_bits;
    for (size_t group = 0; group < plan.groups; group++) {
        EACH (v, BAND_VECTORS) {
            size_t index = group * BAND_VECTORS + v;
            v_u32 scale = out->scales[index] = load_scales(kind, product->w + plan.scales, index);
            out->offsets[index] =
                load_zero_points(bits, product->w + plan.offsets, group, v, (v_f32)scale);
        }
    }
}

INLINE void decode_halves(pm_scale_kind kind, const pm_tile_product *product, tile_scales *out) {
    if (product->form->scheme.zero_bits)
        decode_with_zero_points(kind, product, out);
    else
        decode_scales_of(kind, product->form->scheme.has_offset, product, out);
}

NOINLINE void decode_scales(const pm_tile_product *product, tile_scales *out) {
    bool has_offset = product->form->scheme.has_offset;
    switch (product->form->scheme.scale) {
    case PM_SCALE_NONE: break;
    case PM_SCALE_F16: decode_halves(PM_SCALE_F16, product, out); break;
    case PM_SCALE_BF16: decode_halves(PM_SCALE_BF16, product, out); break;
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

INLINE void unpack_codes_of(uint32_t bits, bool table, const pm_tile_product *product,
                            prefetcher *fetch, v_u32 *restrict panel) {
    const pm_cpu_form *form = product->form;
    const uint8_t *codes = product->w + product->plan->codes;
    for (size_t chunk = 0; chunk < product->plan->chunks; chunk++, codes += bits * PM_LINE_BYTES) {
        prefetch_next(fetch, 1);
        EACH (step, PM_CHUNK_STEPS)
            EACH (v, BAND_VECTORS)
                *panel++ = load_operands(form, bits, table, form->flip, codes, step, v);
    }
}

/* It traverses the tile once. The prefetcher goes by value, so that the caller's can stay in
 * registers. */
NOINLINE prefetcher unpack_codes(const pm_tile_product *product, prefetcher fetch,
                                 v_u32 *restrict panel) {
#define EXPAND(bits, table) unpack_codes_of(bits, table, product, &fetch, panel)
    FOR_CODES(product->form, EXPAND);
#undef EXPAND
    return fetch;
}

#endif
