// Loading slots of layout.h, and decoding them to floats and to bytes.

const bool DENSE = CODE >= CODE_F16;
const uint DENSE_TYPE = CODE == CODE_F32 ? TYPE_F32 : CODE == CODE_F16 ? TYPE_F16 : TYPE_BF16;
const bool TWO_LEVELS = SCALE >= SCALE_INT8;
const uint LOW_BITS = low_field_bits(BITS), HIGH_BITS = BITS - LOW_BITS;

// Where a pair's slots are.
struct Pair {
    Address band; // for dense weights, the pair's first row
    Address second_row;
    uint index; // in the band
};

// Specialization leaves only the fields that the scheme uses.
struct Slot {
    uvec4 low, high, record;
    uvec2 outer;
    Eight dense[4]; // [row][half of the run]
};

uint run_count() { return divide_up(arguments.k, RUN_COLUMNS); }

// The row of a pair, when pairs are counted through all bands.
uint row_of(uint pair, uint which) {
    return pair / BAND_PAIRS * BAND_ROWS + pair % BAND_PAIRS + which * BAND_PAIRS;
}

const uint W_STRIDE_SHIFT = W_PACKED != 0 ? 6 : CODE == CODE_F32 ? 2 : 1;

Address find_matrix(uint index) {
    return advance(arguments.w, index, arguments.w_matrix_stride, W_STRIDE_SHIFT);
}

// Rows past the matrix's end read its last band or row again, and are never stored.
Address find_band(Address matrix, uint row) {
    uint band = min(row, arguments.m - 1) / BAND_ROWS;
    return advance(matrix, band, arguments.w_stride, W_STRIDE_SHIFT);
}

Address find_dense_row(Address matrix, uint row) {
    if (W_PACKED == 0)
        return advance(matrix, min(row, arguments.m - 1), arguments.w_stride, W_STRIDE_SHIFT);
    return advance(find_band(matrix, row), row % BAND_ROWS * run_count() * (RUN_COLUMNS * BITS / 8));
}

Pair find_pair(Address matrix, uint pair) {
    if (DENSE)
        return Pair(find_dense_row(matrix, row_of(pair, 0)), find_dense_row(matrix, row_of(pair, 1)), 0);
    return Pair(find_band(matrix, row_of(pair, 0)), Address(0), pair % BAND_PAIRS);
}

float load_gain(Address matrix, uint row) {
    if (CODE == CODE_F16) return 1;
    uint gains = (arguments.w_stride - 1) * BAND_ROWS;
    return uintBitsToFloat(Words(find_band(matrix, row)).at[gains + row % BAND_ROWS]);
}

// One, two or four words. `place` counts in that size.
uvec4 load_words(Address band, uint count, uint place) {
    if (count == 4) return Words4(band).at[place];
    if (count == 2) return uvec4(Words2(band).at[place], 0, 0);
    return uvec4(Words(band).at[place], 0, 0, 0);
}

// A run past the row's end reads the last one again: the caller's activations are zero there.
Slot load_slot(Pair pair, uint run) {
    Slot slot;
    if (DENSE) {
        if (W_ALIGNED != 0) run = min(run, run_count() - 1);
        UNROLL for (uint i = 0; i < 4; i++) {
            Address row = i < 2 ? pair.band : pair.second_row;
            slot.dense[i] = load_eight(DENSE_TYPE, W_ALIGNED != 0, row, 2 * run + i % 2);
        }
        return slot;
    }
    uint steps = divide_up(arguments.k, STEP_COLUMNS), step = min(run / STEP_RUNS, steps - 1);
    uint place = pair.index * STEP_RUNS + run % STEP_RUNS;
    run = step * STEP_RUNS + run % STEP_RUNS;

    uint low_words = first_plane_words(BITS), high_words = BITS - low_words;
    slot.low = load_words(pair.band, low_words, step * (STEP_SLOTS * BITS / low_words) + place);
    if (high_words != 0) {
        uint unit = max(high_words, 1), first = STEP_SLOTS * low_words / unit;
        slot.high = load_words(pair.band, unit, step * (STEP_SLOTS * BITS / unit) + first + place);
    }

    uint bytes = record_bytes(SCALE, HAS_OFFSET != 0), groups_at = steps * step_bytes(BITS);
    uint group = GROUP == 0 ? 0 : run / max(GROUP / RUN_COLUMNS, 1);
    if (bytes == 2) place = groups_at / 4 + group * (BAND_PAIRS / 2) + pair.index / 2;
    else place = groups_at / bytes + group * BAND_PAIRS + pair.index;
    slot.record = load_words(pair.band, max(bytes / 4, 1), place);

    if (TWO_LEVELS) {
        uint outer_at = groups_at + group_count(GROUP, arguments.k) * BAND_PAIRS * bytes;
        uint outer_bytes = max(outer_record_bytes(SCALE, HAS_OFFSET != 0), 4);
        place = outer_at / outer_bytes + step / (OUTER_COLUMNS / STEP_COLUMNS) * BAND_PAIRS;
        slot.outer = load_words(pair.band, outer_bytes / 4, place + pair.index).xy;
    }
    return slot;
}

