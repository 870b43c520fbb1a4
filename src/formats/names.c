/* Finding a format by its name or its GGUF number. */
#include "core/error.h"
#include "formats/importer.h"

#include <stdio.h>

static const pm_format *const tables[] = {pm_dense_formats, pm_ggml_formats, pm_ggml_k_formats};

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
    const pm_format *format = fixed_format(index);
    return format ? format->name : NULL;
}

/* Not tolower(), which follows the locale: in Turkish, "IQ" would not be "iq". */
static char lower(char c) { return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c); }

static bool same_name(const char *a, const char *b) {
    while (*a && lower(*a) == lower(*b)) a++, b++;
    return *a == *b;
}

static pm_status unknown_name(const char *name, pm_error *error) {
    char known[600] = "";
    const pm_format *format;
    for (size_t i = 0; (format = fixed_format(i)); i++) {
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", format->name);
    }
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
    return unknown_name(name, error);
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
    ours.group = found.scheme.group;
    ours.ggml_type = found.ggml_type;
    return PM_WRITE_STRUCT(pm_format_info, info, &ours, error);
}
