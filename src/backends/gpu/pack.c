/* Canonical tiles to the resident layout of layout.h, and back. */
#include "backends/gpu/pack.h"

#include "backends/gpu/layout.h"
#include "core/numbers.h"

#include <math.h>
#include <stdlib.h>

_Static_assert(BAND_ROWS == PM_TILE_ROWS && OUTER_COLUMNS == PM_TILE_COLUMNS &&
                   RUN_COLUMNS == PM_SMALLEST_GROUP,
               "a tile is one band by one outer scale");
_Static_assert(CODE_TABLE == PM_CODE_TABLE && CODE_E4M3 == PM_CODE_E4M3 &&
                   CODE_F16 == PM_CODE_F16 && CODE_BF16 == PM_CODE_BF16 && CODE_F32 == PM_CODE_F32,
               "the kernels number code kinds as the core does");
_Static_assert(SCALE_F16 == PM_SCALE_F16 && SCALE_BF16 == PM_SCALE_BF16 &&
                   SCALE_F32 == PM_SCALE_F32 && SCALE_E8M0 == PM_SCALE_E8M0 &&
                   SCALE_E4M3 == PM_SCALE_E4M3 && SCALE_INT8 == PM_SCALE_INT8 &&
                   SCALE_UINT8 == PM_SCALE_UINT8 && SCALE_UINT4 == PM_SCALE_UINT4,
               "the kernels number scale kinds as the core does");

enum { SLOT_QUADS = 8, EACH_BYTE = 0x01010101 };

/* Where the parts of a band start, and what one tile has in each. */
typedef struct sections {
    uint64_t groups_at, outer_at, gains_at, dense_row_bytes;
    uint32_t record, outer_record;
    uint64_t first_step, first_group;
    uint32_t columns, steps, groups;
} sections;

static sections find_sections(const pm_scheme *scheme, uint64_t k, uint64_t column) {
    sections at = {.columns = (uint32_t)pm_min(k - column, PM_TILE_COLUMNS)};
    if (pm_scheme_is_dense(scheme)) {
        at.dense_row_bytes = pm_round_up(k, RUN_COLUMNS) * scheme->bits / 8;
        at.gains_at = BAND_ROWS * at.dense_row_bytes;
        return at;
    }
    at.record = record_bytes(scheme->scale, scheme->has_offset);
    at.outer_record = outer_record_bytes(scheme->scale, scheme->has_offset);
    at.groups_at = pm_divide_up(k, STEP_COLUMNS) * step_bytes(scheme->bits);
    at.outer_at =
        at.groups_at + (uint64_t)group_count(scheme->group, (uint32_t)k) * BAND_PAIRS * at.record;
    uint64_t end = at.outer_at + pm_divide_up(k, OUTER_COLUMNS) * BAND_PAIRS * at.outer_record;
    at.gains_at = pm_round_up(end, GAINS_BYTES);
    at.first_step = column / STEP_COLUMNS;
    at.steps = divide_up(at.columns, STEP_COLUMNS);
    at.first_group = scheme->group ? column / scheme->group : 0;
    at.groups = group_count(scheme->group, at.columns);
    return at;
}

static uint64_t band_bytes(const pm_scheme *scheme, uint64_t k) {
    return find_sections(scheme, k, 0).gains_at + GAINS_BYTES;
}

/* ---- Codes ---------------------------------------------------------------------------------- */

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Between the order 0 1 2 3 and a quad's 0 2 1 3, either way. */
static uint32_t swap_middle_bytes(uint32_t word) {
    return (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000);
}

/* A row's run: its four quads. Being a vector, it takes one instruction where there are any. */
typedef uint32_t run_quads __attribute__((vector_size(RUN_COLUMNS)));

/* The `width` bits of each code from bit `from`, as `width` words. */
ALWAYS_INLINE void join_field(const run_quads rows[2], uint32_t from, uint32_t width,
                              uint32_t *words) {
    if (width == 8) {
        run_quads in_turn[2] = {{rows[0][0], rows[1][0], rows[0][1], rows[1][1]},
                                {rows[0][2], rows[1][2], rows[0][3], rows[1][3]}};
        memcpy(words, in_turn, sizeof in_turn);
        return;
    }
    uint32_t mask = ((1U << width) - 1) * EACH_BYTE;
    run_quads both = (rows[0] >> from & mask) | (rows[1] >> from & mask) << width;
#pragma GCC unroll 4
    for (uint32_t quad = 0; quad < SLOT_QUADS; quad += 2)
        words[quad * width / 8] |= both[quad / 2] << quad * width % 8;
}

