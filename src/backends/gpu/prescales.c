/* Finds the prescales of layout.h. A row's prescale is the power of two that brings its scales into
 * f16's range. */
#include "backends/gpu/layout.h"
#include "backends/gpu/sections.h"
#include "core/numbers.h"

#include <math.h>
#include <stdlib.h>

/* An infinity or a NaN spoils its row's results whatever the prescale, so it does not count. */
static float finite_size(float value) { return isfinite(value) ? fabsf(value) : 0; }

static float largest_dense_weight(const pm_scheme *scheme, const pm_strip *strip,
                                  uint32_t columns) {
    int32_t largest = 0;
    for (uint32_t i = 0; i < columns; i++) {
        uint32_t bits = scheme->bits == 32 ? strip->words[i] : (uint32_t)strip->halves[i] << 16;
        int32_t size = (int32_t)(bits & 0x7fffffff);
        largest = size > largest && size < 0x7f800000 ? size : largest;
    }
    return pm_f32_from_bits((uint32_t)largest);
}

/* Returns the group whose finite entry has the largest magnitude. It compares bits, which sort as
 * the floats do. */
static uint32_t largest_group(pm_scale_kind kind, const uint32_t *entries, uint32_t groups) {
    static const struct {
        uint32_t size_mask, infinity;
    } kinds[] = {[PM_SCALE_F16] = {0x7fff, 0x7c00},
                 [PM_SCALE_BF16] = {0x7fff, 0x7f80},
                 [PM_SCALE_F32] = {0x7fffffff, 0x7f800000},
                 [PM_SCALE_E8M0] = {0xff, 0x100},
                 [PM_SCALE_E4M3] = {0x7f, 0x80}};
    uint32_t largest = 0, found = 0;
    for (uint32_t group = 0; group < groups; group++) {
        uint32_t size = entries[group] & kinds[kind].size_mask;
        size = size < kinds[kind].infinity ? size + 1 : 0;
        found = size > largest ? group : found;
        largest = size > largest ? size : largest;
    }
    return found;
}

/* Returns the largest value that the prescale must keep within f16's range. That covers the strip's
 * scales, the intermediate values in decoding them, and its offsets, for which the kernels have
 * eight bits to spare. */
static float largest_scale(const pm_scheme *scheme, const pm_gpu_sections *at,
                           const pm_strip *strip) {
    if (pm_scheme_is_dense(scheme)) return largest_dense_weight(scheme, strip, at->columns);
    float scale, offset = 0;
    if (pm_scheme_has_two_levels(scheme)) {
        uint32_t sign = scheme->scale == PM_SCALE_INT8 ? 0x80 : 0;
        int largest = at->largest_inner_scale ? at->largest_inner_scale : 1;
        for (uint32_t group = 0; group < at->groups; group++) {
            int size = abs((int)(strip->scales[group] ^ sign) - (int)sign);
            largest = size > largest ? size : largest;
        }
        scale = pm_f16_to_f32(strip->outer_scale) * (float)largest;
        if (scheme->has_offset) offset = pm_f16_to_f32(strip->outer_offset);
    } else {
        scale =
            pm_strip_scale(scheme, strip, largest_group(scheme->scale, strip->scales, at->groups));
        if (pm_scheme_stores_offsets(scheme))
            offset = pm_strip_offset(scheme, strip,
                                     largest_group(scheme->scale, strip->offsets, at->groups)) /
                     256;
    }
    return finite_size(scale) > finite_size(offset) ? finite_size(scale) : finite_size(offset);
}

void pm_gpu_limit_prescales(const pm_scheme *scheme, const pm_gpu_sections *at, const pm_tile *tile,
                            char *band) {
    if (scheme->code == PM_CODE_F16) return;
    uint16_t *prescales = (uint16_t *)(band + at->prescales_at);
    /* A prescale may lie beyond f16's range, so the kernels multiply f16 scales twice by its square
     * root. */
    bool has_root =
        pm_scheme_has_two_levels(scheme) || (scheme->scale == PM_SCALE_F16 && !scheme->has_offset);
    for (size_t row = 0; row < BAND_ROWS; row++) {
        double largest = largest_scale(scheme, at, &tile->rows[row]);
        uint16_t *root = prescales + row % BAND_PAIRS * 4 + row / BAND_PAIRS, *prescale = root + 2;
        if (largest == 0 || (*prescale && largest * pm_bf16_to_f32(*prescale) < 0x1p15)) continue;
        int exponent = 14 - ilogb(largest), highest = has_root ? 30 : 126;
        exponent = exponent > highest ? highest : exponent - (has_root && exponent % 2);
        *root = has_root ? pm_f32_to_f16(ldexpf(1, exponent / 2)) : 0;
        *prescale = pm_f32_to_bf16(ldexpf(1, exponent));
    }
}
