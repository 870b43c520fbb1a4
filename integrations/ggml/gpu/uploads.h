/* llama.cpp writes half a dozen small inputs for each token. A transfer of their own would cost
 * each a submission and a wait, so they travel inside one command buffer, just ahead of the graph.
 * */
#ifndef PLUGIN_UPLOADS_H
#define PLUGIN_UPLOADS_H

#include "vulkan.h"

pm_status uploads_open(gpu *self, pm_error *error);
void uploads_close(gpu *self);
bool uploads_add(storage *target, uint64_t offset, const void *data, uint8_t value, uint64_t size);
/* Whatever is submitted afterwards sees the writes. */
pm_status uploads_submit(gpu *self, pm_error *error);
pm_status uploads_finish(device *own, pm_error *error);

#endif
