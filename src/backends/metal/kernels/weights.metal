// Loads the packets of layout.h, and decodes them to f32.

INLINE bool is_dense() { return CODE >= CODE_F16; }

INLINE uint dense_type() {
    return CODE == CODE_F32 ? TYPE_F32 : CODE == CODE_F16 ? TYPE_F16 : TYPE_BF16;
}

// Rows past the matrix's end read its last band or row again, and are never stored.
INLINE device const uchar *find_band(thread const Call &call, uint expert, uint row) {
    constant Arguments *args = call.args;
    uint index = min(row, args->m - 1U) / (W_PACKED != 0 ? BAND_ROWS : 1U);
    return call.w + expert * args->w_matrix_stride + index * args->w_stride;
}

INLINE device const uchar *find_dense_row(thread const Call &call, uint expert, uint row) {
    uint row_bytes = divide_up(call.args->k, CHUNK_COLUMNS) * (CHUNK_COLUMNS * BITS / 8U);
    return find_band(call, expert, row) + (W_PACKED != 0 ? row % BAND_ROWS * row_bytes : 0U);
}

struct Pair {
    device const uchar *band; // for dense weights, the first row
    device const uchar *second_row;
    uint index; // in the band
};

// `row` must be the first row of its pair.
INLINE Pair find_pair(thread const Call &call, uint expert, uint row) {
    Pair pair;
    pair.band = is_dense() ? find_dense_row(call, expert, row) : find_band(call, expert, row);
    pair.second_row = find_dense_row(call, expert, row + BAND_PAIRS);
    pair.index = row % BAND_ROWS;
    return pair;
}

// A packet is 16 columns of two rows as loaded, with their scales. Specializing leaves only the
// fields that the format uses.
struct Packet {
    uint4 low, high;
    float2 scale, offset; // of both rows
    float2 unit;          // what an E4M3 code's bits, read as an f16, are worth
    uint column;
};

// Loads entry `index` of an array whose entries have one, two or four words.
INLINE uint4 load_words(device const uchar *entries, uint words, uint index) {
    if (words == 4U) return ((device const uint4 *)entries)[index];
    if (words == 2U) return uint4(((device const uint2 *)entries)[index], 0U, 0U);
    return uint4(((device const uint *)entries)[index], 0U, 0U, 0U);
}

// Returns 1/256 of the E4M3 values in the low bytes of two halves.
INLINE float2 small_e4m3(uint bytes) {
    return to_f32(TYPE_F16, ((bytes & 0x00800080U) << 8) | ((bytes & 0x007f007fU) << 7));
}

// The two smallest E8M0 scales are subnormal, which Apple's GPUs flush to zero, yet E4M3 codes make
// normal weights of them. There such a scale is taken four times too large, and its unit too small.
INLINE float2 e8m0_scale_and_unit(uint exponent) {
    uint smallest = (exponent + 1U) << (CODE == CODE_E4M3 ? 23U : 21U);
    float scale = as_type<float>(exponent < 2U ? smallest : (exponent - 1U) << 23);
    return float2(scale, exponent < 2U ? 64.0f : 256.0f);
}

// Returns the unsigned numbers in the low bytes of two halves, times 2^-lift, minus `zero`. They
// are put into the mantissa of an f16 whose last place is worth 2^-lift. That avoids a conversion
// from integers, for which a GPU has few units.
INLINE float2 small_integers(uint bytes, uint lift, uint zero) {
    uint exponents = (0x6400U - (lift << 10)) * 0x00010001U;
    half2 raised = as_type<half2>((bytes & 0x00ff00ffU) | exponents);
    return float2(raised - half2(half((1024U >> lift) + zero)));
}

