/* Outliers: the few activations that are so much larger than their neighbours that they would take
 * the whole range of a block's codes. They are set aside before rounding, and multiplied in floats.
 * That depends on one token alone, so its bits do not depend on the others. */
#ifndef PM_BACKENDS_CPU_KERNELS_OUTLIERS_H
#define PM_BACKENDS_CPU_KERNELS_OUTLIERS_H

#include "backends/cpu/kernels/decode.h"

/* An outlier is more than this many times the mean magnitude of the rest of its tile. Rounding then
 * moves the others by at most limit / 440 of that mean, as a root mean square. Small blocks bear a
 * higher limit, because a large element spoils only its own block. Gaussian data passes the lower
 * one in about one tile of 2000. */
enum { OUTLIER_LIMIT = 6, OUTLIER_LIMIT_IN_SMALL_BLOCKS = 12 };

typedef struct magnitudes {
    float largest, sum;
} magnitudes;

INLINE float reduce_add(v_f32 values) {
    f32x4 parts[LANES / 4];
    memcpy(parts, &values, sizeof parts);
    for (size_t i = 1; i < PM_COUNT(parts); i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

/* Magnitudes are compared as integers, so that a NaN wins. */
INLINE magnitudes measure_tile(const char *x) {
    enum { ACCUMULATORS = 4 };
    v_i32 amax = {0};
    v_f32 sums[ACCUMULATORS] = {0};
    for (size_t first = 0; first < PM_TILE_COLUMNS; first += ACCUMULATORS * LANES) {
        EACH (i, ACCUMULATORS) {
            v_i32 size = abs_bits(load_as_f32(PM_F32, x, first + i * LANES));
            amax = max_i32(amax, size);
            sums[i] += (v_f32)size;
        }
    }
    return (magnitudes){pm_f32_from_bits((uint32_t)reduce_max(amax)),
                        reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]))};
}

/* The mean leaves the largest element out, which could otherwise hide itself among few others. The
 * second term covers the case that the others vanished in the sum's rounding. An infinity or a NaN
 * makes the result a NaN, which nothing exceeds. */
INLINE float outlier_threshold(magnitudes tile, float limit, size_t count) {
    return (tile.sum - tile.largest) * (limit / (float)(count - 1)) + tile.largest * 0x1p-16f;
}

/* Zeros round without loss, so they do not count towards the mean. */
INLINE size_t count_nonzero(const char *x) {
    v_f32 counts = {0};
    for (size_t i = 0; i < PM_TILE_COLUMNS; i += LANES)
        counts += (v_f32)((abs_bits(load_as_f32(PM_F32, x, i)) > 0) & (v_i32)splat_f32(1));
    return (size_t)reduce_add(counts);
}

/* Copies the tile to `rest`, with zeros in place of the elements above the threshold, and lists
 * those. It takes no more than `room`, and returns their number. */
INLINE size_t move_to_list(const char *x, float threshold, size_t room, float *rest,
                           pm_outliers *list) {
    enum { MASK_BITS = 64 };
    uint64_t masks[PM_TILE_COLUMNS / MASK_BITS] = {0};
    EACH (word, PM_COUNT(masks)) {
        EACH (i, MASK_BITS / LANES) {
            v_f32 value = load_as_f32(PM_F32, x, word * MASK_BITS + i * LANES);
            store_f32(rest + word * MASK_BITS + i * LANES, value);
            masks[word] |= (uint64_t)mask_above(abs_bits(value), (int32_t)pm_f32_bits(threshold))
                           << i * LANES;
        }
    }
    pm_outlier *first = list->entries + list->count, *next = first;
    EACH (word, PM_COUNT(masks)) {
        for (uint64_t left = masks[word]; left && next < first + room; left &= left - 1) {
            size_t column = word * MASK_BITS + (size_t)__builtin_ctzll(left);
            *next++ = (pm_outlier){rest[column], (uint16_t)list->tokens, (uint16_t)column};
            rest[column] = 0;
        }
    }
    list->count += (uint32_t)(next - first);
    return (size_t)(next - first);
}

