/* Host memory that the device can copy from and to by itself. */
#ifndef PLUGIN_PINNED_H
#define PLUGIN_PINNED_H

#include "vulkan.h"

struct pinned {
    pinned *next;
    VkBuffer buffer;
    VkDeviceMemory memory;
    char *base;
    uint64_t size;
};

/* With `must_be_cached`, it fails rather than give memory that the CPU reads slowly. */
pm_status pinned_create(gpu *self, uint64_t size, bool must_be_cached, pinned **created,
                        pm_error *error);
/* The device must be done with it. */
void pinned_destroy(gpu *self, pinned *memory);
/* The allocation that holds all of these bytes, or NULL. */
pinned *pinned_find(const gpu *self, const void *data, uint64_t size);

#endif
