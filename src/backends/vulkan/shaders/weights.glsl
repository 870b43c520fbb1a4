// Loads the packets of layout.h, and decodes them to f32 or to signed bytes.
//
// If a matrix kernel holds the code for both the plain formats and those of vectors.h, NVIDIA's
// compiler keeps its variables in local memory, though half is dead, and it takes 25 times as long.
// So fragment.comp has one variant for each kind of format, whereas the scalar kernels take both.
// Its fenced and staged forms are as slow even with vectors.h alone, so they decline those formats.
#ifndef PLAIN_FORMATS
#define PLAIN_FORMATS 1
#endif
#ifndef VECTOR_FORMATS
#define VECTOR_FORMATS 1
#endif

const bool DENSE = CODE >= CODE_F16 && CODE <= CODE_F32;
const uint DENSE_TYPE = CODE == CODE_F32 ? TYPE_F32 : CODE == CODE_F16 ? TYPE_F16 : TYPE_BF16;
const bool TWO_LEVELS = SCALE >= SCALE_INT8;
const uint LOW_BITS = low_field_bits(BITS), HIGH_BITS = BITS - LOW_BITS;

// This says where the packets of one pair of rows are.
struct Pair {
    Address band; // for dense weights, the pair's first row
    Address second_row;
    uint index; // of the pair in its band
};

// A packet is 16 columns of two rows as loaded, with their scales. Specialization leaves only the
// fields that the format uses.
struct Packet {
    uvec4 low, high, record;
    uvec2 outer;
#if PLAIN_FORMATS
    Vec8 dense[4]; // [row][half of the chunk]
#endif
};

uint chunk_count() { return divide_up(arguments.k, CHUNK_COLUMNS); }

// Returns a pair's first or second row. `pair` counts through all bands.
uint row_of(uint pair, uint which) {
    return pair / BAND_PAIRS * BAND_ROWS + pair % BAND_PAIRS + which * BAND_PAIRS;
}

const uint W_STRIDE_SHIFT = W_PACKED != 0 ? 6 : CODE == CODE_F32 ? 2 : 1;

Address find_matrix(uint index) {
    return advance(arguments.w, index, arguments.w_matrix_stride, W_STRIDE_SHIFT);
}

// Returns the f32 number by which a whole matrix is multiplied.
float matrix_factor(uint index) {
    if (FACTOR_STRIDE == 0) return uintBitsToFloat(arguments.factor);
    Address place =
        advance(arguments.w, arguments.factor + index * FACTOR_STRIDE, 1, W_STRIDE_SHIFT);
    return load_float(TYPE_F32, place, 0);
}

#if VECTOR_FORMATS
uint band_stride() {
    uint tiles = arguments.k / OUTER_COLUMNS * vector_tile_bytes(PACKET_BITS);
    return INDEX_BITS == 0 ? arguments.w_stride : divide_up(tiles, PRESCALE_BYTES) + 1;
}
#else
#define band_stride() arguments.w_stride
#endif

// Rows past the matrix's end read its last band or row again, and are never stored.
Address find_band(Address matrix, uint row) {
    uint band = min(row, arguments.m - 1) / BAND_ROWS;
    return advance(matrix, band, band_stride(), W_STRIDE_SHIFT);
}

Address find_dense_row(Address matrix, uint row) {
    if (W_PACKED == 0)
        return advance(matrix, min(row, arguments.m - 1), arguments.w_stride, W_STRIDE_SHIFT);
    return advance(find_band(matrix, row),
                   row % BAND_ROWS * chunk_count() * (CHUNK_COLUMNS * BITS / 8));
}

// Finds pair `first + further`. Where `further` is a whole number of bands, the compiler can then
// see that both pairs have the same index.
Pair find_pair(Address matrix, uint first, uint further) {
    uint row = row_of(first, 0) + 2 * further, index = first % BAND_PAIRS;
    if (further % BAND_PAIRS != 0) {
        row = row_of(first + further, 0);
        index = (first + further) % BAND_PAIRS;
    }
    if (!DENSE) return Pair(find_band(matrix, row), Address(0), index);
    Address second_row = find_dense_row(matrix, row + BAND_PAIRS);
    return Pair(find_dense_row(matrix, row), second_row, index);
}

