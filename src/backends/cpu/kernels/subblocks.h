/* The int8 kernels for codes beyond 32 on AVX2, whose byte products go into 16-bit sums.
 *
 * Reads:  A packed tile, and a pm_rounded_subblocks for each token.
 * Writes: The products are added to product->sums.
 * Needs:  The form is in_subblocks, and the panel kernel gets two tokens or more.
 *
 * The sums are widened after each interval of two or three steps. A subblock is the four or six
 * columns of an interval that meet in one 16-bit sum. Each subblock of x has a scale of its own, as
 * fine as lets that sum fit whatever the weights are. That scale is an integer factor on the
 * tile's, and costs nothing, since widening takes a multiplication anyway. On average x is then as
 * precise as in blocks of 32. To be quantized, x is transposed so that a vector's lanes are the
 * tile's eight chunks. */
#ifndef PM_BACKENDS_CPU_KERNELS_SUBBLOCKS_H
#define PM_BACKENDS_CPU_KERNELS_SUBBLOCKS_H

#include "backends/cpu/kernels/avx.h"
#include "backends/cpu/kernels/int8.h"

/* ---- Quantizing x ---- */

enum {
    /* Rounding adds up to 3 to a subblock's sum of magnitudes, and 255 * 128 still fits in 16 bits.
     */
    SUBBLOCK_L1_LIMIT = 252,
    /* Six subblocks of 255 * 255 then fit in 32 bits. It has 3 as a divisor, so that equal
     * activations round without loss in intervals of both lengths. */
    MAX_FACTOR = 5460
};

/* A chunk's intervals have 3, 3 and 2 steps, or else 2 each, so that none crosses a short segment.
 */
INLINE size_t interval_count(bool short_segments) { return short_segments ? 4 : 3; }

INLINE size_t interval_start(bool short_segments, size_t interval) {
    return pm_min(interval * (short_segments ? 2 : 3), PM_CHUNK_STEPS);
}

/* The four columns of one step. */
INLINE void load_step(const char *x, size_t step, v_f32 *columns) {
    v_f32 in[4];
    EACH (i, 4) {
        const float *at = (const float *)x + i * PM_CHUNK_COLUMNS + step * PM_STEP_COLUMNS;
        in[i] = _mm256_loadu2_m128(at + 4 * PM_CHUNK_COLUMNS, at);
    }
    transpose_halves(in, columns);
}

/* The largest of what must round to at most half of SUBBLOCK_L1_LIMIT: each element, the sum of
 * each pair, and half the sum of all magnitudes. */
INLINE v_i32 subblock_bound(const v_f32 *pairs, size_t steps) {
    v_i32 amax = {0};
    v_f32 sizes = {0};
    EACH (i, steps) {
        v_f32 a = pairs[i * PM_STEP_COLUMNS], b = pairs[i * PM_STEP_COLUMNS + 1];
        amax = max_i32(max_i32(amax, abs_bits(a + b)), max_i32(abs_bits(a), abs_bits(b)));
        sizes += (v_f32)abs_bits(a) + (v_f32)abs_bits(b);
    }
    return max_i32(amax, (v_i32)(sizes * 0.5f));
}

/* One token's tile. `sums` are each subblock's codes times its factor. */
typedef struct subblock_tile {
    v_f32 columns[PM_CHUNK_COLUMNS];
    v_i32 bounds[PM_MOST_INTERVALS][2];
    float unit; /* the bound that a factor of 1 serves */
    v_i32 sums[PM_MOST_INTERVALS];
} subblock_tile;

/* Packing leaves each half of a vector as [column][chunk]. */
INLINE v_u32 by_chunk(v_u32 bytes) {
    __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return (v_u32)_mm256_shuffle_epi8((__m256i)bytes, _mm256_broadcastsi128_si256(order));
}

INLINE void quantize_interval(const pm_cpu_form *form, bool short_segments, size_t interval,
                              subblock_tile *tile, pm_rounded_subblocks *out) {
    v_f32 inverses[2];
    v_u32 factors[2], sum = {0};
    EACH (half, 2) {
        /* The margin keeps a whole ratio from being rounded up for an error in its last place. */
        v_f32 ratio = (v_f32)tile->bounds[interval][half] * ((1 - 0x1p-20f) / tile->unit);
        v_f32 factor = _mm256_max_ps(_mm256_ceil_ps(ratio), splat_f32(1));
        factors[half] = (v_u32)_mm256_cvttps_epi32(factor);
        inverses[half] = SUBBLOCK_L1_LIMIT * 0.5f / (factor * tile->unit);
    }
    size_t first = interval_start(short_segments, interval);
    EACH (i, interval_start(short_segments, interval + 1) - first) {
        const v_f32 *x = tile->columns + (first + i) * PM_STEP_COLUMNS;
        __m256i codes[PM_STEP_COLUMNS];
        EACH (column, PM_STEP_COLUMNS)
            codes[column] = _mm256_cvtps_epi32(x[column] * inverses[column / 2]);
        v_u32 bytes = by_chunk((v_u32)_mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                                         _mm256_packs_epi32(codes[2], codes[3])));
        sum = dot_i8(sum, splat(0x01010101), bytes);
        store_f32(out->head.codes + (first + i) * sizeof bytes, (v_f32)bytes);
    }
    v_u32 factor = pack_i16(factors[0], factors[1]);
    store_f32(out->starts[interval],
              (v_f32)((v_u16)sum * (uint16_t) - (form->bias + form->excess)));
    store_f32(out->factors[interval], (v_f32)factor);
    tile->sums[interval] = (v_i32)MADD_I16(sum, factor);
}