ALWAYS_INLINE void split_field(const uint32_t *words, uint32_t from, uint32_t width,
                               uint32_t quads[2][4]) {
    uint32_t mask = ((1U << width) - 1) * EACH_BYTE;
#pragma GCC unroll 8
    for (uint32_t quad = 0; quad < SLOT_QUADS; quad++)
        quads[quad % 2][quad / 2] |= (words[quad * width / 8] >> quad * width % 8 & mask) << from;
}

/* Moves a tile's codes to the band or from it. Inlined for each width and way, every shift and size
 * is a constant, which makes it several times faster. */
ALWAYS_INLINE void move_codes(uint32_t bits, bool to_band, uint32_t steps, pm_tile *tile,
                              char *band) {
    uint32_t low_bits = low_field_bits(bits), low_words = first_plane_words(bits);
    size_t low_bytes = 4 * (size_t)low_words, high_bytes = 4 * (size_t)(bits - low_words);
    for (size_t i = 0; i < (size_t)steps * STEP_SLOTS; i++) {
        size_t step = i / STEP_SLOTS, slot = i % STEP_SLOTS;
        size_t column = step * STEP_COLUMNS + slot % STEP_RUNS * RUN_COLUMNS;
        uint8_t *rows[2] = {tile->rows[slot / STEP_RUNS].codes + column,
                            tile->rows[slot / STEP_RUNS + BAND_PAIRS].codes + column};
        char *low = band + step * step_bytes(bits) + slot * low_bytes;
        char *high = band + step * step_bytes(bits) + STEP_SLOTS * low_bytes + slot * high_bytes;
        uint32_t words[SLOT_QUADS + 1] = {0};
        if (to_band) {
            run_quads quads[2];
            for (size_t row = 0; row < 2; row++) memcpy(&quads[row], rows[row], RUN_COLUMNS);
            join_field(quads, 0, low_bits, words);
            if (bits > low_bits) join_field(quads, low_bits, bits - low_bits, words + low_bits);
#pragma GCC unroll 8
            for (uint32_t word = 0; word < bits; word++)
                words[word] = swap_middle_bytes(words[word]);
            memcpy(low, words, low_bytes);
            memcpy(high, words + low_words, high_bytes);
            continue;
        }
        uint32_t quads[2][4] = {{0}};
        memcpy(words, low, low_bytes);
        memcpy(words + low_words, high, high_bytes);
        for (uint32_t word = 0; word < bits; word++) words[word] = swap_middle_bytes(words[word]);
        split_field(words, 0, low_bits, quads);
        if (bits > low_bits) split_field(words + low_bits, low_bits, bits - low_bits, quads);
        for (size_t row = 0; row < 2; row++) memcpy(rows[row], &quads[row], RUN_COLUMNS);
    }
}

/* ---- Scales --------------------------------------------------------------------------------- */

/* A number of `size` bytes. The host is little-endian, as the device is. */
ALWAYS_INLINE void move_number(bool to_band, uint32_t *number, char *place, size_t size) {
    if (to_band) {
        memcpy(place, number, size);
        return;
    }
    *number = 0;
    memcpy(number, place, size);
}

/* One row's share of a group's records. `which` is 0 or 1: its place in its pair. */
ALWAYS_INLINE void move_record(const pm_scheme *scheme, bool to_band, uint32_t *scale,
                               uint32_t *offset, char *records, size_t pair, size_t which) {
    char *record = records + pair * record_bytes(scheme->scale, scheme->has_offset);
    char *shared_byte = records + pair / 2 * 4 + pair % 2 + 2 * which;
    switch (scheme->scale) {
    case PM_SCALE_F16:
    case PM_SCALE_BF16:
        move_number(to_band, scale, record + 2 * which, 2);
        if (scheme->has_offset) move_number(to_band, offset, record + 4 + 2 * which, 2);
        break;
    case PM_SCALE_F32:
        move_number(to_band, scale, record + 4 * which, 4);
        if (scheme->has_offset) move_number(to_band, offset, record + 8 + 4 * which, 4);
        break;
    case PM_SCALE_UINT8:
        move_number(to_band, scale, record + 2 * which, 1);
        move_number(to_band, offset, record + 2 * which + 1, 1);
        break;
    case PM_SCALE_UINT4:
        if (to_band) *shared_byte = (char)(*scale | *offset << 4);
        if (!to_band) *scale = *shared_byte & 15, *offset = (uint8_t)*shared_byte >> 4;
        break;
    default: move_number(to_band, scale, shared_byte, 1);
    }
}

