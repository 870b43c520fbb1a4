/* The int8 kernels. The vector kernel decodes W in registers for each token, and the panel kernel
 * decodes it once for all.
 *
 * Reads:  A packed tile of integer or table codes, and a pm_rounded for each token.
 * Writes: The products are added to product->sums. The vector kernel leaves out the outliers.
 * Needs:  The form is made for DOT_KIND, and is not in_subblocks.
 *
 * Integer sums are exact, and every kernel adds the same floats in the same order: a tile's
 * offsets, the total of its segments, and then its outliers. So a token's bits depend neither on
 * the kernel nor on the other tokens. */
#ifndef PM_BACKENDS_CPU_KERNELS_INT8_H
#define PM_BACKENDS_CPU_KERNELS_INT8_H

#include "backends/cpu/kernels/decode.h"
#include "backends/cpu/kernels/quantize.h"

enum { FROM_PANEL = 0, HALF_STEPS = PM_CHUNK_STEPS / 2 };

/* What a kernel is specialized for. */
typedef struct kernel_spec {
    uint32_t bits; /* or FROM_PANEL */
    bool table, in_subblocks, two_levels, short_segments, unbiased, wide;
    size_t tokens;
} kernel_spec;

/* NOLINTNEXTLINE(bugprone-branch-clone): they are alike in a set with no wide kernels */
INLINE size_t max_tokens(bool wide) { return wide ? WIDE_TOKENS : INT8_TOKENS; }

typedef v_u32 token_i32[MAX_VECTORS];

INLINE const pm_rounded *token_at(kernel_spec spec, const uint8_t *rounded, size_t token) {
    return (const pm_rounded *)(rounded + token * pm_rounded_size(spec.in_subblocks));
}

/* Adds one segment of a panel. An instruction set may bring its own. */
#ifdef CUSTOM_PANEL
INLINE void dot_panel(kernel_spec spec, const v_u32 *panel, const uint8_t *rounded, size_t step,
                      size_t steps, token_i32 *dots);
INLINE void arrange_panel(v_u32 *panel, size_t chunks);
#else
INLINE void dot_panel(kernel_spec spec, const v_u32 *panel, const uint8_t *rounded, size_t step,
                      size_t steps, token_i32 *dots) {
    EACH (i, steps) {
        EACH (t, spec.tokens) {
            v_u32 x = load_splat(token_at(spec, rounded, t)->codes + (step + i) * PM_STEP_COLUMNS);
            EACH (v, vectors_of(spec.wide)) {
                const v_u32 *band = panel + v / BAND_VECTORS * PANEL_VECTORS;
                dots[t][v] =
                    dot_i8(dots[t][v], band[(step + i) * BAND_VECTORS + v % BAND_VECTORS], x);
            }
        }
    }
}

INLINE void arrange_panel(v_u32 *panel, size_t chunks) { (void)panel, (void)chunks; }
#endif

/* Adds half a chunk of packed codes, for one token. */
INLINE void dot_packed(kernel_spec spec, const pm_cpu_form *form, const uint8_t *chunk, size_t half,
                       const int8_t *x, token_i32 dots) {
    uint8_t flip = SIGNED_OPERANDS ? form->flip : 0;
    EACH (i, HALF_STEPS) {
        size_t step = half * HALF_STEPS + i;
        EACH (v, BAND_VECTORS)
            dots[v] =
                dot_i8(dots[v], load_operands(form, spec.bits, spec.table, flip, chunk, step, v),
                       load_splat(x + step * PM_STEP_COLUMNS));
    }
}

/* Adds a segment's sum to a total: as an integer with two levels, and otherwise as a float. */
INLINE v_u32 add_segment(kernel_spec spec, v_u32 total, v_u32 sum, v_u32 scale, float x_scale) {
#ifdef MADD_I16
    if (spec.two_levels) return total + MADD_I16(sum, scale);
    sum = MADD_I16(sum, splat(0x00010001));
#else
    if (spec.two_levels) return total + sum * scale;
#endif
    return (v_u32)fmadd(to_f32(sum), (v_f32)scale * x_scale, (v_f32)total);
}

typedef v_f32 token_f32[MAX_VECTORS];

INLINE void add_offset(kernel_spec spec, const tile_scales *scales, size_t group,
                       const uint8_t *rounded, size_t segment, token_f32 *sums) {
    EACH (t, spec.tokens) {
        v_f32 x = splat_f32(token_at(spec, rounded, t)->totals[segment]);
        EACH (v, vectors_of(spec.wide))
            sums[t][v] = fmadd(offset_at(scales, group, v), x, sums[t][v]);
    }
}

