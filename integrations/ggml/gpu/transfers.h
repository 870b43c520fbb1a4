/* Copies to, from and within the device. They join its queue, and the host goes on meanwhile. */
#ifndef PLUGIN_TRANSFERS_H
#define PLUGIN_TRANSFERS_H

#include "vulkan.h"

pm_status transfers_open(device *own, pm_error *error);
void transfers_close(gpu *self);

extern const device_queue gpu_queue;

#endif
