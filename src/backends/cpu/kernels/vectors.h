/* The kernels are written once, in the compiler's vector types, and compiled for each instruction
 * set. A vector's lanes are rows of W. ../kernels.h has the contract that all kernels share, and
 * ../layout.h the layout of W. A panel is a tile of W that has been decoded into the L1 cache, for
 * several tokens to use. A segment is the columns that are summed as integers before a scale is
 * applied.
 *
 * An instruction set's file defines these, includes this header, and defines the primitives below.
 *
 *     LANES           the 32-bit lanes of a vector
 *     DOT_KIND        a pm_dot_kind
 *     INT8_TOKENS     the tokens whose integer sums fit in the registers together
 *     FLOAT_TOKENS    the same for float sums
 *
 * A wide kernel multiplies WIDE_BANDS bands at once, by WIDE_TOKENS tokens in int8. If a set
 * defines those two, its FLOAT_TOKENS and INT16_TOKENS count for that many bands as well.
 *
 * TRANSPOSE_F32 may name a function that transposes LANES vectors of floats in place. TRANSPOSE_I16
 * may then do so for the two squares of 16-bit numbers in such vectors' halves. PM_DOT_PAIRS also
 * needs MADD_I16, which adds the products of a lane's two 16-bit halves. */
#ifndef PM_BACKENDS_CPU_KERNELS_VECTORS_H
#define PM_BACKENDS_CPU_KERNELS_VECTORS_H

#include "backends/cpu/kernels.h"
#include "core/numbers.h"

/* Arguments that are constants at the call specialize such a function. */
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline, unused))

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
#define WIDE_TOKENS INT8_TOKENS
#endif

enum { VECTOR_BYTES = 4 * LANES, BAND_VECTORS = PM_TILE_ROWS / LANES };
enum { MAX_VECTORS = WIDE_BANDS * BAND_VECTORS };
enum { HAS_I16_SUMS = DOT_KIND == PM_DOT_PAIRS };     /* NOLINT(misc-redundant-expression) */
enum { SIGNED_OPERANDS = DOT_KIND == PM_DOT_SIGNED }; /* NOLINT(misc-redundant-expression) */

typedef uint32_t v_u32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t v_u16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t v_i32 __attribute__((vector_size(VECTOR_BYTES)));
typedef float v_f32 __attribute__((vector_size(VECTOR_BYTES)));
typedef float f32x4 __attribute__((vector_size(4 * sizeof(float))));

/* Each of these loads one value for each lane, and widens it to 32 bits. */
INLINE v_u32 load_u8(const void *at);
INLINE v_u32 load_u16(const void *at);
INLINE v_f32 load_f16(const void *at);
INLINE v_f32 fmadd(v_f32 a, v_f32 b, v_f32 sum);
INLINE v_i32 max_i32(v_i32 a, v_i32 b);
INLINE int32_t reduce_max(v_i32 values);
/* A bit for each lane that is larger than the bound, the first lane's lowest. */
INLINE uint32_t mask_above(v_i32 values, int32_t bound);
/* Each byte of `codes` picks one of the table's 16. */
INLINE v_u32 shuffle_table(const uint8_t *table, v_u32 codes);
/* Adds the products of each lane's four bytes. */
INLINE v_u32 dot_i8(v_u32 sum, v_u32 w, v_u32 x);

