/* An engine that owns its Vulkan device, memory and command buffer, and has packmul write a product
 * into them. Link it with -lvulkan too. */
#include <packmul.h>
#include <vulkan/vulkan.h>

#include <stdio.h>
#include <stdlib.h>

enum { M = 4, K = 64 };

/* The engine's one buffer. */
typedef struct tensors {
    float x[K], y[M];
} tensors;

typedef struct engine {
    VkInstance instance;
    VkPhysicalDevice physical;
    VkDevice device;
    uint32_t family;
    VkQueue queue;
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkBuffer buffer;
    VkDeviceMemory memory;
    tensors *mapped;
} engine;

static pm_error error;

static void require(bool succeeded, const char *message) {
    if (succeeded) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

#define VK(call) require((call) >= VK_SUCCESS, #call " failed")
#define PM(call) require((call) == PM_OK, error.message)

/* ---- What the engine has anyway ---- */

static void open_device(engine *e) {
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo instance = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                     .pApplicationInfo = &application};
    VK(vkCreateInstance(&instance, NULL, &e->instance));
    VK(vkEnumeratePhysicalDevices(e->instance, &(uint32_t){1}, &e->physical));
    require(e->physical, "there is no Vulkan device");

    VkQueueFamilyProperties families[16];
    uint32_t count = 16;
    vkGetPhysicalDeviceQueueFamilyProperties(e->physical, &count, families);
    while (e->family < count && !(families[e->family].queueFlags & VK_QUEUE_COMPUTE_BIT))
        e->family++;
    require(e->family < count, "the device cannot compute");

    /* The two features that packmul needs. packmul.h lists those that make it faster. */
    VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                            .storageBuffer16BitAccess = VK_TRUE};
    VkPhysicalDeviceVulkan12Features v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                            &v11, .bufferDeviceAddress = VK_TRUE};
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = e->family, .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo device = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &v12,
                                 .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue};
    VK(vkCreateDevice(e->physical, &device, NULL, &e->device));
    vkGetDeviceQueue(e->device, e->family, 0, &e->queue);

    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .queueFamilyIndex = e->family};
    VK(vkCreateCommandPool(e->device, &pool, NULL, &e->pool));
    VkCommandBufferAllocateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = e->pool, .commandBufferCount = 1};
    VK(vkAllocateCommandBuffers(e->device, &commands, &e->commands));
}

static void create_buffer(engine *e) {
    VkBufferCreateInfo buffer = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = sizeof(tensors),
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VK(vkCreateBuffer(e->device, &buffer, NULL, &e->buffer));
    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties kinds;
    vkGetBufferMemoryRequirements(e->device, e->buffer, &needs);
    vkGetPhysicalDeviceMemoryProperties(e->physical, &kinds);
    VkMemoryPropertyFlags mappable =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) || ~kinds.memoryTypes[type].propertyFlags & mappable)
        type++;
    VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo memory = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                   type};
    VK(vkAllocateMemory(e->device, &memory, NULL, &e->memory));
    VK(vkBindBufferMemory(e->device, e->buffer, e->memory, 0));
    VK(vkMapMemory(e->device, e->memory, 0, VK_WHOLE_SIZE, 0, (void **)&e->mapped));
}

/* ---- What it adds for packmul ---- */

static pm_context *share_device(const engine *e) {
    pm_vulkan_device device = PM_INIT(pm_vulkan_device);
    device.get_instance_proc_addr = (void (*)(void))vkGetInstanceProcAddr;
    device.instance = e->instance;
    device.physical_device = e->physical;
    device.device = e->device;
    device.queue = e->queue;
    device.queue_family = e->family;
    device.api_version = VK_API_VERSION_1_2;
    pm_context_options options = PM_INIT(pm_context_options);
    options.vulkan = &device;
    pm_context *context;
    PM(pm_context_open(&options, &context, &error));
    return context;
}

/* Row r of the weight is all r + 1. */
static pm_weight *make_weight(pm_context *context) {
    float values[M][K];
    for (int row = 0; row < M; row++) {
        for (int i = 0; i < K; i++) values[row][i] = (float)(row + 1);
    }
    pm_weight_desc desc = {sizeof desc, .format = "f32", .m = M, .k = K};
    pm_source source = {sizeof source, .data = values, .data_size = sizeof values};
    pm_weight *weight;
    PM(pm_weight_create(context, &desc, &source, NULL, &weight, &error));
    return weight;
}

static pm_recording *record_product(const engine *e) {
    pm_context *context = share_device(e);
    pm_weight *weight = make_weight(context);
    pm_buffer *buffer;
    PM(pm_vulkan_wrap_buffer(context, (uint64_t)e->buffer, 0, sizeof(tensors), &buffer, &error));
    pm_product product = PM_INIT(pm_product);
    product.weight = weight;
    product.x = (pm_view){buffer, .offset = offsetof(tensors, x)};
    product.y = (pm_view){buffer, .offset = offsetof(tensors, y)};
    product.n = 1;
    pm_recording *recording;
    PM(pm_recording_create(context, &recording, &error));
    PM(pm_record_product(recording, &product, &error));
    /* The recording keeps these alive. */
    pm_buffer_release(buffer);
    pm_weight_release(weight);
    pm_context_release(context);
    return recording;
}

int main(void) {
    engine e = {0};
    open_device(&e);
    create_buffer(&e);
    pm_recording *recording = record_product(&e);

    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VK(vkBeginCommandBuffer(e.commands, &begin));
    /* The engine's own dispatches go before and after this. */
    PM(pm_vulkan_encode(recording, e.commands, &error));
    VK(vkEndCommandBuffer(e.commands));

    for (int step = 1; step <= 2; step++) {
        for (int i = 0; i < K; i++) e.mapped->x[i] = (float)step;
        VkSubmitInfo submission = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                                   .pCommandBuffers = &e.commands};
        VK(vkQueueSubmit(e.queue, 1, &submission, VK_NULL_HANDLE));
        VK(vkQueueWaitIdle(e.queue));
        const float *y = e.mapped->y;
        printf("step %d: y = %g %g %g %g\n", step, y[0], y[1], y[2], y[3]);
    }

    /* The commands go before the recording, and the recording before the buffer and the device. */
    vkDestroyCommandPool(e.device, e.pool, NULL);
    pm_recording_release(recording);
    vkDestroyBuffer(e.device, e.buffer, NULL);
    vkFreeMemory(e.device, e.memory, NULL);
    vkDestroyDevice(e.device, NULL);
    vkDestroyInstance(e.instance, NULL);
    return 0;
}
