// Loads the packets of vectors.h, and decodes them to integer codes. It is a part of weights.glsl.
//
// A Packet has the indices in `low`, the signs in `high`, and the words that hold its entries of the
// half and the small plane in record.y and record.z. record.w is its place in the step. Entries are
// picked from their words only when they are decoded, because that waits for the loads. The functions
// take single fields, since each copy of a Packet counts toward the limit that weights.glsl explains.

const uint VECTOR_COUNT = VECTOR_LENGTH == 4 ? 8 : 4, HIGH_INDEX_BITS = INDEX_BITS % 8;
const uint HALF_BITS = PACKET_BITS & 16, SMALL_BITS = PACKET_BITS % 16;

void load_vectors(Pair pair, uint first, uint further, uint chunk_in_step, inout Packet packet) {
    uint place = pair.index * STEP_CHUNKS + chunk_in_step, bytes = vector_step_bytes(PACKET_BITS);
    uint at = first * bytes, plane = further * bytes;
    packet.record.w = place;
    packet.low = load_words(pair.band, VECTOR_COUNT / 4, at + VECTOR_COUNT * place, plane);
    plane += VECTOR_COUNT * STEP_PACKETS;
    if (has_signs(VECTORS)) {
        packet.high = SHARED_SCALES != 0 ? load_words(pair.band, 2, at + place / 2 * 8, plane)
                                         : load_words(pair.band, 1, at + place * 4, plane);
        plane += 4 * STEP_PACKETS;
    }
    if (HALF_BITS != 0) packet.record.y = load_words(pair.band, 1, at + place / 2 * 4, plane).x;
    plane += HALF_BITS / 8 * STEP_PACKETS;
    if (SMALL_BITS != 0)
        packet.record.z = load_words(pair.band, 1, at + place * SMALL_BITS / 32 * 4, plane).x;
    uint record = first / (OUTER_COLUMNS / STEP_COLUMNS) * BAND_PAIRS + pair.index;
    packet.outer = load_words(pair.band, 1, step_count() * bytes + 4 * record, 0).xy;
    packet.record.x = packet.outer.x;
}

// With SHARED_SCALES, `place` may also be that of the group's other packet.
#define SIGN_WORD(high, place) (SHARED_SCALES != 0 && (place) % 2 != 0 ? (high).y : (high).x)

// Other packets' bits may follow them.
uint extra_bits(uvec4 record, uvec2 high, uint place) {
    uint bits = HALF_BITS != 0 ? record.y >> place % 2 * 16 : 0;
    if (SMALL_BITS != 0)
        bits = (bits & 0xffff) | record.z >> place * SMALL_BITS % 32 << HALF_BITS;
    return VECTORS == VECTORS_EVENLY_SIGNED ? bits << 4 | SIGN_WORD(high, place) >> 28 : bits;
}

const uint SCALES_AT = VECTOR_COUNT * (HIGH_INDEX_BITS + (VECTORS == VECTORS_LOWERED ? 1 : 0));

// Returns both rows' inner scales, in the two halves.
uint odd_scales(uvec4 record, uvec2 high) {
    uint first = extra_bits(record, high, SHARED_SCALES != 0 ? 0 : record.w) >> SCALES_AT;
    uint second = SHARED_SCALES != 0 ? extra_bits(record, high, 1) >> SCALES_AT : first >> 4;
    uint nibbles = (first & 15) | (second & 15) << 16;
    return (VECTORS == VECTORS_MIRRORED ? nibbles & 0x00070007u : nibbles) * 2 + 0x00010001u;
}

// ---- The codebook.

// Only the array whose elements are entries is used.
shared uint narrow_entries[NARROW_ENTRIES == 0 ? 1 : NARROW_ENTRIES];
shared uvec2 wide_entries[WIDE_ENTRIES == 0 ? 1 : WIDE_ENTRIES];

Address find_codebook() {
    uint units = arguments.codebook_units;
    uvec2 words = uvec2(units << 16, units >> 16 | CODEBOOK_TOP << 16);
#if WIDE_ADDRESSES
    return packUint2x32(words);
#else
    return words;
#endif
}

