/* Packs canonical tiles into the layout of kernels/layout.h, and unpacks them. */
#include "backends/cuda/tile.h"
#include "core/numbers.h"

#include <math.h>
#include <stdlib.h>

_Static_assert(+BAND_ROWS == PM_TILE_ROWS && +OUTER_COLUMNS == PM_TILE_COLUMNS,
               "a tile is one band by one outer scale");
_Static_assert(+CODE_TABLE == PM_CODE_TABLE && +CODE_E4M3 == PM_CODE_E4M3 &&
                   +CODE_F16 == PM_CODE_F16 && +CODE_BF16 == PM_CODE_BF16 &&
                   +CODE_F32 == PM_CODE_F32,
               "the kernels number code kinds as the core does");
_Static_assert(+SCALE_F16 == PM_SCALE_F16 && +SCALE_BF16 == PM_SCALE_BF16 &&
                   +SCALE_F32 == PM_SCALE_F32 && +SCALE_E8M0 == PM_SCALE_E8M0 &&
                   +SCALE_E4M3 == PM_SCALE_E4M3 && +SCALE_INT8 == PM_SCALE_INT8 &&
                   +SCALE_UINT8 == PM_SCALE_UINT8 && +SCALE_UINT4 == PM_SCALE_UINT4,
               "the kernels number scale kinds as the core does");

static uint64_t band_bytes(const pm_scheme *scheme, uint64_t k) {
    pm_cuda_format format = pm_cuda_format_of(scheme);
    uint64_t pair_bytes = record_bytes(format) + zeros_bytes(format);
    uint64_t row_records = format.group || is_dense(format) ? 0 : BAND_PAIRS * pair_bytes;
    return pm_round_up(blocks_bytes(format, (uint32_t)k) + row_records, PRESCALE_BYTES) +
           PRESCALE_BYTES;
}

/* The functions below move data either way. They are inlined with their direction and their sizes
 * as constants, which makes them several times faster. */
#define SPECIALIZED static inline __attribute__((always_inline))

SPECIALIZED void move(bool to_band, void *own, void *place, size_t size) {
    memcpy(to_band ? place : own, to_band ? own : place, size);
}

/* ---- Codes ---- */

/* One word of each of a pair's four lanes. A register's codes in them are 8 consecutive columns. */
typedef uint16_t lane_halves __attribute__((vector_size(16)));
/* A row's codes in one chunk, and the same in 16 bits each. Compilers widen fewer ones poorly. */
typedef uint8_t chunk_codes __attribute__((vector_size(CHUNK_COLUMNS)));
typedef uint16_t wide_codes __attribute__((vector_size(2 * CHUNK_COLUMNS)));

SPECIALIZED void move_words(uint32_t bits, bool to_band, lane_halves *words, size_t pair,
                            char *planes) {
    size_t first = first_plane_words(bits);
#pragma GCC unroll 32
    for (size_t i = 0; i < 4 * (size_t)bits; i++) {
        size_t word = i / 4, lane = 4 * pair + i % 4;
        size_t at = word < first ? lane * first + word
                                 : LANES * first + lane * (bits - first) + word - first;
        move(to_band, (char *)&words[word] + i % 4 * 4, planes + 4 * at, 4);
    }
}

/* The codes of register `i`. */
SPECIALIZED void move_register(uint32_t bits, bool to_band, lane_halves *codes, uint32_t i,
                               lane_halves *words) {
    uint32_t width = low_field_bits(bits), word = i * width / 16, shift = i * width % 16;
    uint16_t low_mask = (uint16_t)((1U << width) - 1),
             high_mask = (uint16_t)((1U << (bits - width)) - 1);
    lane_halves *low = &words[word], *high = high_mask ? &words[high_field_word(bits, word)] : low;
    uint32_t high_shift = shift + high_field_shift(bits, word);
    if (to_band) {
        *low |= (*codes & low_mask) << shift;
        *high |= (*codes >> width & high_mask) << high_shift;
    } else {
        *codes = (*low >> shift & low_mask) | (*high >> high_shift & high_mask) << width;
    }
}