const uint F16_ROOTS = 0, BF16_PRESCALES = 1;

// Returns the prescales of both rows of a pair, or their square roots. Weights in f16 need none, so
// theirs are 1.
uint load_prescales(Address matrix, uint row, uint kind) {
    if (CODE == CODE_F16) return kind == F16_ROOTS ? 0x3c003c00u : 0x3f803f80u;
    uint first = (band_stride() - 1) * (PRESCALE_BYTES / 4);
    return Words(find_band(matrix, row)).at[first + row % BAND_PAIRS * 2 + kind];
}

// Loads one, two or four words. A constant `further` becomes an immediate offset of the load
// instruction.
uvec4 load_words(Address band, uint count, uint offset, uint further) {
    Address place = advance(band, offset);
    if (count == 4) return Words4(place).at[further / 16];
    if (count == 2) return uvec4(Words2(place).at[further / 8], 0, 0);
    return uvec4(Words(place).at[further / 4], 0, 0, 0);
}

uint step_count() { return divide_up(arguments.k, STEP_COLUMNS); }

#if VECTOR_FORMATS
#include "vectors.glsl"
#endif

// Loads a packet of step `first + further`, which must exist. `first` must be a multiple of a power
// of two that is greater than `further` and at most 4.
Packet load_packet(Pair pair, uint first, uint further, uint chunk_in_step) {
    Packet packet;
#if VECTOR_FORMATS
    if (VECTORS != VECTORS_NONE) {
        load_vectors(pair, first, further, chunk_in_step, packet);
        return packet;
    }
#endif
#if PLAIN_FORMATS
    uint chunk = first * STEP_CHUNKS + chunk_in_step;
    if (DENSE) {
        uint columns = further * STEP_COLUMNS;
        if (W_ALIGNED != 0 && WHOLE_STEPS == 0) {
            // Past the row's end this reads the last chunk again, where the activations are zero.
            chunk = min(chunk + further * STEP_CHUNKS, chunk_count() - 1);
            columns = 0;
        }
        UNROLL for (uint i = 0; i < 4; i++) {
            Address row = i < 2 ? pair.band : pair.second_row;
            packet.dense[i] = load_vec8(DENSE_TYPE, W_ALIGNED != 0, row, first_column(chunk),
                                        columns + i % 2 * VEC8_GAP);
        }
        return packet;
    }
    uint place = pair.index * STEP_CHUNKS + chunk_in_step, codes_at = first * step_bytes(BITS);
    uint low_words = first_plane_words(BITS), high_words = BITS - low_words;
    packet.low = load_words(pair.band, low_words, codes_at + 4 * low_words * place,
                            further * step_bytes(BITS));
    if (high_words != 0) {
        uint after_low = further * step_bytes(BITS) + step_bytes(low_words);
        packet.high =
            load_words(pair.band, high_words, codes_at + 4 * high_words * place, after_low);
    }

    uint bytes = record_bytes(SCALE, ZERO_BITS == 0 && HAS_OFFSET != 0);
    uint groups_at = step_count() * step_bytes(BITS);
    uint group_chunks = max(GROUP / CHUNK_COLUMNS, 1),
         group_bytes = GROUP == 0 ? 0 : BAND_PAIRS * bytes;
    uint group = group_chunks > STEP_CHUNKS
                     ? first / (group_chunks / STEP_CHUNKS)
                     : first * (STEP_CHUNKS / group_chunks) + chunk_in_step / group_chunks;
    packet.record = load_words(pair.band, max(bytes / 4, 1),
                               groups_at + group * group_bytes + (pair.index * bytes & ~3u),
                               further * STEP_CHUNKS / group_chunks * group_bytes);
    if (ZERO_BITS != 0) {
        uint zeros_at = groups_at + group_count(GROUP, arguments.k) * BAND_PAIRS * bytes;
        uint each = zero_record_bytes(ZERO_BITS), stride = GROUP == 0 ? 0 : BAND_PAIRS * each;
        uint at = zeros_at + group * stride + (pair.index * each & ~3u);
        packet.record.y =
            load_words(pair.band, 1, at, further * STEP_CHUNKS / group_chunks * stride).x;
    }
    if (TWO_LEVELS) {
        uint outer_at = groups_at + group_count(GROUP, arguments.k) * group_bytes;
        uint outer_bytes = outer_record_bytes(SCALE, HAS_OFFSET != 0);
        uint record = first / (OUTER_COLUMNS / STEP_COLUMNS) * BAND_PAIRS + pair.index;
        packet.outer =
            load_words(pair.band, outer_bytes / 4, outer_at + record * outer_bytes, 0).xy;
    }
#endif
    return packet;
}