// All threads of the workgroup must call this. Unrolled, all of a thread's loads overlap.
void stage_codebook() {
    const uint VEC4S = STAGED_CODEBOOK_WORDS / 4;
    if (VEC4S == 0) return;
    UNROLL for (uint first = 0; first < VEC4S; first += THREADS) {
        uint i = first + gl_LocalInvocationIndex;
        uvec4 words = Words4(find_codebook()).at[min(i, VEC4S - 1)];
        if (first + THREADS <= VEC4S || i < VEC4S) {
            if (WIDE_ENTRIES != 0) {
                wide_entries[2 * i] = words.xy;
                wide_entries[2 * i + 1] = words.zw;
            } else {
                UNROLL for (uint j = 0; j < 4; j++) narrow_entries[4 * i + j] = words[j];
            }
        }
    }
    barrier();
}

// Returns the word of an entry that has its first or its second quad.
uint entry_word(uint index, uint which) {
    if (VECTOR_LENGTH == 8 && has_signs(VECTORS))
        return (WIDE_ENTRIES != 0 ? wide_entries[index] : Words2(find_codebook()).at[index])[which];
    return NARROW_ENTRIES != 0 ? narrow_entries[index] : Words(find_codebook()).at[index];
}

// ---- Codes. The compiler shares the work that a packet's quads have in common.

// Times 3, a fraction has its next digit above it. Those of 8 bits need room, so the even and the
// odd bytes go apart.
uint ternary_quad(uint word, uint bits, uint quad) {
    if (quad < 5) {
        uint power = quad == 4 ? 81 : 0x1b090301u >> 8 * (quad % 4) & 0xff;
        uvec2 fractions = uvec2(word, word >> 8) & 0x00ff00ffu;
        fractions = (fractions * power & 0x00ff00ffu) * 3;
        return (fractions.x >> 8 & 0x00030003u) | (fractions.y & 0x03000300u);
    }
    bits = (bits & 0x3ffu) | (bits << 6 & 0x03ff0000u);
    uint fractions = (bits & 0x001f001fu) | (bits << 3 & 0x1f001f00u);
    if (quad > 5) fractions = fractions * 3 & 0x1f1f1f1fu;
    if (quad > 6) fractions = fractions * 3 & 0x1f1f1f1fu;
    return fractions * 3 >> 5 & 0x03030303u;
}

// Returns four consecutive codes of one row, a byte each.
uint vector_quad(uvec2 low, uvec2 high, uvec4 record, uint row, uint vec4_index) {
    uint quad = vec4_index % 2 * 4 + vec4_index / 2 * 2 + row, number = quad % VECTOR_COUNT;
    uint extras = extra_bits(record, high, record.w);
    if (VECTORS == VECTORS_TERNARY) return ternary_quad(low.x, extras, quad);
    uint top = extras >> number * HIGH_INDEX_BITS & (1u << HIGH_INDEX_BITS) - 1;
    uint entry = entry_word(low[number / 4] >> number % 4 * 8 & 0xff | top << 8, quad / 4);
    if (!has_signs(VECTORS)) {
        // The canonical codes 0, 1 and 2 stand for -7, 1 and 9, or for 2 less if they are lowered.
        uint nibble = SHARED_SCALES != 0 ? extra_bits(record, high, row) >> SCALES_AT
                                         : extras >> SCALES_AT + 4 * row;
        uint lowered = VECTORS == VECTORS_MIRRORED
                           ? nibble >> 3 & 1
                           : extras >> VECTOR_COUNT * HIGH_INDEX_BITS + number & 1;
        uint lowest = (DECODED_ZERO - 7) * 0x01010101u - lowered * 0x02020202u;
        return (entry >> quad / 4 * 2 & 0x18181818u) + lowest;
    }
    uint signs = SIGN_WORD(high, record.w);
    if (VECTORS == VECTORS_EVENLY_SIGNED) {
        uint parity = signs ^ signs << 16;
        parity ^= parity << 8;
        signs ^= (parity ^ parity << 4) & 0xf0000000u;
    }
    // Inverting seven bits and adding 1 takes a code to the other side of DECODED_ZERO.
    uint ones = signs >> quad & 0x01010101u;
    return (entry ^ ones * 127) + ones;
}
