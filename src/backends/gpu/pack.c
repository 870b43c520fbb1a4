/* Packs canonical tiles into the layout of layout.h, and unpacks them. */
#include "backends/gpu/pack.h"

#include "backends/gpu/layout.h"
#include "backends/gpu/sections.h"
#include "core/numbers.h"

_Static_assert(BAND_ROWS == PM_TILE_ROWS && OUTER_COLUMNS == PM_TILE_COLUMNS &&
                   CHUNK_COLUMNS == PM_SMALLEST_GROUP,
               "a tile is one band by one outer scale");
_Static_assert(CODE_TABLE == PM_CODE_TABLE && CODE_E4M3 == PM_CODE_E4M3 &&
                   CODE_F16 == PM_CODE_F16 && CODE_BF16 == PM_CODE_BF16 && CODE_F32 == PM_CODE_F32,
               "the kernels number code kinds as the core does");
_Static_assert(SCALE_F16 == PM_SCALE_F16 && SCALE_BF16 == PM_SCALE_BF16 &&
                   SCALE_F32 == PM_SCALE_F32 && SCALE_E8M0 == PM_SCALE_E8M0 &&
                   SCALE_E4M3 == PM_SCALE_E4M3 && SCALE_INT8 == PM_SCALE_INT8 &&
                   SCALE_UINT8 == PM_SCALE_UINT8 && SCALE_UINT4 == PM_SCALE_UINT4,
               "the kernels number scale kinds as the core does");

static pm_gpu_sections find_sections(const pm_scheme *scheme, uint64_t k, uint64_t column) {
    pm_gpu_sections at = {.columns = (uint32_t)pm_min(k - column, PM_TILE_COLUMNS)};
    if (pm_scheme_is_dense(scheme)) {
        at.dense_row_bytes = pm_round_up(k, CHUNK_COLUMNS) * scheme->bits / 8;
        at.codes_at = column * scheme->bits / 8;
        at.prescales_at = BAND_ROWS * at.dense_row_bytes;
        return at;
    }
    uint64_t group_bytes =
        (uint64_t)BAND_PAIRS * record_bytes(scheme->scale, pm_scheme_stores_offsets(scheme));
    uint64_t zero_bytes = (uint64_t)BAND_PAIRS * zero_record_bytes(scheme->zero_bits);
    uint64_t outer_bytes =
        (uint64_t)BAND_PAIRS * outer_record_bytes(scheme->scale, scheme->has_offset);
    uint64_t groups_at = pm_divide_up(k, STEP_COLUMNS) * step_bytes(scheme->bits);
    uint64_t groups = group_count(scheme->group, (uint32_t)k);
    uint64_t first_group = scheme->group ? column / scheme->group : 0;
    uint64_t outer_at = groups_at + groups * group_bytes;
    uint64_t zeros_at = outer_at + pm_divide_up(k, OUTER_COLUMNS) * outer_bytes;
    at.codes_at = column / STEP_COLUMNS * step_bytes(scheme->bits);
    at.groups_at = groups_at + first_group * group_bytes;
    at.outer_at = outer_at + column / OUTER_COLUMNS * outer_bytes;
    at.zeros_at = zeros_at + first_group * zero_bytes;
    at.prescales_at = pm_round_up(zeros_at + groups * zero_bytes, PRESCALE_BYTES);
    at.steps = divide_up(at.columns, STEP_COLUMNS);
    at.groups = group_count(scheme->group, at.columns);
    return at;
}

static uint64_t band_bytes(const pm_scheme *scheme, uint64_t k) {
    return find_sections(scheme, k, 0).prescales_at + PRESCALE_BYTES;
}

static void move_tile(const pm_scheme *scheme, bool to_band, const pm_gpu_sections *at,
                      pm_tile *tile, char *band) {
    if (!pm_scheme_is_dense(scheme)) {
        pm_gpu_move_codes(scheme->bits, to_band, at, tile, band);
        pm_gpu_move_scales(scheme, to_band, at, tile, band);
        return;
    }
    for (size_t row = 0; row < BAND_ROWS; row++) {
        void *place = band + row * at->dense_row_bytes + at->codes_at, *own = tile->rows[row].words;
        memcpy(to_band ? place : own, to_band ? own : place, at->columns * scheme->bits / 8);
    }
}

static void pack(const pm_scheme *scheme, uint64_t k, uint64_t column, const pm_tile *tile,
                 void *band) {
    pm_gpu_sections at = find_sections(scheme, k, column);
    move_tile(scheme, true, &at, (pm_tile *)tile, band);
    pm_gpu_limit_prescales(scheme, &at, tile, band);
}

static void unpack(const pm_scheme *scheme, uint64_t k, uint64_t column, const void *band,
                   pm_tile *tile) {
    pm_gpu_sections at = find_sections(scheme, k, column);
    if (at.columns < PM_TILE_COLUMNS) memset(tile, 0, sizeof *tile);
    move_tile(scheme, false, &at, tile, (char *)band);
}

const pm_layout pm_gpu_layout = {.band_bytes = band_bytes, .pack = pack, .unpack = unpack};