SPECIALIZED void move_pair(uint32_t bits, bool to_band, pm_tile *tile, size_t column, size_t pair,
                           char *planes) {
    lane_halves words[8] = {{0}};
    if (!to_band) move_words(bits, false, words, pair, planes);
#pragma GCC unroll 8
    for (uint32_t i = 0; i < STEP_REGISTERS / 2; i++) {
        uint32_t chunk = i / 2, half = i % 2;
        uint8_t *own = &tile->rows[pair + (size_t)half * BAND_PAIRS]
                            .codes[column + chunk * sizeof(chunk_codes)];
        chunk_codes codes;
        union {
            wide_codes all;
            lane_halves registers[2];
        } wide;
        if (to_band) {
            memcpy(&codes, own, sizeof codes);
            wide.all = __builtin_convertvector(codes, wide_codes);
        }
        move_register(bits, to_band, &wide.registers[0], 4 * chunk + half, words);
        move_register(bits, to_band, &wide.registers[1], 4 * chunk + half + 2, words);
        if (!to_band) {
            codes = __builtin_convertvector(wide.all, chunk_codes);
            memcpy(own, &codes, sizeof codes);
        }
    }
    if (to_band) move_words(bits, true, words, pair, planes);
}

SPECIALIZED void move_step(uint32_t bits, bool to_band, pm_tile *tile, size_t column,
                           char *planes) {
    for (size_t pair = 0; pair < BAND_PAIRS; pair++) {
        switch (bits) {
        case 1: move_pair(1, to_band, tile, column, pair, planes); break;
        case 2: move_pair(2, to_band, tile, column, pair, planes); break;
        case 3: move_pair(3, to_band, tile, column, pair, planes); break;
        case 4: move_pair(4, to_band, tile, column, pair, planes); break;
        case 5: move_pair(5, to_band, tile, column, pair, planes); break;
        case 6: move_pair(6, to_band, tile, column, pair, planes); break;
        default: move_pair(8, to_band, tile, column, pair, planes); break;
        }
    }
}

/* ---- Scales ---- */

/* Those of one unit, which has `count` groups from `first` on. `size` is that of one scale. */
SPECIALIZED void move_unit(pm_cuda_format format, size_t size, bool to_band, pm_tile *tile,
                           size_t first, size_t count, char *records) {
    size_t bytes = record_bytes(format);
    for (size_t i = 0; i < count; i++) {
#pragma GCC unroll 16
        for (size_t row = 0; row < BAND_ROWS; row++) {
            uint32_t *scale = &tile->rows[row].scales[first + i],
                     *offset = &tile->rows[row].offsets[first + i];
            char *place =
                records + (row % BAND_PAIRS * count + i) * bytes + row / BAND_PAIRS * size;
            if (format.scale != SCALE_UINT4) {
                move(to_band, scale, place, size);
                if (bytes > 2 * size) move(to_band, offset, place + 2 * size, size);
            } else if (to_band) {
                *place = (char)(*scale | *offset << 4);
            } else {
                *scale = (uint8_t)*place & 15, *offset = (uint8_t)*place >> 4;
            }
        }
    }
}

SPECIALIZED void move_zeros(pm_cuda_format format, bool to_band, pm_tile *tile, size_t first,
                            size_t count, uint8_t *zeros) {
    for (size_t row = 0; row < BAND_ROWS; row++) {
        for (size_t i = 0; i < count; i++) {
            size_t bit = (2 * i + row / BAND_PAIRS) * format.zero_bits;
            uint8_t *place = zeros + row % BAND_PAIRS * zeros_bytes(format) + bit / 8;
            uint32_t *zero = &tile->rows[row].offsets[first + i];
            if (to_band) *place |= (uint8_t)(*zero << bit % 8);
            if (!to_band) *zero = (uint32_t)*place >> bit % 8 & ((1U << format.zero_bits) - 1);
        }
    }
}

