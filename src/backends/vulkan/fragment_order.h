/* Which elements of a cooperative-matrix fragment each lane holds. Vulkan leaves that to the
 * driver, so probe.comp reads it, and this checks that the fragment kernel can work with it.
 *
 * A line is a row of the weights or a token. The kernel needs each lane to hold the same columns of
 * all its lines, and both operands to divide the columns into the same sets. A lane holds one set
 * of the weights. On Intel's GPUs it holds several of the tokens. */
#ifndef PM_VULKAN_FRAGMENT_ORDER_H
#define PM_VULKAN_FRAGMENT_ORDER_H

#include "backends/vulkan/kernels.h"
#include "backends/vulkan/physical.h"

/* With C = the fragment's lines / `lines`, lane l holds the lines (l / line_period) % C + i * C.
 * With S = depth / columns / `sets`, it holds the sets of columns (l / column_period) % S + j * S.
 */
typedef struct pm_vk_operand_order {
    uint32_t lines, sets, line_period, column_period;
    uint8_t places[MOST_ELEMENTS]; /* of each element: (i * sets + j) * columns + its column */
} pm_vk_operand_order;

typedef struct pm_vk_fragment_order {
    uint32_t columns; /* in a set */
    pm_vk_operand_order weights, tokens;
    bool unfused_f16; /* the probe also finds whether fma() on f16 rounds its product */
} pm_vk_fragment_order;

size_t pm_vk_probe_words(pm_vk_fragment_shape shape, uint32_t lanes);

/* Reads what probe.comp wrote. Returns why the order is unusable, or NULL. */
const char *pm_vk_fragment_order_read(pm_vk_fragment_shape shape, uint32_t lanes,
                                      const uint32_t *probed, pm_vk_fragment_order *order);

#endif
