/* Formats whose rows are a run of self-contained blocks of k_multiple weights, as ggml's are. */
#ifndef PM_FORMATS_BLOCK_H
#define PM_FORMATS_BLOCK_H

#include "formats/bits.h"
#include "formats/importer.h"

/* Some bits of every code of a block. `run` codes lie in the lowest field of `run` bytes, the next
 * ones in the next field of the same bytes, and so on; then come the next `run` bytes. */
typedef struct pm_plane {
    uint8_t at;    /* its first byte */
    uint8_t bits;  /* 1, 2 or 4; 0: no plane */
    uint8_t run;   /* 1, 8, 16, 32 or 64 */
    uint8_t shift; /* where the field goes in the code; with a run of 1, only for 1 bit */
} pm_plane;

enum { PM_SCATTERED = 0xffff }; /* a scale_at that leaves the scale to read and write */

struct pm_block {
    uint32_t bytes;
    pm_plane planes[2]; /* the low bits, and the high ones */
    /* Where the f16 scale and offset lie, if the scheme has f16 scales or two levels. */
    uint32_t scale_at, offset_at;
    /* Whatever else the block holds, or NULL. `index` counts the strip's blocks. Both come last,
     * and `write` finds zero bits in all that the fields above do not describe. */
    void (*read)(const uint8_t *block, size_t index, pm_strip *strip);
    void (*write)(const pm_strip *strip, size_t index, uint8_t *block);
};

extern const pm_source_layout pm_block_layout;

/* An importer for a table's row, from the fields of its pm_block. */
#define PM_BLOCKS(...)                                                                             \
    (&(const pm_importer){.layout = &pm_block_layout, .block = &(const pm_block){__VA_ARGS__}})

/* The same for a format that pm_quantize() makes by a search. */
#define PM_SEARCHED_BLOCKS(inner_limit_, ...)                                                      \
    (&(const pm_importer){.layout = &pm_block_layout,                                              \
                          .block = &(const pm_block){__VA_ARGS__},                                 \
                          .is_searched = true,                                                     \
                          .inner_limit = (inner_limit_)})

/* The values of ggml's two non-linear 4-bit types. */
#define PM_IQ4_TABLE                                                                               \
    { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 }

#endif