SPECIALIZED void move_records(pm_cuda_format format, bool to_band, pm_tile *tile, size_t first,
                              size_t count, char *records) {
    if (scale_bytes(format) == 1) move_unit(format, 1, to_band, tile, first, count, records);
    if (scale_bytes(format) == 2) move_unit(format, 2, to_band, tile, first, count, records);
    if (scale_bytes(format) == 4) move_unit(format, 4, to_band, tile, first, count, records);
    if (format.zero_bits)
        move_zeros(format, to_band, tile, first, count,
                   (uint8_t *)records + count * BAND_PAIRS * record_bytes(format));
}

/* Those of the block that starts at the tile's column `column`. */
SPECIALIZED void move_scales(pm_cuda_format format, bool to_band, pm_tile *tile, size_t column,
                             char *block) {
    size_t groups = block_columns(format) / format.group,
           count = unit_columns(format) / format.group;
    for (size_t group = 0; group < groups; group += count)
        move_records(format, to_band, tile, column / format.group + group, count,
                     block + records_at(format) + group * BAND_PAIRS * record_bytes(format));
    char *outers = block + outer_at(format);
    for (size_t row = 0; row < BAND_ROWS && has_outer(format); row++) {
        char *outer = outers + row % BAND_PAIRS * outer_record_bytes(format) + row / BAND_PAIRS * 2;
        move(to_band, &tile->rows[row].outer_scale, outer, 2);
        if (format.has_offset) move(to_band, &tile->rows[row].outer_offset, outer + 4, 2);
    }
}

/* ---- Prescales ---- */

/* An infinity or a NaN spoils its row's results whatever the prescale, so it does not count. */
static double larger_finite(double largest, double size) {
    return isfinite(size) && size > largest ? size : largest;
}

double pm_cuda_largest_code_value(const pm_scheme *scheme) {
    if (scheme->code == PM_CODE_E4M3) return pm_e4m3_to_f32(0x7f);
    int largest = scheme->code == PM_CODE_TABLE ? 1 : 1 << scheme->bits;
    for (size_t i = 0; i < PM_COUNT(scheme->table) && scheme->code == PM_CODE_TABLE; i++)
        largest = abs(scheme->table[i]) > largest ? abs(scheme->table[i]) : largest;
    return largest;
}

static double largest_dense_weight(const pm_scheme *scheme, const pm_strip *strip) {
    int32_t largest = 0;
    bool is_f32 = scheme->bits == 32;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i++) {
        uint32_t bits = is_f32 ? strip->words[i] : (uint32_t)strip->halves[i] << 16;
        int32_t size = (int32_t)(bits & 0x7fffffff);
        largest = size > largest && size < 0x7f800000 ? size : largest;
    }
    return pm_f32_from_bits((uint32_t)largest);
}

/* An outer scale that is not finite spoils the sizes of all groups alike. */
SPECIALIZED double two_level_bound(const pm_scheme *scheme, double code_value,
                                   const pm_strip *strip, uint32_t groups) {
    double outer = fabsf(pm_f16_to_f32(strip->outer_scale)) * code_value,
           sizes[PM_STRIP_GROUPS] = {0};
    double outer_offset = scheme->has_offset ? fabsf(pm_f16_to_f32(strip->outer_offset)) : 0;
    int sign = scheme->scale == PM_SCALE_INT8 ? 0x80 : 0;
    for (uint32_t i = 0; i < groups; i++)
        sizes[i] = outer * abs(((int)strip->scales[i] ^ sign) - sign) +
                   outer_offset * (int)strip->offsets[i];
        /* Halving the list takes vectors, which a chain of comparisons would not. */
#pragma GCC unroll 4
    for (uint32_t half = groups / 2; half > 0; half /= 2) {
        for (uint32_t i = 0; i < half; i++)
            sizes[i] = sizes[i + half] > sizes[i] ? sizes[i + half] : sizes[i];
    }
    return larger_finite(0, sizes[0]);
}

