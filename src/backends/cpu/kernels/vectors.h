/* The kernels are written once, in the compiler's vector types, and compiled for each instruction
 * set. Its file defines these, includes this header, and defines the primitives declared below.
 *
 *     LANES            rows in one vector
 *     DOT_KIND         a pm_dot_kind
 *     INTEGER_TOKENS   tokens whose sums fit in the registers together
 *     FLOAT_TOKENS
 *
 * A set with wide kernels also defines their WIDE_BANDS and WIDE_TOKENS. That many tokens' integer
 * sums and totals fit in the registers. FLOAT_TOKENS and SHORT_TOKENS then count for those bands.
 *
 * OWN_TRANSPOSE may name a function that transposes LANES vectors of floats in place.
 * OWN_SHORT_TRANSPOSE may then do so for the two squares of 16-bit numbers in such vectors' halves.
 * PM_DOT_PAIRS also needs MULTIPLY_HALVES, which adds the products of a lane's two 16-bit halves.
 */
#ifndef PM_BACKENDS_CPU_KERNELS_VECTORS_H
#define PM_BACKENDS_CPU_KERNELS_VECTORS_H

#include "backends/cpu/kernels.h"
#include "core/numbers.h"

/* Arguments that are constants at the call specialize such a function. */
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline, unused))

/* Unrolling keeps arrays of vectors in registers. Sanitizers keep them in memory anyway, and would
 * take minutes over the unrolled code. */
#if defined(__SANITIZE_ADDRESS__) || defined(__clang_analyzer__) || defined(PM_ROLLED)
#define UNROLLED
#define NEVER_UNROLLS
#elif defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define EACH(index, count) UNROLLED for (size_t index = 0; (index) < (count); (index)++)

#ifndef WIDE_BANDS
#define WIDE_BANDS 1
#define WIDE_TOKENS INTEGER_TOKENS
#endif

enum { VECTOR_BYTES = 4 * LANES, BAND_VECTORS = PM_TILE_ROWS / LANES };
enum { MOST_VECTORS = WIDE_BANDS * BAND_VECTORS };
enum { IN_PAIRS = DOT_KIND == PM_DOT_PAIRS };         /* NOLINT(misc-redundant-expression) */
enum { SIGNED_OPERANDS = DOT_KIND == PM_DOT_SIGNED }; /* NOLINT(misc-redundant-expression) */

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef float four_floats __attribute__((vector_size(4 * sizeof(float))));

/* One value for each lane, widened. */
INLINE words load_bytes(const void *at);
INLINE words load_shorts(const void *at);
INLINE floats load_halves(const void *at);
INLINE floats multiply_add(floats a, floats b, floats sum);
INLINE ints larger(ints a, ints b);
INLINE int32_t largest_lane(ints values);
/* A bit for each lane that is larger than the bound, the first lane's lowest. */
INLINE uint32_t lanes_above(ints values, int32_t bound);
/* Each byte of `codes` picks one of the table's 16. */
INLINE words look_up(const uint8_t *table, words codes);
/* Adds the products of each lane's four bytes. */
INLINE words dot(words sum, words w, words x);

