/* Packs canonical tiles into the layout of shaders/vectors.h, and unpacks them. */
#include "backends/vulkan/layout.h"

#include "backends/gpu/layout.h"
#include "backends/gpu/pack.h"
#include "backends/gpu/sections.h"
#include "backends/vulkan/shaders/vectors.h"
#include "core/numbers.h"

_Static_assert(VECTORS_SIGNED == PM_VARIATION_SIGNS + 1 &&
                   VECTORS_EVENLY_SIGNED == PM_VARIATION_EVEN_SIGNS + 1 &&
                   VECTORS_LOWERED == PM_VARIATION_LOWERED + 1 &&
                   VECTORS_MIRRORED == PM_VARIATION_MIRRORED + 1,
               "the kernels number variations as the core does");

enum { QUADS = 8, OCTETS = 4, EACH_BYTE = 0x01010101, SPARE_BITS = 4, SPARE_AT = 32 - SPARE_BITS };

static uint32_t vector_count(pm_vk_vector_form form) { return form.length == 4 ? QUADS : OCTETS; }

/* Among the extra bits. */
static uint32_t scales_at(pm_vk_vector_form form) {
    return vector_count(form) * (form.index_bits - 8 + (form.vectors == VECTORS_LOWERED));
}

pm_vk_vector_form pm_vk_vector_form_of(const pm_scheme *scheme) {
    const pm_codebook *codebook = scheme->codebook;
    if (scheme->is_ternary) return (pm_vk_vector_form){VECTORS_TERNARY, .packet_bits = 32 + 20};
    if (!codebook) return (pm_vk_vector_form){0};
    pm_vk_vector_form form = {codebook->variation + 1, codebook->length, codebook->index_bits, 0,
                              0};
    uint32_t signs = !has_signs(form.vectors) ? 0 : form.vectors == VECTORS_SIGNED ? 32 : SPARE_AT;
    uint32_t bits = 8 * vector_count(form) + signs + scales_at(form);
    /* Sharing costs the kernels a little, and pays only if it saves a whole plane. */
    form.shares_scales = scheme->group == 2 * CHUNK_COLUMNS && (bits + 4) % 16 == 0;
    form.packet_bits = bits + (form.shares_scales ? 4 : 8);
    return form;
}

/* ---- One packet ---- */

typedef struct packet {
    uint8_t indices[QUADS]; /* or a ternary packet's word */
    uint32_t signs, extras;
} packet;

/* Where a packet's codes are in a tile. */
typedef struct spot {
    pm_tile *tile;
    size_t pair, chunk; /* of the tile */
} spot;

ALWAYS_INLINE pm_strip *strip_of(spot at, size_t quad) {
    return &at.tile->rows[at.pair + quad % 2 * BAND_PAIRS];
}

ALWAYS_INLINE size_t column_of(spot at, size_t quad) {
    return at.chunk * CHUNK_COLUMNS + quad / 2 % 2 * 8 + quad / OCTETS * 4;
}

/* Four codes, in their columns' order. */
ALWAYS_INLINE uint32_t *codes_of(spot at, size_t quad) {
    return &strip_of(at, quad)->words[column_of(at, quad) / 4];
}

/* Converts the order 0 1 2 3 into a quad's order 0 2 1 3, or back. */
ALWAYS_INLINE uint32_t swap_middle(uint32_t word) {
    return (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word & 0xff00) << 8;
}

/* The numbers of all four bytes are made at once. A fraction is rounded up, so that its digits come
 * out right. */
static packet encode_trits(spot at) {
    uint32_t five = 0, three = 0;
    for (size_t quad = 0; quad < QUADS; quad++) {
        uint32_t *number = quad < 5 ? &five : &three;
        *number = 3 * *number + swap_middle(*codes_of(at, quad));
    }
    packet made = {0};
    for (uint32_t i = 0; i < 4; i++) {
        made.indices[i] = (uint8_t)divide_up((five >> 8 * i & 0xff) * 256, 243);
        made.extras |= divide_up((three >> 8 * i & 0xff) * 32, 27) << 5 * i;
    }
    return made;
}

static void decode_trits(const packet *from, spot at) {
    uint32_t quads[QUADS] = {0};
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t fraction = from->indices[i];
        for (size_t quad = 0; quad < QUADS; quad++) {
            if (quad == 5) fraction = (from->extras >> 5 * i & 31) * 8;
            quads[quad] |= fraction * 3 / 256 << 8 * i;
            fraction = fraction * 3 % 256;
        }
    }
    for (size_t quad = 0; quad < QUADS; quad++) *codes_of(at, quad) = swap_middle(quads[quad]);
}

ALWAYS_INLINE uint32_t *scale_of(const pm_scheme *scheme, spot at, size_t row) {
    return &strip_of(at, row)->scales[scheme->group == CHUNK_COLUMNS ? at.chunk : at.chunk / 2];
}