/* `own` is a copy, which the stores to the band cannot alias. */
ALWAYS_INLINE void move_scales(pm_scheme own, pm_scale_kind kind, bool to_band, const sections *at,
                               uint64_t column, pm_tile *tile, char *band) {
    own.scale = kind;
    size_t group_bytes = (size_t)BAND_PAIRS * at->record, groups = at->groups;
    char *records = band + at->groups_at + at->first_group * group_bytes;
    char *outer = band + at->outer_at + column / OUTER_COLUMNS * BAND_PAIRS * at->outer_record;
    for (size_t row = 0; row < BAND_ROWS; row++) {
        pm_strip *strip = &tile->rows[row];
        size_t pair = row % BAND_PAIRS, which = row / BAND_PAIRS;
        for (size_t group = 0; group < groups; group++)
            move_record(&own, to_band, &strip->scales[group], &strip->offsets[group],
                        records + group * group_bytes, pair, which);
        uint16_t *halves[2] = {&strip->outer_scale, &strip->outer_offset};
        for (size_t i = 0; i < at->outer_record / 4; i++) {
            char *place = outer + pair * at->outer_record + 4 * i + 2 * which;
            memcpy(to_band ? (void *)place : halves[i], to_band ? (void *)halves[i] : place, 2);
        }
    }
}

ALWAYS_INLINE void move_tile(const pm_scheme *scheme, bool to_band, const sections *at,
                             uint64_t column, pm_tile *tile, char *band) {
    if (pm_scheme_is_dense(scheme)) {
        for (size_t row = 0; row < BAND_ROWS; row++) {
            char *place = band + row * at->dense_row_bytes + column * scheme->bits / 8;
            void *own = tile->rows[row].words;
            memcpy(to_band ? place : own, to_band ? own : place, at->columns * scheme->bits / 8);
        }
        return;
    }
    char *codes = band + at->first_step * step_bytes(scheme->bits);
    switch (scheme->bits) {
    case 1: move_codes(1, to_band, at->steps, tile, codes); break;
    case 2: move_codes(2, to_band, at->steps, tile, codes); break;
    case 3: move_codes(3, to_band, at->steps, tile, codes); break;
    case 4: move_codes(4, to_band, at->steps, tile, codes); break;
    case 5: move_codes(5, to_band, at->steps, tile, codes); break;
    case 6: move_codes(6, to_band, at->steps, tile, codes); break;
    default: move_codes(8, to_band, at->steps, tile, codes);
    }
    /* Groups of 16 have a record for every 16 weights, so their kinds get loops of their own. */
    switch (scheme->scale) {
    case PM_SCALE_UINT4:
        move_scales(*scheme, PM_SCALE_UINT4, to_band, at, column, tile, band);
        break;
    case PM_SCALE_INT8: move_scales(*scheme, PM_SCALE_INT8, to_band, at, column, tile, band); break;
    default: move_scales(*scheme, scheme->scale, to_band, at, column, tile, band);
    }
}

/* ---- Gains ---------------------------------------------------------------------------------- */

/* An infinity or a NaN spoils its row's results whatever the gain, so it does not count. */
static float finite_size(float value) { return isfinite(value) ? fabsf(value) : 0; }

static float largest_dense_weight(const pm_scheme *scheme, const pm_strip *strip,
                                  uint32_t columns) {
    int32_t largest = 0;
    for (uint32_t i = 0; i < columns; i++) {
        uint32_t bits = scheme->bits == 32 ? strip->words[i] : (uint32_t)strip->halves[i] << 16;
        int32_t size = (int32_t)(bits & 0x7fffffff);
        largest = size > largest && size < 0x7f800000 ? size : largest;
    }
    return pm_f32_from_bits((uint32_t)largest);
}

