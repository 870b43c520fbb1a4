/* Tiles times rounded activations. Integer sums are exact, and every kernel adds the same floats in
 * the same order: a tile's offsets, the total of its segments, and then its outliers. So a token's
 * bits depend neither on the kernel nor on the other tokens. */
#ifndef PM_BACKENDS_CPU_KERNELS_INTEGERS_H
#define PM_BACKENDS_CPU_KERNELS_INTEGERS_H

#include "backends/cpu/kernels/decode.h"
#include "backends/cpu/kernels/round.h"

enum { FROM_PANEL = 0, HALF_STEPS = PM_CHUNK_STEPS / 2 };

/* What a kernel is specialized for. */
typedef struct variant {
    uint32_t bits; /* or FROM_PANEL */
    bool table, in_runs, two_levels, short_segments, unbiased, wide;
    size_t tokens;
} variant;

/* NOLINTNEXTLINE(bugprone-branch-clone): they are alike in a set with no wide kernels */
INLINE size_t most_tokens(bool wide) { return wide ? WIDE_TOKENS : INTEGER_TOKENS; }

typedef words token_words[MOST_VECTORS];

INLINE const pm_rounded *token_at(variant is, const uint8_t *rounded, size_t token) {
    return (const pm_rounded *)(rounded + token * pm_rounded_size(is.in_runs));
}

/* Adds one segment of a panel. An instruction set may bring its own. */
#ifdef OWN_PANEL
INLINE void dot_panel(variant is, const words *panel, const uint8_t *rounded, size_t step,
                      size_t steps, token_words *dots);
INLINE void arrange_panel(words *panel, size_t chunks);
#else
INLINE void dot_panel(variant is, const words *panel, const uint8_t *rounded, size_t step,
                      size_t steps, token_words *dots) {
    EACH (i, steps) {
        EACH (t, is.tokens) {
            words x = repeat_from(token_at(is, rounded, t)->codes + (step + i) * PM_STEP_COLUMNS);
            EACH (v, vectors_of(is.wide)) {
                const words *band = panel + v / BAND_VECTORS * PANEL_VECTORS;
                dots[t][v] = dot(dots[t][v], band[(step + i) * BAND_VECTORS + v % BAND_VECTORS], x);
            }
        }
    }
}

INLINE void arrange_panel(words *panel, size_t chunks) { (void)panel, (void)chunks; }
#endif

/* Adds half a chunk of packed codes, for one token. */
INLINE void dot_packed(variant is, const pm_cpu_form *form, const uint8_t *chunk, size_t half,
                       const int8_t *x, token_words dots) {
    uint8_t flip = SIGNED_OPERANDS ? form->flip : 0;
    EACH (i, HALF_STEPS) {
        size_t step = half * HALF_STEPS + i;
        EACH (v, BAND_VECTORS)
            dots[v] = dot(dots[v], load_operands(form, is.bits, is.table, flip, chunk, step, v),
                          repeat_from(x + step * PM_STEP_COLUMNS));
    }
}

/* Adds a segment's sum to a total: as an integer with two levels, and otherwise as a float. */
INLINE words add_segment(variant is, words total, words sum, words scale, float x_scale) {
#ifdef MULTIPLY_HALVES
    if (is.two_levels) return total + MULTIPLY_HALVES(sum, scale);
    sum = MULTIPLY_HALVES(sum, repeat(0x00010001));
#else
    if (is.two_levels) return total + sum * scale;
#endif
    return (words)multiply_add(to_floats(sum), (floats)scale * x_scale, (floats)total);
}

typedef floats token_sums[MOST_VECTORS];

INLINE void add_offset(variant is, const tile_scales *levels, size_t group, const uint8_t *rounded,
                       size_t segment, token_sums *sums) {
    EACH (t, is.tokens) {
        floats x = repeat_float(token_at(is, rounded, t)->totals[segment]);
        EACH (v, vectors_of(is.wide))
            sums[t][v] = multiply_add(offset_at(levels, group, v), x, sums[t][v]);
    }
}

INLINE void add_offsets(variant is, const pm_tile_product *product, const tile_scales *levels,
                        const uint8_t *rounded, pm_band_sums *sums) {
    token_sums held[INTEGER_TOKENS];
    EACH (t, is.tokens)
        EACH (v, vectors_of(is.wide)) held[t][v] = load_floats(sums_at(product, sums + t, v));
    size_t segments = product->plan->chunks * (is.short_segments ? 2 : 1);
    ROLLED for (size_t s = 0; s < segments; s++)
        add_offset(is, levels, s >> product->form->group_shift, rounded, s, held);
    EACH (t, is.tokens)
        EACH (v, vectors_of(is.wide)) store_floats(sums_at(product, sums + t, v), held[t][v]);
}