INLINE void quantize_subblocks(const pm_cpu_form *form, bool short_segments, const char *x,
                               pm_rounded_subblocks *out) {
    subblock_tile tile;
    v_i32 amax = {0};
    EACH (step, PM_CHUNK_STEPS) load_step(x, step, tile.columns + step * PM_STEP_COLUMNS);
    EACH (interval, interval_count(short_segments)) {
        size_t first = interval_start(short_segments, interval),
               end = interval_start(short_segments, interval + 1);
        EACH (half, 2) {
            const v_f32 *pairs = tile.columns + first * PM_STEP_COLUMNS + 2 * half;
            amax = max_i32(amax, tile.bounds[interval][half] = subblock_bound(pairs, end - first));
        }
    }
    const float min_unit = 0x1p-120f; /* keeps the reciprocals of scales finite */
    tile.unit = pm_f32_from_bits((uint32_t)reduce_max(amax)) * (1.0f / MAX_FACTOR);
    if (tile.unit < min_unit) tile.unit = min_unit;
    float scale = out->head.scales[0] = tile.unit * (MAX_FACTOR * 2.0f / SUBBLOCK_L1_LIMIT);
    EACH (interval, interval_count(short_segments))
        quantize_interval(form, short_segments, interval, &tile, out);
    if (!form->scheme.has_offset && !form->excess) return;
    size_t parts = short_segments ? 2 : 1, intervals = interval_count(short_segments) / parts;
    for (size_t s = 0; s < PM_TILE_CHUNKS * parts; s++) {
        int32_t sum = 0;
        EACH (i, intervals) sum += tile.sums[s % parts * intervals + i][s / parts];
        out->head.starts[s] = (uint32_t)(sum * form->excess);
        out->head.totals[s] = (float)sum * (1.0f / MAX_FACTOR) * scale;
    }
}

NOINLINE void quantize_subblock_tile(const pm_cpu_form *form, pm_x_tile x, pm_rounded *out,
                                     pm_outliers *outliers) {
    inlier_tile tile;
    extract_outliers(x, OUTLIER_LIMIT_IN_SMALL_BLOCKS, &tile, outliers);
    if (form->segment == PM_CHUNK_COLUMNS)
        quantize_subblocks(form, false, tile.x, (pm_rounded_subblocks *)out);
    else
        quantize_subblocks(form, true, tile.x, (pm_rounded_subblocks *)out);
}

/* ---- Multiplying ---- */

/* Each takes two registers of 16-bit sums and two of 32-bit ones. */
enum { SUBBLOCK_TOKENS = 3 };

/* `x` is moved on by one word for each chunk. */
INLINE v_u32 chunk_word(const uint8_t *x, size_t token, size_t array, size_t row) {
    return load_splat(x + token * sizeof(pm_rounded_subblocks) + array + row * sizeof(v_u32));
}

INLINE void add_interval(kernel_spec spec, const pm_cpu_form *form, const uint8_t *codes,
                         const uint8_t *x, size_t interval, token_i32 *sums) {
    token_i32 dots[SUBBLOCK_TOKENS];
    size_t first = interval_start(spec.short_segments, interval);
    EACH (t, spec.tokens)
        EACH (v, BAND_VECTORS)
            dots[t][v] = chunk_word(x, t, offsetof(pm_rounded_subblocks, starts), interval);
    EACH (i, interval_start(spec.short_segments, interval + 1) - first) {
        token_i32 w;
        EACH (v, BAND_VECTORS)
            w[v] = load_operands(form, spec.bits, spec.table, 0, codes, first + i, v);
        EACH (t, spec.tokens) {
            v_u32 value = chunk_word(x, t, offsetof(pm_rounded, codes), first + i);
            EACH (v, BAND_VECTORS) dots[t][v] = dot_i8(dots[t][v], w[v], value);
        }
    }
    EACH (t, spec.tokens) {
        v_u32 factors = chunk_word(x, t, offsetof(pm_rounded_subblocks, factors), interval);
        EACH (v, BAND_VECTORS) {
            sums[t][v] += MADD_I16(dots[t][v], factors);
            __asm__("" : "+x"(sums[t][v])); /* as in dot_i8() */
        }
    }
}

