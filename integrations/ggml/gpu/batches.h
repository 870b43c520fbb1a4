/* The plug-in's own command buffers, which take turns on the library's queue. Batches are numbered
 * from 1 on. The queue keeps its order, so when a batch has finished, so has all earlier work. */
#ifndef PLUGIN_BATCHES_H
#define PLUGIN_BATCHES_H

#include "vulkan.h"

/* Bytes that a batch brings to the host. If it fails they become NaNs, which nobody takes for a
 * result. */
typedef struct delivery {
    void *target;
    const void *staged; /* NULL if the device writes the target itself */
    uint64_t size;
} delivery;

pm_status batches_open(gpu *self, pm_error *error);
void batches_close(gpu *self);

/* Gives the commands of the open batch, and opens one if there is none. They are to take so many
 * more bytes, which decides when the batch is full. */
pm_status batch_begin(gpu *self, uint64_t bytes, VkCommandBuffer *commands, pm_error *error);
/* The number of the batch that is open, or will be opened next. */
uint64_t batch_number(const gpu *self);
/* Orders the commands that follow after all earlier ones. */
void batch_barrier(const gpu *self);
/* Submits the open batch, which has just been given the commands for this. */
pm_status batch_deliver(gpu *self, delivery bytes, pm_error *error);
pm_status batch_submit_if_full(gpu *self, pm_error *error);
/* Submits the open batch, if there is one. */
pm_status batch_submit(gpu *self, pm_error *error);
/* Waits for all batches up to that number, and completes their deliveries, also after a failure. */
pm_status batch_wait(gpu *self, uint64_t number, pm_error *error);

#endif