// Calls function(first, i) for each step of a k tile. It is unrolled by hand, because NVIDIA's
// compiler leaves a large loop rolled whatever it is told, and the packets then live in local
// memory.
#define UNROLL_K_TILE(function, first)                                                             \
    function(first, 0);                                                                            \
    if (K_TILE_STEPS > 1) function(first, 1 % K_TILE_STEPS);                                       \
    if (K_TILE_STEPS > 2) function(first, 2 % K_TILE_STEPS);                                       \
    if (K_TILE_STEPS > 3) function(first, 3 % K_TILE_STEPS);

// Loads the packet of any chunk. Past the row's end it reads the last step again, which is harmless
// because the activations are zero there.
Packet load_packet(Pair pair, uint chunk) {
    uint step = DENSE && WHOLE_STEPS == 0 ? chunk / STEP_CHUNKS
                                          : min(chunk / STEP_CHUNKS, step_count() - 1);
    return load_packet(pair, step, 0, chunk % STEP_CHUNKS);
}

// Returns four consecutive codes of one row, a byte each. `vec4_index` is from 0 to 3.
uint quad_codes(Packet packet, uint row, uint vec4_index) {
#if VECTOR_FORMATS
    if (VECTORS != VECTORS_NONE)
        return vector_quad(packet.low.xy, packet.high.xy, packet.record, row, vec4_index);
#endif
    uint quad = 2 * vec4_index + row;
    if (BITS == 8) return quad < 4 ? packet.low[quad % 4] : packet.high[quad % 4];
    uint codes = packet.low[quad * LOW_BITS / 8 % 4] >> (quad * LOW_BITS % 8);
    codes &= ((1u << LOW_BITS) - 1) * 0x01010101u;
    if (HIGH_BITS == 0) return codes;
    uint high = packet.high[quad * HIGH_BITS / 8 % 4], from = quad * HIGH_BITS % 8;
    high = from >= LOW_BITS ? high >> ((from - LOW_BITS) % 8) : high << ((LOW_BITS - from) % 8);
    return codes | (high & (((1u << HIGH_BITS) - 1) << LOW_BITS) * 0x01010101u);
}

// Returns the byte of a quad that holds one of its four columns.
uint quad_byte(uint column) { return column % 2 * 2 + column / 2; }

// Returns both rows' 8-bit or 4-bit scales in the low bytes of the two halves of x, and their
// offsets likewise in y.
uvec2 record_bytes_of(Packet packet, uint pair_index) {
#if VECTOR_FORMATS
    if (VECTORS != VECTORS_NONE) return uvec2(odd_scales(packet.record, packet.high.xy), 0);
#endif
    uint word = packet.record.x;
    if (SCALE == SCALE_UINT8) return uvec2(word, word >> 8) & 0x00ff00ffu;
    word >>= pair_index % 2 * 8;
    if (SCALE == SCALE_UINT4) return uvec2(word, word >> 4) & 0x000f000fu;
    return uvec2(word & 0x00ff00ffu, 0);
}

// Takes E4M3 values in the low bytes of two halves, and returns the bits of two f16s that are 1/256
// of them.
uint e4m3_as_halves(uint bytes) { return (bytes & 0x00800080u) << 8 | (bytes & 0x007f007fu) << 7; }

// Returns value - zero as a float. The last place of 2^23 is worth 1, so the integer can simply be
// put into its mantissa. That is cheaper than a conversion, for which a GPU has few units.
float integer_minus(uint value, uint zero) {
    precise float difference =
        uintBitsToFloat(opaque(0x4b000000u) | value) - float(0x800000u + zero);
    return difference;
}