INLINE void add_chunk(kernel_spec spec, const pm_cpu_form *form, const tile_scales *scales,
                      const uint8_t *codes, const uint8_t *rounded, size_t chunk,
                      token_i32 *totals) {
    const uint8_t *x = rounded + chunk * sizeof(uint32_t);
    size_t segments = spec.short_segments ? 2 : 1,
           intervals = interval_count(spec.short_segments) / segments;
    EACH (s, segments) {
        token_i32 sums[SUBBLOCK_TOKENS] = {0};
        EACH (interval, intervals)
            add_interval(spec, form, codes, x, s * intervals + interval, sums);
        if (spec.bits == 8 && __builtin_expect(form->excess, 0))
            EACH (t, spec.tokens)
                EACH (v, BAND_VECTORS)
                    sums[t][v] +=
                        load_splat(&token_at(spec, rounded, t)->starts[chunk * segments + s]);
        if (spec.tokens == SUBBLOCK_TOKENS) __asm__ volatile("" : "+r"(totals) : : "memory");
        size_t group = (chunk * segments + s) >> form->group_shift;
        EACH (t, spec.tokens)
            EACH (v, BAND_VECTORS)
                totals[t][v] = (v_u32)fmadd(to_f32(sums[t][v]),
                                            (v_f32)scales->scales[group * BAND_VECTORS + v],
                                            (v_f32)totals[t][v]);
    }
}

INLINE void multiply_subblocks(kernel_spec spec, const pm_tile_product *product,
                               const tile_scales *scales, prefetcher *fetch, const uint8_t *codes,
                               size_t first) {
    const uint8_t *rounded = product->rounded + first * sizeof(pm_rounded_subblocks);
    pm_band_sums *sums = product->sums + first;
    if (product->form->scheme.has_offset) add_offsets(spec, product, scales, rounded, sums);
    token_i32 totals[SUBBLOCK_TOKENS];
    EACH (t, spec.tokens)
        EACH (v, BAND_VECTORS) totals[t][v] = (v_u32){0};
    size_t chunks = product->plan->chunks;
    ROLLED for (size_t chunk = 0; chunk < chunks; chunk++) {
        prefetch_next(fetch, 1);
        prefetch_tokens(spec, rounded, chunk, PM_TILE_CHUNKS);
        add_chunk(spec, product->form, scales, codes + chunk * spec.bits * PM_LINE_BYTES, rounded,
                  chunk, totals);
    }
    EACH (t, spec.tokens)
        EACH (v, BAND_VECTORS)
            store_f32(sums[t] + v * LANES, fmadd((v_f32)totals[t][v] * (1.0f / MAX_FACTOR),
                                                 splat_f32(token_at(spec, rounded, t)->scales[0]),
                                                 load_f32(sums[t] + v * LANES)));
}

INLINE kernel_spec subblock_spec(uint32_t bits, bool table, bool short_segments, size_t tokens) {
    return (kernel_spec){bits, table, .in_subblocks = true, .short_segments = short_segments,
                         .tokens = tokens};
}

INLINE void multiply_packed_subblocks(uint32_t bits, bool table, const pm_tile_product *product,
                                      const tile_scales *scales) {
    if (!table && bits < 6) return; /* such codes are paired */
    const uint8_t *codes = product->w + product->plan->codes;
    prefetcher fetch = prefetch_start(product, product->tokens);
    for (size_t token = 0; token < product->tokens; token++) {
        if (product->form->segment < PM_CHUNK_COLUMNS)
            multiply_subblocks(subblock_spec(bits, table, true, 1), product, scales, &fetch, codes,
                               token);
        else
            multiply_subblocks(subblock_spec(bits, table, false, 1), product, scales, &fetch, codes,
                               token);
    }
}

NOINLINE void subblock_vector(const pm_tile_product *product) {
    tile_scales scales;
    decode_scales(product, &scales);
#define MULTIPLY(bits, table) multiply_packed_subblocks(bits, table, product, &scales)
    FOR_CODES(product->form, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_panel_subblocks(bool short_segments, const pm_tile_product *product,
                                     const tile_scales *scales, prefetcher fetch,
                                     const uint8_t *panel){
#define MULTIPLY(size, first)                                                                      \
    multiply_subblocks(subblock_spec(8, false, short_segments, size), product, scales, &fetch,     \
                       panel, first)
    FOR_GROUPS(product->tokens, 2, SUBBLOCK_TOKENS, MULTIPLY)
#undef MULTIPLY
}

NOINLINE void subblock_panel(const pm_tile_product *product) {
    tile_scales scales;
    v_u32 expanded[PANEL_VECTORS];
    decode_scales(product, &scales);
    bool expands = product->form->scheme.bits < 8;
    prefetcher fetch =
        prefetch_start(product, expands + pm_divide_up(product->tokens, SUBBLOCK_TOKENS));
    if (expands) fetch = unpack_codes(product, fetch, expanded);
    const uint8_t *panel = expands ? (const uint8_t *)expanded : product->w + product->plan->codes;
    if (product->form->segment < PM_CHUNK_COLUMNS)
        multiply_panel_subblocks(true, product, &scales, fetch, panel);
    else
        multiply_panel_subblocks(false, product, &scales, fetch, panel);
    add_panel_outliers(false, product, &scales, panel);
}

#endif
