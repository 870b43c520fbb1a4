/* ggml_backend_buffer_type_i and ggml_backend_buffer_i for a device. */
#ifndef PLUGIN_BUFFER_H
#define PLUGIN_BUFFER_H

#include "common/device.h"

void buffer_type_describe(device *self);

/* Two entries of a buffer's table. Both join the device's queue, if it has one. */
void buffer_set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size);
bool buffer_cpy_tensor(ggml_backend_buffer *buffer, const ggml_tensor *source, ggml_tensor *target);

/* ggml_backend_buffer_init(), for either version of the interface. */
ggml_backend_buffer *buffer_init(ggml_backend_buffer_type *buft, ggml_backend_buffer_i_v2 calls,
                                 void *context, size_t size);
/* Likewise fills a buffer type from the entries that both versions have. */
void buffer_type_init(any_buffer_type *self, ggml_backend_buffer_type_v2 entries);

#endif
