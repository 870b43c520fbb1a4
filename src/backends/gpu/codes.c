/* Moves a tile's codes into the planes of layout.h, and back. It works on one step of one pair at a
 * time, which is four packets. */
#include "backends/gpu/layout.h"
#include "backends/gpu/sections.h"

#include <string.h>

enum { EACH_BYTE = 0x01010101 };

/* These are the four quads of each chunk, for both rows of a pair. */
typedef struct pair_step {
    u32x4 rows[2][STEP_CHUNKS];
} pair_step;

/* Converts the order 0 1 2 3 into a quad's order 0 2 1 3, or back. */
ALWAYS_INLINE u32x4 swap_middle_bytes(u32x4 words) {
    u32x4 difference = (words ^ words >> 8) & 0xff00;
    return words ^ (difference | difference << 8);
}

/* Halves `count` vectors whose bytes hold `used` bits each, by merging neighbouring words. */
ALWAYS_INLINE void fold(u32x4 *words, size_t count, uint32_t used) {
    for (size_t i = 0; i < count / 2; i++) {
        u32x4 a = words[2 * i], b = words[2 * i + 1];
        words[i] = (u32x4){a[0], a[2], b[0], b[2]} | (u32x4){a[1], a[3], b[1], b[3]} << used;
    }
}

/* Undoes fold(), except that other words' bits remain above the used ones. */
ALWAYS_INLINE void unfold(u32x4 *words, size_t count, uint32_t used) {
    for (size_t i = count / 2; i-- > 0;) {
        u32x4 even = words[i], odd = even >> used;
        words[2 * i] = (u32x4){even[0], odd[0], even[1], odd[1]};
        words[2 * i + 1] = (u32x4){even[2], odd[2], even[3], odd[3]};
    }
}

/* A plane holds `width` bits of each code, starting at bit `from`, in `width` vectors for each
 * pair. */
ALWAYS_INLINE void write_field(const pair_step *codes, uint32_t from, uint32_t width, char *place) {
    uint32_t mask = ((1U << width) - 1) * EACH_BYTE;
    u32x4 words[STEP_CHUNKS];
    for (size_t chunk = 0; chunk < STEP_CHUNKS; chunk++)
        words[chunk] = (codes->rows[0][chunk] >> from & mask) |
                       (codes->rows[1][chunk] >> from & mask) << width;
    if (width == 1) fold(words, 4, 2);
    if (width <= 2) fold(words, 2 * (size_t)width, 4);
    for (size_t i = 0; i < width; i++) {
        u32x4 swapped = swap_middle_bytes(words[i]);
        memcpy(place + i * sizeof swapped, &swapped, sizeof swapped);
    }
}

ALWAYS_INLINE void read_field(const char *place, uint32_t from, uint32_t width, pair_step *codes) {
    uint32_t mask = ((1U << width) - 1) * EACH_BYTE;
    u32x4 words[STEP_CHUNKS];
    for (size_t i = 0; i < width; i++) {
        memcpy(&words[i], place + i * sizeof *words, sizeof *words);
        words[i] = swap_middle_bytes(words[i]);
    }
    if (width <= 2) unfold(words, 2 * (size_t)width, 4);
    if (width == 1) unfold(words, 4, 2);
    for (size_t chunk = 0; chunk < STEP_CHUNKS; chunk++) {
        codes->rows[0][chunk] |= (words[chunk] & mask) << from;
        codes->rows[1][chunk] |= (words[chunk] >> width & mask) << from;
    }
}

/* With 8-bit codes the two rows' quads alternate, and each plane holds half of them. */
ALWAYS_INLINE void write_bytes(const pair_step *codes, char *low, char *high) {
    for (size_t chunk = 0; chunk < STEP_CHUNKS; chunk++) {
        u32x4 a = swap_middle_bytes(codes->rows[0][chunk]);
        u32x4 b = swap_middle_bytes(codes->rows[1][chunk]);
        memcpy(low + chunk * sizeof a, &(u32x4){a[0], b[0], a[1], b[1]}, sizeof a);
        memcpy(high + chunk * sizeof a, &(u32x4){a[2], b[2], a[3], b[3]}, sizeof a);
    }
}