/* An odd scale's bits above the lowest are those of its negative, inverted. */
ALWAYS_INLINE uint32_t scale_nibble(uint32_t scale) {
    return scale >> 7 ? (scale ^ 0xff) / 2 + 8 : scale / 2;
}

ALWAYS_INLINE uint32_t nibble_scale(pm_vk_vector_form form, uint32_t nibble) {
    bool is_negative = form.vectors == VECTORS_MIRRORED && nibble >= 8;
    return is_negative ? (2 * (nibble - 8)) ^ 0xff : 2 * nibble + 1;
}

/* It is inlined with a constant `length`, which makes every place in the tile a constant too. */
ALWAYS_INLINE packet encode_vectors(const pm_scheme *scheme, pm_vk_vector_form form,
                                    uint32_t length, spot at) {
    form.length = length;
    uint32_t count = vector_count(form), high_bits = form.index_bits - 8, top = scheme->bits - 1;
    packet made = {0};
#pragma GCC unroll 8
    for (uint32_t i = 0; i < count; i++) {
        uint32_t index = strip_of(at, i)->indices[column_of(at, i) / form.length];
        made.indices[i] = (uint8_t)index;
        made.extras |= index >> 8 << i * high_bits;
        if (form.vectors == VECTORS_LOWERED)
            made.extras |= (*codes_of(at, i) >> top & 1) << (count * high_bits + i);
    }
#pragma GCC unroll 8
    for (uint32_t quad = 0; quad < QUADS; quad++)
        made.signs |= (*codes_of(at, quad) >> top & EACH_BYTE) << quad;
    made.signs = swap_middle(made.signs);
    uint32_t nibbles =
        scale_nibble(*scale_of(scheme, at, 0)) | scale_nibble(*scale_of(scheme, at, 1)) << 4;
    if (form.shares_scales) nibbles = nibbles >> at.chunk % 2 * 4 & 15;
    made.extras |= nibbles << scales_at(form);
    if (form.vectors != VECTORS_EVENLY_SIGNED) return made;
    made.signs = made.signs << SPARE_BITS >> SPARE_BITS | made.extras << SPARE_AT;
    made.extras >>= SPARE_BITS;
    return made;
}

/* It leaves the codes unmirrored, as a shared scale may come with the next packet. */
static void decode_vectors(const pm_scheme *scheme, pm_vk_vector_form form, packet from, spot at) {
    uint32_t count = vector_count(form), high_bits = form.index_bits - 8, top = scheme->bits - 1;
    if (form.vectors == VECTORS_EVENLY_SIGNED) {
        uint32_t parity = from.signs ^ from.signs << 16;
        parity ^= parity << 8;
        from.extras = from.extras << SPARE_BITS | from.signs >> SPARE_AT;
        from.signs ^= (parity ^ parity << 4) >> SPARE_AT << SPARE_AT;
    }
    for (uint32_t quad = 0; quad < QUADS; quad++) {
        uint32_t i = quad % count;
        uint32_t high = from.extras >> i * high_bits & ((1U << high_bits) - 1);
        uint32_t index = from.indices[i] | high << 8, tops = swap_middle(from.signs) >> quad;
        if (form.vectors == VECTORS_LOWERED)
            tops = (from.extras >> (count * high_bits + i) & 1) * EACH_BYTE;
        strip_of(at, i)->indices[column_of(at, i) / form.length] = (uint16_t)index;
        uint64_t entry = scheme->codebook->entries[index];
        *codes_of(at, quad) = (uint32_t)(entry >> quad / count * 32) | (tops & EACH_BYTE) << top;
    }
    for (uint32_t i = 0; i < (form.shares_scales ? 1U : 2U); i++)
        *scale_of(scheme, at, form.shares_scales ? at.chunk % 2 : i) =
            nibble_scale(form, from.extras >> (scales_at(form) + 4 * i) & 15);
}

static void mirror_codes(const pm_scheme *scheme, pm_strip *strip) {
    for (size_t i = 0; i < PM_TILE_COLUMNS / 4; i++) {
        if (strip->scales[4 * i / scheme->group] >> 7)
            strip->words[i] = 2 * EACH_BYTE - strip->words[i];
    }
}

/* ---- Planes ---- */

/* Moves entry `index` of a plane, and returns where the next plane starts. */
ALWAYS_INLINE uint8_t *move_entry(bool to_band, uint8_t *plane, size_t index, size_t size,
                                  void *own) {
    memcpy(to_band ? plane + index * size : own, to_band ? own : plane + index * size, size);
    return plane + STEP_PACKETS * size;
}

