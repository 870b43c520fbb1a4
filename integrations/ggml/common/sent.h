/* The copies of a model's weights that ggml's scheduler sends from the host for long prompts.
 *
 * They lie among a graph's results, whose memory is reused all the time, so the storage does not
 * track them. The tensor itself is marked instead, and its bytes are packed as they arrive. The
 * device's lock must be held. */
#ifndef PLUGIN_SENT_H
#define PLUGIN_SENT_H

#include "storage.h"

/* It must see all of a graph's splits before any is given memory. */
void mark_sent_weights(device *own, const ggml_cgraph *split);
/* Whether the tensor is such a copy, or a view of one. */
bool is_sent(const ggml_tensor *tensor);
/* A handle on all of it, which the caller releases. */
pm_status sent_weight(device *own, const ggml_tensor *tensor, pm_weight **weight, pm_error *error);

pm_status sent_write(device *own, const ggml_tensor *tensor, range place, const void *data,
                     pm_error *error);
pm_status sent_read(device *own, const ggml_tensor *tensor, range place, void *data,
                    pm_error *error);

#endif
