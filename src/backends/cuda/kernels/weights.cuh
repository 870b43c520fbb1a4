// Decodes the layout of layout.h, for the scheme in K_CODE, K_BITS, K_SCALE, K_GROUP, K_HAS_OFFSET,
// K_ZERO_BITS, K_ZERO and K_TABLE_0 to K_TABLE_3. Each function gives one lane its share of an
// operand A.
#pragma once

#include "elements.cuh"

#define FORMAT (pm_cuda_format{K_CODE, K_BITS, K_SCALE, K_GROUP, K_HAS_OFFSET, K_ZERO_BITS})

constexpr bool DENSE = is_dense(FORMAT);
constexpr uint32_t DENSE_TYPE = K_CODE == CODE_F32   ? TYPE_F32
                                : K_CODE == CODE_F16 ? TYPE_F16
                                                     : TYPE_BF16;
constexpr uint32_t STAGE_COLUMNS = stage_columns(FORMAT), STAGE_BYTES = stage_bytes(FORMAT);
constexpr uint32_t STAGE_STEPS = STAGE_COLUMNS / STEP_COLUMNS;
constexpr uint32_t BLOCK_COLUMNS = block_columns(FORMAT), BLOCK_BYTES = block_bytes(FORMAT);
constexpr uint32_t BLOCK_STEPS = BLOCK_COLUMNS / STEP_COLUMNS;
constexpr uint32_t UNIT_STEPS = unit_columns(FORMAT) / STEP_COLUMNS;
constexpr uint32_t UNIT_GROUPS = K_GROUP ? divide_up(STEP_COLUMNS, K_GROUP) : 1;
constexpr uint32_t RECORD_BYTES = record_bytes(FORMAT);

// ---- Codes ----

constexpr uint32_t LOW_BITS = low_field_bits(K_BITS), HIGH_BITS = DENSE ? 0 : K_BITS - LOW_BITS;

// The table of the FP4 formats, whose codes are small floats.
constexpr bool IS_E2M1 = K_CODE == CODE_TABLE && K_TABLE_0 == 0x83828180 &&
                         K_TABLE_1 == 0x8c888684 && K_TABLE_2 == 0x7d7e7f80 &&
                         K_TABLE_3 == 0x74787a7c;

DEVICE constexpr uint32_t twice(uint32_t half) { return half * 0x00010001; }

// The last place of the f16 2^(10 - bit) is worth 2^-bit. So a code that is put at this bit of its
// mantissa is added to it, and needs no conversion.
DEVICE constexpr uint32_t magic(uint32_t bit) { return (25 - bit) << 10; }

// A pair's two rows have their codes side by side, so one shift serves both.
DEVICE constexpr uint32_t bit_of(uint32_t row) { return row * LOW_BITS % 8; }

// The bytes `first` and `first + 2` of a word, as the low bytes of two halves under `exponent`.
DEVICE uint32_t spread_bytes(uint32_t word, uint32_t first, uint32_t exponent) {
    return permute(word, exponent >> 8, 0x4240 + 0x0101 * first);
}

struct Codes {
    uint32_t words[K_BITS];

    // `blocks` is where the band or a stage starts, and `step` counts from there.
    DEVICE Codes(const char *blocks, uint32_t step, uint32_t lane) {
        constexpr uint32_t FIRST = first_plane_words(K_BITS), REST = K_BITS - FIRST;
        const char *planes = blocks + (uint64_t)(step / BLOCK_STEPS) * BLOCK_BYTES +
                             step % BLOCK_STEPS * step_bytes(FORMAT);
        load_words<4 * FIRST>(words, planes + lane * 4 * FIRST);
        load_words<4 * REST>(words + FIRST, planes + 4 * (LANES * FIRST + lane * REST));
    }

    // The high fields that go with the low ones at `from` in word `low_word`, moved to `to`.
    DEVICE uint32_t high_fields(uint32_t low_word, uint32_t from, uint32_t to) const {
        uint32_t word = words[high_field_word(K_BITS, low_word)];
        from += high_field_shift(K_BITS, low_word);
        return from >= to ? word >> (from - to) : word << (to - from);
    }