INLINE void add_offsets(kernel_spec spec, const pm_tile_product *product, const tile_scales *scales,
                        const uint8_t *rounded, pm_band_sums *sums) {
    token_f32 acc[INT8_TOKENS];
    EACH (t, spec.tokens)
        EACH (v, vectors_of(spec.wide)) acc[t][v] = load_f32(sums_at(product, sums + t, v));
    size_t segments = product->plan->chunks * (spec.short_segments ? 2 : 1);
    ROLLED for (size_t s = 0; s < segments; s++)
        add_offset(spec, scales, s >> product->form->group_shift, rounded, s, acc);
    EACH (t, spec.tokens)
        EACH (v, vectors_of(spec.wide)) store_f32(sums_at(product, sums + t, v), acc[t][v]);
}

INLINE void start_segment(kernel_spec spec, const uint8_t *rounded, size_t segment,
                          token_i32 *dots) {
    EACH (t, spec.tokens) {
        v_u32 start =
            spec.unbiased ? (v_u32){0} : load_splat(&token_at(spec, rounded, t)->starts[segment]);
        EACH (v, vectors_of(spec.wide)) dots[t][v] = start;
    }
}

INLINE void end_segment(kernel_spec spec, const tile_scales *scales, size_t group,
                        const uint8_t *rounded, size_t segment, token_i32 *dots,
                        token_i32 *totals) {
    EACH (t, spec.tokens)
        EACH (v, vectors_of(spec.wide))
            totals[t][v] = add_segment(spec, totals[t][v], dots[t][v], scale_at(scales, group, v),
                                       token_at(spec, rounded, t)->scales[segment]);
}

/* This serves one token. Its offsets are added on the way, where their latency is hidden. */
INLINE void add_packed(kernel_spec spec, const pm_tile_product *product, const tile_scales *scales,
                       prefetcher *fetch, const uint8_t *rounded, float *sums, token_i32 *totals) {
    const pm_cpu_form *form = product->form;
    const uint8_t *codes = product->w + product->plan->codes;
    const int8_t *x = token_at(spec, rounded, 0)->codes;
    token_i32 dots;
    token_f32 acc;
    EACH (v, BAND_VECTORS) acc[v] = load_f32(sums + v * LANES);
    for (size_t chunk = 0, s = 0; chunk < product->plan->chunks; chunk++) {
        prefetch_next(fetch, 1);
        EACH (half, 2) {
            if (half == 0 || spec.short_segments) start_segment(spec, rounded, s, &dots);
            dot_packed(spec, form, codes, half, x, dots);
            if (half == 0 && !spec.short_segments) continue;
            size_t group = s >> form->group_shift;
            end_segment(spec, scales, group, rounded, s, &dots, totals);
            if (form->scheme.has_offset) add_offset(spec, scales, group, rounded, s, &acc);
            s++;
        }
        codes += spec.bits * PM_LINE_BYTES;
        x += PM_CHUNK_COLUMNS;
    }
    EACH (v, BAND_VECTORS) store_f32(sums + v * LANES, acc[v]);
}

/* It prefetches one of the `parts` of the next tokens, which wait in the L2 cache. */
INLINE void prefetch_tokens(kernel_spec spec, const uint8_t *rounded, size_t part, size_t parts) {
    size_t size = spec.tokens * pm_rounded_size(spec.in_subblocks), share = size / parts;
    prefetch_lines(rounded, size + part * share, pm_divide_up(share, PM_LINE_BYTES));
}

INLINE void add_panel(kernel_spec spec, const pm_tile_product *product, const tile_scales *scales,
                      prefetcher *fetch, const v_u32 *panel, const uint8_t *rounded,
                      token_i32 *totals) {
    size_t steps = spec.short_segments ? HALF_STEPS : PM_CHUNK_STEPS;
    size_t segments = product->plan->chunks * PM_CHUNK_STEPS / steps,
           shift = product->form->group_shift;
    token_i32 dots[INT8_TOKENS];
    ROLLED for (size_t s = 0; s < segments; s++) {
        prefetch_next(fetch, PM_CHUNK_STEPS / steps);
        prefetch_tokens(spec, rounded, s, PM_TILE_COLUMNS / PM_STEP_COLUMNS / steps);
        start_segment(spec, rounded, s, dots);
        dot_panel(spec, panel, rounded, s * steps, steps, dots);
        /* The totals stay in memory, where they take no register from the far busier dots. A wide
         * kernel has room for both. */
        if (!spec.wide) __asm__ volatile("" : "+r"(totals) : : "memory");
        end_segment(spec, scales, s >> shift, rounded, s, dots, totals);
    }
}

