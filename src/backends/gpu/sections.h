/* The sections of a band, and the functions that move each of them between a tile and the band. */
#ifndef PM_BACKENDS_GPU_SECTIONS_H
#define PM_BACKENDS_GPU_SECTIONS_H

#include "core/tile.h"

/* This says at which byte of the band a tile's data start in each section, and how much data the
 * tile has. */
typedef struct pm_gpu_sections {
    uint64_t codes_at, groups_at, outer_at, zeros_at, prescales_at, dense_row_bytes;
    uint32_t columns, steps, groups;
    int largest_inner_scale; /* that prescales allow for besides the groups' own; or 0 */
} pm_gpu_sections;

/* The direction is an argument so that one description of the layout serves both. */
void pm_gpu_move_codes(uint32_t bits, bool to_band, const pm_gpu_sections *at, pm_tile *tile,
                       char *band);
void pm_gpu_move_scales(const pm_scheme *scheme, bool to_band, const pm_gpu_sections *at,
                        pm_tile *tile, char *band);

/* Lowers each row's prescale to what this tile allows. A prescale of 0 means that the row has held
 * only zeros so far. */
void pm_gpu_limit_prescales(const pm_scheme *scheme, const pm_gpu_sections *at, const pm_tile *tile,
                            char *band);

/* Inlined for each width and direction, every shift and size is a constant, which makes the movers
 * several times faster. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* An operation on these is one instruction on any processor with vectors. */
typedef uint32_t u32x4 __attribute__((vector_size(16)));

#endif
