/* Finding a format by its name or its GGUF number. */
#include "core/error.h"
#include "formats/family.h"

#include <stdio.h>

static const pm_format *const tables[] = {pm_dense_formats,     pm_ggml_formats, pm_ggml_k_formats,
                                          pm_ggml_grid_formats, pm_mlx_formats,  pm_scaled_formats};
static const pm_family *const families[] = {&pm_mlx_affine_family, &pm_executorch_family,
                                            &pm_int_family, &pm_uint_family, &pm_fp8_family};

/* The formats without parameters in turn, and NULL past the last. */
static const pm_format *fixed_format(size_t index) {
    for (size_t t = 0; t < PM_COUNT(tables); t++) {
        for (const pm_format *format = tables[t]; format->name[0]; format++) {
            if (index-- == 0) return format;
        }
    }
    return NULL;
}

const char *pm_format_name(size_t index) {
    const pm_format *fixed;
    for (size_t i = 0; (fixed = fixed_format(i)); i++) {
        if (index-- == 0) return fixed->name;
    }
    for (size_t f = 0; f < PM_COUNT(families); f++) {
        for (const char *const *example = families[f]->examples; *example; example++) {
            if (index-- == 0) return *example;
        }
    }
    return NULL;
}

/* Not tolower(), which follows the locale: in Turkish, "IQ" would not be "iq". */
static char lower(char c) { return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c); }

static bool same_name(const char *a, const char *b) {
    while (*a && lower(*a) == lower(*b)) a++, b++;
    return *a == *b;
}

static void append_name(char *list, size_t size, const char *name) {
    size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? ", " : "", name);
}

static void list_names(char *list, size_t size) {
    const pm_format *fixed;
    for (size_t i = 0; (fixed = fixed_format(i)); i++) append_name(list, size, fixed->name);
    for (size_t f = 0; f < PM_COUNT(families); f++) append_name(list, size, families[f]->pattern);
}

static pm_status parse_in_family(const char *name, pm_format *format, pm_error *error) {
    pm_format parsed = {.ggml_type = -1};
    /* No valid name fills the array, so one that is cut short here stays invalid. */
    for (size_t i = 0; name[i] && i + 1 < sizeof parsed.name; i++) parsed.name[i] = lower(name[i]);
    for (size_t f = 0; f < PM_COUNT(families); f++) {
        const char *rest = parsed.name;
        if (!pm_take_word(&rest, families[f]->prefix)) continue;
        if (!families[f]->parse(rest, &parsed))
            return PM_FAIL(error, PM_ERROR_NOT_FOUND,
                           "there is no format \"%.60s\"; such formats are named %s, where %s",
                           name, families[f]->pattern, families[f]->parameters);
        *format = parsed;
        return PM_OK;
    }
    char known[800] = "";
    list_names(known, sizeof known);
    return PM_FAIL(error, PM_ERROR_NOT_FOUND, "there is no format \"%.60s\"; the formats are %s",
                   name, known);
}

pm_status pm_format_parse(const char *name, pm_format *format, pm_error *error) {
    if (!name) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the format's name is NULL");
    const pm_format *fixed;
    for (size_t i = 0; (fixed = fixed_format(i)); i++) {
        if (!same_name(name, fixed->name)) continue;
        *format = *fixed;
        return PM_OK;
    }
    return parse_in_family(name, format, error);
}

bool pm_format_from_ggml(uint32_t ggml_type, pm_format *format) {
    const pm_format *fixed;
    for (size_t i = 0; (fixed = fixed_format(i)); i++) {
        if (fixed->ggml_type != (int64_t)ggml_type) continue;
        *format = *fixed;
        return true;
    }
    return false;
}

pm_status pm_format_describe(const char *format, pm_format_info *info, pm_error *error) {
    pm_format found;
    PM_TRY(pm_format_parse(format, &found, error));
    pm_format_info ours;
    memset(&ours, 0, sizeof ours);
    memcpy(ours.name, found.name, sizeof ours.name);
    ours.k_multiple = found.k_multiple;
    ours.bits = found.scheme.bits;
    ours.group = pm_format_group(&found);
    ours.ggml_type = found.ggml_type;
    return PM_WRITE_STRUCT(pm_format_info, info, &ours, error);
}
