/* ggml_backend_i and ggml_backend_device_i for a device. A graph has finished when its call
 * returns, so that every failure can be returned with it. */
#ifndef PLUGIN_BACKEND_H
#define PLUGIN_BACKEND_H

#include "common/device.h"

void device_describe(device *self, const device_kind *kind, const pm_device_info *info,
                     ggml_backend_reg *registry);
void stream_set_threads(ggml_backend *backend, int threads);

#endif