INLINE void start_segment(variant is, const uint8_t *rounded, size_t segment, token_words *dots) {
    EACH (t, is.tokens) {
        words start =
            is.unbiased ? (words){0} : repeat_from(&token_at(is, rounded, t)->starts[segment]);
        EACH (v, vectors_of(is.wide)) dots[t][v] = start;
    }
}

INLINE void end_segment(variant is, const tile_scales *levels, size_t group, const uint8_t *rounded,
                        size_t segment, token_words *dots, token_words *totals) {
    EACH (t, is.tokens)
        EACH (v, vectors_of(is.wide))
            totals[t][v] = add_segment(is, totals[t][v], dots[t][v], scale_at(levels, group, v),
                                       token_at(is, rounded, t)->scales[segment]);
}

/* For one token. Its offsets are added on the way, where their latency is hidden. */
INLINE void add_packed(variant is, const pm_tile_product *product, const tile_scales *levels,
                       fetcher *fetch, const uint8_t *rounded, float *sums, token_words *totals) {
    const pm_cpu_form *form = product->form;
    const uint8_t *codes = product->w + product->plan->codes;
    const int8_t *x = token_at(is, rounded, 0)->codes;
    token_words dots;
    token_sums held;
    EACH (v, BAND_VECTORS) held[v] = load_floats(sums + v * LANES);
    for (size_t chunk = 0, s = 0; chunk < product->plan->chunks; chunk++) {
        keep_fetching(fetch, 1);
        EACH (half, 2) {
            if (half == 0 || is.short_segments) start_segment(is, rounded, s, &dots);
            dot_packed(is, form, codes, half, x, dots);
            if (half == 0 && !is.short_segments) continue;
            size_t group = s >> form->group_shift;
            end_segment(is, levels, group, rounded, s, &dots, totals);
            if (form->scheme.has_offset) add_offset(is, levels, group, rounded, s, &held);
            s++;
        }
        codes += is.bits * PM_LINE_BYTES;
        x += PM_CHUNK_COLUMNS;
    }
    EACH (v, BAND_VECTORS) store_floats(sums + v * LANES, held[v]);
}

/* One of the `parts` of the next tokens, which wait in the L2 cache. */
INLINE void fetch_tokens(variant is, const uint8_t *rounded, size_t part, size_t parts) {
    size_t size = is.tokens * pm_rounded_size(is.in_runs), share = size / parts;
    fetch_lines(rounded, size + part * share, pm_divide_up(share, PM_LINE_BYTES));
}

INLINE void add_panel(variant is, const pm_tile_product *product, const tile_scales *levels,
                      fetcher *fetch, const words *panel, const uint8_t *rounded,
                      token_words *totals) {
    size_t steps = is.short_segments ? HALF_STEPS : PM_CHUNK_STEPS;
    size_t segments = product->plan->chunks * PM_CHUNK_STEPS / steps,
           shift = product->form->group_shift;
    token_words dots[INTEGER_TOKENS];
    ROLLED for (size_t s = 0; s < segments; s++) {
        keep_fetching(fetch, PM_CHUNK_STEPS / steps);
        fetch_tokens(is, rounded, s, PM_TILE_COLUMNS / PM_STEP_COLUMNS / steps);
        start_segment(is, rounded, s, dots);
        dot_panel(is, panel, rounded, s * steps, steps, dots);
        /* The totals stay in memory, where they take no register from the far busier dots. A wide
         * kernel has room for both. */
        if (!is.wide) __asm__ volatile("" : "+r"(totals) : : "memory");
        end_segment(is, levels, s >> shift, rounded, s, dots, totals);
    }
}