INLINE void decode_scales(thread Packet &packet, uint4 record, uint4 outer, uint pair_index) {
    uint bytes = SCALE == SCALE_UINT8 ? record.x : record.x >> (pair_index % 2U * 8U);
    if (SCALE == SCALE_F32) {
        packet.scale = as_type<float2>(uint2(record.x, record.y));
        packet.offset = as_type<float2>(uint2(record.z, record.w));
    } else if (SCALE == SCALE_F16 || SCALE == SCALE_BF16) {
        packet.scale = to_f32(SCALE == SCALE_F16 ? TYPE_F16 : TYPE_BF16, record.x);
        packet.offset = to_f32(SCALE == SCALE_F16 ? TYPE_F16 : TYPE_BF16, record.y);
    } else if (SCALE == SCALE_E4M3) {
        packet.scale = small_e4m3(bytes) * 256.0f;
    } else if (SCALE == SCALE_E8M0) {
        float2 first = e8m0_scale_and_unit(bytes & 0xffU);
        float2 second = e8m0_scale_and_unit((bytes >> 16) & 0xffU);
        packet.scale = float2(first.x, second.x);
        packet.unit = float2(first.y, second.y);
    } else if (SCALE == SCALE_INT8) {
        packet.scale = to_f32(TYPE_F16, outer.x) * small_integers(bytes ^ 0x00800080U, 0U, 128U);
    } else {
        uint mask = SCALE == SCALE_UINT4 ? 0x000f000fU : 0x00ff00ffU;
        uint offsets = bytes >> (SCALE == SCALE_UINT4 ? 4U : 8U);
        packet.scale = to_f32(TYPE_F16, outer.x) * small_integers(bytes & mask, 0U, 0U);
        packet.offset = -to_f32(TYPE_F16, outer.y) * small_integers(offsets & mask, 0U, 0U);
    }
}

// Loads a packet of a step, which must exist. The 32 packets of a step lie side by side, so the
// lanes of a SIMD-group read consecutive memory: 16 bytes each for 4-bit codes.
INLINE Packet load_packet(thread const Call &call, Pair pair, uint step_index, uint chunk) {
    Packet packet;
    packet.low = packet.high = uint4(0U);
    packet.scale = float2(1.0f);
    packet.offset = float2(0.0f);
    packet.unit = float2(256.0f);
    packet.column = step_index * STEP_COLUMNS + chunk * CHUNK_COLUMNS;
    if (is_dense()) return packet;

    uint place = pair.index * STEP_CHUNKS + chunk, low_words = first_plane_words(BITS);
    device const uchar *codes = pair.band + step_index * step_bytes(BITS);
    packet.low = load_words(codes, low_words, place);
    if (BITS > low_words)
        packet.high = load_words(codes + step_bytes(low_words), BITS - low_words, place);

    uint k = call.args->k, bytes = record_bytes(SCALE, HAS_OFFSET != 0 && ZERO_BITS == 0);
    device const uchar *groups = pair.band + divide_up(k, STEP_COLUMNS) * step_bytes(BITS);
    uint record = (GROUP == 0 ? 0U : packet.column / GROUP) * BAND_PAIRS + pair.index;
    uint4 outer = uint4(0U);
    if (SCALE >= SCALE_INT8)
        outer = load_words(groups + group_count(GROUP, k) * BAND_PAIRS * bytes,
                           outer_record_bytes(SCALE, HAS_OFFSET != 0) / 4U,
                           packet.column / OUTER_COLUMNS * BAND_PAIRS + pair.index);
    uint4 words = load_words(groups, max(bytes / 4U, 1U), bytes < 4U ? record / 2U : record);
    decode_scales(packet, words, outer, pair.index);
    if (ZERO_BITS != 0) {
        uint at = record * zero_record_bytes(ZERO_BITS);
        uint both = load_words(groups + group_count(GROUP, k) * BAND_PAIRS * bytes, 1U, at / 4U).x;
        both >>= at % 4U * 8U;
        uint mask = (1U << ZERO_BITS) - 1U;
        uint zeros = (both & mask) | (((both >> ZERO_BITS) & mask) << 16);
        packet.offset = -packet.scale * small_integers(zeros, 0U, 0U);
    }
    return packet;
}

// Codes of one field are left where they lie in their bytes, which saves a shift.
INLINE uint quad_lift(uint quad_index) {
    return BITS == low_field_bits(BITS) ? quad_index * BITS % 8U : 0U;
}