// The two smallest E8M0 scales are subnormal, which GPUs flush to zero, yet E4M3 codes of up to 448
// make normal weights of them. Such a scale is taken this many times too large, and its codes too
// small.
const float SCALE_LIFT = 4;
const bool LIFTS_SCALES = CODE == CODE_E4M3 && SCALE == SCALE_E8M0;

// A weight is its code's value times the scale, plus the offset. Each field holds both rows of a
// pair.
struct Scales {
    vec2 scale, offset;
    vec2 code_unit; // with LIFTS_SCALES, a factor for the codes
};

Scales e8m0_scales(uvec2 exponents) {
    bvec2 subnormal = lessThan(exponents, uvec2(2));
    uvec2 smallest = (exponents + 1) << (LIFTS_SCALES ? 23 : 21);
    vec2 scale = uintBitsToFloat(mix((exponents - 1) << 23, smallest, subnormal));
    return Scales(scale, vec2(0), mix(vec2(1), vec2(1 / SCALE_LIFT), subnormal));
}

Scales plain_scales(vec2 scale, vec2 offset) { return Scales(scale, offset, vec2(1)); }

Scales packet_scales(Packet packet, uint pair_index) {
    if (DENSE) return plain_scales(vec2(1), vec2(0));
    if (SCALE == SCALE_F32)
        return plain_scales(uintBitsToFloat(packet.record.xy), uintBitsToFloat(packet.record.zw));
    if (SCALE == SCALE_F16 || SCALE == SCALE_BF16) {
        uint type = SCALE == SCALE_F16 ? TYPE_F16 : TYPE_BF16;
        vec2 scale = to_f32(type, packet.record.x);
        if (ZERO_BITS == 0) return plain_scales(scale, to_f32(type, packet.record.y));
        uint both = packet.record.y >> pair_index * 2 * ZERO_BITS % 32;
        uvec2 zeros = uvec2(both, both >> ZERO_BITS) & (1u << ZERO_BITS) - 1;
        return plain_scales(scale,
                            -scale * vec2(integer_minus(zeros.x, 0), integer_minus(zeros.y, 0)));
    }
    uvec2 bytes = record_bytes_of(packet, pair_index);
    if (SCALE == SCALE_E4M3)
        return plain_scales(unpackHalf2x16(e4m3_as_halves(bytes.x)) * 256, vec2(0));
    if (SCALE == SCALE_E8M0) return e8m0_scales(uvec2(bytes.x & 0xff, bytes.x >> 16));
    // A byte in a half is a subnormal f16 of 2^-24 times its value, which converts to f32 in one
    // instruction.
    vec2 outer = unpackHalf2x16(packet.outer.x), outer_offset = unpackHalf2x16(packet.outer.y);
    vec2 offset = unpackHalf2x16(bytes.y) * (outer_offset * -16777216.0);
    if (SCALE != SCALE_INT8 || VECTORS != VECTORS_NONE)
        return plain_scales(unpackHalf2x16(bytes.x) * (outer * 16777216.0), offset);
    uint word = packet.record.x >> pair_index % 2 * 8;
    return plain_scales(
        vec2(bitfieldExtract(int(word), 0, 8), bitfieldExtract(int(word), 16, 8)) * outer, offset);
}

// The table is indexed by two codes, so one look-up serves a column of both rows. With a copy for
// each bank, look-ups never conflict.
shared uint code_table[TABLE_WORDS];
const float TABLE_UNIT = 1.0 / 256; // scales its f16 entries, as e4m3_as_halves() does

uint table_half(uint code, bool as_byte) {
    uint word = code < 8 ? (code < 4 ? TABLE_0 : TABLE_1) : (code < 12 ? TABLE_2 : TABLE_3);
    int value = bitfieldExtract(int(word), int(code % 4 * 8), 8);
    return as_byte ? value & 0xff : packHalf2x16(vec2(value * TABLE_UNIT, 0));
}

// An entry is two f16s, or two halves with a signed byte in each. All threads of the workgroup must
// call this, which also serves the formats with a codebook.
void fill_code_table(bool as_bytes) {
#if VECTOR_FORMATS
    stage_codebook();
#endif
    if (CODE != CODE_TABLE) return;
    const uint CODES = 1u << BITS % 8;
    for (uint i = gl_LocalInvocationIndex; i < CODES * TABLE_COPIES; i += THREADS) {
        uint low = table_half(i / TABLE_COPIES, as_bytes);
        UNROLL for (uint high = 0; high < CODES; high++)
            code_table[high * CODES * TABLE_COPIES + i] = low | table_half(high, as_bytes) << 16;
    }
    barrier();
}

