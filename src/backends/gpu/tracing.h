/* Tables by which a device packs a format's blocks itself.
 *
 * For most of ggml's formats, each bit of a packed tile is one bit of the source, perhaps inverted.
 * So the bits are traced through the host's packer, once for each format, and a kernel follows the
 * resulting table. The two packers therefore cannot disagree about a layout.
 *
 * The source is a tile's strips, each in PM_TRACED_STRIP_WORDS words. A table starts with the strip
 * that packs to zero bits, in PM_TRACED_HEAD_WORDS. Then come pairs of words, as
 * [1 + term][word of the packed tile]. A word's first pair holds its count of terms, and its
 * inverted bits. A term holds the index of a source word times 32 plus its rotation to the left,
 * and then the mask of the bits that it gives.
 *
 * ggml reads an E4M3 scale of 0x7f as zero. No table shows that, so it is up to the kernel. */
#ifndef PM_GPU_TRACING_H
#define PM_GPU_TRACING_H

#include "backends/backend.h"

enum {
    PM_TRACED_STRIP_WORDS = 69, /* fits Q8_0's, and is odd to avoid bank conflicts */
    PM_TRACED_HEAD_WORDS = 72,
    PM_TRACED_MOST_WORDS = 1200 /* of a band with one tile */
};

/* One tile before and after packing. */
typedef struct pm_traced_tile {
    uint32_t source[PM_TILE_ROWS * PM_TRACED_STRIP_WORDS];
    uint32_t packed[PM_TRACED_MOST_WORDS];
} pm_traced_tile;

typedef struct pm_pack_table pm_pack_table;

typedef struct pm_tracing {
    pm_pack_table *_Atomic *tables; /* the device's list */
    uint32_t words;                 /* that the table gives, from the start of a packed tile */
    /* Has the device pack the tile, as `work` describes it but for its addresses. A table is kept
     * only if that gives the host's bytes. */
    pm_status (*pack_tile)(pm_device *device, pm_device_packing work, uint64_t table,
                           pm_traced_tile *tile, pm_error *error);
} pm_tracing;

/* Gives the table's device address, or PM_ERROR_UNSUPPORTED if the format has none. */
pm_status pm_pack_table_for(pm_device *device, const pm_device_packing *work, pm_tracing how,
                            uint64_t *address, pm_error *error);
void pm_pack_tables_free(pm_device *device, pm_pack_table *tables);

#endif
