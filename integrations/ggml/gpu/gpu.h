/* Packmul0, Packmul1, ...: whole graphs on a Vulkan device. */
#ifndef PLUGIN_GPU_H
#define PLUGIN_GPU_H

#include "common/device.h"

extern const device_kind gpu_kind;

#endif