/* Large outliers raise the mean and hide smaller ones, so it searches again without them. */
NOINLINE const char *take_outliers(const char *x, float limit, magnitudes *tile, float *rest,
                                   pm_outliers *list) {
    size_t count = count_nonzero(x), room = PM_MOST_OUTLIERS;
    while (count > 1 && room) {
        float threshold = outlier_threshold(*tile, limit, count);
        if (!(tile->largest > threshold)) break;
        size_t taken = move_to_list(x, threshold, room, rest, list);
        count -= taken, room -= taken;
        x = (const char *)rest;
        *tile = measure_tile(x);
    }
    return x;
}

/* A token's tile as 256 values of f32, with zeros for its outliers and after its last column. */
typedef struct inlier_tile {
    const char *x; /* the caller's own, or `copy` */
    float largest;
    _Alignas(VECTOR_BYTES) float copy[PM_TILE_COLUMNS];
} inlier_tile;

INLINE void extract_outliers(pm_x_tile from, float limit, inlier_tile *out, pm_outliers *list) {
    out->x = from.x;
    if (from.type != PM_F32 || from.columns < PM_TILE_COLUMNS) {
        row_to_f32(from.type, from.x, from.columns, out->copy);
        memset(out->copy + from.columns, 0, (PM_TILE_COLUMNS - from.columns) * sizeof(float));
        out->x = (const char *)out->copy;
    }
    magnitudes tile = measure_tile(out->x);
    /* Counting zeros too can only lower the threshold, so most tiles are spared their count. */
    if (from.columns > 1 && tile.largest > outlier_threshold(tile, limit, from.columns))
        out->x = take_outliers(out->x, limit, &tile, out->copy, list);
    out->largest = tile.largest;
    list->tokens++;
}

/* One column's T(code), from packed codes. */
INLINE v_u32 load_column(const pm_cpu_form *form, uint32_t bits, bool table, const uint8_t *codes,
                         size_t column, size_t vector) {
    const uint8_t *plane =
        codes + column / PM_CHUNK_COLUMNS * bits * PM_LINE_BYTES + vector * VECTOR_BYTES;
    uint32_t step = column % PM_CHUNK_COLUMNS / PM_STEP_COLUMNS;
    uint32_t byte = 8 * (column % PM_STEP_COLUMNS), shift = 0;
    v_u32 code = {0};
    EACH (i, 4) {
        uint32_t width = 8u >> i;
        if (!(bits & width)) continue;
        v_u32 line = load_u32(plane + (shift + step * width / 8) * PM_LINE_BYTES);
        code |= (line >> (byte + step * width % 8) & ((1u << width) - 1)) << shift;
        shift += width;
    }
    if (!table) return code - form->scheme.zero;
    v_u32 operand = shuffle_table(form->operands, code);
    return SIGNED_OPERANDS ? (v_u32)((v_i32)(operand << 24) >> 24)
                           : (operand & 0xff) - (uint32_t)form->bias;
}

/* The same from a panel, where a product with a single 1 picks the column. */
INLINE v_u32 pick_column(v_u32 minus_bias, const uint8_t *panel, size_t column, size_t vector) {
    static const uint8_t ones[][PM_STEP_COLUMNS] = {{1}, {0, 1}, {0, 0, 1}, {0, 0, 0, 1}};
    v_u32 step = load_u32(panel + column / PM_STEP_COLUMNS * PM_LINE_BYTES + vector * VECTOR_BYTES);
    v_u32 one = load_splat(ones[column % PM_STEP_COLUMNS]);
#ifdef MADD_I16
    return MADD_I16(dot_i8((v_u32){0}, step, one), splat(0x00010001)) + minus_bias;
#else
    return dot_i8(minus_bias, step, one);
#endif
}

/* A paired form holds a small scale in both halves. */
INLINE v_f32 flatten_scale(v_u32 level, v_f32 outer) {
    return to_f32(HAS_I16_SUMS ? (v_u32)((v_i32)level >> 16) : level) * outer;
}

INLINE void add_outlier(const pm_outlier *outlier, v_u32 code, v_f32 scale, const v_f32 *offset,
                        float *sums) {
    v_f32 w = offset ? fmadd(to_f32(code), scale, *offset) : to_f32(code) * scale;
    store_f32(sums, fmadd(w, (v_f32)load_splat(&outlier->value), load_f32(sums)));
}

INLINE size_t group_shift_of(const pm_cpu_form *form) {
    return (size_t)__builtin_ctz(form->segment) + form->group_shift;
}

