/* Families of formats whose names hold parameters. */
#ifndef PM_FORMATS_FAMILY_H
#define PM_FORMATS_FAMILY_H

#include "formats/importer.h"

typedef struct pm_family {
    const char *prefix;          /* of all its names */
    const char *pattern;         /* its names, for messages */
    const char *parameters;      /* their valid values, for messages */
    const char *const *examples; /* ends with NULL */
    /* Takes what follows the prefix, in lower case. False if that names no format. It finds the
     * whole name in `format`, and fills in the scheme, k_multiple and the importer. */
    bool (*parse)(const char *rest, pm_format *format);
} pm_family;

extern const pm_family pm_mlx_affine_family, pm_executorch_family, pm_int_family, pm_uint_family,
    pm_fp8_family;

/* Each of these moves `text` past what it finds, or returns false or 0 and leaves it. */
bool pm_take_word(const char **text, const char *word);
uint32_t pm_take_number(const char **text);
/* "_g<group>", which sets the scheme's group and k_multiple. */
bool pm_take_group(const char **text, pm_format *format);
/* "_f16", "_bf16" or "_f32". */
pm_scale_kind pm_take_scale_type(const char **text);

#endif
