// Packs rows of ggml's blocks into the bands of layout.h. It follows a table of gpu/tracing.h,
// and so knows no format.
//
// Grid:   A workgroup packs one band, a tile at a time.
// Reads:  x holds the rows, x_stride bytes apart, with x_batch_stride bytes for each full strip. It
//         is aligned to four bytes. ids is the table's pairs of words.
// Writes: y receives the bands, y_stride units of PRESCALE_BYTES apart, with all their padding.
// Needs:  k is whole steps, and a workgroup has at least BAND_ROWS threads.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

const uint PAIR_WORDS = BAND_PAIRS / 4;

shared uint strips[BAND_ROWS * PACK_STRIP_WORDS];
// The tile's group records and then its outer ones, from which the prescales follow.
shared uint records[PACK_RECORD_WORDS];

uint step_words() {
    return (VECTORS != VECTORS_NONE ? vector_step_bytes(PACKET_BITS) : step_bytes(BITS)) / 4;
}

uint group_words() {
    return VECTORS != VECTORS_NONE ? 0 : PAIR_WORDS * record_bytes(SCALE, HAS_OFFSET != 0);
}

uint code_words() { return OUTER_COLUMNS / STEP_COLUMNS * step_words(); }
uint tile_group_words() { return OUTER_COLUMNS / GROUP * group_words(); }
uint outer_words() { return PAIR_WORDS * outer_record_bytes(SCALE, HAS_OFFSET != 0); }

// Rows may start at any byte. Bytes past a row's end count as zeros.
void load_strips(Address rows, uint tile) {
    uint first = tile * arguments.x_batch_stride;
    uint size = min(arguments.x_batch_stride, arguments.x_stride - first);
    uint words = divide_up(arguments.x_batch_stride, 4);
    for (uint i = gl_LocalInvocationIndex; i < BAND_ROWS * words; i += THREADS) {
        uint row = i / words, at = i % words * 4, value = 0;
        if (at < size) {
            uint place = row * arguments.x_stride + first + at, skip = place % 4;
            uint wanted = min(size - at, 4);
            value = Words(rows).at[place / 4] >> 8 * skip;
            if (skip + wanted > 4) value |= Words(rows).at[place / 4 + 1] << 32 - 8 * skip;
            value &= 0xffffffffu >> 32 - 8 * wanted;
        }
        strips[row * PACK_STRIP_WORDS + at / 4] = value;
    }
}

uint gather_word(uint word, uint words) {
    uvec2 head = Words2(arguments.ids).at[word];
    uint value = head.y;
    for (uint i = 1; i <= head.x; i++) {
        uvec2 term = Words2(arguments.ids).at[i * words + word];
        uint source = strips[term.x / 32], turn = term.x % 32;
        value ^= (source << turn | source >> (32 - turn) % 32) & term.y;
    }
    return value;
}

uint record_field(uint index, uint bits) {
    return bitfieldExtract(records[index * bits / 32], int(index * bits % 32), int(bits));
}

// An infinity or a NaN does not count.
float finite_f16(uint index) {
    uint size = record_field(index, 16) & 0x7fffu;
    return size < 0x7c00u ? to_f32(TYPE_F16, size).x : 0;
}

// Returns the bits of what largest_scale() in prescales.c gives. Bits sort as the floats do, and
// cannot be flushed.
uint largest_scale(uint pair, uint which) {
    uint largest = 0, narrow = pair / 2 * 4 + which * 2 + pair % 2;
    if (VECTORS != VECTORS_NONE) largest = LARGEST_ODD_SCALE;
    for (uint group = 0; VECTORS == VECTORS_NONE && group < OUTER_COLUMNS / GROUP; group++) {
        uint first = group * group_words() * 4, size;
        if (SCALE == SCALE_F16) {
            uint index = first / 2 + pair * (HAS_OFFSET != 0 ? 4 : 2) + which;
            float offset = HAS_OFFSET != 0 ? finite_f16(index + 2) / 256 : 0;
            size = floatBitsToUint(max(finite_f16(index), offset));
        } else {
            size = record_field(first + (SCALE == SCALE_UINT8 ? pair * 4 + which * 2 : narrow), 8);
            if (SCALE == SCALE_E8M0) size = max(size, 2) - 1 << 23;
            if (SCALE == SCALE_INT8) size = size < 128 ? size : 256 - size;
            if (SCALE == SCALE_UINT4) size &= 15;
        }
        largest = max(largest, size);
    }
    if (SCALE < SCALE_INT8) return largest;
    uint outer = tile_group_words() * 2 + pair * (HAS_OFFSET != 0 ? 4 : 2) + which;
    float offset = HAS_OFFSET != 0 ? finite_f16(outer + 2) : 0;
    return floatBitsToUint(max(finite_f16(outer) * float(max(largest, 1)), offset));
}

void store_prescale(Address prescales, uint pair, uint which, uint largest) {
    bool has_root = SCALE >= SCALE_INT8 || (SCALE == SCALE_F16 && HAS_OFFSET == 0);
    int exponent = min(14 + 127 - int(largest >> 23), has_root ? 30 : 126);
    if (has_root) exponent &= ~1;
    uint root = has_root && largest != 0 ? uint(exponent / 2 + 15) << 10 : 0;
    uint prescale = largest != 0 ? uint(exponent + 127) << 7 : 0;
    OutHalves(prescales).at[pair * 4 + which] = uint16_t(root);
    OutHalves(prescales).at[pair * 4 + which + 2] = uint16_t(prescale);
}

void main() {
    uint thread = gl_LocalInvocationIndex, pair = thread % BAND_PAIRS, which = thread / BAND_PAIRS;
    Address rows = advance(arguments.x, workgroup().x, arguments.x_stride, 4);
    Address band = advance(arguments.y, workgroup().x, arguments.y_stride, 6);
    uint tiles = divide_up(arguments.k, OUTER_COLUMNS), largest = 0;
    // These say at which word of the band each section starts.
    uint groups_at = arguments.k / STEP_COLUMNS * step_words();
    uint outer_at = groups_at + group_count(GROUP, arguments.k) * group_words();
    uint prescales_at = (arguments.y_stride - 1) * PRESCALE_BYTES / 4;
    uint words = code_words() + tile_group_words() + outer_words();
    for (uint tile = 0; tile < tiles; tile++) {
        load_strips(rows, tile);
        barrier();
        for (uint word = thread; word < words; word += THREADS) {
            uint value = gather_word(word, words), record = word - code_words();
            uint at = tile * code_words() + word, end = groups_at;
            if (word >= code_words()) {
                records[record] = value;
                bool is_outer = record >= tile_group_words();
                at = is_outer ? outer_at + tile * outer_words() + record - tile_group_words()
                              : groups_at + tile * tile_group_words() + record;
                end = is_outer ? prescales_at : outer_at;
            }
            if (at < end) OutWords(band).at[at] = value;
        }
        barrier();
        if (thread < BAND_ROWS) largest = max(largest, largest_scale(pair, which));
    }
    uint padding = outer_at + tiles * outer_words() + thread;
    if (padding < prescales_at) OutWords(band).at[padding] = 0;
    if (thread < BAND_ROWS) store_prescale(advance(band, 4 * prescales_at), pair, which, largest);
}
