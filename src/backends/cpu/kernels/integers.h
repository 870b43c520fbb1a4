/* Tiles times rounded activations. Integer sums are exact, and every kernel adds the same floats in
 * the same order: a tile's offsets, then its segments, or with two levels its one total. So a
 * token's bits depend neither on the kernel nor on the other tokens. */
#ifndef PM_BACKENDS_CPU_KERNELS_INTEGERS_H
#define PM_BACKENDS_CPU_KERNELS_INTEGERS_H

#include "backends/cpu/kernels/decode.h"
#include "backends/cpu/kernels/round.h"

enum { FROM_PANEL = 0, HALF_STEPS = PM_CHUNK_STEPS / 2 };

/* What a kernel is specialized for. */
typedef struct variant {
    uint32_t bits; /* or FROM_PANEL */
    bool table, wide, two_levels, short_segments, unbiased;
    size_t tokens;
} variant;

typedef words token_words[BAND_VECTORS];

INLINE const pm_rounded *token_at(variant is, const uint8_t *rounded, size_t token) {
    return (const pm_rounded *)(rounded + token * pm_rounded_size(is.wide));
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
            EACH (v, BAND_VECTORS)
                dots[t][v] = dot(dots[t][v], panel[(step + i) * BAND_VECTORS + v], x, false);
        }
    }
}

INLINE void arrange_panel(words *panel, size_t chunks) { (void)panel, (void)chunks; }
#endif

/* Wide panels use Winograd's inner product, which trades every other multiplication for an
 * addition, as more units can add:  w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1. Each
 * segment's w0 w1 follow the panel, and its x0 x1 are in the tokens' crossed starts. */
enum {
    CROSS_TERMS = 2 * PANEL_VECTORS,
    WIDE_PANEL_VECTORS = CROSS_TERMS + PM_STRIP_GROUPS * BAND_VECTORS
};

INLINE void add_cross_terms(words *panel, size_t chunks, size_t steps) {
    const words *step = panel;
    for (size_t s = 0; s < chunks * PM_CHUNK_STEPS / steps; s++, step += 2 * steps * BAND_VECTORS) {
        EACH (v, BAND_VECTORS) {
            words sum = {0};
            EACH (i, steps)
                sum = dot(sum, step[2 * i * BAND_VECTORS + v], step[(2 * i + 1) * BAND_VECTORS + v],
                          true);
            panel[CROSS_TERMS + s * BAND_VECTORS + v] = sum;
        }
    }
}

INLINE void dot_crossed(variant is, const words *panel, const uint8_t *rounded, size_t segment,
                        size_t steps, token_words *dots) {
    EACH (t, is.tokens) {
        words start = repeat_from(token_at(is, rounded, t)->codes + PM_CROSSED_STARTS +
                                  segment * sizeof(uint32_t));
        EACH (v, BAND_VECTORS) dots[t][v] = start - panel[CROSS_TERMS + segment * BAND_VECTORS + v];
    }
    EACH (i, steps) {
        size_t step = segment * steps + i;
        const words *even = panel + 2 * step * BAND_VECTORS, *odd = even + BAND_VECTORS;
        EACH (t, is.tokens) {
            const uint8_t *x = token_at(is, rounded, t)->codes + 8 * step;
            shorts x_even = (shorts)repeat_from(x), x_odd = (shorts)repeat_from(x + 4);
            EACH (v, BAND_VECTORS)
                dots[t][v] = dot(dots[t][v], (words)((shorts)even[v] + x_odd),
                                 (words)((shorts)odd[v] + x_even), true);
        }
    }
}

/* Adds half a chunk of packed codes, for one token. */
INLINE void dot_packed(variant is, const pm_cpu_form *form, const uint8_t *chunk, size_t half,
                       const uint8_t *x, token_words dots) {
    EACH (i, HALF_STEPS) {
        size_t step = half * HALF_STEPS + i;
        EACH (v, BAND_VECTORS) {
            words w = load_operands(form, is.bits, is.table, chunk, step, v);
            if (is.wide) {
                dots[v] = dot(dots[v], even_bytes(w), repeat_from(x + 8 * step), true);
                dots[v] = dot(dots[v], odd_bytes(w), repeat_from(x + 8 * step + 4), true);
            } else {
                dots[v] = dot(dots[v], w, repeat_from(x + 4 * step), false);
            }
        }
    }
}

