/* The resident layout on GPUs, in the subset of C, GLSL and Metal that packer and kernels read.
 *
 * A band holds 16 rows. Rows j and j + 8 are a pair, 16 columns are a run, and four runs are a
 * step. A slot is one pair's run: 32 codes, which fill `bits` words and are what one lane decodes
 * at a time. Its codes lie in one group, so the lane needs one scale for each row.
 *
 *     codes    [step][plane][pair][run of the step]
 *     groups   [group][pair]          a record with both rows' scales and offsets
 *     outer    [256 columns][pair]    f16 scales of both rows, then offsets; for two levels only
 *     gains    [pair]                 for each row a power of two that brings its scales to the top
 *                                     of f16's range: both square roots as f16, then both as bf16
 *
 * A plane holds 4, 2 or 1 of the slot's words, the lowest bits of the codes first; 8-bit codes take
 * two planes of 4. Four consecutive codes of a row are a quad, one in each byte of a word, in the
 * order 0, 2, 1, 3. A mask then gives either the operand of an integer dot product or two f16s.
 * Quad 2 * i + r holds columns 4 * i and on of the pair's row r, and in a field of b bits a code it
 * lies in word quad * b / 8, shifted by quad * b % 8.
 *
 * Dense weights are plain rows, padded to whole runs, and then the gains. */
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
#define PRESCALE_BYTES 64U /* also what a band is padded to: the unit in which DRAM is read */

/* pm_code_kind */
#define CODE_INTEGER 0U
#define CODE_TABLE 1U
#define CODE_E4M3 2U
#define CODE_F16 3U
#define CODE_BF16 4U
#define CODE_F32 5U

/* pm_scale_kind, and each one's record. Letters are the pair's rows, and capitals are offsets. */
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

/* The width of the field with a code's low bits. A second field holds the rest. */
#define low_field_bits(bits) ((bits) == 8U ? 8U : (bits) >= 4U ? 4U : (bits) >= 2U ? 2U : 1U)
#define first_plane_words(bits) ((bits) == 8U ? 4U : low_field_bits(bits))

SHARED_FUNCTION uint32_t step_bytes(uint32_t bits) { return STEP_PACKETS * 4U * bits; }

SHARED_FUNCTION uint32_t group_count(uint32_t group, uint32_t k) {
    return group == 0U ? 1U : divide_up(divide_up(k, STEP_COLUMNS) * STEP_COLUMNS, group);
}

#endif