// Four codes of one row, a byte each.
uint quad_codes(Slot slot, uint row, uint four) {
    uint quad = 2 * four + row;
    if (BITS == 8) return quad < 4 ? slot.low[quad % 4] : slot.high[quad % 4];
    uint codes = slot.low[quad * LOW_BITS / 8 % 4] >> (quad * LOW_BITS % 8);
    codes &= ((1u << LOW_BITS) - 1) * 0x01010101u;
    if (HIGH_BITS == 0) return codes;
    uint high = slot.high[quad * HIGH_BITS / 8 % 4], from = quad * HIGH_BITS % 8;
    high = from >= LOW_BITS ? high >> ((from - LOW_BITS) % 8) : high << ((LOW_BITS - from) % 8);
    return codes | (high & (((1u << HIGH_BITS) - 1) << LOW_BITS) * 0x01010101u);
}

// The byte of a quad that holds its column.
uint quad_byte(uint column) { return column % 2 * 2 + column / 2; }

// The small scales of both rows, in the low bytes of two halves, and likewise their offsets.
uvec2 record_bytes_of(Slot slot, uint pair_index) {
    uint word = slot.record.x;
    if (SCALE == SCALE_UINT8) return uvec2(word, word >> 8) & 0x00ff00ffu;
    word >>= pair_index % 2 * 8;
    if (SCALE == SCALE_UINT4) return uvec2(word, word >> 4) & 0x000f000fu;
    return uvec2(word & 0x00ff00ffu, 0);
}

// The bits of two f16s that are 1/256 of the E4M3 values in the low bytes of two halves.
uint e4m3_as_halves(uint bytes) { return (bytes & 0x00800080u) << 8 | (bytes & 0x007f007fu) << 7; }

// The last place of 2^23 is worth 1. This is cheaper than a conversion, which has few units.
float integer_minus(uint value, uint zero) {
    precise float difference = uintBitsToFloat(0x4b000000u | value) - float(0x800000u + zero);
    return difference;
}

// S and O of both rows.
struct Scales {
    vec2 scale, offset;
};

Scales slot_scales(Slot slot, uint pair_index) {
    if (DENSE) return Scales(vec2(1), vec2(0));
    if (SCALE == SCALE_F32)
        return Scales(uintBitsToFloat(slot.record.xy), uintBitsToFloat(slot.record.zw));
    if (SCALE == SCALE_F16 || SCALE == SCALE_BF16) {
        uint type = SCALE == SCALE_F16 ? TYPE_F16 : TYPE_BF16;
        return Scales(widen(type, slot.record.x), widen(type, slot.record.y));
    }
    uvec2 bytes = record_bytes_of(slot, pair_index);
    if (SCALE == SCALE_E4M3) return Scales(unpackHalf2x16(e4m3_as_halves(bytes.x)) * 256, vec2(0));
    if (SCALE == SCALE_E8M0) {
        uvec2 exponent = uvec2(bytes.x & 0xff, bytes.x >> 16);
        uvec2 bits = mix((exponent - 1) << 23, (exponent + 1) << 21, lessThan(exponent, uvec2(2)));
        return Scales(uintBitsToFloat(bits), vec2(0));
    }
    uint zero = SCALE == SCALE_INT8 ? 128 : 0;
    bytes.x ^= zero * 0x00010001u;
    vec2 scale = vec2(integer_minus(bytes.x & 0xff, zero), integer_minus(bytes.x >> 16, zero));
    vec2 offset = vec2(integer_minus(bytes.y & 0xff, 0), integer_minus(bytes.y >> 16, 0));
    return Scales(scale * unpackHalf2x16(slot.outer.x), offset * -unpackHalf2x16(slot.outer.y));
}

