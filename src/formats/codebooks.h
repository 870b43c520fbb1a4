/* The codebooks of ggml's IQ1, IQ2 and IQ3 types, which were designed by the ggml authors.
 *
 * Byte i of an entry is the rank of its element i among the values that the codebook uses. Read as
 * numbers, the entries ascend. */
#ifndef PM_FORMATS_CODEBOOKS_H
#define PM_FORMATS_CODEBOOKS_H

#include <stdint.h>

/* Eight elements. */
extern const uint64_t pm_iq1_codebook[2048];
extern const uint64_t pm_iq2_xxs_codebook[256], pm_iq2_xs_codebook[512], pm_iq2_s_codebook[1024];
/* Four elements. */
extern const uint64_t pm_iq3_xxs_codebook[256], pm_iq3_s_codebook[512];

#endif
