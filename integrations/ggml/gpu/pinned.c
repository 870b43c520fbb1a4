#include "pinned.h"

/* Drivers list plainer types first. Returns the count of types if there is none. */
static uint32_t find_type(const VkPhysicalDeviceMemoryProperties *memory,
                          const VkMemoryRequirements *needs, VkMemoryPropertyFlags wanted) {
    wanted |= VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t index = 0;
    for (; index < memory->memoryTypeCount; index++) {
        const VkMemoryType *type = &memory->memoryTypes[index];
        VkMemoryPropertyFlags telling = wanted | VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD;
        if ((needs->memoryTypeBits >> index & 1) && (type->propertyFlags & telling) == wanted &&
            needs->size <= memory->memoryHeaps[type->heapIndex].size)
            break;
    }
    return index;
}

static pm_status allocate(gpu *self, pinned *made, bool must_be_cached, pm_error *error) {
    VkDevice handle = self->handles.device;
    VkBufferCreateInfo buffer_info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                      .size = made->size,
                                      .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                               VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBuffer buffer;
    VULKAN_TRY(self->vk.CreateBuffer(handle, &buffer_info, NULL, &buffer), "pin memory");
    made->buffer = buffer;
    VkMemoryRequirements needs;
    self->vk.GetBufferMemoryRequirements(handle, buffer, &needs);
    VkPhysicalDeviceMemoryProperties2 properties = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    self->vk.GetPhysicalDeviceMemoryProperties2(self->handles.physical_device, &properties);
    const VkPhysicalDeviceMemoryProperties *types = &properties.memoryProperties;
    uint32_t type = find_type(types, &needs, VK_MEMORY_PROPERTY_HOST_CACHED_BIT);
    if (type == types->memoryTypeCount && !must_be_cached) type = find_type(types, &needs, 0);
    if (type == types->memoryTypeCount)
        return vulkan_status(VK_ERROR_OUT_OF_HOST_MEMORY, "pin memory", error);
    VkMemoryAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                 .allocationSize = needs.size,
                                 .memoryTypeIndex = type};
    VkDeviceMemory memory;
    VULKAN_TRY(self->vk.AllocateMemory(handle, &info, NULL, &memory), "pin memory");
    made->memory = memory;
    VULKAN_TRY(self->vk.BindBufferMemory(handle, buffer, memory, 0), "pin memory");
    return vulkan_status(
        self->vk.MapMemory(handle, memory, 0, VK_WHOLE_SIZE, 0, (void **)&made->base), "pin memory",
        error);
}

pm_status pinned_create(gpu *self, uint64_t size, bool must_be_cached, pinned **created,
                        pm_error *error) {
    pinned *made = malloc(sizeof *made);
    if (!made) return NO_MEMORY(error, "pinned memory");
    *made = (pinned){.next = self->pinned, .size = size};
    self->pinned = made;
    pm_status status = allocate(self, made, must_be_cached, error);
    if (status == PM_OK) *created = made;
    if (status != PM_OK) pinned_destroy(self, made);
    return status;
}

void pinned_destroy(gpu *self, pinned *memory) {
    pinned **link = &self->pinned;
    while (*link != memory) link = &(*link)->next;
    *link = memory->next;
    self->vk.DestroyBuffer(self->handles.device, memory->buffer, NULL);
    self->vk.FreeMemory(self->handles.device, memory->memory, NULL);
    free(memory);
}

pinned *pinned_find(const gpu *self, const void *data, uint64_t size) {
    pinned *each = self->pinned;
    for (; each; each = each->next) {
        uintptr_t offset = (uintptr_t)data - (uintptr_t)each->base;
        if (offset < each->size && size <= each->size - offset) break;
    }
    return each;
}
