/* The CPU's bands: tiles from left to right, each of 16 strips in turn. A strip is its codes as a
 * little-endian bit stream, its scales, its offsets, and its outer scale and offset. The last
 * tile's strips are only as wide as the row needs. */
#include "backends/cpu/layout.h"

#include "core/numbers.h"

enum { BAND_STEP = 64, OCTET = 8 /* codes that fill a whole number of bytes at any width */ };

typedef struct strip_plan {
    uint32_t octets, code_bytes;
    uint32_t groups, scale_bits, scale_bytes; /* and as many bytes again for offsets */
    uint32_t outer_bytes;
    uint32_t bytes;
} strip_plan;

static uint32_t scale_bits(pm_scale_kind kind) {
    switch (kind) {
    case PM_SCALE_NONE: return 0;
    case PM_SCALE_UINT4: return 4;
    case PM_SCALE_F16:
    case PM_SCALE_BF16: return 16;
    case PM_SCALE_F32: return 32;
    default: return 8;
    }
}

static strip_plan plan_strip(const pm_scheme *scheme, uint64_t columns_left) {
    uint64_t columns = pm_min(columns_left, PM_TILE_COLUMNS);
    strip_plan plan = {.octets = (uint32_t)pm_divide_up(columns, OCTET),
                       .scale_bits = scale_bits(scheme->scale),
                       .outer_bytes = pm_scheme_has_two_levels(scheme) ? sizeof(uint16_t) : 0};
    if (plan.scale_bits)
        plan.groups = (uint32_t)pm_divide_up(columns, pm_scheme_strip_group(scheme));
    plan.code_bytes = plan.octets * scheme->bits;
    plan.scale_bytes = (uint32_t)pm_divide_up((uint64_t)plan.groups * plan.scale_bits, 8);
    plan.bytes = plan.code_bytes + (plan.scale_bytes + plan.outer_bytes) * (1 + scheme->has_offset);
    return plan;
}

static uint64_t tile_offset(const pm_scheme *scheme, uint64_t column) {
    return column / PM_TILE_COLUMNS * PM_TILE_ROWS * plan_strip(scheme, PM_TILE_COLUMNS).bytes;
}

static uint64_t band_bytes(const pm_scheme *scheme, uint64_t k) {
    uint64_t last = (k - 1) / PM_TILE_COLUMNS * PM_TILE_COLUMNS;
    uint64_t last_bytes = (uint64_t)PM_TILE_ROWS * plan_strip(scheme, k - last).bytes;
    return pm_round_up(tile_offset(scheme, last) + last_bytes, BAND_STEP);
}

/* Closes the gaps between eight codes of one byte each: in pairs, in fours, then all. */
static inline uint64_t squeeze(uint64_t word, uint32_t bits) {
    word = (word & 0x00ff00ff00ff00ff) | (word & 0xff00ff00ff00ff00) >> (8 - bits);
    word = (word & 0x0000ffff0000ffff) | (word & 0xffff0000ffff0000) >> (16 - 2 * bits);
    return (word & 0x00000000ffffffff) | (word & 0xffffffff00000000) >> (32 - 4 * bits);
}

static inline uint64_t spread(uint64_t word, uint32_t bits) {
    uint64_t four = ((uint64_t)1 << 4 * bits) - 1;
    uint64_t two = (((uint64_t)1 << 2 * bits) - 1) * 0x0000000100000001;
    uint64_t one = (((uint64_t)1 << bits) - 1) * 0x0001000100010001;
    word = (word & four) | (word >> 4 * bits & four) << 32;
    word = (word & two) | (word >> 2 * bits & two) << 16;
    return (word & one) | (word >> bits & one) << 8;
}

