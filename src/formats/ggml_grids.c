/* ggml's IQ1, IQ2 and IQ3 types. Their blocks index a codebook of short vectors, whose elements
 * take so few values that each becomes a small code of its own: a magnitude, with a sign bit above
 * it. A strip gets the indices too, and the back end chooses which to keep. */
#include "formats/block.h"
#include "formats/codebooks.h"

/* The index of an entry in a sorted codebook. A zero strip may ask for one that is not there, and
 * then any will do. */
static uint32_t find_entry(const uint64_t *codebook, uint32_t size, uint64_t entry) {
    uint32_t index = 0;
    for (uint32_t step = size / 2; step; step /= 2)
        index += codebook[index + step] <= entry ? step : 0;
    return index;
}

/* Notes the index of one of the strip's vectors, and returns its entry. */
static uint64_t take_entry(const uint64_t *codebook, uint64_t index, size_t vector,
                           pm_strip *strip) {
    strip->indices[vector] = (uint16_t)index;
    return codebook[index];
}

/* An "octet" is eight consecutive codes. */
static uint64_t load_octet(const pm_strip *strip, size_t octet) {
    return pm_load(strip->codes + 8 * octet, 8);
}

static void store_octet(pm_strip *strip, size_t octet, uint64_t codes) {
    pm_store(strip->codes + 8 * octet, 8, codes);
}

/* Where seven signs are stored, the eighth makes the count of negative weights even. */
#define EVEN_SIGNS(i) PM_SPREAD_BITS((i) | (0x6996 >> ((i) % 16 ^ (i) / 16) & 1) << 7)
static const uint64_t even_signs[128] = {PM_TIMES_64(EVEN_SIGNS, 0), PM_TIMES_64(EVEN_SIGNS, 64)};

static uint64_t seven_signs(uint64_t codes, uint32_t sign_bit) {
    return pm_gather_fields(codes >> sign_bit, 1) & 127;
}

/* A stored scale s means 2s + 1. */
static uint32_t odd_scale(uint64_t stored) { return 2 * (uint32_t)stored + 1; }

static void read_scale_nibbles(const uint8_t *nibbles, size_t count, pm_strip *strip) {
    uint8_t pairs[8];
    memcpy(pairs, nibbles, count / 2);
    for (size_t i = 0; i < count / 2; i++) {
        strip->scales[2 * i] = odd_scale(pairs[i] & 15);
        strip->scales[2 * i + 1] = odd_scale(pairs[i] >> 4);
    }
}

static void write_scale_nibbles(const pm_strip *strip, size_t count, uint8_t *nibbles) {
    for (size_t g = 0; g < count; g++)
        nibbles[g / 2] |= (uint8_t)(strip->scales[g] / 2 << 4 * (g % 2));
}

/* The XXS types have a word per group of 32, with four times seven signs and then the scale. */
static void read_xxs_group(uint64_t word, const uint64_t *magnitudes, uint32_t sign_bit, size_t g,
                           pm_strip *strip) {
    for (size_t i = 0; i < 4; i++)
        store_octet(strip, 4 * g + i, magnitudes[i] | even_signs[word >> 7 * i & 127] << sign_bit);
    strip->scales[g] = odd_scale(word >> 28);
}

static uint64_t xxs_word(const pm_strip *strip, uint32_t sign_bit, size_t g) {
    uint64_t word = (uint64_t)(strip->scales[g] / 2) << 28;
    for (size_t i = 0; i < 4; i++)
        word |= seven_signs(load_octet(strip, 4 * g + i), sign_bit) << 7 * i;
    return word;
}

static uint32_t find_iq2(const uint64_t *codebook, uint32_t size, const pm_strip *strip,
                         size_t octet) {
    return find_entry(codebook, size, load_octet(strip, octet) & PM_EACH_BYTE(3));
}

/* IQ3's entries have four elements, so an octet takes two. */
static uint32_t find_iq3(const uint64_t *codebook, uint32_t size, const pm_strip *strip,
                         size_t quad) {
    return find_entry(codebook, size, pm_load(strip->codes + 4 * quad, 4) & PM_EACH_BYTE(7));
}

static void read_iq2_xxs(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        const uint8_t *group = block + 2 + 8 * g;
        uint64_t magnitudes[4];
        for (size_t i = 0; i < 4; i++)
            magnitudes[i] = take_entry(pm_iq2_xxs_codebook, group[i], 4 * g + i, strip);
        read_xxs_group(pm_load(group + 4, 4), magnitudes, 2, g, strip);
    }
}

static void write_iq2_xxs(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint8_t *group = block + 2 + 8 * g;
        for (size_t i = 0; i < 4; i++)
            group[i] = (uint8_t)find_iq2(pm_iq2_xxs_codebook, 256, strip, 4 * g + i);
        pm_store(group + 4, 4, xxs_word(strip, 2, g));
    }
}

