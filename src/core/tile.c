#include "core/tile.h"

#include "core/numbers.h"

pm_scheme pm_dense_scheme(pm_dtype type) {
    pm_code_kind code = type == PM_F32 ? PM_CODE_F32 : type == PM_F16 ? PM_CODE_F16 : PM_CODE_BF16;
    return (pm_scheme){.code = code, .bits = 8 * (uint32_t)pm_dtype_size(type), .factor = 1};
}

static float decode_scale(pm_scale_kind kind, uint32_t bits, float outer) {
    switch (kind) {
    case PM_SCALE_NONE: return 1;
    case PM_SCALE_F16: return pm_f16_to_f32((uint16_t)bits);
    case PM_SCALE_BF16: return pm_bf16_to_f32((uint16_t)bits);
    case PM_SCALE_F32: return pm_f32_from_bits(bits);
    case PM_SCALE_E8M0: return pm_e8m0_to_f32((uint8_t)bits);
    case PM_SCALE_E4M3: return pm_e4m3_to_f32((uint8_t)bits);
    case PM_SCALE_INT8: return outer * (float)(int8_t)bits;
    case PM_SCALE_UINT8:
    case PM_SCALE_UINT4: break;
    }
    return outer * (float)bits;
}

float pm_strip_scale(const pm_scheme *scheme, const pm_strip *strip, uint32_t group) {
    return decode_scale(scheme->scale, strip->scales[group], pm_f16_to_f32(strip->outer_scale));
}

float pm_strip_offset(const pm_scheme *scheme, const pm_strip *strip, uint32_t group) {
    if (!scheme->has_offset) return 0;
    if (scheme->zero_bits)
        return -pm_strip_scale(scheme, strip, group) * (float)strip->offsets[group];
    return decode_scale(scheme->scale, strip->offsets[group], -pm_f16_to_f32(strip->outer_offset));
}

static void decode_codes(const pm_scheme *scheme, const pm_strip *strip, uint32_t columns,
                         float *values) {
    switch (scheme->code) {
    case PM_CODE_INTEGER:
        for (uint32_t i = 0; i < columns; i++)
            values[i] = (float)(strip->codes[i] - (int)scheme->zero);
        break;
    case PM_CODE_TABLE:
        for (uint32_t i = 0; i < columns; i++) values[i] = scheme->table[strip->codes[i]];
        break;
    case PM_CODE_E4M3:
        for (uint32_t i = 0; i < columns; i++) values[i] = pm_e4m3_to_f32(strip->codes[i]);
        break;
    case PM_CODE_F16:
        for (uint32_t i = 0; i < columns; i++) values[i] = pm_f16_to_f32(strip->halves[i]);
        break;
    case PM_CODE_BF16:
        for (uint32_t i = 0; i < columns; i++) values[i] = pm_bf16_to_f32(strip->halves[i]);
        break;
    case PM_CODE_F32: memcpy(values, strip->words, columns * sizeof *values); break;
    }
}

void pm_strip_values(const pm_scheme *scheme, const pm_strip *strip, uint32_t columns,
                     float *values) {
    decode_codes(scheme, strip, columns, values);
    if (pm_scheme_is_dense(scheme) && scheme->factor == 1) return;
    uint32_t width = pm_scheme_strip_group(scheme);
    for (uint32_t first = 0; first < columns; first += width) {
        uint32_t group = first / width, end = (uint32_t)pm_min(first + width, columns);
        float scale = pm_strip_scale(scheme, strip, group);
        scale = scheme->divides ? scale / scheme->factor : scale * scheme->factor;
        if (scheme->zero_bits) {
            /* S * T and O may overflow where their sum does not. Adding 0 turns -0 into 0. */
            float zero_point = (float)strip->offsets[group];
            for (uint32_t i = first; i < end; i++) values[i] = (values[i] - zero_point) * scale + 0;
            continue;
        }
        for (uint32_t i = first; i < end; i++) values[i] *= scale;
        if (!scheme->has_offset) continue;
        float offset = pm_strip_offset(scheme, strip, group) * scheme->factor;
        for (uint32_t i = first; i < end; i++) values[i] += offset;
    }
}