ALWAYS_INLINE void read_bytes(const char *low, const char *high, pair_step *codes) {
    for (size_t chunk = 0; chunk < STEP_CHUNKS; chunk++) {
        u32x4 a, b;
        memcpy(&a, low + chunk * sizeof a, sizeof a);
        memcpy(&b, high + chunk * sizeof b, sizeof b);
        codes->rows[0][chunk] = swap_middle_bytes((u32x4){a[0], a[2], b[0], b[2]});
        codes->rows[1][chunk] = swap_middle_bytes((u32x4){a[1], a[3], b[1], b[3]});
    }
}

ALWAYS_INLINE void move_pair_step(uint32_t bits, bool to_band, uint8_t *rows[2], char *low,
                                  char *high) {
    uint32_t low_bits = low_field_bits(bits), high_bits = bits - low_bits;
    pair_step codes = {0};
    for (size_t i = 0; to_band && i < 2 * (size_t)STEP_CHUNKS; i++)
        memcpy(&codes.rows[i % 2][i / 2], rows[i % 2] + i / 2 * CHUNK_COLUMNS, CHUNK_COLUMNS);
    if (bits == 8) {
        if (to_band) write_bytes(&codes, low, high);
        if (!to_band) read_bytes(low, high, &codes);
    } else if (to_band) {
        write_field(&codes, 0, low_bits, low);
        if (high_bits) write_field(&codes, low_bits, high_bits, high);
    } else {
        read_field(low, 0, low_bits, &codes);
        if (high_bits) read_field(high, low_bits, high_bits, &codes);
    }
    for (size_t i = 0; !to_band && i < 2 * (size_t)STEP_CHUNKS; i++)
        memcpy(rows[i % 2] + i / 2 * CHUNK_COLUMNS, &codes.rows[i % 2][i / 2], CHUNK_COLUMNS);
}

ALWAYS_INLINE void move_steps(uint32_t bits, bool to_band, size_t steps, pm_tile *tile,
                              char *planes) {
    size_t low_bytes = sizeof(u32x4) * first_plane_words(bits);
    size_t high_bytes = sizeof(u32x4) * bits - low_bytes;
    for (size_t step = 0; step < steps; step++, planes += step_bytes(bits)) {
        for (size_t pair = 0; pair < BAND_PAIRS; pair++) {
            uint8_t *rows[2] = {tile->rows[pair].codes + step * STEP_COLUMNS,
                                tile->rows[pair + BAND_PAIRS].codes + step * STEP_COLUMNS};
            move_pair_step(bits, to_band, rows, planes + pair * low_bytes,
                           planes + BAND_PAIRS * low_bytes + pair * high_bytes);
        }
    }
}

ALWAYS_INLINE void move_by_width(uint32_t bits, bool to_band, size_t steps, pm_tile *tile,
                                 char *planes) {
    switch (bits) {
    case 1: move_steps(1, to_band, steps, tile, planes); break;
    case 2: move_steps(2, to_band, steps, tile, planes); break;
    case 3: move_steps(3, to_band, steps, tile, planes); break;
    case 4: move_steps(4, to_band, steps, tile, planes); break;
    case 5: move_steps(5, to_band, steps, tile, planes); break;
    case 6: move_steps(6, to_band, steps, tile, planes); break;
    default: move_steps(8, to_band, steps, tile, planes);
    }
}

void pm_gpu_move_codes(uint32_t bits, bool to_band, const pm_gpu_sections *at, pm_tile *tile,
                       char *band) {
    if (to_band) move_by_width(bits, true, at->steps, tile, band + at->codes_at);
    if (!to_band) move_by_width(bits, false, at->steps, tile, band + at->codes_at);
}
