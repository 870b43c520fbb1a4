/* Choosing the kernels, and describing a scheme to them. */
#include "backends/cpu/kernels.h"

#include "core/numbers.h"

#include <stdlib.h>

uint64_t pm_cpu_choose_kernels(uint64_t disabled, pm_cpu_kernels *kernels) {
    static const struct {
        uint64_t feature, needs;
        pm_install_fn *install;
    } sets[] = {
        {PM_FEATURE_AVX2, 0, pm_install_avx2},
        {PM_FEATURE_AVX_VNNI, PM_FEATURE_AVX2, pm_install_avx_vnni},
        {PM_FEATURE_AVX512_VNNI, PM_FEATURE_AVX2, pm_install_avx512_vnni},
        {PM_FEATURE_DOTPROD, 0, pm_install_dotprod},
        {PM_FEATURE_I8MM, PM_FEATURE_DOTPROD, pm_install_i8mm},
    };
    uint64_t allowed = pm_cpu_features() & ~disabled, used = 0;
    *kernels = (pm_cpu_kernels){0};
    pm_install_portable(kernels);
    for (size_t i = 0; i < PM_COUNT(sets); i++) {
        bool usable = (allowed & sets[i].feature) && !(sets[i].needs & ~used);
        if (usable && sets[i].install(kernels)) used |= sets[i].feature;
    }
    return used;
}

/* The largest |T(code)|. */
static uint32_t magnitude(const pm_scheme *scheme) {
    if (scheme->code == PM_CODE_INTEGER)
        return (uint32_t)pm_max(scheme->zero, (1u << scheme->bits) - 1 - scheme->zero);
    uint32_t most = 0;
    for (size_t i = 0; i < PM_COUNT(scheme->table); i++)
        most = (uint32_t)pm_max(most, (uint64_t)abs(scheme->table[i]));
    return most;
}

static void choose_operands(pm_cpu_form *form, pm_dot_kind dot) {
    const pm_scheme *scheme = &form->scheme;
    if (scheme->code == PM_CODE_INTEGER) {
        form->flip = scheme->bits == 8 && dot == PM_DOT_SIGNED ? 0x80 : 0;
        form->bias = (int32_t)scheme->zero - form->flip;
    } else if (scheme->code == PM_CODE_TABLE) {
        form->bias = dot == PM_DOT_SIGNED ? 0 : (int32_t)magnitude(scheme);
        for (size_t i = 0; i < PM_COUNT(scheme->table); i++)
            form->operands[i] = (uint8_t)(scheme->table[i] + form->bias);
    }
}

pm_cpu_form pm_cpu_form_of(const pm_scheme *scheme, pm_dot_kind dot) {
    pm_cpu_form form = {.scheme = *scheme, .two_levels = pm_scheme_has_two_levels(scheme)};
    uint32_t group = pm_scheme_strip_group(scheme);
    form.segment = (uint32_t)pm_min(group, PM_CHUNK_COLUMNS);
    choose_operands(&form, dot);
    if (dot == PM_DOT_PAIRS) {
        /* Each of a row's two sums takes half of a segment's columns. Only its final value must
         * fit, as the bias wraps around and back. */
        uint32_t longest = 2 * (INT16_MAX / (INT8_MAX * (uint32_t)pm_max(magnitude(scheme), 1)));
        form.paired = longest >= PM_SMALLEST_GROUP;
        form.in_subblocks = !form.paired;
        if (form.in_subblocks) form.two_levels = false;
        if (scheme->bits == 8) form.excess = 0x80 - form.bias;
        if (form.paired && longest < form.segment) form.segment = PM_SMALLEST_GROUP;
    }
    form.group_shift = (uint32_t)__builtin_ctz(group / form.segment);
    return form;
}