ALWAYS_INLINE void move_packet(pm_vk_vector_form form, bool to_band, uint8_t *plane, size_t index,
                               packet *own) {
    uint32_t half_bits = form.packet_bits & 16, small_bits = form.packet_bits % 16;
    if (form.length == 4)
        plane = move_entry(to_band, plane, index, 8, own->indices);
    else
        plane = move_entry(to_band, plane, index, 4, own->indices);
    if (has_signs(form.vectors)) plane = move_entry(to_band, plane, index, 4, &own->signs);
    if (half_bits) plane = move_entry(to_band, plane, index, 2, &own->extras);
    if (!small_bits) return;
    uint8_t *small = plane + index * small_bits / 8;
    size_t shift = index * small_bits % 8;
    if (to_band) *small |= (uint8_t)(own->extras >> half_bits << shift);
    if (!to_band)
        own->extras |= ((uint32_t)*small >> shift & ((1U << small_bits) - 1)) << half_bits;
}

/* ---- Tiles ---- */

static uint64_t band_bytes(const pm_scheme *scheme, uint64_t k) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    if (!form.vectors) return pm_gpu_layout.band_bytes(scheme, k);
    uint64_t tiles = k / OUTER_COLUMNS * vector_tile_bytes(form.packet_bits);
    return pm_round_up(tiles, PRESCALE_BYTES) + PRESCALE_BYTES;
}

ALWAYS_INLINE void move_tile(const pm_scheme *scheme, pm_vk_vector_form form, bool to_band,
                             uint64_t k, uint64_t column, pm_tile *tile, uint8_t *band) {
    uint64_t bytes = vector_step_bytes(form.packet_bits);
    bool is_ternary = form.vectors == VECTORS_TERNARY;
    for (size_t i = 0; i < (size_t)BAND_PAIRS * PM_STRIP_GROUPS; i++) {
        size_t step = i / STEP_PACKETS, index = i % STEP_PACKETS;
        spot at = {tile, index / STEP_CHUNKS, step * STEP_CHUNKS + index % STEP_CHUNKS};
        packet own = {0};
        if (to_band)
            own = is_ternary         ? encode_trits(at)
                  : form.length == 4 ? encode_vectors(scheme, form, 4, at)
                                     : encode_vectors(scheme, form, 8, at);
        move_packet(form, to_band, band + (column / STEP_COLUMNS + step) * bytes, index, &own);
        if (!to_band && is_ternary) decode_trits(&own, at);
        if (!to_band && !is_ternary) decode_vectors(scheme, form, own, at);
    }
    /* The record of a ternary group has the form and the place of an outer one. */
    uint64_t outer_at = k / STEP_COLUMNS * bytes + column / OUTER_COLUMNS * BAND_PAIRS * 4;
    pm_gpu_sections sections = {.groups_at = outer_at,
                                .outer_at = outer_at,
                                .prescales_at = band_bytes(scheme, k) - PRESCALE_BYTES,
                                .groups = is_ternary,
                                .largest_inner_scale = LARGEST_ODD_SCALE};
    pm_gpu_move_scales(scheme, to_band, &sections, tile, (char *)band);
    if (to_band) pm_gpu_limit_prescales(scheme, &sections, tile, (char *)band);
}

static void pack(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    if (form.vectors)
        move_tile(scheme, form, true, k, column, (pm_tile *)tile, band);
    else
        pm_gpu_layout.pack(scheme, k, column, tile, band);
}

static void unpack(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    if (form.vectors)
        move_tile(scheme, form, false, k, column, tile, (uint8_t *)band);
    else
        pm_gpu_layout.unpack(scheme, k, column, band, tile);
    for (size_t row = 0; form.vectors == VECTORS_MIRRORED && row < BAND_ROWS; row++)
        mirror_codes(scheme, &tile->rows[row]);
}

const pm_layout pm_vk_layout = {.band_bytes = band_bytes, .pack = pack, .unpack = unpack};

/* ---- Codebooks ---- */

uint32_t pm_vk_codebook_words(const pm_scheme *scheme) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    if (!scheme->codebook) return 0;
    return (has_signs(form.vectors) ? form.length / 4 : 1) << form.index_bits;
}

void pm_vk_pack_codebook(const pm_scheme *scheme, uint32_t *words) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    for (size_t index = 0; index < 1U << form.index_bits; index++) {
        uint64_t entry = scheme->codebook->entries[index];
        if (!has_signs(form.vectors)) {
            *words++ = swap_middle((uint32_t)(entry << 3 | entry >> 32 << 5));
            continue;
        }
        for (size_t quad = 0; quad < form.length / 4; quad++) {
            uint32_t values = 0;
            for (uint32_t shift = 0; shift < 32; shift += 8, entry >>= 8)
                values |= (DECODED_ZERO + (uint32_t)scheme->table[entry & 0xff]) << shift;
            *words++ = swap_middle(values);
        }
    }
}
