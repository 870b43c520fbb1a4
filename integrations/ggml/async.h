/* What ggml asks of a back end that works in the background: transfers, events and waiting. */
#ifndef PLUGIN_ASYNC_H
#define PLUGIN_ASYNC_H

#include "common/device.h"

/* Both fill those entries of ggml's tables, for a device that has a queue. */
void async_describe_device(ggml_backend_device *dev);
void async_describe_backend(ggml_backend *backend);

#endif