/* Adds a segment's sum to a total: as an integer with two levels, and otherwise as a float. */
INLINE words add_segment(variant is, words total, words sum, words scale, float x_scale) {
    bool paired = IN_PAIRS && !is.wide;
    if (is.two_levels) return paired ? dot(total, sum, scale, true) : total + sum * scale;
#ifdef ADD_HALVES
    if (paired) sum = ADD_HALVES(sum);
#endif
    return (words)multiply_add(to_floats(sum), (floats)scale * x_scale, (floats)total);
}

INLINE void add_offsets(variant is, const pm_tile_product *product, const tile_scales *levels,
                        const uint8_t *rounded, pm_band_sums *sums) {
    floats totals[INTEGER_TOKENS][BAND_VECTORS];
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS) totals[t][v] = load_floats(sums[t] + v * LANES);
    size_t segments = product->plan->chunks * (is.short_segments ? 2 : 1);
    for (size_t s = 0; s < segments; s++) {
        const floats *offsets = levels->offsets + (s >> product->form->group_shift) * BAND_VECTORS;
        EACH (t, is.tokens) {
            floats x = repeat_float(token_at(is, rounded, t)->totals[s]);
            EACH (v, BAND_VECTORS) totals[t][v] = multiply_add(offsets[v], x, totals[t][v]);
        }
    }
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS) store_floats(sums[t] + v * LANES, totals[t][v]);
}

INLINE void start_segment(variant is, const uint8_t *rounded, size_t segment, token_words *dots) {
    EACH (t, is.tokens) {
        words start =
            is.unbiased ? (words){0} : repeat_from(&token_at(is, rounded, t)->starts[segment]);
        EACH (v, BAND_VECTORS) dots[t][v] = start;
    }
}

INLINE void end_segment(variant is, const words *scales, const uint8_t *rounded, size_t segment,
                        token_words *dots, token_words *totals) {
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS)
            totals[t][v] = add_segment(is, totals[t][v], dots[t][v], scales[v],
                                       token_at(is, rounded, t)->scales[segment]);
}

INLINE void add_packed(variant is, const pm_tile_product *product, const tile_scales *levels,
                       const uint8_t *rounded, token_words *totals) {
    const pm_cpu_form *form = product->form;
    const uint8_t *codes = product->w + product->plan->codes, *x = token_at(is, rounded, 0)->codes;
    token_words dots;
    for (size_t chunk = 0, s = 0; chunk < product->plan->chunks; chunk++) {
        fetch_chunk(product, is.bits, chunk);
        EACH (half, 2) {
            if (half == 0 || is.short_segments) start_segment(is, rounded, s, &dots);
            dot_packed(is, form, codes, half, x, dots);
            if (half == 0 && !is.short_segments) continue;
            end_segment(is, levels->scales + (s >> form->group_shift) * BAND_VECTORS, rounded, s,
                        &dots, totals);
            s++;
        }
        codes += is.bits * PM_LINE_BYTES;
        x += PM_CHUNK_COLUMNS * (is.wide ? 2 : 1);
    }
}

INLINE void add_panel(variant is, const pm_tile_product *product, const tile_scales *levels,
                      const words *panel, const uint8_t *rounded, token_words *totals) {
    size_t steps = is.short_segments ? HALF_STEPS : PM_CHUNK_STEPS;
    size_t segments = product->plan->chunks * PM_CHUNK_STEPS / steps,
           shift = product->form->group_shift;
    token_words dots[INTEGER_TOKENS];
    _Pragma("GCC unroll 1") for (size_t s = 0; s < segments; s++) {
        /* A share of the next tokens, which wait in the L2 cache. */
        size_t size = is.tokens * pm_rounded_size(is.wide),
               share = size * steps / (PM_TILE_COLUMNS / PM_STEP_COLUMNS);
        if (is.tokens > 1)
            fetch_lines(rounded, size + s * share, pm_divide_up(share, PM_LINE_BYTES));
        if (is.wide) {
            dot_crossed(is, panel, rounded, s, steps, dots);
        } else {
            start_segment(is, rounded, s, dots);
            dot_panel(is, panel, rounded, s * steps, steps, dots);
        }
        /* The totals stay in memory, where they take no register from the far busier dots. */
        if (is.tokens > 1) __asm__ volatile("" : "+r"(totals) : : "memory");
        end_segment(is, levels->scales + (s >> shift) * BAND_VECTORS, rounded, s, dots, totals);
    }
}

