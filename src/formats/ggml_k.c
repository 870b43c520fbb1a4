/* ggml's K-quants and IQ4_XS: blocks of 256 weights, with small integer scales under an f16 one. */
#include "formats/block.h"

static void read_q2_k(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    uint8_t pairs[16];
    memcpy(pairs, block, sizeof pairs);
    for (size_t g = 0; g < 16; g++) {
        strip->scales[g] = pairs[g] & 15;
        strip->offsets[g] = pairs[g] >> 4;
    }
}

static void write_q2_k(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 16; g++) block[g] = (uint8_t)(strip->scales[g] | strip->offsets[g] << 4);
}

/* Q3_K and IQ4_XS store their signed scales in six bits, with 32 added. */
static uint32_t remove_bias(uint32_t stored) { return (stored - 32) & 0xff; }
static uint32_t add_bias(uint32_t scale) { return (scale + 32) & 63; }

static void read_q3_k(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    uint8_t stored[16];
    for (size_t four = 0; four < 4; four++) {
        uint64_t low = pm_load(block + 96 + 4 * (four % 2), 4) >> 4 * (four / 2) & 0x0f0f0f0f;
        uint64_t high = pm_load(block + 104, 4) >> 2 * four & 0x03030303;
        pm_store(stored + 4 * four, 4, low | high << 4);
    }
    for (size_t g = 0; g < 16; g++) strip->scales[g] = remove_bias(stored[g]);
}

static void write_q3_k(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 16; g++) {
        uint32_t stored = add_bias(strip->scales[g]);
        block[96 + g % 8] |= (uint8_t)((stored & 15) << 4 * (g / 8));
        block[104 + g % 4] |= (uint8_t)(stored >> 4 << 2 * (g / 4));
    }
}

/* Q4_K and Q5_K: the first four scales and offsets each have a byte, whose two spare bits top up
 * the nibbles of the last four. */
static void read_q4_k(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 4; g++) {
        uint32_t scale = block[4 + g], offset = block[8 + g], nibbles = block[12 + g];
        strip->scales[g] = scale & 63;
        strip->offsets[g] = offset & 63;
        strip->scales[g + 4] = (nibbles & 15) | scale >> 6 << 4;
        strip->offsets[g + 4] = nibbles >> 4 | offset >> 6 << 4;
    }
}

static void write_q4_k(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 4; g++) {
        uint32_t scale = strip->scales[g + 4], offset = strip->offsets[g + 4];
        block[4 + g] = (uint8_t)(strip->scales[g] | scale >> 4 << 6);
        block[8 + g] = (uint8_t)(strip->offsets[g] | offset >> 4 << 6);
        block[12 + g] = (uint8_t)((scale & 15) | offset << 4);
    }
}

static void read_q6_k(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 16; g++) strip->scales[g] = block[192 + g];
}

static void write_q6_k(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 16; g++) block[192 + g] = (uint8_t)strip->scales[g];
}

static void read_iq4_xs(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    uint32_t high = (uint32_t)pm_load(block + 2, 2), low = (uint32_t)pm_load(block + 4, 4);
    for (size_t g = 0; g < 8; g++)
        strip->scales[g] = remove_bias((low >> 4 * g & 15) | (high >> 2 * g & 3) << 4);
}

static void write_iq4_xs(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint32_t stored = add_bias(strip->scales[g]);
        pm_store_or(block + 2, 2, stored >> 4 << 2 * g);
        pm_store_or(block + 4, 4, (stored & 15) << 4 * g);
    }
}

#define SIGNED(bits_)                                                                              \
    {                                                                                              \
        .scale = PM_SCALE_INT8, .bits = (bits_), .group = 16, .zero = (1 << (bits_)) / 2,          \
        .factor = 1                                                                                \
    }
#define AFFINE(scale_, bits_, group_)                                                              \
    { .scale = (scale_), .bits = (bits_), .group = (group_), .has_offset = true, .factor = 1 }

const pm_format pm_ggml_k_formats[] = {
    {"q2_K", AFFINE(PM_SCALE_UINT4, 2, 16), 256, 10,
     PM_BLOCKS(.bytes = 84, .planes = {{16, 2, 32, 0}}, .scale_at = 80, .offset_at = 82,
               .read = read_q2_k, .write = write_q2_k)},
    {"q3_K", SIGNED(3), 256, 11,
     PM_BLOCKS(.bytes = 110, .planes = {{32, 2, 32, 0}, {0, 1, 32, 2}}, .scale_at = 108,
               .read = read_q3_k, .write = write_q3_k)},
    {"q4_K", AFFINE(PM_SCALE_UINT8, 4, 32), 256, 12,
     PM_SEARCHED_BLOCKS(63, .bytes = 144, .planes = {{16, 4, 32, 0}}, .offset_at = 2,
                        .read = read_q4_k, .write = write_q4_k)},
    {"q5_K", AFFINE(PM_SCALE_UINT8, 5, 32), 256, 13,
     PM_SEARCHED_BLOCKS(63, .bytes = 176, .planes = {{48, 4, 32, 0}, {16, 1, 32, 4}},
                        .offset_at = 2, .read = read_q4_k, .write = write_q4_k)},
    {"q6_K", SIGNED(6), 256, 14,
     PM_SEARCHED_BLOCKS(-128, .bytes = 210, .planes = {{0, 4, 64, 0}, {128, 2, 32, 4}},
                        .scale_at = 208, .read = read_q6_k, .write = write_q6_k)},
    {"iq4_xs", PM_TABLE_SCHEME(PM_SCALE_INT8, 4, 32, 1, PM_IQ4_TABLE), 256, 23,
     PM_SEARCHED_BLOCKS(-32, .bytes = 136, .planes = {{8, 4, 16, 0}}, .read = read_iq4_xs,
                        .write = write_iq4_xs)},
    {.name = ""},
};
