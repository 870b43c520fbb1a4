/* An engine that owns its Vulkan device, memory and command buffer, and has packmul write a
 * prepared product into them. Link it with -lvulkan too. */
#include <packmul.h>
#include <vulkan/vulkan.h>

#include <stdio.h>
#include <stdlib.h>

enum { M = 4, K = 64, STEPS = 2 };

/* The engine's one buffer. */
typedef struct tensors {
    float x[STEPS][K], y[STEPS][M];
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
    VkDeviceAddress address;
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
    VkBufferCreateInfo buffer = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = sizeof(tensors),
                                 .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                          VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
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
    VkBufferDeviceAddressInfo whole = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = e->buffer};
    e->address = vkGetBufferDeviceAddress(e->device, &whole);
}

/* Later dispatches and the host see what earlier dispatches wrote. */
static void add_barrier(const engine *e) {
    VkMemoryBarrier barrier = {
        VK_STRUCTURE_TYPE_MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
        .dstAccessMask =
            VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_HOST_READ_BIT};
    VkPipelineStageFlags compute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    vkCmdPipelineBarrier(e->commands, compute, compute | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier,
                         0, NULL, 0, NULL);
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

/* x and y are whatever spans 0 and 1 of each run will be. */
static pm_prepared *prepare_product(pm_context *context) {
    pm_weight *weight = make_weight(context);
    pm_product product = PM_INIT(pm_product);
    product.weight = weight;
    product.n = 1;
    PM(pm_buffer_placeholder(context, 0, &product.x.buffer, &error));
    PM(pm_buffer_placeholder(context, 1, &product.y.buffer, &error));
    pm_prepared *prepared;
    PM(pm_prepared_create(context, (const pm_product *[]){&product}, 1, &prepared, &error));
    /* The prepared product keeps these alive. */
    pm_buffer_release(product.x.buffer);
    pm_buffer_release(product.y.buffer);
    pm_weight_release(weight);
    return prepared;
}

int main(void) {
    engine e = {0};
    open_device(&e);
    create_buffer(&e);
    pm_context *context = share_device(&e);
    pm_prepared *prepared = prepare_product(context);
    pm_span workspace = {0};
    PM(pm_buffer_create(context, pm_prepared_workspace(prepared), &workspace.buffer, &error));

    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VK(vkBeginCommandBuffer(e.commands, &begin));
    for (size_t step = 0; step < STEPS; step++) {
        for (int i = 0; i < K; i++) e.mapped->x[step][i] = (float)(step + 1);
        size_t x_size = sizeof e.mapped->x[step], y_size = sizeof e.mapped->y[step];
        pm_span spans[] = {{NULL, e.address + offsetof(tensors, x) + step * x_size, x_size},
                           {NULL, e.address + offsetof(tensors, y) + step * y_size, y_size}};
        PM(pm_prepared_enqueue(prepared, spans, 2, &workspace, e.commands, &error));
        add_barrier(&e); /* The next run uses the same workspace. */
    }
    VK(vkEndCommandBuffer(e.commands));
    VkSubmitInfo submission = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                               .pCommandBuffers = &e.commands};
    VK(vkQueueSubmit(e.queue, 1, &submission, VK_NULL_HANDLE));
    VK(vkQueueWaitIdle(e.queue));
    for (int step = 0; step < STEPS; step++) {
        const float *y = e.mapped->y[step];
        printf("step %d: y = %g %g %g %g\n", step + 1, y[0], y[1], y[2], y[3]);
    }

    /* The commands go before packmul's handles, and those before the device. */
    vkDestroyCommandPool(e.device, e.pool, NULL);
    pm_prepared_release(prepared);
    pm_buffer_release(workspace.buffer);
    pm_context_release(context);
    vkDestroyBuffer(e.device, e.buffer, NULL);
    vkFreeMemory(e.device, e.memory, NULL);
    vkDestroyDevice(e.device, NULL);
    vkDestroyInstance(e.instance, NULL);
    return 0;
}
