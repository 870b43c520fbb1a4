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
    uint64_t row_records = format.group || is_dense(format) ? 0 : BAND_PAIRS * record_bytes(format);
    return pm_round_up(blocks_bytes(format, (uint32_t)k) + row_records, PRESCALE_BYTES) +
           PRESCALE_BYTES;
}

/* ---- Codes ---- */

/* A step's words as [word][pair][half of the pair's four lanes]. A register's codes for those lanes
 * are then eight consecutive columns, which the compiler moves as one vector. */
enum { RUN = 8 };
typedef uint16_t step_halves[8][BAND_PAIRS][RUN];

/* Some bits of a register's codes, and where in a lane's words they lie. */
typedef struct field {
    uint32_t word, shift, first_bit, mask;
} field;

static void find_fields(uint32_t bits, uint32_t index, field *low, field *high) {
    uint32_t width = low_field_bits(bits), word = index * width / 16, shift = index * width % 16;
    *low = (field){word, shift, 0, (1U << width) - 1};
    *high = (field){high_field_word(bits, word), shift + high_field_shift(bits, word), width,
                    (1U << (bits - width)) - 1};
}

static uint8_t *run_of(pm_tile *tile, uint32_t step, uint32_t index, uint32_t pair) {
    return &tile->rows[pair + index % 2 * BAND_PAIRS].codes[step * STEP_COLUMNS + index / 2 * RUN];
}

static void move_field(bool to_band, field place, uint8_t *restrict codes,
                       uint16_t *restrict halves) {
    for (size_t i = 0; i < RUN && to_band; i++)
        halves[i] |= (uint16_t)((codes[i] >> place.first_bit & place.mask) << place.shift);
    for (size_t i = 0; i < RUN && !to_band; i++)
        codes[i] |= (uint8_t)((halves[i] >> place.shift & place.mask) << place.first_bit);
}

static void move(bool to_band, void *own, void *place, size_t size) {
    memcpy(to_band ? place : own, to_band ? own : place, size);
}

static void move_planes(uint32_t bits, bool to_band, step_halves halves, char *planes) {
    size_t first = first_plane_words(bits);
    for (size_t word = 0; word < bits; word++) {
        size_t stride = word < first ? first : bits - first;
        char *place = planes + 4 * (word < first ? word : LANES * first + word - first);
        for (size_t lane = 0; lane < LANES; lane++)
            move(to_band, (char *)halves[word] + 4 * lane, place + 4 * lane * stride, 4);
    }
}

static inline void move_step(uint32_t bits, bool to_band, pm_tile *tile, uint32_t step,
                             char *planes) {
    step_halves halves = {{{0}}};
    if (!to_band) move_planes(bits, false, halves, planes);
    for (uint32_t index = 0; index < STEP_REGISTERS; index++) {
        field low, high;
        find_fields(bits, index, &low, &high);
        for (uint32_t pair = 0; pair < BAND_PAIRS; pair++) {
            uint8_t *codes = run_of(tile, step, index, pair);
            move_field(to_band, low, codes, halves[low.word][pair]);
            if (high.mask) move_field(to_band, high, codes, halves[high.word][pair]);
        }
    }
    if (to_band) move_planes(bits, true, halves, planes);
}

/* ---- Scales ---- */

static void move_number(bool to_band, uint32_t *number, char *place, size_t size) {
    if (size == 1) move(to_band, number, place, 1);
    if (size == 2) move(to_band, number, place, 2);
    if (size == 4) move(to_band, number, place, 4);
}

static void move_record(pm_cuda_format format, bool to_band, pm_tile *tile, uint32_t pair,
                        uint32_t group, char *record) {
    size_t size = scale_bytes(format);
    for (size_t row = 0; row < 2; row++) {
        pm_strip *strip = &tile->rows[pair + row * BAND_PAIRS];
        uint32_t *scale = &strip->scales[group], *offset = &strip->offsets[group];
        if (format.scale != SCALE_UINT4) {
            move_number(to_band, scale, record + row * size, size);
            if (format.has_offset) move_number(to_band, offset, record + (2 + row) * size, size);
        } else if (to_band) {
            record[row] = (char)(*scale | *offset << 4);
        } else {
            *scale = (uint8_t)record[row] & 15;
            *offset = (uint8_t)record[row] >> 4;
        }
    }
}

