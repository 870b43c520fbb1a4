/* ggml_backend_buffer_type_i and ggml_backend_buffer_i for a device. */
#ifndef PLUGIN_BUFFER_H
#define PLUGIN_BUFFER_H

#include "common/device.h"

void buffer_type_describe(device *self);

#endif
