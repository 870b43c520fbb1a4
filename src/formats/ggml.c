/* ggml's types with one level of scales. */
#include "formats/block.h"
#include "formats/rounders.h"

static void read_q8_0(const uint8_t *block, size_t index, pm_strip *strip) {
    pm_flip_signs(block + 2, 32, strip->codes + 32 * index);
}

static void write_q8_0(const pm_strip *strip, size_t index, uint8_t *block) {
    pm_flip_signs(strip->codes + 32 * index, 32, block + 2);
}

static void read_mxfp4(const uint8_t *block, size_t index, pm_strip *strip) {
    strip->scales[index] = block[0];
}

static void write_mxfp4(const pm_strip *strip, size_t index, uint8_t *block) {
    block[0] = (uint8_t)strip->scales[index];
}

/* ggml's scale has no sign, and reads 0x7f as 0 but 0xff as 480. */
static void read_nvfp4(const uint8_t *block, size_t index, pm_strip *strip) {
    for (size_t g = 0; g < 4; g++)
        strip->scales[4 * index + g] = block[g] == 0x7f ? 0 : block[g] & 0x7f;
}

static void write_nvfp4(const pm_strip *strip, size_t index, uint8_t *block) {
    for (size_t g = 0; g < 4; g++) {
        uint8_t scale = strip->scales[4 * index + g] & 0x7f;
        block[g] = scale == 0x7f ? 0xff : scale;
    }
}

/* A TQ1_0 byte is a fraction of 256 whose leading digits in base 3 are codes, `run` apart. */
static inline void read_trits(const uint8_t *restrict bytes, size_t run, size_t digits,
                              uint8_t *restrict codes) {
    uint8_t rest[32];
    memcpy(rest, bytes, run);
    for (size_t digit = 0; digit < digits; digit++) {
        for (size_t i = 0; i < run; i++) {
            codes[digit * run + i] = (uint8_t)((rest[i] >= 86) + (rest[i] >= 171));
            rest[i] = (uint8_t)(rest[i] * 3);
        }
    }
}

static inline void write_trits(const uint8_t *restrict codes, size_t run, size_t digits,
                               uint8_t *restrict bytes) {
    for (size_t i = 0; i < run; i++) {
        uint32_t number = 0;
        for (size_t digit = 0; digit < 5; digit++)
            number = 3 * number + (digit < digits ? codes[digit * run + i] : 0);
        bytes[i] = (uint8_t)pm_divide_up(UINT64_C(256) * number, 243);
    }
}

static void read_tq1_0(const uint8_t *block, size_t index, pm_strip *strip) {
    (void)index;
    read_trits(block, 32, 5, strip->codes);
    read_trits(block + 32, 16, 5, strip->codes + 160);
    read_trits(block + 48, 4, 4, strip->codes + 240);
}

static void write_tq1_0(const pm_strip *strip, size_t index, uint8_t *block) {
    (void)index;
    write_trits(strip->codes, 32, 5, block);
    write_trits(strip->codes + 160, 16, 5, block + 32);
    write_trits(strip->codes + 240, 4, 4, block + 48);
}

#define INTEGERS(bits_, group_, zero_)                                                             \
    { .scale = PM_SCALE_F16, .bits = (bits_), .group = (group_), .zero = (zero_), .factor = 1 }
#define AFFINE(bits_)                                                                              \
    { .scale = PM_SCALE_F16, .bits = (bits_), .group = 32, .has_offset = true, .factor = 1 }
#define ROUNDED_BLOCKS(rounder_, ...)                                                              \
    (&(const pm_importer){.layout = &pm_block_layout,                                              \
                          .block = &(const pm_block){__VA_ARGS__},                                 \
                          .rounder = &(rounder_)})

static const pm_importer q8_0 = {
    .layout = &pm_block_layout,
    .block = &(const pm_block){.bytes = 34, .read = read_q8_0, .write = write_q8_0},
    .rounder = &pm_ggml_int8_rounder,
    .avoids_lowest_code = true};

const pm_format pm_ggml_formats[] = {
    {"q1_0", PM_TABLE_SCHEME(PM_SCALE_F16, 1, 128, 1, {-1, 1}), 128, 41,
     PM_BLOCKS(.bytes = 18, .planes = {{2, 1, 1, 0}})},
    {"q2_0", INTEGERS(2, 64, 1), 64, 42, PM_BLOCKS(.bytes = 18, .planes = {{2, 2, 1, 0}})},
    {"q4_0", INTEGERS(4, 32, 8), 32, 2,
     ROUNDED_BLOCKS(pm_ggml_signed_rounder, .bytes = 18, .planes = {{2, 4, 16, 0}})},
    {"q4_1", AFFINE(4), 32, 3,
     ROUNDED_BLOCKS(pm_ggml_range_rounder, .bytes = 20, .planes = {{4, 4, 16, 0}}, .offset_at = 2)},
    {"q5_0", INTEGERS(5, 32, 16), 32, 6,
     ROUNDED_BLOCKS(pm_ggml_signed_rounder, .bytes = 22, .planes = {{6, 4, 16, 0}, {2, 1, 1, 4}})},
    {"q5_1", AFFINE(5), 32, 7,
     ROUNDED_BLOCKS(pm_ggml_range_rounder, .bytes = 24, .planes = {{8, 4, 16, 0}, {4, 1, 1, 4}},
                    .offset_at = 2)},
    {"q8_0", INTEGERS(8, 32, 128), 32, 8, &q8_0},
    {"iq4_nl", PM_TABLE_SCHEME(PM_SCALE_F16, 4, 32, 1, PM_IQ4_TABLE), 32, 20,
     PM_SEARCHED_BLOCKS(0, .bytes = 18, .planes = {{2, 4, 16, 0}})},
    {"mxfp4", PM_MXFP4_SCHEME, 32, 39,
     PM_SEARCHED_BLOCKS(0, .bytes = 17, .planes = {{1, 4, 16, 0}}, .read = read_mxfp4,
                        .write = write_mxfp4)},
    {"nvfp4", PM_NVFP4_SCHEME, 64, 40,
     PM_SEARCHED_BLOCKS(0, .bytes = 36, .planes = {{4, 4, 8, 0}}, .read = read_nvfp4,
                        .write = write_nvfp4)},
    {"tq1_0",
     {.scale = PM_SCALE_F16, .bits = 2, .group = 256, .zero = 1, .is_ternary = true, .factor = 1},
     256,
     34,
     PM_BLOCKS(.bytes = 54, .scale_at = 52, .read = read_tq1_0, .write = write_tq1_0)},
    {"tq2_0", INTEGERS(2, 256, 1), 256, 35,
     PM_BLOCKS(.bytes = 66, .planes = {{0, 2, 32, 0}}, .scale_at = 64)},
    {.name = ""},
};
