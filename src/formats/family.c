#include "formats/family.h"

bool pm_take_word(const char **text, const char *word) {
    size_t length = strlen(word);
    if (strncmp(*text, word, length) != 0) return false;
    *text += length;
    return true;
}

/* No leading zeros, so that a format has one name, and few enough digits not to overflow. */
uint32_t pm_take_number(const char **text) {
    size_t digits = strspn(*text, "0123456789");
    if (digits > 9 || **text == '0') return 0;
    uint32_t number = 0;
    for (size_t i = 0; i < digits; i++) number = 10 * number + (uint32_t)(*(*text)++ - '0');
    return number;
}

/* A group that is no power of two up to 256 repeats its scale over the largest that divide it. */
bool pm_take_group(const char **text, pm_format *format) {
    enum { LARGEST_GROUP = 1 << 20 };
    const char *rest = *text;
    uint32_t group = pm_take_word(&rest, "_g") ? pm_take_number(&rest) : 0;
    if (!group || group % PM_SMALLEST_GROUP || group > LARGEST_GROUP) return false;
    format->scheme.group = (uint32_t)pm_min(group & -group, PM_TILE_COLUMNS);
    format->k_multiple = group;
    *text = rest;
    return true;
}

pm_scale_kind pm_take_scale_type(const char **text) {
    if (pm_take_word(text, "_f16")) return PM_SCALE_F16;
    if (pm_take_word(text, "_bf16")) return PM_SCALE_BF16;
    return pm_take_word(text, "_f32") ? PM_SCALE_F32 : PM_SCALE_NONE;
}
