/* How Vulkan keeps the formats that take less than one code for each weight: those with a codebook
 * of vectors, and ternary ones. This file is in the subset of C and GLSL that both read.
 *
 * Their k is a multiple of 256. A band is that of layout.h with other planes, and with no groups
 * section: the outer section has both rows' f16 scales, and the packets hold all else. A step has
 * these planes, each as [pair][chunk of the step], of which a format leaves out those it has no
 * bits for:
 *
 *     indices  1 or 2 words  The low byte of each vector's index.
 *     signs    1 word        Bit q of each byte is a sign of quad q, in a quad's order of bytes.
 *     half     16 bits       The next 16 of the packet's extra bits.
 *     small    8 or 4 bits   The last of them.
 *
 * Here quad q is the first or, from q = 4 on, the second half of the eight columns that start at
 * column 8 * (q / 2 % 2) of row q % 2. Vectors have the number of their first quad.
 *
 * The extra bits are the high bits of each index, a bit for each vector that may be lowered, and
 * then a nibble s for each row's scale of 2s + 1. With SHARED_SCALES the two packets of a group
 * hold one row's nibble each. If signs are even, each vector's last sign follows from the others,
 * and the top four bits of their word hold the first four extra bits instead.
 *
 * A ternary packet has no indices. Each byte of its word is a fraction of 256, whose digits in base
 * 3 are that byte of the quads 0 to 4. Its 20 extra bits are four fractions of 32 for the others.
 */
#ifndef PM_VULKAN_VECTORS_H
#define PM_VULKAN_VECTORS_H

/* After the first, these are the values of pm_variation plus 1. */
#define VECTORS_NONE 0U
#define VECTORS_SIGNED 1U
#define VECTORS_EVENLY_SIGNED 2U
#define VECTORS_LOWERED 3U
#define VECTORS_MIRRORED 4U /* the top bit of a scale's nibble lowers its whole group */
#define VECTORS_TERNARY 5U

/* The kernels decode packets to integer codes of this many bits, and go on as for any format. */
#define DECODED_BITS 7U
#define DECODED_ZERO 64U

/* An entry of a codebook with signs has such a code in each byte, in a quad's order, and a word for
 * each quad. Any other entry is one word, whose bytes have the canonical codes of the first quad
 * from bit 3 on, and those of the second from bit 5 on. */
#define has_signs(vectors) ((vectors) == VECTORS_SIGNED || (vectors) == VECTORS_EVENLY_SIGNED)

/* A codebook's address is a multiple of this, so that 32 of its bits fit in one argument. The top
 * 16 bits are a constant, which stays the same from run to run. */
#define CODEBOOK_ALIGNMENT 65536U

/* The largest scale that a nibble stands for. Prescales allow for it in every group. */
#define LARGEST_ODD_SCALE 31U

SHARED_FUNCTION uint32_t vector_step_bytes(uint32_t packet_bits) {
    return STEP_PACKETS * packet_bits / 8U;
}

/* With its outer scales. */
SHARED_FUNCTION uint32_t vector_tile_bytes(uint32_t packet_bits) {
    return OUTER_COLUMNS / STEP_COLUMNS * vector_step_bytes(packet_bits) + BAND_PAIRS * 4U;
}

#endif