/* Both go through a stream with room to spare, so that every access can be of a whole word. */
static void pack_codes(const uint8_t *codes, uint32_t bits, strip_plan plan, uint8_t *packed) {
    if (bits >= 8) {
        memcpy(packed, codes, plan.code_bytes);
        return;
    }
    uint8_t stream[PM_TILE_COLUMNS];
    for (size_t i = 0; i < plan.octets; i++) {
        uint64_t word;
        memcpy(&word, codes + i * OCTET, sizeof word);
        word = squeeze(word, bits);
        memcpy(stream + i * bits, &word, sizeof word);
    }
    memcpy(packed, stream, plan.code_bytes);
}

static void unpack_codes(const uint8_t *packed, uint32_t bits, strip_plan plan, uint8_t *codes) {
    if (bits >= 8) {
        memcpy(codes, packed, plan.code_bytes);
        memset(codes + plan.code_bytes, 0, PM_TILE_COLUMNS / OCTET * bits - plan.code_bytes);
        return;
    }
    uint8_t stream[PM_TILE_COLUMNS] = {0};
    memcpy(stream, packed, plan.code_bytes);
    for (size_t i = 0; i < PM_TILE_COLUMNS / OCTET; i++) {
        uint64_t word;
        memcpy(&word, stream + i * bits, sizeof word);
        word = spread(word, bits);
        memcpy(codes + i * OCTET, &word, sizeof word);
    }
}

/* Scales or offsets, and their outer value. Both return where the next field starts. */
static uint8_t *pack_level(const uint32_t *values, uint16_t outer, strip_plan plan, uint8_t *at) {
    for (size_t i = 0; i < plan.groups; i++) {
        switch (plan.scale_bits) {
        case 4: at[i / 2] |= (uint8_t)(values[i] << i % 2 * 4); break;
        case 8: at[i] = (uint8_t)values[i]; break;
        case 16: memcpy(at + 2 * i, &values[i], 2); break;
        default: memcpy(at + 4 * i, &values[i], 4); break;
        }
    }
    if (plan.outer_bytes) memcpy(at + plan.scale_bytes, &outer, sizeof outer);
    return at + plan.scale_bytes + plan.outer_bytes;
}

static const uint8_t *unpack_level(const uint8_t *at, strip_plan plan, uint32_t *values,
                                   uint16_t *outer) {
    memset(values, 0, PM_STRIP_GROUPS * sizeof *values);
    for (size_t i = 0; i < plan.groups; i++) {
        switch (plan.scale_bits) {
        case 4: values[i] = at[i / 2] >> i % 2 * 4 & 0xf; break;
        case 8: values[i] = at[i]; break;
        case 16: memcpy(&values[i], at + 2 * i, 2); break;
        default: memcpy(&values[i], at + 4 * i, 4); break;
        }
    }
    *outer = 0;
    if (plan.outer_bytes) memcpy(outer, at + plan.scale_bytes, sizeof *outer);
    return at + plan.scale_bytes + plan.outer_bytes;
}

static void pack(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band) {
    strip_plan plan = plan_strip(scheme, k - column);
    uint8_t *at = (uint8_t *)band + tile_offset(scheme, column);
    for (const pm_strip *strip = tile->rows; strip < tile->rows + PM_TILE_ROWS; strip++) {
        pack_codes((const uint8_t *)strip->words, scheme->bits, plan, at);
        at = pack_level(strip->scales, strip->outer_scale, plan, at + plan.code_bytes);
        if (scheme->has_offset) at = pack_level(strip->offsets, strip->outer_offset, plan, at);
    }
}

static void unpack(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile) {
    strip_plan plan = plan_strip(scheme, k - column);
    const uint8_t *at = (const uint8_t *)band + tile_offset(scheme, column);
    for (pm_strip *strip = tile->rows; strip < tile->rows + PM_TILE_ROWS; strip++) {
        unpack_codes(at, scheme->bits, plan, (uint8_t *)strip->words);
        at = unpack_level(at + plan.code_bytes, plan, strip->scales, &strip->outer_scale);
        if (scheme->has_offset) at = unpack_level(at, plan, strip->offsets, &strip->outer_offset);
    }
}

const pm_layout pm_cpu_layout = {.band_bytes = band_bytes, .pack = pack, .unpack = unpack};
