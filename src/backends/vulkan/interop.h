/* The Vulkan back end's side of the public pm_vulkan_* functions. Each takes its own objects. */
#ifndef PM_BACKENDS_VULKAN_INTEROP_H
#define PM_BACKENDS_VULKAN_INTEROP_H

#include "backends/backend.h"

void pm_vk_export_device(pm_device *base, pm_vulkan_device *handles);
pm_status pm_vk_wrap_buffer(pm_device *base, uint64_t vk_buffer, uint64_t offset, uint64_t size,
                            pm_memory **memory, pm_error *error);
void pm_vk_export_buffer(const pm_memory *memory, uint64_t *vk_buffer, uint64_t *offset,
                         uint64_t *address);
void pm_vk_encode(pm_device *base, const pm_program *program, void *command_buffer);

#endif
