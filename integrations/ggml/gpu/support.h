/* Which of a graph's nodes the GPU takes. */
#ifndef PLUGIN_SUPPORT_H
#define PLUGIN_SUPPORT_H

#include "ops.h"

bool op_has_kernel(device *own, const ggml_tensor *node);
bool op_must_be_accepted(device *own, const ggml_tensor *node);

#endif