INLINE words load_words(const void *at) {
    words value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE floats load_floats(const void *at) { return (floats)load_words(at); }
INLINE void store_floats(void *at, floats value) { memcpy(at, &value, sizeof value); }
INLINE words repeat(uint32_t value) { return value + (words){0}; }
INLINE floats repeat_float(float value) { return value - (floats){0}; }
INLINE floats to_floats(words value) { return __builtin_convertvector((ints)value, floats); }

INLINE words repeat_from(const void *at) {
    float value; /* as a float, since that broadcast takes no arithmetic unit */
    memcpy(&value, at, sizeof value);
    return (words)repeat_float(value);
}

/* As integers, among which a NaN is the largest. */
INLINE ints size_of(floats values) { return (ints)values & INT32_MAX; }

INLINE words choose(ints condition, words yes, words no) {
    return ((words)condition & yes) | (~(words)condition & no);
}

INLINE floats load_typed(pm_dtype type, const void *array, size_t index) {
    const char *at = (const char *)array + index * pm_dtype_size(type);
    if (type == PM_F32) return load_floats(at);
    return type == PM_F16 ? load_halves(at) : (floats)(load_shorts(at) << 16);
}

/* Fills whole vectors, with zeros after the last column. */
APART void widen_row(pm_dtype type, const void *row, size_t columns, float *values) {
    size_t whole = columns / LANES * LANES;
    for (size_t i = 0; i < whole; i += LANES) store_floats(values + i, load_typed(type, row, i));
    if (whole < columns) store_floats(values + whole, (floats){0});
    for (size_t i = whole; i < columns; i++) values[i] = pm_load_float(type, row, i);
}

/* A kernel counts its vectors through all its bands. */
/* NOLINTNEXTLINE(bugprone-branch-clone): they are alike in a set with no wide kernels */
INLINE size_t bands_of(bool wide) { return wide ? WIDE_BANDS : 1; }
INLINE size_t vectors_of(bool wide) { return bands_of(wide) * BAND_VECTORS; }

/* `token` is that token's sums in the first band. */
INLINE float *sums_at(const pm_tile_product *product, pm_band_sums *token, size_t vector) {
    return token[vector / BAND_VECTORS * product->tokens] + vector % BAND_VECTORS * LANES;
}

/* A wide kernel's product from this band on: in place, or else in `spare`. */
INLINE const pm_tile_product *band_of(const pm_tile_product *product, size_t band,
                                      pm_tile_product *spare) {
    if (band == 0) return product;
    *spare = *product;
    spare->w += band * product->band_bytes;
    spare->rows -= band * PM_TILE_ROWS;
    return spare;
}

/* Tokens go through a tile in groups of `most`, and the rest in groups of four or fewer. If `least`
 * is 2, no lone token is left over. */
INLINE size_t next_group(size_t left, size_t least, size_t most) {
    size_t size = left >= most ? most : pm_min(left, 4);
    return size - (least == 2 && left == size + 1);
}

/* Runs call(size, first) for each group, whose size is `least` or more. Where loops are unrolled,
 * it is a constant. */
#ifdef NEVER_UNROLLS
#define FOR_GROUPS(count, least, most, call)                                                       \
    for (size_t first = 0, size; first < (count); first += size) {                                 \
        size = next_group((count)-first, least, most);                                             \
        call(size, first);                                                                         \
    }
#else
#define FOR_GROUPS(count, least, most, call)                                                       \
    for (size_t first = 0, size; first < (count); first += size) {                                 \
        size = next_group((count)-first, least, most);                                             \
        if (size == (most))                                                                        \
            call(most, first);                                                                     \
        else if ((most) > 4 && size == 4)                                                          \
            call(pm_min(4, most), first);                                                          \
        else if ((most) > 3 && size == 3)                                                          \
            call(pm_min(3, most), first);                                                          \
        else if ((most) > 2 && size == 2)                                                          \
            call(2, first);                                                                        \
        else if ((least) == 1)                                                                     \
            call(1, first);                                                                        \
    }
#endif

/* The address is formed as an integer, as it may lie past the weights. */
INLINE void fetch_lines(const void *base, size_t offset, size_t lines) {
    EACH (i, lines)
        __builtin_prefetch((const void *)((uintptr_t)base + offset + i * PM_LINE_BYTES));
}

/* Spreads a tile's fetches evenly over its work, and keeps them in order. Bursts stall the core,
 * and gaps throw the processor's own prefetching off. */
typedef struct fetcher {
    pm_fetch left;
    uintptr_t due;
    size_t pace; /* for one chunk of one sweep */
} fetcher;

/* The kernel will go over the tile `sweeps` times. A few of them leave memory time enough. */
INLINE fetcher start_fetching(const pm_tile_product *product, size_t sweeps) {
    enum { MOST_SWEEPS = 6 };
    pm_fetch all = product->fetch;
    uint32_t turns = product->plan->chunks * (uint32_t)pm_min(sweeps, MOST_SWEEPS);
    return (fetcher){all, all.at, (uint32_t)(all.end - all.at) / turns + 1};
}

/* After one in `parts` of a chunk. */
INLINE void keep_fetching(fetcher *self, size_t parts) {
    self->due = pm_min(self->due + (self->pace + parts - 1) / parts, self->left.end);
    for (; self->left.at < self->due; self->left.at += self->left.step)
        EACH (i, PM_FETCH_LINES)
            __builtin_prefetch((const void *)(self->left.at + i * self->left.stride));
}

#endif