/* Those of the block that starts at the tile's column `first`. */
static void move_scales(pm_cuda_format format, bool to_band, pm_tile *tile, uint32_t first,
                        char *block) {
    uint32_t groups = format.group ? block_columns(format) / format.group : 0;
    uint32_t unit_groups = format.group ? unit_columns(format) / format.group : 1;
    char *record = block + records_at(format);
    for (uint32_t unit = 0; unit < groups; unit += unit_groups) {
        for (uint32_t pair = 0; pair < BAND_PAIRS; pair++) {
            for (uint32_t i = 0; i < unit_groups; i++, record += record_bytes(format))
                move_record(format, to_band, tile, pair, first / format.group + unit + i, record);
        }
    }
    for (size_t row = 0; row < BAND_ROWS && has_outer(format); row++) {
        char *outer = record + row % BAND_PAIRS * outer_record_bytes(format) + row / BAND_PAIRS * 2;
        move(to_band, &tile->rows[row].outer_scale, outer, 2);
        if (format.has_offset) move(to_band, &tile->rows[row].outer_offset, outer + 4, 2);
    }
}

/* ---- Prescales ---- */

/* An infinity or a NaN spoils its row's results whatever the prescale, so it does not count. */
static double larger_finite(double largest, double size) {
    return isfinite(size) && size > largest ? size : largest;
}

static double largest_code_value(const pm_scheme *scheme) {
    if (scheme->code == PM_CODE_E4M3) return pm_e4m3_to_f32(0x7f);
    int largest = scheme->code == PM_CODE_TABLE ? 1 : 1 << scheme->bits;
    for (size_t i = 0; i < PM_COUNT(scheme->table) && scheme->code == PM_CODE_TABLE; i++)
        largest = abs(scheme->table[i]) > largest ? abs(scheme->table[i]) : largest;
    return largest;
}

static double largest_dense_weight(const pm_scheme *scheme, const pm_strip *strip) {
    int32_t largest = 0;
    for (size_t i = 0; i < PM_TILE_COLUMNS; i++) {
        uint32_t bits = scheme->bits == 32 ? strip->words[i] : (uint32_t)strip->halves[i] << 16;
        int32_t size = (int32_t)(bits & 0x7fffffff);
        largest = size > largest && size < 0x7f800000 ? size : largest;
    }
    return pm_f32_from_bits((uint32_t)largest);
}

/* A bound on the strip's weights, and on all that the kernels hold in f16 while they decode them.
 */
static double weight_bound(const pm_scheme *scheme, double code_value, const pm_strip *strip) {
    if (pm_scheme_is_dense(scheme)) return largest_dense_weight(scheme, strip);
    double largest = 0;
    for (uint32_t group = 0; group < PM_TILE_COLUMNS / pm_scheme_strip_group(scheme); group++)
        largest = larger_finite(largest, fabsf(pm_strip_scale(scheme, strip, group)) * code_value +
                                             fabsf(pm_strip_offset(scheme, strip, group)));
    return largest;
}

/* A row's prescale is the power of two that brings its bound just under 2^15. */
static void limit_prescales(const pm_scheme *scheme, const pm_tile *tile, float *prescales) {
    /* The kernels multiply it by 2^-24 to 2^8, and it must stay a normal float. */
    const double lowest_exponent = -102, highest_exponent = 118;
    double code_value = pm_scheme_is_dense(scheme) ? 1 : largest_code_value(scheme);
    for (size_t row = 0; row < BAND_ROWS && scheme->code != PM_CODE_F16; row++) {
        double bound = weight_bound(scheme, code_value, &tile->rows[row]);
        if (bound == 0 || (prescales[row] != 0 && bound * prescales[row] < 0x1p15)) continue;
        prescales[row] =
            ldexpf(1, (int)fmin(fmax(14 - logb(bound), lowest_exponent), highest_exponent));
    }
}

/* ---- Tiles ---- */

static inline void move_tile(const pm_scheme *scheme, uint64_t k, uint64_t column, bool to_band,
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
            move_step(format.bits, to_band, tile, first / STEP_COLUMNS + step,
                      block + (size_t)step * step_bytes(format));
        move_scales(format, to_band, tile, first, block);
        block += block_bytes(format);
    }
    for (uint32_t pair = 0; pair < BAND_PAIRS && !format.group; pair++)
        move_record(format, to_band, tile, pair, 0,
                    band + blocks_bytes(format, (uint32_t)k) + (size_t)pair * record_bytes(format));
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