// Returns four codes of one row, a byte each, times 2^quad_lift().
INLINE uint quad_codes(thread const Packet &packet, uint quad_index) {
    if (BITS == 8U)
        return quad_index < 4U ? packet.low[quad_index % 4U] : packet.high[quad_index % 4U];
    uint low_bits = low_field_bits(BITS), high_bits = BITS - low_bits;
    uint low = packet.low[quad_index * low_bits / 8U % 4U];
    uint low_mask = ((1U << low_bits) - 1U) * 0x01010101U;
    if (high_bits == 0) return low & (low_mask << quad_lift(quad_index));
    uint high = packet.high[quad_index * high_bits / 8U % 4U], from = quad_index * high_bits % 8U;
    high = from >= low_bits ? high >> (from - low_bits) : high << (low_bits - from);
    uint high_mask = (((1U << high_bits) - 1U) << low_bits) * 0x01010101U;
    return ((low >> (quad_index * low_bits % 8U)) & low_mask) | (high & high_mask);
}

// All threads of the threadgroup must call this.
INLINE void fill_table(thread const Call &call) {
    if (CODE != CODE_TABLE) return;
    for (uint i = call.number; i < table_entries(CODE, BITS); i += call.threads) {
        int first = call.args->table[i & ((1U << BITS) - 1U)], second = call.args->table[i >> BITS];
        call.table[i] = half2(half(first), half(second));
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// This holds four columns of both rows of a pair.
struct PairVec4 {
    float4 first, second;
};

INLINE PairVec4 look_up(thread const Call &call, thread const Packet &packet, uint vec4_index) {
    uint first = quad_codes(packet, 2U * vec4_index) >> quad_lift(2U * vec4_index);
    uint second = quad_codes(packet, 2U * vec4_index + 1U) >> quad_lift(2U * vec4_index + 1U);
    uchar4 entries =
        as_type<uchar4>(BITS == 4U ? packet.low[vec4_index] : first | (second << BITS));
    float2 a = float2(call.table[entries.x]), b = float2(call.table[entries.z]);
    float2 c = float2(call.table[entries.y]), d = float2(call.table[entries.w]);
    PairVec4 values = {float4(a.x, b.x, c.x, d.x), float4(a.y, b.y, c.y, d.y)};
    return values;
}

INLINE float4 quad_values(thread const Packet &packet, uint quad_index, float unit) {
    uint codes = quad_codes(packet, quad_index), lift = quad_lift(quad_index);
    if (CODE == CODE_E4M3) return float4(small_e4m3(codes), small_e4m3(codes >> 8)) * unit;
    return float4(small_integers(codes, lift, ZERO), small_integers(codes >> 8, lift, ZERO));
}

// Returns what four codes of each row stand for, before scaling. They start at the chunk's column 4
// * vec4_index.
INLINE PairVec4 code_values(thread const Call &call, Pair pair, thread const Packet &packet,
                            uint vec4_index) {
    if (CODE == CODE_TABLE) return look_up(call, packet, vec4_index);
    PairVec4 values;
    if (is_dense()) {
        uint column = packet.column + 4U * vec4_index, k = call.args->k;
        values.first = load_vec4(dense_type(), W_ALIGNED, pair.band, column, k);
        values.second = load_vec4(dense_type(), W_ALIGNED, pair.second_row, column, k);
    } else {
        values.first = quad_values(packet, 2U * vec4_index, packet.unit.x);
        values.second = quad_values(packet, 2U * vec4_index + 1U, packet.unit.y);
    }
    return values;
}

// Returns the weights of those columns, without the matrix's factor.
INLINE PairVec4 dequant_f32(thread const Call &call, Pair pair, thread const Packet &packet,
                            uint vec4_index) {
    PairVec4 values = code_values(call, pair, packet, vec4_index);
    if (HAS_OFFSET != 0) {
        values.first = fma(values.first, float4(packet.scale.x), float4(packet.offset.x));
        values.second = fma(values.second, float4(packet.scale.y), float4(packet.offset.y));
    } else {
        values.first *= packet.scale.x;
        values.second *= packet.scale.y;
    }
    return values;
}