static void read_iq2_xs(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t o = 0; o < 32; o++) {
        uint64_t word = pm_load(block + 2 + 2 * o, 2);
        store_octet(strip, o,
                    take_entry(pm_iq2_xs_codebook, word & 511, o, strip) | even_signs[word >> 9]
                                                                               << 2);
    }
    read_scale_nibbles(block + 66, 16, strip);
}

static void write_iq2_xs(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t o = 0; o < 32; o++)
        pm_store(block + 2 + 2 * o, 2,
                 find_iq2(pm_iq2_xs_codebook, 512, strip, o) | seven_signs(load_octet(strip, o), 2)
                                                                   << 9);
    write_scale_nibbles(strip, 16, block + 66);
}

static void read_iq2_s(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint32_t high = block[66 + g];
        for (size_t i = 0, o = 4 * g; i < 4; i++, o++)
            store_octet(strip, o,
                        pm_spread_bits[block[34 + o]] << 2 |
                            take_entry(pm_iq2_s_codebook, block[2 + o] | (high >> 2 * i & 3) << 8,
                                       o, strip));
    }
    read_scale_nibbles(block + 74, 16, strip);
}

static void write_iq2_s(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t o = 0; o < 32; o++) {
        uint32_t entry = find_iq2(pm_iq2_s_codebook, 1024, strip, o);
        block[2 + o] = (uint8_t)entry;
        block[66 + o / 4] |= (uint8_t)(entry >> 8 << 2 * (o % 4));
    }
    pm_write_stream(strip->codes, 1, 2, PM_TILE_COLUMNS, block + 34);
    write_scale_nibbles(strip, 16, block + 74);
}

static void read_iq3_xxs(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint64_t magnitudes[4] = {0};
        for (size_t i = 0, q = 8 * g; i < 8; i++, q++)
            magnitudes[i / 2] |= take_entry(pm_iq3_xxs_codebook, block[2 + q], q, strip)
                                 << i % 2 * 32;
        read_xxs_group(pm_load(block + 66 + 4 * g, 4), magnitudes, 3, g, strip);
    }
}

static void write_iq3_xxs(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t q = 0; q < 64; q++)
        block[2 + q] = (uint8_t)find_iq3(pm_iq3_xxs_codebook, 256, strip, q);
    for (size_t g = 0; g < 8; g++) pm_store(block + 66 + 4 * g, 4, xxs_word(strip, 3, g));
}

static void read_iq3_s(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint32_t high = block[66 + g];
        for (size_t i = 0, o = 4 * g; i < 4; i++, o++, high >>= 2) {
            uint64_t first =
                take_entry(pm_iq3_s_codebook, block[2 + 2 * o] | (high & 1) << 8, 2 * o, strip);
            uint64_t second =
                take_entry(pm_iq3_s_codebook, block[3 + 2 * o] | (high & 2) << 7, 2 * o + 1, strip);
            store_octet(strip, o, pm_spread_bits[block[74 + o]] << 3 | first | second << 32);
        }
    }
    read_scale_nibbles(block + 106, 8, strip);
}

static void write_iq3_s(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t q = 0; q < 64; q++) {
        uint32_t entry = find_iq3(pm_iq3_s_codebook, 512, strip, q);
        block[2 + q] = (uint8_t)entry;
        block[66 + q / 8] |= (uint8_t)(entry >> 8 << q % 8);
    }
    pm_write_stream(strip->codes, 1, 3, PM_TILE_COLUMNS, block + 74);
    write_scale_nibbles(strip, 8, block + 106);
}

/* IQ1's values are t + 1/8 or t - 1/8, for t from -1 to 1. IQ1_S chooses once per scale, and as
 * t - 1/8 is -(-t + 1/8), a negative scale over mirrored codes saves a bit. */
static uint64_t mirror(uint64_t codes, uint64_t negative) {
    /* 2 - code in each byte if `negative` is 1, with no branch to mispredict. */
    return (codes ^ -negative) + (-negative & (PM_EACH_BYTE(2) + 1));
}

static void read_iq1_s(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint64_t word = pm_load(block + 34 + 2 * g, 2), negative = word >> 15;
        for (size_t i = 0, o = 4 * g; i < 4; i++, o++) {
            uint64_t entry = block[2 + o] | (word >> 3 * i & 7) << 8;
            store_octet(strip, o, mirror(take_entry(pm_iq1_codebook, entry, o, strip), negative));
        }
        strip->scales[g] = odd_scale(word >> 12 & 7) ^ (uint32_t)negative * 0xfe;
    }
}

static void write_iq1_s(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t g = 0; g < 8; g++) {
        uint64_t negative = strip->scales[g] >> 7;
        uint64_t word = negative << 15 | (strip->scales[g] ^ negative * 0xfe) / 2 << 12;
        for (size_t i = 0, o = 4 * g; i < 4; i++, o++) {
            uint32_t entry =
                find_entry(pm_iq1_codebook, 2048, mirror(load_octet(strip, o), negative));
            block[2 + o] = (uint8_t)entry;
            word |= entry >> 8 << 3 * i;
        }
        pm_store(block + 34 + 2 * g, 2, word);
    }
}

