/* How weights lie in memory for the CUDA kernels. This file is in the subset of C and CUDA C++ that
 * the packer and the kernels both read. docs/glossary.md explains the words.
 *
 * Columns keep their natural order, so that a bulk copy can fetch x as it is. A band is a run of
 * blocks, so that one copy fetches codes and scales together. A block has the fewest whole steps
 * that hold whole groups and a whole outer scale:
 *
 *     codes    [step][plane][lane]   A plane holds 4, 2 or 1 of each lane's `bits` words.
 *     records  [unit][pair][group]   A unit is a step, or a group if that is longer. A record has
 *                                    the scales of the pair's two rows, and then their offsets.
 *     outer    [pair]                Likewise, as f16, in formats with two levels of scales.
 *     zeros    [pair][group][row]    Zero points, in formats that have no offsets or outer scales.
 *
 * After the blocks come the records and zero points of groups that are whole rows, and the band's
 * last 64 bytes are its rows' prescales as f32. A block of dense weights is one step of each row in
 * turn.
 *
 * A lane's 32 codes of a step become the 16 registers of its operand A, each with two f16s.
 * Register i of lane 4 * pair + t is for row pair + 8 * (i % 2) and the columns from
 * 8 * (i / 2) + 2 * t. Its two codes lie 16 bits apart, so one mask takes both. */
#ifndef PM_CUDA_LAYOUT_H
#define PM_CUDA_LAYOUT_H

#ifdef __cplusplus
#define SHARED_FUNCTION __device__ constexpr
#else
#include <stdbool.h>
#include <stdint.h>
#define SHARED_FUNCTION static inline
#endif

enum {
    LANES = 32,
    BAND_ROWS = 16,
    BAND_PAIRS = 8,
    CHUNK_COLUMNS = 16,
    STEP_COLUMNS = 64,
    STEP_REGISTERS = 16,
    OUTER_COLUMNS = 256,
    PRESCALE_BYTES = 64
};

/* These are the values of pm_code_kind and of pm_scale_kind. */
enum { CODE_INTEGER, CODE_TABLE, CODE_E4M3, CODE_F16, CODE_BF16, CODE_F32 };
enum {
    SCALE_NONE,
    SCALE_F16,
    SCALE_BF16,
    SCALE_F32,
    SCALE_E8M0,
    SCALE_E4M3,
    SCALE_INT8,
    SCALE_UINT8,
    SCALE_UINT4 /* A row's offset is the high nibble of its scale's byte. */
};

/* The part of a pm_scheme that decides the layout. */
typedef struct pm_cuda_format {
    uint32_t code, bits, scale, group;
    bool has_offset;
    uint32_t zero_bits;
} pm_cuda_format;

SHARED_FUNCTION uint32_t divide_up(uint32_t value, uint32_t divisor) {
    return (value + divisor - 1U) / divisor;
}

SHARED_FUNCTION bool is_dense(pm_cuda_format format) { return format.code >= CODE_F16; }
SHARED_FUNCTION bool has_outer(pm_cuda_format format) { return format.scale >= SCALE_INT8; }

SHARED_FUNCTION uint32_t scale_bytes(pm_cuda_format format) {
    return format.scale == SCALE_F32 ? 4U : format.scale <= SCALE_BF16 ? 2U : 1U;
}

SHARED_FUNCTION uint32_t record_bytes(pm_cuda_format format) {
    bool stores_offsets = format.has_offset && format.scale != SCALE_UINT4 && !format.zero_bits;
    return (stores_offsets ? 4U : 2U) * scale_bytes(format);
}

SHARED_FUNCTION uint32_t outer_record_bytes(pm_cuda_format format) {
    return !has_outer(format) ? 0U : format.has_offset ? 8U : 4U;
}

SHARED_FUNCTION uint32_t unit_columns(pm_cuda_format format) {
    return format.group > STEP_COLUMNS ? format.group : (uint32_t)STEP_COLUMNS;
}

SHARED_FUNCTION uint32_t block_columns(pm_cuda_format format) {
    return has_outer(format) ? (uint32_t)OUTER_COLUMNS : unit_columns(format);
}

/* A pair's zero points for one unit. With at least two bytes, blocks stay aligned to 16. */
SHARED_FUNCTION uint32_t zeros_bytes(pm_cuda_format format) {
    uint32_t groups = format.group ? unit_columns(format) / format.group : 1U;
    return divide_up(groups * format.zero_bits, 8U) * 2U;
}

SHARED_FUNCTION uint32_t step_bytes(pm_cuda_format format) { return LANES * 4U * format.bits; }

/* These three are offsets in a block. */
SHARED_FUNCTION uint32_t records_at(pm_cuda_format format) {
    return block_columns(format) / STEP_COLUMNS * step_bytes(format);
}

SHARED_FUNCTION uint32_t outer_at(pm_cuda_format format) {
    uint32_t groups = format.group ? block_columns(format) / format.group : 0U;
    return records_at(format) + groups * BAND_PAIRS * record_bytes(format);
}

SHARED_FUNCTION uint32_t block_bytes(pm_cuda_format format) {
    uint32_t zeros = format.group ? zeros_bytes(format) : 0U;
    return outer_at(format) + BAND_PAIRS * (outer_record_bytes(format) + zeros);
}

/* Where a band's blocks end. */
SHARED_FUNCTION uint64_t blocks_bytes(pm_cuda_format format, uint32_t k) {
    return (uint64_t)divide_up(k, block_columns(format)) * block_bytes(format);
}

/* A row's prescale is the power of two that brings a bound with this exponent just under 2^15. The
 * kernels multiply it by 2^-24 to 2^8, and it must stay a normal float. */
SHARED_FUNCTION uint32_t prescale_bits(int32_t bound_exponent) {
    enum { LOWEST = -102, HIGHEST = 118, F32_BIAS = 127 };
    int32_t exponent = 14 - bound_exponent;
    exponent = exponent < LOWEST ? LOWEST : exponent > HIGHEST ? HIGHEST : exponent;
    return (uint32_t)(exponent + F32_BIAS) << 23;
}

/* A code of 3, 5 or 6 bits has its low bits in one field and the rest in another. Register i has
 * its low field from bit i * width of the words' low halves. The high fields follow in the last
 * words, at the same bits but for a shift that is the same for a whole word of low fields. */
SHARED_FUNCTION uint32_t low_field_bits(uint32_t bits) {
    return bits == 8U ? 8U : bits >= 4U ? 4U : bits >= 2U ? 2U : 1U;
}

SHARED_FUNCTION uint32_t high_field_word(uint32_t bits, uint32_t low_word) {
    return low_field_bits(bits) + low_word * (bits - low_field_bits(bits)) / low_field_bits(bits);
}

SHARED_FUNCTION uint32_t high_field_shift(uint32_t bits, uint32_t low_word) {
    return low_word * (bits - low_field_bits(bits)) % low_field_bits(bits);
}

SHARED_FUNCTION uint32_t first_plane_words(uint32_t bits) {
    return bits == 8U ? 4U : low_field_bits(bits);
}

#endif