/* `panel` is unused if the variant reads packed codes. */
INLINE void multiply_tokens(variant is, const pm_tile_product *product, const tile_scales *levels,
                            fetcher *fetch, const words *panel, size_t first) {
    const uint8_t *rounded = product->rounded + first * pm_rounded_size(is.in_runs);
    pm_band_sums *sums = product->sums + first;
    token_words totals[INTEGER_TOKENS];
    EACH (t, is.tokens)
        EACH (v, vectors_of(is.wide)) totals[t][v] = (words){0};
    if (is.bits == FROM_PANEL) {
        if (product->form->scheme.has_offset) add_offsets(is, product, levels, rounded, sums);
        add_panel(is, product, levels, fetch, panel, rounded, totals);
    } else {
        add_packed(is, product, levels, fetch, rounded, *sums, totals);
    }
    EACH (t, is.tokens)
        EACH (v, vectors_of(is.wide)) {
            float *at = sums_at(product, sums + t, v);
            floats sum = load_floats(at), outer = levels[v / BAND_VECTORS].outer[v % BAND_VECTORS];
            if (is.two_levels)
                sum = multiply_add(to_floats(totals[t][v]),
                                   outer * token_at(is, rounded, t)->scales[0], sum);
            else
                sum += (floats)totals[t][v];
            store_floats(at, sum);
        }
}

INLINE variant variant_of(const pm_cpu_form *form) {
    return (variant){.two_levels = form->two_levels,
                     .short_segments = form->segment < PM_CHUNK_COLUMNS,
                     .tokens = 1};
}

/* Memory sets the pace here, so only the decoding is specialized. */
INLINE void multiply_packed(uint32_t bits, bool table, const pm_tile_product *product,
                            const tile_scales *levels) {
    if (IN_PAIRS && bits == 8) return; /* such codes are in runs */
    variant is = variant_of(product->form);
    is.bits = bits;
    is.table = table;
    fetcher fetch = start_fetching(product, product->tokens);
    for (size_t token = 0; token < product->tokens; token++)
        multiply_tokens(is, product, levels, &fetch, NULL, token);
}

APART void integer_vector(const pm_tile_product *product) {
    tile_scales levels;
    decode_scales(product, &levels);
#define MULTIPLY(bits, table) multiply_packed(bits, table, product, &levels)
    FOR_CODES(product->form, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_panel(variant is, const pm_tile_product *product, const tile_scales *levels,
                           fetcher fetch, const words *panel){
#define MULTIPLY(size, first)                                                                      \
    (is.tokens = (size), multiply_tokens(is, product, levels, &fetch, panel, first))
    FOR_GROUPS(product->tokens, 1, most_tokens(is.wide), MULTIPLY)
#undef MULTIPLY
}

INLINE void expand_and_multiply(bool wide, const pm_tile_product *product) {
    _Alignas(PM_LINE_BYTES) tile_scales levels[WIDE_BANDS];
    words panel[WIDE_BANDS * PANEL_VECTORS];
    size_t bands = bands_of(wide);
    fetcher fetch =
        start_fetching(product, bands + pm_divide_up(product->tokens, most_tokens(wide)));
    ROLLED for (size_t band = 0; band < bands; band++) {
        pm_tile_product spare;
        const pm_tile_product *own = band_of(product, band, &spare);
        decode_scales(own, levels + band);
        fetch = expand_codes(own, fetch, panel + band * PANEL_VECTORS);
        arrange_panel(panel + band * PANEL_VECTORS, product->plan->chunks);
    }
    variant is = variant_of(product->form);
#define MULTIPLY(...)                                                                              \
    (is.short_segments                                                                             \
         ? multiply_panel((variant){.short_segments = true, .wide = wide, __VA_ARGS__}, product,   \
                          levels, fetch, panel)                                                    \
         : multiply_panel((variant){.wide = wide, __VA_ARGS__}, product, levels, fetch, panel))
    if (IN_PAIRS && is.two_levels && product->form->bias == 0)
        MULTIPLY(.two_levels = true, .unbiased = true); /* which saves an addition there */
    else
        is.two_levels ? MULTIPLY(.two_levels = true) : MULTIPLY(.two_levels = false);
#undef MULTIPLY
#ifdef OWN_PANEL
    add_packed_outliers(product);
#else
    add_panel_outliers(wide, product, levels, panel);
#endif
}

APART void integer_panel(const pm_tile_product *product) { expand_and_multiply(false, product); }

APART void wide_integer_panel(const pm_tile_product *product) {
    expand_and_multiply(true, product);
}

INLINE void install_integers(pm_cpu_kernels *kernels, double macs) {
    kernels->dot = DOT_KIND;
    kernels->integer_macs = macs;
    kernels->round = round_tile;
    kernels->add_outliers = add_packed_outliers;
    kernels->multiply[PM_KERNEL_INTEGER_VECTOR] = integer_vector;
    kernels->multiply[PM_KERNEL_INTEGER_PANEL] = integer_panel;
}

#endif
