/* Allocations. Kernels reach them by address, so no descriptor and no binding limit applies. */
#include "backends/vulkan/device.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Drivers list plainer types first. AMD's device-coherent ones need a feature that is not on.
 * Returns the count of types if there is none. */
static uint32_t find_type(const VkPhysicalDeviceMemoryProperties *memory, uint32_t allowed,
                          VkMemoryPropertyFlags needed) {
    VkMemoryPropertyFlags telling = needed | VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD;
    uint32_t type = 0;
    while (
        type < memory->memoryTypeCount &&
        !((allowed >> type & 1) && (memory->memoryTypes[type].propertyFlags & telling) == needed))
        type++;
    return type;
}

/* Vulkan promises a device-local type and a coherent host-visible one, so nothing needs flushing.
 * Reading uncached memory is many times slower, so a cached type goes first. */
static uint32_t choose_type(const VkPhysicalDeviceMemoryProperties *memory, uint32_t allowed,
                            bool for_host) {
    if (!for_host) return find_type(memory, allowed, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    VkMemoryPropertyFlags visible =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t cached = find_type(memory, allowed, visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT);
    return cached < memory->memoryTypeCount ? cached : find_type(memory, allowed, visible);
}

static Address address_of(const pm_vk_device *device, VkBuffer buffer) {
    VkBufferDeviceAddressInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                      .buffer = buffer};
    return device->vk.GetBufferDeviceAddress(device->handle, &info);
}

static uint32_t types_in_other_heaps(const VkPhysicalDeviceMemoryProperties *memory, uint32_t own) {
    uint32_t types = 0;
    for (uint32_t type = 0; type < memory->memoryTypeCount; type++) {
        if (memory->memoryTypes[type].heapIndex != memory->memoryTypes[own].heapIndex)
            types |= 1U << type;
    }
    return types;
}

/* Asking for more than a heap's size, or for more allocations than the limit, is not an error that
 * a driver must report but undefined behaviour. */
static VkResult allocate(pm_vk_device *device, uint32_t type, uint64_t size, pm_vk_memory *memory) {
    const VkPhysicalDeviceMemoryProperties *properties = &device->physical.memory;
    if (type == properties->memoryTypeCount ||
        size > properties->memoryHeaps[properties->memoryTypes[type].heapIndex].size)
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                 .pNext = &flags,
                                 .allocationSize = size,
                                 .memoryTypeIndex = type};
    VkDeviceMemory allocation;
    VkResult result = device->allocations++ < device->physical.most_allocations
                          ? device->vk.AllocateMemory(device->handle, &info, NULL, &allocation)
                          : VK_ERROR_TOO_MANY_OBJECTS;
    if (result == VK_SUCCESS) memory->allocation = allocation;
    if (result != VK_SUCCESS) device->allocations--;
    return result;
}

static VkResult back_buffer(pm_vk_device *device, bool for_host, pm_vk_memory *memory) {
    const VkPhysicalDeviceMemoryProperties *properties = &device->physical.memory;
    VkMemoryRequirements needs;
    device->vk.GetBufferMemoryRequirements(device->handle, memory->buffer, &needs);
    uint32_t type = choose_type(properties, needs.memoryTypeBits, for_host);
    VkResult result = allocate(device, type, needs.size, memory);
    /* An integrated GPU's own heap may be a small part of memory that is all equally near. */
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY && device->physical.has_unified_memory &&
        !for_host && type < properties->memoryTypeCount) {
        uint32_t others = needs.memoryTypeBits & types_in_other_heaps(properties, type);
        result = allocate(device, find_type(properties, others, 0), needs.size, memory);
    }
    if (result != VK_SUCCESS) return result;
    return device->vk.BindBufferMemory(device->handle, memory->buffer, memory->allocation, 0);
}

pm_status pm_vk_memory_create(pm_vk_device *device, uint64_t size, bool for_host,
                              pm_vk_memory *memory, pm_error *error) {
    *memory = (pm_vk_memory){.base.size = size};
    VkBufferCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = size,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBuffer buffer;
    VkResult result = device->vk.CreateBuffer(device->handle, &info, NULL, &buffer);
    if (result == VK_SUCCESS) {
        memory->buffer = buffer;
        result = back_buffer(device, for_host, memory);
    }
    if (result == VK_SUCCESS) {
        memory->base.address = address_of(device, buffer);
        return PM_OK;
    }
    pm_vk_memory_destroy(device, memory);
    char action[64];
    snprintf(action, sizeof action, "allocate %" PRIu64 " bytes", size);
    return pm_vk_status(result, action, error);
}

void pm_vk_memory_destroy(pm_vk_device *device, pm_vk_memory *memory) {
    device->vk.DestroyBuffer(device->handle, memory->buffer, NULL);
    device->vk.FreeMemory(device->handle, memory->allocation, NULL);
    if (memory->allocation) device->allocations--;
    *memory = (pm_vk_memory){0};
}

pm_status pm_vk_allocate(pm_device *base, uint64_t size, pm_memory **memory, pm_error *error) {
    pm_vk_memory *created = malloc(sizeof *created);
    if (!created) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "allocate a buffer", error);
    pm_status status = pm_vk_memory_create((pm_vk_device *)base, size, false, created, error);
    if (status == PM_OK) *memory = &created->base;
    if (status != PM_OK) free(created);
    return status;
}

void pm_vk_free(pm_device *base, pm_memory *memory) {
    pm_vk_memory *own = (pm_vk_memory *)memory;
    if (own->allocation) pm_vk_memory_destroy((pm_vk_device *)base, own);
    free(own);
}

pm_status pm_vk_import_memory(pm_device *base, pm_native_memory native, uint64_t size,
                              pm_memory **memory, pm_error *error) {
    pm_vk_device *device = (pm_vk_device *)base;
    uint64_t offset = native.offset;
    pm_vk_memory wrapped = {.base.size = size, .offset = offset};
    memcpy(&wrapped.buffer, &native.handle, sizeof native.handle);
    VkMemoryRequirements needs;
    device->vk.GetBufferMemoryRequirements(device->handle, wrapped.buffer, &needs);
    if (offset > needs.size || size > needs.size - offset)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%" PRIu64 " bytes from offset %" PRIu64
                       " do not fit a VkBuffer of at most %" PRIu64,
                       size, offset, (uint64_t)needs.size);
    wrapped.base.address = address_of(device, wrapped.buffer) + offset;
    if (wrapped.base.address % 16)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the buffer's device address at offset %" PRIu64 " is not a multiple of 16",
                       offset);
    pm_vk_memory *created = malloc(sizeof *created);
    if (!created) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "wrap a buffer", error);
    *created = wrapped;
    *memory = &created->base;
    return PM_OK;
}

pm_native_memory pm_vk_export_memory(const pm_memory *memory) {
    const pm_vk_memory *own = (const pm_vk_memory *)memory;
    pm_native_memory native = {.offset = own->offset, .address = memory->address};
    memcpy(&native.handle, &own->buffer, sizeof native.handle);
    return native;
}