/* `panel` is unused if the variant reads packed codes. */
INLINE void multiply_tokens(variant is, const pm_tile_product *product, const tile_scales *levels,
                            const words *panel, size_t first) {
    const uint8_t *rounded = product->rounded + first * pm_rounded_size(is.wide);
    pm_band_sums *sums = product->sums + first;
    if (product->form->scheme.has_offset) add_offsets(is, product, levels, rounded, sums);
    token_words totals[INTEGER_TOKENS];
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS)
            totals[t][v] = is.two_levels ? (words){0} : load_words(sums[t] + v * LANES);
    if (is.bits == FROM_PANEL)
        add_panel(is, product, levels, panel, rounded, totals);
    else
        add_packed(is, product, levels, rounded, totals);
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS) {
            floats sum = (floats)totals[t][v];
            if (is.two_levels)
                sum = multiply_add(to_floats(totals[t][v]),
                                   levels->outer[v] * token_at(is, rounded, t)->scales[0],
                                   load_floats(sums[t] + v * LANES));
            store_floats(sums[t] + v * LANES, sum);
        }
}

INLINE variant variant_of(const pm_cpu_form *form) {
    return (variant){.wide = IN_PAIRS && form->wide,
                     .two_levels = form->two_levels,
                     .short_segments = form->segment < PM_CHUNK_COLUMNS,
                     .tokens = 1};
}

/* Memory sets the pace here, so only the decoding is specialized. */
INLINE void multiply_packed(uint32_t bits, bool table, const pm_tile_product *product,
                            const tile_scales *levels) {
    variant is = variant_of(product->form);
    is.bits = bits;
    is.table = table;
    bool wide = IN_PAIRS && (bits == 8 || ((table || bits > 5) && is.wide));
    for (size_t token = 0; token < product->tokens; token++) {
        if (wide) {
            is.wide = true;
            multiply_tokens(is, product, levels, NULL, token);
        } else {
            is.wide = false;
            multiply_tokens(is, product, levels, NULL, token);
        }
    }
}

APART void integer_vector(const pm_tile_product *product) {
    tile_scales levels;
    decode_scales(product, &levels);
#define MULTIPLY(bits, table) multiply_packed(bits, table, product, &levels)
    FOR_CODES(product->form, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_panel(variant is, const pm_tile_product *product, const tile_scales *levels,
                           words *panel) {
    if (is.wide)
        add_cross_terms(panel, product->plan->chunks,
                        is.short_segments ? HALF_STEPS : PM_CHUNK_STEPS);
    size_t token = 0;
    is.tokens = INTEGER_TOKENS;
    for (; token + INTEGER_TOKENS <= product->tokens; token += INTEGER_TOKENS)
        multiply_tokens(is, product, levels, panel, token);
    is.tokens = 1;
    for (; token < product->tokens; token++) multiply_tokens(is, product, levels, panel, token);
}

APART void integer_panel(const pm_tile_product *product) {
    tile_scales levels;
    words panel[IN_PAIRS ? WIDE_PANEL_VECTORS : PANEL_VECTORS];
    decode_scales(product, &levels);
    expand_codes(product, panel);
    arrange_panel(panel, product->plan->chunks);
    variant is = variant_of(product->form);
#define MULTIPLY(...)                                                                              \
    (is.short_segments                                                                             \
         ? multiply_panel((variant){.short_segments = true, __VA_ARGS__}, product, &levels, panel) \
         : multiply_panel((variant){__VA_ARGS__}, product, &levels, panel))
    if (is.wide)
        is.two_levels ? MULTIPLY(.wide = true, .two_levels = true) : MULTIPLY(.wide = true);
    else if (IN_PAIRS && is.two_levels && product->form->bias == 0)
        MULTIPLY(.two_levels = true, .unbiased = true); /* which saves an addition there */
    else
        is.two_levels ? MULTIPLY(.two_levels = true) : MULTIPLY(.two_levels = false);
#undef MULTIPLY
}

INLINE void install_integers(pm_cpu_kernels *kernels, double macs) {
    kernels->dot = DOT_KIND;
    kernels->integer_macs = macs;
    kernels->round = round_tile;
    kernels->multiply[PM_KERNEL_INTEGER_VECTOR] = integer_vector;
    kernels->multiply[PM_KERNEL_INTEGER_PANEL] = integer_panel;
}

#endif
