/* The CPU's bands: tiles from left to right, the last only as wide as the row needs. Everything in
 * a tile interleaves the 16 rows, so that a vector's lanes are rows and no sum is horizontal.
 *
 *     outer scales, outer offsets    f16 [16 rows], for two levels
 *     scales, offsets                [group][16 rows]; 4-bit ones share a byte, the scale below
 *     zero points                    in the offsets' place; two groups' 4-bit ones share a byte
 *     codes                          chunks of 32 columns, each of `bits` lines
 *
 * A line is 4 bytes of each row, and a step is the 4 columns that one dot instruction takes. Codes
 * are cut into planes of 4, 2 and 1 bits, the lowest bits first. A plane of width w has w lines,
 * whose bytes each hold 8 / w steps. A dense tile is just [column][16 rows]. */
#ifndef PM_BACKENDS_CPU_LAYOUT_H
#define PM_BACKENDS_CPU_LAYOUT_H

#include "backends/backend.h"

enum {
    PM_STEP_COLUMNS = 4,
    PM_CHUNK_STEPS = 8,
    PM_CHUNK_COLUMNS = PM_STEP_COLUMNS * PM_CHUNK_STEPS,
    PM_LINE_BYTES = PM_STEP_COLUMNS * PM_TILE_ROWS,
    PM_OUTER_BYTES = PM_TILE_ROWS * sizeof(uint16_t)
};

/* Where a tile's parts start, in bytes. */
typedef struct pm_tile_plan {
    uint32_t columns, chunks, groups;
    uint32_t scale_size; /* of one row's scale or offset */
    uint32_t scales, offsets, codes, bytes;
} pm_tile_plan;

pm_tile_plan pm_plan_tile(const pm_scheme *scheme, uint64_t columns_left);

extern const pm_layout pm_cpu_layout;

#endif