#if PLAIN_FORMATS
// Returns the table's entries for four columns.
uvec4 look_up(Packet packet, uint vec4_index) {
    uint indices = BITS == 4 ? packet.low[vec4_index]
                             : quad_codes(packet, 0, vec4_index) |
                                   quad_codes(packet, 1, vec4_index) << BITS % 8;
    uvec4 entries;
    UNROLL for (uint column = 0; column < 4; column++) {
#if INTEGER_DOT
        // A dot product picks the byte and scales it, and spares the logic unit, which is busier.
        uint first_copy = dotPacked4x8EXT(indices, TABLE_COPIES << 8 * quad_byte(column));
        entries[column] = code_table[first_copy + gl_LocalInvocationIndex % TABLE_COPIES];
#else
        // Worked out in bytes, the address takes a shift and one logic instruction.
        uint from = 8 * quad_byte(column), to = findLSB(4 * TABLE_COPIES);
        uint moved = from >= to ? indices >> (from - to) % 32 : indices << (to - from) % 32;
        entries[column] =
            code_table[(moved & 0xffu << to | gl_LocalInvocationIndex % TABLE_COPIES * 4) / 4];
#endif
    }
    return entries;
}

// Returns what the codes of four columns stand for, before scaling, for each row.
mat2x4 code_values(Packet packet, uint vec4_index) {
    mat2x4 values;
    if (CODE == CODE_TABLE) {
        uvec4 entries = look_up(packet, vec4_index);
        UNROLL for (uint column = 0; column < 4; column++) {
            vec2 both = unpackHalf2x16(entries[column]) / TABLE_UNIT;
            values[0][column] = both.x;
            values[1][column] = both.y;
        }
        return values;
    }
    UNROLL for (uint row = 0; row < 2; row++) {
        if (DENSE) {
            values[row] =
                vec4_of(DENSE_TYPE, packet.dense[2 * row + vec4_index / 2], vec4_index % 2);
        } else if (CODE == CODE_E4M3) {
            uint codes = quad_codes(packet, row, vec4_index);
            vec2 first = unpackHalf2x16(e4m3_as_halves(codes));
            values[row] = vec4(first, unpackHalf2x16(e4m3_as_halves(codes >> 8))) * 256;
        } else {
            uint codes = quad_codes(packet, row, vec4_index);
            UNROLL for (uint column = 0; column < 4; column++)
                values[row][column] = integer_minus(codes >> 8 * quad_byte(column) & 0xff, ZERO);
        }
    }
    return values;
}

// Returns the weights of four columns for each row, without the matrix's factor.
mat2x4 dequant_f32(Packet packet, Scales scales, uint vec4_index) {
    mat2x4 values = code_values(packet, vec4_index);
    if (DENSE) return values;
    UNROLL for (uint row = 0; row < 2; row++) {
        if (LIFTS_SCALES) {
            precise vec4 lowered = values[row] * scales.code_unit[row];
            values[row] = lowered;
        }
        values[row] *= scales.scale[row];
        if (HAS_OFFSET != 0) values[row] += scales.offset[row];
    }
    return values;
}

// code_bytes() returns what the codes of four columns stand for, plus BYTE_ZERO. They are signed
// bytes in a quad's order, with one word for each row.
const int BYTE_ZERO = CODE == CODE_TABLE ? 0 : int(ZERO) - (BITS == 8 ? 128 : 0);

uvec2 code_bytes(Packet packet, uint vec4_index) {
    if (CODE == CODE_TABLE) {
        uvec4 entries = look_up(packet, vec4_index);
        uint even = entries.x + 256 * entries.z, odd = entries.y + 256 * entries.w;
        return uvec2(bitfieldInsert(even, odd, 16, 16), bitfieldInsert(odd, even >> 16, 0, 16));
    }
    uvec2 codes = uvec2(quad_codes(packet, 0, vec4_index), quad_codes(packet, 1, vec4_index));
    return BITS == 8 ? codes ^ 0x80808080u : codes;
}
#endif
