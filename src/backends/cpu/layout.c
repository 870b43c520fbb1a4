#include "backends/cpu/layout.h"

#include "core/numbers.h"

static uint32_t scale_size(pm_scale_kind kind) {
    switch (kind) {
    case PM_SCALE_NONE: return 0;
    case PM_SCALE_F16:
    case PM_SCALE_BF16: return 2;
    case PM_SCALE_F32: return 4;
    default: return 1;
    }
}

pm_tile_plan pm_plan_tile(const pm_scheme *scheme, uint64_t columns_left) {
    pm_tile_plan plan = {.columns = (uint32_t)pm_min(columns_left, PM_TILE_COLUMNS),
                         .scale_size = scale_size(scheme->scale)};
    plan.chunks = (uint32_t)pm_divide_up(plan.columns, PM_CHUNK_COLUMNS);
    if (pm_scheme_is_dense(scheme)) {
        plan.bytes = plan.columns * PM_TILE_ROWS * scheme->bits / 8;
        return plan;
    }
    plan.groups =
        (uint32_t)pm_divide_up(plan.chunks * PM_CHUNK_COLUMNS, pm_scheme_strip_group(scheme));
    uint32_t level = plan.groups * PM_TILE_ROWS * plan.scale_size;
    if (pm_scheme_has_two_levels(scheme)) plan.scales = PM_OUTER_BYTES * (1 + scheme->has_offset);
    bool apart = scheme->has_offset && scheme->scale != PM_SCALE_UINT4;
    plan.offsets = plan.scales + (apart ? level : 0);
    uint32_t zeros = (uint32_t)pm_divide_up(plan.groups * scheme->zero_bits, 8) * PM_TILE_ROWS;
    plan.codes = plan.offsets + (zeros ? zeros : level);
    plan.bytes = plan.codes + plan.chunks * scheme->bits * PM_LINE_BYTES;
    return plan;
}

static uint64_t tile_offset(const pm_scheme *scheme, uint64_t column) {
    return column / PM_TILE_COLUMNS * pm_plan_tile(scheme, PM_TILE_COLUMNS).bytes;
}

static uint64_t band_bytes(const pm_scheme *scheme, uint64_t k) {
    uint64_t last = (k - 1) / PM_TILE_COLUMNS * PM_TILE_COLUMNS;
    return pm_round_up(tile_offset(scheme, last) + pm_plan_tile(scheme, k - last).bytes,
                       PM_LINE_BYTES);
}

typedef uint32_t line __attribute__((vector_size(PM_LINE_BYTES)));

static uint32_t plane_mask(uint32_t width) { return ((1u << width) - 1) * 0x01010101u; }

static void pack_chunk(const pm_tile *tile, size_t chunk, uint32_t bits, uint8_t *at) {
    line steps[PM_CHUNK_STEPS];
    for (size_t row = 0; row < PM_TILE_ROWS; row++)
        for (size_t step = 0; step < PM_CHUNK_STEPS; step++)
            steps[step][row] = tile->rows[row].words[chunk * PM_CHUNK_STEPS + step];
    for (uint32_t width = 8, shift = 0; width; shift += bits & width, width /= 2) {
        const line *step = steps;
        for (uint32_t i = 0; i < (bits & width); i++, at += sizeof(line)) {
            line packed = {0};
            for (uint32_t place = 0; place < 8; place += width)
                packed |= (*step++ >> shift & plane_mask(width)) << place;
            memcpy(at, &packed, sizeof packed);
        }
    }
}

static void unpack_chunk(const uint8_t *at, uint32_t bits, size_t chunk, pm_tile *tile) {
    line steps[PM_CHUNK_STEPS] = {0};
    for (uint32_t width = 8, shift = 0; width; shift += bits & width, width /= 2) {
        line *step = steps;
        for (uint32_t i = 0; i < (bits & width); i++, at += sizeof(line)) {
            line packed;
            memcpy(&packed, at, sizeof packed);
            for (uint32_t place = 0; place < 8; place += width)
                *step++ |= (packed >> place & plane_mask(width)) << shift;
        }
    }
    for (size_t row = 0; row < PM_TILE_ROWS; row++)
        for (size_t step = 0; step < PM_CHUNK_STEPS; step++)
            tile->rows[row].words[chunk * PM_CHUNK_STEPS + step] = steps[step][row];
}

/* Element `index` of a row, in an array that interleaves the rows. */
static inline void put(uint8_t *array, size_t size, size_t index, size_t row, uint32_t value) {
    uint8_t *at = array + (index * PM_TILE_ROWS + row) * size;
    if (size == 4)
        memcpy(at, &value, 4);
    else if (size == 2)
        memcpy(at, &value, 2);
    else
        *at = (uint8_t)value;
}