/* IQ1_M chooses once per octet, in the code's third bit. Four words each hold four scales, and a
 * nibble of the outer scale. */
static void read_iq1_m(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    static const uint64_t choices[2] = {0, PM_EACH_BYTE(4)};
    for (size_t g = 0; g < 16; g++) {
        uint32_t nibbles = block[32 + g];
        for (size_t o = 2 * g; o < 2 * g + 2; o++, nibbles >>= 4)
            store_octet(strip, o,
                        take_entry(pm_iq1_codebook, block[o] | (nibbles & 7) << 8, o, strip) |
                            choices[nibbles >> 3 & 1]);
    }
    uint64_t outer = 0;
    for (size_t w = 0; w < 4; w++) {
        uint64_t word = pm_load(block + 48 + 2 * w, 2);
        for (size_t i = 0; i < 4; i++) strip->scales[4 * w + i] = odd_scale(word >> 3 * i & 7);
        outer |= word >> 12 << 4 * w;
    }
    strip->outer_scale = (uint16_t)outer;
}

static void write_iq1_m(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    for (size_t o = 0; o < 32; o++) {
        uint32_t entry = find_iq2(pm_iq1_codebook, 2048, strip, o);
        block[o] = (uint8_t)entry;
        block[32 + o / 2] |=
            (uint8_t)((entry >> 8 | (strip->codes[8 * o] & 4) << 1) << 4 * (o % 2));
    }
    for (size_t w = 0; w < 4; w++) {
        uint32_t word = (uint32_t)(strip->outer_scale >> 4 * w & 15) << 12;
        for (size_t i = 0; i < 4; i++) word |= strip->scales[4 * w + i] / 2 << 3 * i;
        pm_store(block + 48 + 2 * w, 2, word);
    }
}

static const pm_codebook iq1_s = {pm_iq1_codebook, 8, 11, PM_VARIATION_MIRRORED};
static const pm_codebook iq1_m = {pm_iq1_codebook, 8, 11, PM_VARIATION_LOWERED};
static const pm_codebook iq2_xxs = {pm_iq2_xxs_codebook, 8, 8, PM_VARIATION_EVEN_SIGNS};
static const pm_codebook iq2_xs = {pm_iq2_xs_codebook, 8, 9, PM_VARIATION_EVEN_SIGNS};
static const pm_codebook iq2_s = {pm_iq2_s_codebook, 8, 10, PM_VARIATION_SIGNS};
static const pm_codebook iq3_xxs = {pm_iq3_xxs_codebook, 4, 8, PM_VARIATION_EVEN_SIGNS};
static const pm_codebook iq3_s = {pm_iq3_s_codebook, 4, 9, PM_VARIATION_SIGNS};

#define GRID(codebook_, bits_, group_, factor_, ...)                                               \
    {                                                                                              \
        .code = PM_CODE_TABLE, .scale = PM_SCALE_INT8, .bits = (bits_), .group = (group_),         \
        .table = {__VA_ARGS__}, .factor = (factor_), .codebook = &(codebook_)                      \
    }
#define IQ2(codebook, group) GRID(codebook, 3, group, 0.125f, 8, 25, 43, 0, -8, -25, -43)

const pm_format pm_ggml_grid_formats[] = {
    {"iq1_s", GRID(iq1_s, 2, 32, 0.125f, -7, 1, 9), 256, 19,
     PM_BLOCKS(.bytes = 50, .read = read_iq1_s, .write = write_iq1_s)},
    {"iq1_m", GRID(iq1_m, 3, 16, 0.125f, -7, 1, 9, 0, -9, -1, 7), 256, 29,
     PM_BLOCKS(.bytes = 56, .scale_at = PM_SCATTERED, .read = read_iq1_m, .write = write_iq1_m)},
    {"iq2_xxs", IQ2(iq2_xxs, 32), 256, 16,
     PM_BLOCKS(.bytes = 66, .read = read_iq2_xxs, .write = write_iq2_xxs)},
    {"iq2_xs", IQ2(iq2_xs, 16), 256, 17,
     PM_BLOCKS(.bytes = 74, .read = read_iq2_xs, .write = write_iq2_xs)},
    {"iq2_s", IQ2(iq2_s, 16), 256, 22,
     PM_BLOCKS(.bytes = 82, .read = read_iq2_s, .write = write_iq2_s)},
    {"iq3_xxs",
     GRID(iq3_xxs, 4, 32, 0.25f, 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52,
          -62),
     256, 18, PM_BLOCKS(.bytes = 98, .read = read_iq3_xxs, .write = write_iq3_xxs)},
    {"iq3_s", GRID(iq3_s, 4, 32, 1, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15),
     256, 21, PM_BLOCKS(.bytes = 110, .read = read_iq3_s, .write = write_iq3_s)},
    {.name = ""},
};