/* One group's scale and offset, as decode_scales() gives them with two levels multiplied out. */
INLINE v_f32 load_group(const pm_scheme *scheme, const pm_tile_plan *plan, const uint8_t *tile,
                        size_t group, size_t vector, v_f32 *offset) {
    size_t index = group * BAND_VECTORS + vector;
    v_u32 scale = load_scales(scheme->scale, tile + plan->scales, index), small = scale >> 4;
    if (scheme->scale == PM_SCALE_UINT4)
        scale &= 0xf;
    else if (scheme->zero_bits)
        small = (v_u32)load_zero_points(scheme->zero_bits, tile + plan->offsets, group, vector,
                                        (v_f32)scale);
    else if (scheme->has_offset)
        small = load_scales(scheme->scale, tile + plan->offsets, index);
    *offset = (v_f32)small;
    if (!pm_scheme_has_two_levels(scheme)) return (v_f32)scale;
    if (scheme->has_offset)
        *offset = to_f32(small) * -load_as_f32(PM_F16, tile + PM_OUTER_BYTES, vector * LANES);
    return to_f32(scale) * load_as_f32(PM_F16, tile, vector * LANES);
}

INLINE void add_from_codes(uint32_t bits, bool table, const pm_tile_product *product) {
    /* The compiler can tell that the stores to the sums leave these copies alone. */
    const pm_tile_product own = *product;
    const pm_cpu_form form = *own.form;
    const pm_tile_plan plan = *own.plan;
    const pm_outlier *next = own.outliers->entries, *end = next + own.outliers->count;
    for (; next < end; next++) {
        const pm_outlier outlier = *next;
        size_t group = outlier.column >> group_shift_of(&form);
        const uint8_t *tile = own.w;
        pm_band_sums *sums = own.sums + outlier.token;
        ROLLED for (size_t row = 0; row < own.rows; row += PM_TILE_ROWS) {
            EACH (v, BAND_VECTORS) {
                v_f32 offset, scale = load_group(&form.scheme, &plan, tile, group, v, &offset);
                v_u32 code = load_column(&form, bits, table, tile + plan.codes, outlier.column, v);
                add_outlier(&outlier, code, scale, form.scheme.has_offset ? &offset : NULL,
                            *sums + v * LANES);
            }
            tile += own.band_bytes, sums += own.tokens;
        }
    }
}

/* Adds a tile's outliers times their columns of weights, which it reads where they are packed. */
NOINLINE void add_packed_outliers(const pm_tile_product *product) {
#define ADD(bits, table) add_from_codes(bits, table, product)
    FOR_CODES(product->form, ADD);
#undef ADD
}

INLINE void add_from_panel(bool wide, bool has_offset, const pm_tile_product *product,
                           const tile_scales *scales, const uint8_t *panel) {
    const pm_tile_product own = *product; /* which the stores to the sums cannot change */
    size_t shift = group_shift_of(own.form);
    v_u32 minus_bias = splat((uint32_t)-own.form->bias);
    const pm_outlier *next = own.outliers->entries, *end = next + own.outliers->count;
    for (; next < end; next++) {
        const pm_outlier outlier = *next;
        size_t group = outlier.column >> shift;
        EACH (v, vectors_of(wide)) {
            size_t band = v / BAND_VECTORS, vector = v % BAND_VECTORS;
            add_outlier(&outlier,
                        pick_column(minus_bias, panel + band * PANEL_VECTORS * VECTOR_BYTES,
                                    outlier.column, vector),
                        (v_f32)scale_at(scales, group, v),
                        has_offset ? &scales[band].offsets[group * BAND_VECTORS + vector] : NULL,
                        sums_at(&own, own.sums + outlier.token, v));
        }
    }
}

/* It adds the same floats as add_packed_outliers(), and leaves two levels of scales multiplied out.
 */
INLINE void add_panel_outliers(bool wide, const pm_tile_product *product, tile_scales *scales,
                               const void *panel) {
    if (!product->outliers->count) return;
    size_t count = product->form->two_levels ? product->plan->groups * BAND_VECTORS : 0;
    EACH (band, bands_of(wide)) {
        v_u32 *inner = scales[band].scales;
        for (size_t i = 0; i < count; i++)
            inner[i] = (v_u32)flatten_scale(inner[i], scales[band].outer[i % BAND_VECTORS]);
    }
    if (product->form->scheme.has_offset)
        add_from_panel(wide, true, product, scales, panel);
    else
        add_from_panel(wide, false, product, scales, panel);
}

#endif
