/* Codes beyond 32 on AVX2, which multiplies bytes only into 16-bit sums.
 *
 * A run is two or three steps, and a strand the four or six columns of it that meet in one 16-bit
 * sum. Each strand of x is rounded with a scale of its own, as fine as lets that sum fit whatever
 * the weights are. The scale is a whole factor on the tile's, and costs nothing: widening the sums
 * takes a multiplication anyway. On average x is then as precise as in blocks of 32. */
#ifndef PM_BACKENDS_CPU_KERNELS_RUNS_H
#define PM_BACKENDS_CPU_KERNELS_RUNS_H

#include "backends/cpu/kernels/integers.h"
#include "backends/cpu/kernels/round_runs.h"

/* Each takes two registers of 16-bit sums and two of 32-bit ones. */
enum { RUN_TOKENS = 3 };

/* `x` is moved on by one word for each chunk. */
INLINE words chunk_word(const uint8_t *x, size_t token, size_t array, size_t row) {
    return repeat_from(x + token * sizeof(pm_rounded_runs) + array + row * sizeof(words));
}

INLINE void add_run(variant is, const pm_cpu_form *form, const uint8_t *codes, const uint8_t *x,
                    size_t run, token_words *sums) {
    token_words dots[RUN_TOKENS];
    size_t first = run_start(is.short_segments, run);
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS)
            dots[t][v] = chunk_word(x, t, offsetof(pm_rounded_runs, starts), run);
    EACH (i, run_start(is.short_segments, run + 1) - first) {
        token_words w;
        EACH (v, BAND_VECTORS)
            w[v] = load_operands(form, is.bits, is.table, 0, codes, first + i, v);
        EACH (t, is.tokens) {
            words value = chunk_word(x, t, offsetof(pm_rounded, codes), first + i);
            EACH (v, BAND_VECTORS) dots[t][v] = dot(dots[t][v], w[v], value);
        }
    }
    EACH (t, is.tokens) {
        words factors = chunk_word(x, t, offsetof(pm_rounded_runs, factors), run);
        EACH (v, BAND_VECTORS) {
            sums[t][v] += MULTIPLY_HALVES(dots[t][v], factors);
            __asm__("" : "+x"(sums[t][v])); /* as in dot() */
        }
    }
}

INLINE void add_chunk(variant is, const pm_cpu_form *form, const tile_scales *levels,
                      const uint8_t *codes, const uint8_t *rounded, size_t chunk,
                      token_words *totals) {
    const uint8_t *x = rounded + chunk * sizeof(uint32_t);
    size_t segments = is.short_segments ? 2 : 1, runs = run_count(is.short_segments) / segments;
    EACH (s, segments) {
        token_words sums[RUN_TOKENS] = {0};
        EACH (run, runs) add_run(is, form, codes, x, s * runs + run, sums);
        if (is.bits == 8 && __builtin_expect(form->excess, 0))
            EACH (t, is.tokens)
                EACH (v, BAND_VECTORS)
                    sums[t][v] +=
                        repeat_from(&token_at(is, rounded, t)->starts[chunk * segments + s]);
        if (is.tokens == RUN_TOKENS) __asm__ volatile("" : "+r"(totals) : : "memory");
        size_t group = (chunk * segments + s) >> form->group_shift;
        EACH (t, is.tokens)
            EACH (v, BAND_VECTORS)
                totals[t][v] = (words)multiply_add(to_floats(sums[t][v]),
                                                   (floats)levels->scales[group * BAND_VECTORS + v],
                                                   (floats)totals[t][v]);
    }
}

INLINE void multiply_runs(variant is, const pm_tile_product *product, const tile_scales *levels,
                          fetcher *fetch, const uint8_t *codes, size_t first) {
    const uint8_t *rounded = product->rounded + first * sizeof(pm_rounded_runs);
    pm_band_sums *sums = product->sums + first;
    if (product->form->scheme.has_offset) add_offsets(is, product, levels, rounded, sums);
    token_words totals[RUN_TOKENS];
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS) totals[t][v] = (words){0};
    size_t chunks = product->plan->chunks;
    ROLLED for (size_t chunk = 0; chunk < chunks; chunk++) {
        keep_fetching(fetch, 1);
        fetch_tokens(is, rounded, chunk, PM_TILE_CHUNKS);
        add_chunk(is, product->form, levels, codes + chunk * is.bits * PM_LINE_BYTES, rounded,
                  chunk, totals);
    }
    EACH (t, is.tokens)
        EACH (v, BAND_VECTORS)
            store_floats(sums[t] + v * LANES,
                         multiply_add((floats)totals[t][v] * (1.0f / LARGEST_FACTOR),
                                      repeat_float(token_at(is, rounded, t)->scales[0]),
                                      load_floats(sums[t] + v * LANES)));
}

INLINE variant runs_of(uint32_t bits, bool table, bool short_segments, size_t tokens) {
    return (variant){bits, table, .in_runs = true, .short_segments = short_segments,
                     .tokens = tokens};
}

INLINE void multiply_packed_runs(uint32_t bits, bool table, const pm_tile_product *product,
                                 const tile_scales *levels) {
    if (!table && bits < 6) return; /* such codes are paired */
    const uint8_t *codes = product->w + product->plan->codes;
    fetcher fetch = start_fetching(product, product->tokens);
    for (size_t token = 0; token < product->tokens; token++) {
        if (product->form->segment < PM_CHUNK_COLUMNS)
            multiply_runs(runs_of(bits, table, true, 1), product, levels, &fetch, codes, token);
        else
            multiply_runs(runs_of(bits, table, false, 1), product, levels, &fetch, codes, token);
    }
}

APART void runs_vector(const pm_tile_product *product) {
    tile_scales levels;
    decode_scales(product, &levels);
#define MULTIPLY(bits, table) multiply_packed_runs(bits, table, product, &levels)
    FOR_CODES(product->form, MULTIPLY);
#undef MULTIPLY
}

INLINE void multiply_panel_runs(bool short_segments, const pm_tile_product *product,
                                const tile_scales *levels, fetcher fetch, const uint8_t *panel){
#define MULTIPLY(size, first)                                                                      \
    multiply_runs(runs_of(8, false, short_segments, size), product, levels, &fetch, panel, first)
    FOR_GROUPS(product->tokens, 2, RUN_TOKENS, MULTIPLY)
#undef MULTIPLY
}

APART void runs_panel(const pm_tile_product *product) {
    tile_scales levels;
    words expanded[PANEL_VECTORS];
    decode_scales(product, &levels);
    bool expands = product->form->scheme.bits < 8;
    fetcher fetch = start_fetching(product, expands + pm_divide_up(product->tokens, RUN_TOKENS));
    if (expands) fetch = expand_codes(product, fetch, expanded);
    const uint8_t *panel = expands ? (const uint8_t *)expanded : product->w + product->plan->codes;
    if (product->form->segment < PM_CHUNK_COLUMNS)
        multiply_panel_runs(true, product, &levels, fetch, panel);
    else
        multiply_panel_runs(false, product, &levels, fetch, panel);
    add_panel_outliers(false, product, &levels, panel);
}

#endif