/* The group whose entry is largest in size, of the finite ones. The bits of floats sort as they do.
 */
static uint32_t largest_group(pm_scale_kind kind, const uint32_t *entries, uint32_t groups) {
    static const struct {
        uint32_t size_mask, infinity;
    } kinds[] = {[PM_SCALE_F16] = {0x7fff, 0x7c00},
                 [PM_SCALE_BF16] = {0x7fff, 0x7f80},
                 [PM_SCALE_F32] = {0x7fffffff, 0x7f800000},
                 [PM_SCALE_E8M0] = {0xff, 0x100},
                 [PM_SCALE_E4M3] = {0x7f, 0x80}};
    uint32_t largest = 0, found = 0;
    for (uint32_t group = 0; group < groups; group++) {
        uint32_t size = entries[group] & kinds[kind].size_mask;
        size = size < kinds[kind].infinity ? size + 1 : 0;
        found = size > largest ? group : found;
        largest = size > largest ? size : largest;
    }
    return found;
}

/* What the gain must keep within f16's range: the strip's scales, those on the way to them, and its
 * offsets, for which the kernels have eight bits to spare. */
static float largest_scale(const pm_scheme *scheme, const sections *at, const pm_strip *strip) {
    if (pm_scheme_is_dense(scheme)) return largest_dense_weight(scheme, strip, at->columns);
    float scale, offset = 0;
    if (pm_scheme_has_two_levels(scheme)) {
        uint32_t sign = scheme->scale == PM_SCALE_INT8 ? 0x80 : 0;
        int largest = 1;
        for (uint32_t group = 0; group < at->groups; group++) {
            int size = abs((int)(strip->scales[group] ^ sign) - (int)sign);
            largest = size > largest ? size : largest;
        }
        scale = pm_f16_to_f32(strip->outer_scale) * (float)largest;
        if (scheme->has_offset) offset = pm_f16_to_f32(strip->outer_offset);
    } else {
        scale =
            pm_strip_scale(scheme, strip, largest_group(scheme->scale, strip->scales, at->groups));
        if (scheme->has_offset)
            offset = pm_strip_offset(scheme, strip,
                                     largest_group(scheme->scale, strip->offsets, at->groups)) /
                     256;
    }
    return finite_size(scale) > finite_size(offset) ? finite_size(scale) : finite_size(offset);
}

/* Lowers each row's gain to what this tile allows. A gain of 0 stands for a row of zeros so far. */
static void limit_gains(const pm_scheme *scheme, const sections *at, const pm_tile *tile,
                        uint16_t *gains) {
    if (scheme->code == PM_CODE_F16) return;
    /* A gain may lie beyond f16's range, so f16 scales are multiplied by its root, twice. */
    bool has_root =
        pm_scheme_has_two_levels(scheme) || (scheme->scale == PM_SCALE_F16 && !scheme->has_offset);
    for (size_t row = 0; row < BAND_ROWS; row++) {
        double largest = largest_scale(scheme, at, &tile->rows[row]);
        uint16_t *root = gains + row % BAND_PAIRS * 4 + row / BAND_PAIRS, *gain = root + 2;
        if (largest == 0 || (*gain && largest * pm_bf16_to_f32(*gain) < 0x1p15)) continue;
        int exponent = 14 - ilogb(largest), highest = has_root ? 30 : 126;
        exponent = exponent > highest ? highest : exponent - (has_root && exponent % 2);
        *root = has_root ? pm_f32_to_f16(ldexpf(1, exponent / 2)) : 0;
        *gain = pm_f32_to_bf16(ldexpf(1, exponent));
    }
}

static void pack(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band) {
    sections at = find_sections(scheme, k, column);
    move_tile(scheme, true, &at, column, (pm_tile *)tile, band);
    limit_gains(scheme, &at, tile, (uint16_t *)((char *)band + at.gains_at));
}

static void unpack(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile) {
    sections at = find_sections(scheme, k, column);
    if (at.columns < PM_TILE_COLUMNS) memset(tile, 0, sizeof *tile);
    move_tile(scheme, false, &at, column, tile, (char *)band);
}

const pm_layout pm_gpu_layout = {.band_bytes = band_bytes, .pack = pack, .unpack = unpack};