static inline uint32_t get(const uint8_t *array, size_t size, size_t index, size_t row) {
    const uint8_t *at = array + (index * PM_TILE_ROWS + row) * size;
    uint32_t value = *at;
    if (size == 4) memcpy(&value, at, 4);
    if (size == 2) value |= (uint32_t)at[1] << 8;
    return value;
}

static void pack_row(const pm_scheme *scheme, pm_tile_plan plan, const pm_strip *strip, size_t row,
                     uint8_t *at) {
    if (scheme->bits == 32)
        for (size_t i = 0; i < plan.columns; i++) put(at, 4, i, row, strip->words[i]);
    if (scheme->bits == 16)
        for (size_t i = 0; i < plan.columns; i++) put(at, 2, i, row, strip->halves[i]);
    if (pm_scheme_has_two_levels(scheme)) {
        put(at, 2, 0, row, strip->outer_scale);
        if (scheme->has_offset) put(at, 2, 1, row, strip->outer_offset);
    }
    for (size_t g = 0; g < plan.groups; g++) {
        put(at + plan.scales, plan.scale_size, g, row, strip->scales[g]);
        if (scheme->scale == PM_SCALE_UINT4)
            put(at + plan.scales, 1, g, row, strip->scales[g] | strip->offsets[g] << 4);
        else if (scheme->zero_bits)
            at[plan.offsets + g * scheme->zero_bits / 8 * PM_TILE_ROWS + row] |=
                (uint8_t)(strip->offsets[g] << g * scheme->zero_bits % 8);
        else if (scheme->has_offset)
            put(at + plan.offsets, plan.scale_size, g, row, strip->offsets[g]);
    }
}

static void unpack_row(const pm_scheme *scheme, pm_tile_plan plan, const uint8_t *at, size_t row,
                       pm_strip *strip) {
    memset(strip->words, 0, PM_TILE_COLUMNS * pm_divide_up(scheme->bits, 8));
    memset(strip->scales, 0, sizeof *strip - offsetof(pm_strip, scales));
    if (scheme->bits == 32)
        for (size_t i = 0; i < plan.columns; i++) strip->words[i] = get(at, 4, i, row);
    if (scheme->bits == 16)
        for (size_t i = 0; i < plan.columns; i++) strip->halves[i] = (uint16_t)get(at, 2, i, row);
    if (pm_scheme_has_two_levels(scheme)) {
        strip->outer_scale = (uint16_t)get(at, 2, 0, row);
        if (scheme->has_offset) strip->outer_offset = (uint16_t)get(at, 2, 1, row);
    }
    for (size_t g = 0; g < plan.groups; g++) {
        strip->scales[g] = get(at + plan.scales, plan.scale_size, g, row);
        size_t bit = g * scheme->zero_bits;
        if (scheme->zero_bits)
            strip->offsets[g] = get(at + plan.offsets, 1, bit / 8, row) >> bit % 8 &
                                ((1u << scheme->zero_bits) - 1);
        else if (scheme->has_offset)
            strip->offsets[g] = get(at + plan.offsets, plan.scale_size, g, row);
        if (scheme->scale != PM_SCALE_UINT4) continue;
        strip->scales[g] &= 0xf;
        strip->offsets[g] >>= 4;
    }
}

static void pack(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band) {
    pm_tile_plan plan = pm_plan_tile(scheme, k - column);
    uint8_t *at = (uint8_t *)band + tile_offset(scheme, column);
    for (size_t row = 0; row < PM_TILE_ROWS; row++)
        pack_row(scheme, plan, &tile->rows[row], row, at);
    for (size_t chunk = 0; chunk < plan.chunks && !pm_scheme_is_dense(scheme); chunk++)
        pack_chunk(tile, chunk, scheme->bits,
                   at + plan.codes + chunk * scheme->bits * sizeof(line));
}

static void unpack(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile) {
    pm_tile_plan plan = pm_plan_tile(scheme, k - column);
    const uint8_t *at = (const uint8_t *)band + tile_offset(scheme, column);
    for (size_t row = 0; row < PM_TILE_ROWS; row++)
        unpack_row(scheme, plan, at, row, &tile->rows[row]);
    for (size_t chunk = 0; chunk < plan.chunks && !pm_scheme_is_dense(scheme); chunk++)
        unpack_chunk(at + plan.codes + chunk * scheme->bits * sizeof(line), scheme->bits, chunk,
                     tile);
}

const pm_layout pm_cpu_layout = {.band_bytes = band_bytes, .pack = pack, .unpack = unpack};