// One look-up serves a column of both rows. With a copy for each bank, look-ups never collide.
shared uint code_table[TABLE_WORDS];

int table_value(uint code) {
    uint word = code < 8 ? (code < 4 ? TABLE_0 : TABLE_1) : (code < 12 ? TABLE_2 : TABLE_3);
    return bitfieldExtract(int(word), int(code % 4 * 8), 8);
}

// Entries are two f16s, or two halves with a signed byte in each. The workgroup calls this together.
void fill_code_table(bool as_bytes) {
    if (CODE != CODE_TABLE) return;
    for (uint entry = gl_LocalInvocationIndex; entry < TABLE_ENTRIES; entry += THREADS) {
        ivec2 values = ivec2(table_value(entry & ((1u << BITS) - 1)), table_value(entry >> BITS));
        uint word = as_bytes ? (values.x & 0xff) | (values.y & 0xff) << 16 : packHalf2x16(values);
        UNROLL for (uint copy = 0; copy < TABLE_COPIES; copy++)
            code_table[entry * TABLE_COPIES + (entry + copy) % TABLE_COPIES] = word;
    }
    barrier();
}

// The entries for four columns.
uvec4 look_up(Slot slot, uint four) {
    uint indices = BITS == 4 ? slot.low[four]
                             : quad_codes(slot, 0, four) | quad_codes(slot, 1, four) << BITS % 8;
    uvec4 entries;
    UNROLL for (uint column = 0; column < 4; column++) {
        uint index = bitfieldExtract(indices, int(8 * quad_byte(column)), 8);
        entries[column] = code_table[index * TABLE_COPIES + gl_LocalInvocationIndex % TABLE_COPIES];
    }
    return entries;
}

// T(code) of four columns, for each row.
mat2x4 code_values(Slot slot, uint four) {
    mat2x4 values;
    if (CODE == CODE_TABLE) {
        uvec4 entries = look_up(slot, four);
        UNROLL for (uint column = 0; column < 4; column++) {
            vec2 both = unpackHalf2x16(entries[column]);
            values[0][column] = both.x;
            values[1][column] = both.y;
        }
        return values;
    }
    UNROLL for (uint row = 0; row < 2; row++) {
        if (DENSE) {
            values[row] = four_of(DENSE_TYPE, slot.dense[2 * row + four / 2], four % 2);
        } else if (CODE == CODE_E4M3) {
            uint codes = quad_codes(slot, row, four);
            vec2 first = unpackHalf2x16(e4m3_as_halves(codes));
            values[row] = vec4(first, unpackHalf2x16(e4m3_as_halves(codes >> 8))) * 256;
        } else {
            uint codes = quad_codes(slot, row, four);
            UNROLL for (uint column = 0; column < 4; column++)
                values[row][column] = integer_minus(codes >> 8 * quad_byte(column) & 0xff, ZERO);
        }
    }
    return values;
}

// The weights of four columns, for each row, without the factor.
mat2x4 weight_values(Slot slot, Scales scales, uint four) {
    mat2x4 values = code_values(slot, four);
    if (DENSE) return values;
    UNROLL for (uint row = 0; row < 2; row++) {
        values[row] *= scales.scale[row];
        if (HAS_OFFSET != 0) values[row] += scales.offset[row];
    }
    return values;
}

// T(code) + BYTE_ZERO of four columns as signed bytes in a quad's order, for each row.
const int BYTE_ZERO = CODE == CODE_TABLE ? 0 : int(ZERO) - (BITS == 8 ? 128 : 0);

uvec2 code_bytes(Slot slot, uint four) {
    if (CODE == CODE_TABLE) {
        uvec4 entries = look_up(slot, four);
        uint even = entries.x | entries.z << 8, odd = entries.y | entries.w << 8;
        return uvec2((even & 0xffff) | odd << 16, even >> 16 | (odd & 0xffff0000u));
    }
    uvec2 codes = uvec2(quad_codes(slot, 0, four), quad_codes(slot, 1, four));
    return BITS == 8 ? codes ^ 0x80808080u : codes;
}
