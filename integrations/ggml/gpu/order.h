/* Reorders a graph so that it needs fewer barriers. */
#ifndef PLUGIN_GPU_ORDER_H
#define PLUGIN_GPU_ORDER_H

#include "common/tensor.h"

/* It comes before the nodes have memory. The first node stays first,
 * since ggml's scheduler looks there for the experts that it must send. */
pm_status order_in_waves(ggml_cgraph *graph, pm_error *error);

#endif
