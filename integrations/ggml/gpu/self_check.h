/* Drivers differ most in their subgroups and matrix units. So a kernel that uses either must get a
 * small sample right before it is given a node. */
#ifndef PLUGIN_SELF_CHECK_H
#define PLUGIN_SELF_CHECK_H

#include "vulkan.h"

/* Whether the node's kernel is right on this device. The first call for a kind of node runs its
 * sample. The device's lock must be held. */
bool self_check_passes(device *own, const capabilities *caps, const ggml_tensor *node);
/* The capabilities with which attention has a kernel for the node that passes, if there are any. */
bool self_check_attention(device *own, const ggml_tensor *node, capabilities *trusted);
void self_check_close(gpu *self);

#endif