/* `panel` is unused if the kernel reads packed codes. */
INLINE void multiply_tokens(kernel_spec spec, const pm_tile_product *product,
                            const tile_scales *scales, prefetcher *fetch, const v_u32 *panel,
                            size_t first) {
    const uint8_t *rounded = product->rounded + first * pm_rounded_size(spec.in_subblocks);
    pm_band_sums *sums = product->sums + first;
    token_i32 totals[INT8_TOKENS];
    EACH (t, spec.tokens)
        EACH (v, vectors_of(spec.wide)) totals[t][v] = (v_u32){0};
    if (spec.bits == FROM_PANEL) {
        if (product->form->scheme.has_offset) add_offsets(spec, product, scales, rounded, sums);
        add_panel(spec, product, scales, fetch, panel, rounded, totals);
    } else {
        add_packed(spec, product, scales, fetch, rounded, *sums, totals);
    }
    EACH (t, spec.tokens)
        EACH (v, vectors_of(spec.wide)) {
            float *at = sums_at(product, sums + t, v);
            v_f32 sum = load_f32(at), outer = scales[v / BAND_VECTORS].outer[v % BAND_VECTORS];
            if (spec.two_levels)
                sum =
                    fmadd(to_f32(totals[t][v]), outer * token_at(spec, rounded, t)->scales[0], sum);
            else
                sum += (v_f32)totals[t][v];
            store_f32(at, sum);
        }
}

INLINE kernel_spec spec_of(const pm_cpu_form *form) {
    return (kernel_spec){.two_levels = form->two_levels,
                         .short_segments = form->segment < PM_CHUNK_COLUMNS,
                         .tokens = 1};
}

/* Memory sets the pace here, so only the decoding is specialized. */
INLINE void multiply_packed(uint32_t bits, bool table, const pm_tile_product *product,
                            const tile_scales *scales) {
    if (HAS_I16_SUMS && bits == 8) return; /* subblocks.h takes such codes */
    kernel_spec spec = spec_of(product->form);
    spec.bits = bits;
    spec.table = table;
    prefetcher fetch = prefetch_start(product, product->tokens);
    for (size_t token = 0; token < product->tokens; token++)
        multiply_tokens(spec, product, scales, &fetch, NULL, token);
}

NOINLINE void integer_vector(const pm_tile_product *product) {
    tile_scales scales;
    decode_scales(product, &scales);
#define MULTIPLY(bits, table) multiply_packed(bits, table, product, &scales)
    FOR_CODES(product->form, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_panel(kernel_spec spec, const pm_tile_product *product,
                           const tile_scales *scales, prefetcher fetch, const v_u32 *panel){
#define MULTIPLY(size, first)                                                                      \
    (spec.tokens = (size), multiply_tokens(spec, product, scales, &fetch, panel, first))
    FOR_GROUPS(product->tokens, 1, max_tokens(spec.wide), MULTIPLY)
#undef MULTIPLY
}

INLINE void expand_and_multiply(bool wide, const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) tile_scales scales[WIDE_BANDS];
    v_u32 panel[WIDE_BANDS * PANEL_VECTORS];
    size_t bands = bands_of(wide);
    prefetcher fetch =
        prefetch_start(product, bands + pm_divide_up(product->tokens, max_tokens(wide)));
    ROLLED for (size_t band = 0; band < bands; band++) {
        pm_tile_product buffer;
        const pm_tile_product *own = band_of(product, band, &buffer);
        decode_scales(own, scales + band);
        fetch = unpack_codes(own, fetch, panel + band * PANEL_VECTORS);
        arrange_panel(panel + band * PANEL_VECTORS, product->plan->chunks);
    }
    kernel_spec spec = spec_of(product->form);
#define MULTIPLY(...)                                                                              \
    (spec.short_segments                                                                           \
         ? multiply_panel((kernel_spec){.short_segments = true, .wide = wide, __VA_ARGS__},        \
                          product, scales, fetch, panel)                                           \
         : multiply_panel((kernel_spec){.wide = wide, __VA_ARGS__}, product, scales, fetch,        \
                          panel))
    if (HAS_I16_SUMS && spec.two_levels && product->form->bias == 0)
        MULTIPLY(.two_levels = true, .unbiased = true); /* which saves an addition there */
    else
        spec.two_levels ? MULTIPLY(.two_levels = true) : MULTIPLY(.two_levels = false);
#undef MULTIPLY
#ifdef CUSTOM_PANEL
    add_packed_outliers(product);
#else
    add_panel_outliers(wide, product, scales, panel);
#endif
}

NOINLINE void integer_panel(const pm_tile_product *product) { expand_and_multiply(false, product); }

NOINLINE void wide_integer_panel(const pm_tile_product *product) {
    expand_and_multiply(true, product);
}

INLINE void install_integers(pm_cpu_kernels *kernels, double macs) {
    kernels->dot = DOT_KIND;
    kernels->integer_macs = macs;
    kernels->round = quantize_tile;
    kernels->add_outliers = add_packed_outliers;
    kernels->multiply[PM_KERNEL_INTEGER_VECTOR] = integer_vector;
    kernels->multiply[PM_KERNEL_INTEGER_PANEL] = integer_panel;
}

#endif