    // The integers of register `index`, at their row's bit of two halves with this exponent.
    DEVICE uint32_t integers(uint32_t index, uint32_t exponent) const {
        uint32_t word = index * LOW_BITS / 16, bit = bit_of(index % 2);
        uint32_t shift = index * LOW_BITS % 16 - bit;
        if (K_BITS == 8) return spread_bytes(words[word], shift / 8, exponent);
        uint32_t low =
            and_or(words[word] >> shift, twice(((1 << LOW_BITS) - 1) << bit), twice(exponent));
        if (HIGH_BITS == 0) return low;
        return and_or(high_fields(word, shift, LOW_BITS),
                      twice(((1 << HIGH_BITS) - 1) << (bit + LOW_BITS)), low);
    }

    // With its exponent at the bottom of an f16's, an E2M1 is subnormal just when that f16 is. The
    // result is 2^-14 times its value.
    DEVICE uint32_t e2m1_values(uint32_t index) const {
        uint32_t word = words[index / 4], sizes = index % 2 ? word >> 3 : word << 1;
        uint32_t bytes = and_or(index % 2 ? word : word << 4, 0x80808080, sizes & 0x0e0e0e0e);
        return permute(bytes, 0, index % 4 < 2 ? 0x2404 : 0x3414);
    }

    // The table's entries for the four nibbles in the low half of `codes`, each plus 128. A byte
    // permutation reads eight entries, so a table of 16 takes two, and a third to choose.
    static DEVICE uint32_t look_up(uint32_t codes, uint32_t choices) {
        constexpr uint32_t TABLE[] = {K_TABLE_0, K_TABLE_1, K_TABLE_2, K_TABLE_3};
        uint32_t low = permute(TABLE[0], TABLE[1], codes);
        return K_BITS < 4 ? low : permute(low, permute(TABLE[2], TABLE[3], codes), choices);
    }

    // All 16 registers' entries plus 128, as the low bytes of halves with this exponent.
    DEVICE void table_entries(uint32_t *entries, uint32_t exponent) const {
        constexpr uint32_t PER_NIBBLE = LOW_BITS <= 4 ? 4 / LOW_BITS : 1;
        UNROLLED_FOR (uint32_t quarter = 0; quarter < 4; quarter++) {
            uint32_t word = quarter / PER_NIBBLE, field = quarter % PER_NIBBLE;
            uint32_t codes =
                words[word] >> field * LOW_BITS & ((1 << LOW_BITS) - 1 & 7) * 0x11111111;
            if (HIGH_BITS)
                codes = and_or(high_fields(word, field * LOW_BITS, 2), 0x44444444, codes);
            uint32_t choices = and_or(words[word] >> 1, 0x44444444, 0x32103210);
            uint32_t firsts = look_up(codes, choices),
                     seconds = look_up(codes >> 16, choices >> 16);
            UNROLLED_FOR (uint32_t nibble = 0; nibble < 4; nibble++) {
                uint32_t both = permute(firsts, seconds, nibble < 2 ? 0x5410 : 0x7632);
                entries[(4 * word + nibble) * PER_NIBBLE + field] =
                    spread_bytes(both, nibble % 2, exponent);
            }
        }
    }

    // An E4M3's bits are those of an f16 that is 256 times smaller.
    DEVICE uint32_t e4m3_values(uint32_t index) const {
        uint32_t bytes = words[index / 2] << (index % 2 ? 0 : 8);
        return half2_mul(and_or(bytes >> 1, twice(0x3f80), bytes & twice(0x8000)), twice(0x5c00));
    }

    // T(code) of all 16 registers, which is exact in f16.
    DEVICE void values(uint32_t *values) const {
        if (K_CODE == CODE_TABLE) table_entries(values, magic(0));
        UNROLLED_FOR (uint32_t i = 0; i < STEP_REGISTERS; i++) {
            uint32_t bit = bit_of(i % 2);
            if (K_CODE == CODE_TABLE) values[i] = half2_sub(values[i], twice(magic(0) + 128));
            if (K_CODE == CODE_E4M3) values[i] = e4m3_values(i);
            if (K_CODE == CODE_INTEGER)
                values[i] = half2_sub(integers(i, magic(bit)), twice(magic(bit) + (K_ZERO << bit)));
        }
    }
};

// ---- Scales ----

