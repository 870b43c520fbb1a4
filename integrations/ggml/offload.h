/* A GPU's part in weights that stay on the host: pinned buffers for them, and which of their nodes
 * are worth sending them for. */
#ifndef PLUGIN_OFFLOAD_H
#define PLUGIN_OFFLOAD_H

#include "common/device.h"

/* For a device that has a queue. */
void offload_describe(device *self);

#endif
