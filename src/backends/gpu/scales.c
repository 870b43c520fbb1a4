/* Moves a tile's scales and offsets into the records of layout.h, and back. A strip holds one row's
 * groups side by side, while a band holds one group's rows side by side. So this transposes four
 * words of four groups at a time. */
#include "backends/gpu/layout.h"
#include "backends/gpu/sections.h"

#include <string.h>

/* This decides the order of the numbers in a group's records. Both fields are constants once the
 * functions are inlined. */
typedef struct record_form {
    uint32_t bits; /* of a number */
    bool has_offset;
} record_form;

/* Returns the tile's array, with an entry for each group, that holds the `index`th number of a
 * group's records. */
ALWAYS_INLINE uint32_t *find_number(record_form form, size_t index, pm_tile *tile) {
    size_t pair, which, is_offset = 0;
    if (form.bits >= 16) { /* a b [A B] */
        which = index % 2;
        is_offset = form.has_offset ? index / 2 % 2 : 0;
        pair = index / (form.has_offset ? 4 : 2);
    } else if (form.bits == 8 && form.has_offset) { /* a A b B */
        is_offset = index % 2;
        which = index / 2 % 2;
        pair = index / 4;
    } else { /* a0 a1 b0 b1, a byte each */
        size_t byte = form.has_offset ? index / 2 : index;
        is_offset = form.has_offset ? index % 2 : 0;
        which = byte / 2 % 2;
        pair = byte / 4 * 2 + byte % 2;
    }
    pm_strip *strip = &tile->rows[pair + which * BAND_PAIRS];
    return is_offset ? strip->offsets : strip->scales;
}

ALWAYS_INLINE void transpose(u32x4 words[4]) {
    for (size_t round = 0; round < 2; round++) {
        u32x4 a = words[0], b = words[1], c = words[2], d = words[3];
        words[0] = (u32x4){a[0], c[0], a[1], c[1]};
        words[1] = (u32x4){a[2], c[2], a[3], c[3]};
        words[2] = (u32x4){b[0], d[0], b[1], d[1]};
        words[3] = (u32x4){b[2], d[2], b[3], d[3]};
    }
}

/* Moves one word of the records, for the four groups that start at `group`. */
ALWAYS_INLINE void move_word(record_form form, bool to_band, size_t word, size_t group,
                             pm_tile *tile, u32x4 *joined) {
    size_t numbers = 32 / form.bits;
#pragma GCC unroll 8
    for (size_t i = 0; i < numbers; i++) {
        uint32_t *entries = find_number(form, word * numbers + i, tile) + group;
        uint32_t shift = (uint32_t)i * form.bits;
        u32x4 field = *joined >> shift & UINT32_MAX >> (32 - form.bits);
        memcpy(to_band ? (void *)&field : entries, to_band ? (void *)entries : &field,
               sizeof field);
        if (to_band) *joined |= field << shift;
    }
}

ALWAYS_INLINE void move_records(record_form form, bool to_band, size_t groups, pm_tile *tile,
                                char *records) {
    size_t group_words = (size_t)BAND_ROWS * form.bits * (form.has_offset ? 2 : 1) / 32;
    for (size_t group = 0; group < groups; group += 4) {
#pragma GCC unroll 8
        for (size_t word = 0; word < group_words; word += 4) {
            char *place = records + 4 * (group * group_words + word);
            u32x4 words[4] = {0};
            for (size_t i = 0; !to_band && i < 4; i++)
                if (group + i < groups) memcpy(&words[i], place + 4 * i * group_words, 16);
            if (!to_band) transpose(words);
#pragma GCC unroll 4
            for (size_t i = 0; i < 4; i++)
                move_word(form, to_band, word + i, group, tile, &words[i]);
            if (to_band) transpose(words);
            for (size_t i = 0; to_band && i < 4; i++)
                if (group + i < groups) memcpy(place + 4 * i * group_words, &words[i], 16);
        }
    }
}

ALWAYS_INLINE void move_by_kind(const pm_scheme *scheme, bool to_band, size_t groups, pm_tile *tile,
                                char *records) {
    bool offset = pm_scheme_stores_offsets(scheme);
    switch (scheme->scale) {
    case PM_SCALE_F16:
    case PM_SCALE_BF16:
        if (offset) move_records((record_form){16, true}, to_band, groups, tile, records);
        if (!offset) move_records((record_form){16, false}, to_band, groups, tile, records);
        break;
    case PM_SCALE_F32:
        if (offset) move_records((record_form){32, true}, to_band, groups, tile, records);
        if (!offset) move_records((record_form){32, false}, to_band, groups, tile, records);
        break;
    case PM_SCALE_UINT8:
        move_records((record_form){8, true}, to_band, groups, tile, records);
        break;
    case PM_SCALE_UINT4:
        move_records((record_form){4, true}, to_band, groups, tile, records);
        break;
    default: move_records((record_form){8, false}, to_band, groups, tile, records);
    }
}

/* The host is little-endian, as the device is. */
ALWAYS_INLINE void move_outer(const pm_scheme *scheme, bool to_band, pm_tile *tile, char *outer) {
    size_t record = outer_record_bytes(scheme->scale, scheme->has_offset);
    for (size_t row = 0; record && row < BAND_ROWS; row++) {
        char *place = outer + row % BAND_PAIRS * record + row / BAND_PAIRS * 2;
        void *scale = &tile->rows[row].outer_scale, *offset = &tile->rows[row].outer_offset;
        memcpy(to_band ? place : scale, to_band ? scale : place, 2);
        if (record > 4) memcpy(to_band ? place + 4 : offset, to_band ? offset : place + 4, 2);
    }
}

static void move_zeros(uint32_t bits, bool to_band, size_t groups, pm_tile *tile, char *zeros) {
    for (size_t i = 0; i < groups * BAND_PAIRS; i++, zeros += zero_record_bytes(bits)) {
        uint32_t *first = &tile->rows[i % BAND_PAIRS].offsets[i / BAND_PAIRS];
        uint32_t *second = &tile->rows[i % BAND_PAIRS + BAND_PAIRS].offsets[i / BAND_PAIRS];
        uint32_t both = to_band ? *first | *second << bits : 0;
        memcpy(to_band ? (void *)zeros : &both, to_band ? (void *)&both : zeros, bits == 8 ? 2 : 1);
        if (to_band) continue;
        *first = both & ((1U << bits) - 1);
        *second = both >> bits;
    }
}

void pm_gpu_move_scales(const pm_scheme *scheme, bool to_band, const pm_gpu_sections *at,
                        pm_tile *tile, char *band) {
    if (scheme->zero_bits)
        move_zeros(scheme->zero_bits, to_band, at->groups, tile, band + at->zeros_at);
    if (to_band) {
        move_by_kind(scheme, true, at->groups, tile, band + at->groups_at);
        move_outer(scheme, true, tile, band + at->outer_at);
    } else {
        move_by_kind(scheme, false, at->groups, tile, band + at->groups_at);
        move_outer(scheme, false, tile, band + at->outer_at);
    }
}