// S and O of the pair's two rows.
struct Scales {
    float scale[2], offset[2];
};

// The group of its unit that a register belongs to.
DEVICE constexpr uint32_t group_of(uint32_t index) { return index * UNIT_GROUPS / STEP_REGISTERS; }

// A pair's records for one unit.
struct Records {
    static constexpr uint32_t BYTES = UNIT_GROUPS * RECORD_BYTES,
                              OUTER = outer_record_bytes(FORMAT), ZEROS = zeros_bytes(FORMAT);
    uint32_t words[divide_up(BYTES, 4)], outer[2], zeros[2];

    // For scales of whole rows, `blocks` is where the band's blocks end, and `step` is 0.
    DEVICE Records(const char *blocks, uint32_t step, uint32_t pair) {
        const char *block = blocks + (uint64_t)(step / BLOCK_STEPS) * BLOCK_BYTES;
        uint32_t unit = step % BLOCK_STEPS / UNIT_STEPS, first = K_GROUP ? records_at(FORMAT) : 0;
        load_words<BYTES>(words, block + first + (unit * BAND_PAIRS + pair) * BYTES);
        load_words<OUTER>(outer, block + outer_at(FORMAT) + pair * OUTER);
        load_words<ZEROS>(zeros, block + first + BAND_PAIRS * BYTES + pair * ZEROS);
    }

    DEVICE float zero_point(uint32_t group, uint32_t row) const {
        uint32_t bit = (2 * group + row) * K_ZERO_BITS;
        return (float)(zeros[bit / 32] >> bit % 32 & ((1 << K_ZERO_BITS) - 1));
    }

    DEVICE float number(uint32_t group, uint32_t row, bool is_offset, float multiplier) const {
        bool has_own_bytes = is_offset && K_SCALE != SCALE_UINT4;
        uint32_t at = group * RECORD_BYTES + (2 * has_own_bytes + row) * scale_bytes(FORMAT);
        uint32_t word = words[at / 4], byte = word >> 8 * (at % 4) & 0xff;
        if (K_SCALE == SCALE_F32) return as_float(word) * multiplier;
        if (K_SCALE == SCALE_E8M0)
            return as_float(byte < 2 ? 0x00200000 << byte : (byte - 1) << 23) * multiplier;
        if (K_SCALE == SCALE_E4M3)
            return half2_to_floats((byte & 0x80) << 8 | (byte & 0x7f) << 7).x * 256 * multiplier;
        float2 both = has_outer(FORMAT)
                          ? half2_to_floats(outer[is_offset])
                          : to_floats(K_SCALE == SCALE_F16 ? TYPE_F16 : TYPE_BF16, word);
        float value = (row ? both.y : both.x) * multiplier;
        if (!has_outer(FORMAT)) return value;
        if (K_SCALE == SCALE_UINT4) byte = is_offset ? byte >> 4 : byte & 15;
        float inner = K_SCALE == SCALE_INT8 ? (float)(signed char)byte : (float)byte;
        return (is_offset ? -value : value) * inner;
    }

    // They are exact, if the rows' multipliers are powers of two.
    DEVICE Scales scales(uint32_t group, const float *multipliers) const {
        Scales scales = {};
        UNROLLED_FOR (uint32_t row = 0; row < 2; row++) {
            scales.scale[row] = number(group, row, false, multipliers[row]);
            if (K_ZERO_BITS)
                scales.offset[row] = -scales.scale[row] * zero_point(group, row);
            else if (K_HAS_OFFSET)
                scales.offset[row] = number(group, row, true, multipliers[row]);
        }
        return scales;
    }
};

// ---- Weights in f32 ----

// A step's codes with their scales, to be taken four at a time.
struct FloatStep {
    uint32_t values[STEP_REGISTERS];
    Records records;

    // `row_scales` is where the band's blocks end.
    DEVICE FloatStep(const char *blocks, uint32_t step, const char *row_scales, uint32_t lane)
        : records(K_GROUP ? blocks : row_scales, K_GROUP ? step : 0, lane / 4) {
        Codes(blocks, step, lane).values(values);
    }

    DEVICE Scales scales(uint32_t index) const {
        const float ones[] = {1, 1};
        return records.scales(group_of(index), ones);
    }
};
