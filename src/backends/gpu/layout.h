/* How weights lie in a GPU's memory. This file is in the subset of C, GLSL and Metal that the
 * packer and the kernels all read. docs/glossary.md explains the words.
 *
 * A matrix is stored in bands of 16 rows. Rows j and j + 8 of a band are a pair. Along k, 16
 * columns are a chunk and four chunks are a step. A packet is one chunk of one pair: 32 codes,
 * which fill `bits` words and are what one lane decodes at a time. A chunk never crosses a
 * quantization group, so the lane needs only one scale for each row. A band has these sections:
 *
 *     codes      [step][plane][pair][chunk of the step]
 *     groups     [group][pair]        A record with both rows' scales and offsets.
 *     outer      [256 columns][pair]  The super-block's f16 scales of both rows, and then its
 *                                     offsets. Only formats with two levels of scales have them.
 *     zeros      [group][pair]        Both rows' zero points, the first row's in the low bits.
 *                                     Formats that have them have no offsets, and no outer section.
 *     prescales  [pair]               For each row, a power of two that brings its scales to the
 *                                     top of f16's range: both square roots as f16, and then
 *                                     both prescales as bf16.
 *
 * A plane holds 4, 2 or 1 of each packet's words, with the lowest bits of the codes in the first
 * plane. 8-bit codes take two planes of 4. Four consecutive codes of a row are a quad. They lie one
 * in each byte of a word, in the order 0, 2, 1, 3, so that a mask gives either the operand of an
 * integer dot product or two f16s. Quad 2 * i + r starts at column 4 * i of the pair's row r. In a
 * field with b bits for each code, it lies in word quad * b / 8, shifted by quad * b % 8.
 *
 * A band of dense weights holds plain rows, padded to whole chunks, and then the prescales. */
#ifndef PM_BACKENDS_GPU_LAYOUT_H
#define PM_BACKENDS_GPU_LAYOUT_H

#ifdef GL_core_profile
#define SHARED_FUNCTION
#define uint32_t uint
#elif defined(__METAL_VERSION__)
#define SHARED_FUNCTION static inline
#else
#include <stdbool.h>
#include <stdint.h>
#define SHARED_FUNCTION static inline
#endif

#define BAND_ROWS 16U
#define BAND_PAIRS 8U
#define CHUNK_COLUMNS 16U
#define STEP_CHUNKS 4U
#define STEP_COLUMNS 64U
#define STEP_PACKETS 32U
#define OUTER_COLUMNS 256U
/* A band is also padded to a multiple of this, which is the unit in which DRAM is read. */
#define PRESCALE_BYTES 64U

/* These are the values of pm_code_kind. */
#define CODE_INTEGER 0U
#define CODE_TABLE 1U
#define CODE_E4M3 2U
#define CODE_F16 3U
#define CODE_BF16 4U
#define CODE_F32 5U

/* These are the values of pm_scale_kind, each with the contents of its record. The letters a and b
 * are the scales of the pair's two rows, and A and B are their offsets. */
#define SCALE_NONE 0U
#define SCALE_F16 1U   /* halves a b [A B] */
#define SCALE_BF16 2U  /* likewise */
#define SCALE_F32 3U   /* words a b [A B] */
#define SCALE_E8M0 4U  /* two pairs share a word of bytes: a0 a1 b0 b1 */
#define SCALE_E4M3 5U  /* likewise */
#define SCALE_INT8 6U  /* likewise */
#define SCALE_UINT8 7U /* bytes a A b B */
#define SCALE_UINT4 8U /* as SCALE_INT8, with the offset in the high nibble */

SHARED_FUNCTION uint32_t divide_up(uint32_t value, uint32_t divisor) {
    return (value + divisor - 1U) / divisor;
}

SHARED_FUNCTION uint32_t record_bytes(uint32_t scale, bool has_offset) {
    if (scale == SCALE_F16 || scale == SCALE_BF16) return has_offset ? 8U : 4U;
    if (scale == SCALE_F32) return has_offset ? 16U : 8U;
    return scale == SCALE_UINT8 ? 4U : 2U;
}

SHARED_FUNCTION uint32_t outer_record_bytes(uint32_t scale, bool has_offset) {
    if (scale < SCALE_INT8) return 0U;
    return has_offset ? 8U : 4U;
}

SHARED_FUNCTION uint32_t zero_record_bytes(uint32_t zero_bits) { return zero_bits / 4U; }

/* A code of 3, 5 or 6 bits is split into two fields. This is the width of the one that holds its
 * low bits. */
#define low_field_bits(bits) ((bits) == 8U ? 8U : (bits) >= 4U ? 4U : (bits) >= 2U ? 2U : 1U)
#define first_plane_words(bits) ((bits) == 8U ? 4U : low_field_bits(bits))

SHARED_FUNCTION uint32_t step_bytes(uint32_t bits) { return STEP_PACKETS * 4U * bits; }

SHARED_FUNCTION uint32_t group_count(uint32_t group, uint32_t k) {
    return group == 0U ? 1U : divide_up(divide_up(k, STEP_COLUMNS) * STEP_COLUMNS, group);
}

#endif