INLINE v_u32 load_u32(const void *at) {
    v_u32 value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE v_f32 load_f32(const void *at) { return (v_f32)load_u32(at); }
INLINE void store_f32(void *at, v_f32 value) { memcpy(at, &value, sizeof value); }
INLINE v_u32 splat(uint32_t value) { return value + (v_u32){0}; }
INLINE v_f32 splat_f32(float value) { return value - (v_f32){0}; }
INLINE v_f32 to_f32(v_u32 value) { return __builtin_convertvector((v_i32)value, v_f32); }

INLINE v_u32 load_splat(const void *at) {
    float value; /* as a float, since that broadcast takes no arithmetic unit */
    memcpy(&value, at, sizeof value);
    return (v_u32)splat_f32(value);
}

/* The magnitudes as integers, which order them as floats do, with a NaN as the largest. */
INLINE v_i32 abs_bits(v_f32 values) { return (v_i32)values & INT32_MAX; }

INLINE v_u32 blend(v_i32 condition, v_u32 yes, v_u32 no) {
    return ((v_u32)condition & yes) | (~(v_u32)condition & no);
}

INLINE v_f32 load_as_f32(pm_dtype type, const void *array, size_t index) {
    const char *at = (const char *)array + index * pm_dtype_size(type);
    if (type == PM_F32) return load_f32(at);
    return type == PM_F16 ? load_f16(at) : (v_f32)(load_u16(at) << 16);
}

/* Fills whole vectors, with zeros after the last column. */
NOINLINE void row_to_f32(pm_dtype type, const void *row, size_t columns, float *values) {
    size_t whole = columns / LANES * LANES;
    for (size_t i = 0; i < whole; i += LANES) store_f32(values + i, load_as_f32(type, row, i));
    if (whole < columns) store_f32(values + whole, (v_f32){0});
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

/* A wide kernel's product from this band on: in place, or else in `buffer`. */
INLINE const pm_tile_product *band_of(const pm_tile_product *product, size_t band,
                                      pm_tile_product *buffer) {
    if (band == 0) return product;
    *buffer = *product;
    buffer->w += band * product->band_bytes;
    buffer->rows -= band * PM_TILE_ROWS;
    return buffer;
}

/* Tokens go through a tile in groups of `max_size`, and the rest in groups of four or fewer. If
 * `min_size` is 2, no single token is left over. */
INLINE size_t next_group(size_t left, size_t min_size, size_t max_size) {
    size_t size = left >= max_size ? max_size : pm_min(left, 4);
    return size - (min_size == 2 && left == size + 1);
}

/* Runs call(size, first) for each group, whose size is `min_size` or more. Where loops are
 * unrolled, it is a constant. */
#ifdef NEVER_UNROLLS
#define FOR_GROUPS(count, min_size, max_size, call)                                                \
    for (size_t first = 0, size; first < (count); first += size) {                                 \
        size = next_group((count)-first, min_size, max_size);                                      \
        call(size, first);                                                                         \
    }
#else
#define FOR_GROUPS(count, min_size, max_size, call)                                                \
    for (size_t first = 0, size; first < (count); first += size) {                                 \
        size = next_group((count)-first, min_size, max_size);                                      \
        if (size == (max_size))                                                                    \
            call(max_size, first);                                                                 \
        else if ((max_size) > 4 && size == 4)                                                      \
            call(pm_min(4, max_size), first);                                                      \
        else if ((max_size) > 3 && size == 3)                                                      \
            call(pm_min(3, max_size), first);                                                      \
        else if ((max_size) > 2 && size == 2)                                                      \
            call(2, first);                                                                        \
        else if ((min_size) == 1)                                                                  \
            call(1, first);                                                                        \
    }
#endif

/* The address is formed as an integer, as it may lie past the weights. */
INLINE void prefetch_lines(const void *base, size_t offset, size_t lines) {
    EACH (i, lines)
        __builtin_prefetch((const void *)((uintptr_t)base + offset + i * PM_LINE_BYTES));
}

/* Spreads a tile's prefetches evenly over its work, and keeps them in order. Bursts stall the core,
 * and gaps throw the processor's own prefetching off. */
typedef struct prefetcher {
    pm_fetch left;
    uintptr_t due;
    size_t bytes_per_chunk; /* in one traversal of the tile */
} prefetcher;

/* The kernel will go over the tile `traversals` times. A few of them leave memory time enough. */
INLINE prefetcher prefetch_start(const pm_tile_product *product, size_t traversals) {
    enum { MAX_TRAVERSALS = 6 };
    pm_fetch all = product->fetch;
    uint32_t turns = product->plan->chunks * (uint32_t)pm_min(traversals, MAX_TRAVERSALS);
    return (prefetcher){all, all.at, (uint32_t)(all.end - all.at) / turns + 1};
}

/* A kernel calls this `parts` times for each chunk. */
INLINE void prefetch_next(prefetcher *self, size_t parts) {
    self->due = pm_min(self->due + (self->bytes_per_chunk + parts - 1) / parts, self->left.end);
    for (; self->left.at < self->due; self->left.at += self->left.step)
        EACH (i, PM_FETCH_LINES)
            __builtin_prefetch((const void *)(self->left.at + i * self->left.stride));
}

#endif