/* A float's magnitude grows with its bits below the sign, so only one scale need be decoded. */
static float largest_scale(const pm_scheme *scheme, const pm_strip *strip, uint32_t groups) {
    uint32_t bits = 8 * scale_bytes(pm_cuda_format_of(scheme)) - (scheme->scale != PM_SCALE_E8M0);
    uint64_t largest = 0;
    for (uint32_t i = 0; i < groups; i++)
        largest = pm_max(largest,
                         (uint64_t)(strip->scales[i] & ((1U << bits) - 1)) * PM_STRIP_GROUPS + i);
    return fabsf(pm_strip_scale(scheme, strip, largest % PM_STRIP_GROUPS));
}

/* A bound on the strip's weights, and on all that the kernels hold in f16 while they decode them.
 */
SPECIALIZED double weight_bound(const pm_scheme *scheme, double code_value, const pm_strip *strip,
                                uint32_t groups) {
    if (pm_scheme_is_dense(scheme)) return largest_dense_weight(scheme, strip);
    if (pm_scheme_has_two_levels(scheme)) return two_level_bound(scheme, code_value, strip, groups);
    double largest = scheme->has_offset ? NAN : largest_scale(scheme, strip, groups) * code_value;
    if (isfinite(largest)) return largest;
    largest = 0;
    for (uint32_t group = 0; group < groups; group++)
        largest = larger_finite(largest, fabsf(pm_strip_scale(scheme, strip, group)) * code_value +
                                             fabsf(pm_strip_offset(scheme, strip, group)));
    return largest;
}

static void limit_prescales(const pm_scheme *scheme, const pm_tile *tile, float *prescales) {
    double code_value = pm_scheme_is_dense(scheme) ? 1 : pm_cuda_largest_code_value(scheme);
    uint32_t groups = PM_TILE_COLUMNS / pm_scheme_strip_group(scheme);
    for (size_t row = 0; row < BAND_ROWS && scheme->code != PM_CODE_F16; row++) {
        const pm_strip *strip = &tile->rows[row];
        /* The cases are only for speed. */
        double bound = groups == 16  ? weight_bound(scheme, code_value, strip, 16)
                       : groups == 8 ? weight_bound(scheme, code_value, strip, 8)
                                     : weight_bound(scheme, code_value, strip, groups);
        if (bound == 0 || (prescales[row] != 0 && bound * prescales[row] < 0x1p15)) continue;
        prescales[row] = pm_f32_from_bits(prescale_bits(ilogb(bound)));
    }
}

/* ---- Tiles ---- */

SPECIALIZED void move_tile(const pm_scheme *scheme, uint64_t k, uint64_t column, bool to_band,
                           pm_tile *tile, char *band) {
    pm_cuda_format format = pm_cuda_format_of(scheme);
    uint32_t columns = (uint32_t)pm_min(k - column, PM_TILE_COLUMNS);
    char *block = band + blocks_bytes(format, (uint32_t)column);
    if (is_dense(format)) {
        size_t size = STEP_COLUMNS * format.bits / 8;
        for (size_t i = 0; i < (size_t)divide_up(columns, STEP_COLUMNS) * BAND_ROWS; i++)
            move(to_band, (char *)tile->rows[i % BAND_ROWS].words + i / BAND_ROWS * size,
                 block + i * size, size);
        return;
    }
    for (uint32_t first = 0; first < columns; first += block_columns(format)) {
        for (uint32_t step = 0; step < block_columns(format) / STEP_COLUMNS; step++)
            move_step(format.bits, to_band, tile, first + step * STEP_COLUMNS,
                      block + (size_t)step * step_bytes(format));
        if (format.group) move_scales(format, to_band, tile, first, block);
        block += block_bytes(format);
    }
    if (!format.group)
        move_records(format, to_band, tile, 0, 1, band + blocks_bytes(format, (uint32_t)k));
}

static void pack(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band) {
    move_tile(scheme, k, column, true, (pm_tile *)tile, band);
    limit_prescales(scheme, tile, (float *)((char *)band + band_bytes(scheme, k) - PRESCALE_BYTES));
}

static void unpack(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile) {
    memset(tile, 0, sizeof *tile);
    move_tile(scheme, k, column, false, tile, (char *)band);
}

const pm_layout pm_cuda_layout = {.band_bytes = band_bytes, .pack = pack, .unpack = unpack};
