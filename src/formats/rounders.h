/* Round-to-nearest quantizers, each with the very arithmetic of the library that it follows. */
#ifndef PM_FORMATS_ROUNDERS_H
#define PM_FORMATS_ROUNDERS_H

#include "formats/importer.h"

/* A group's scale and offset, before they are rounded to the scheme's type. */
typedef struct pm_fit {
    float scale, offset;
} pm_fit;

struct pm_rounder {
    pm_fit (*fit)(const pm_scheme *scheme, const float *values, size_t count);
    void (*encode)(const pm_scheme *scheme, pm_fit fit, const float *values, size_t count,
                   uint8_t *codes);
};

extern const pm_rounder pm_ggml_signed_rounder; /* Q4_0, Q5_0 */
extern const pm_rounder pm_ggml_range_rounder;  /* Q4_1, Q5_1 */
extern const pm_rounder pm_ggml_int8_rounder;   /* Q8_0 */
extern const pm_rounder pm_mlx_affine_rounder;
extern const pm_rounder pm_torch_symmetric_rounder;

#endif
