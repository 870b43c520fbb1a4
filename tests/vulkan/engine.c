#include "engine.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

engine_state engine;

PFN_vkVoidFunction engine_function(const char *name) {
    PFN_vkVoidFunction function = engine.look_up(engine.instance, name);
    assert_non_null(function);
    return function;
}

static PFN_vkVoidFunction replaced(const char *name) {
    return engine.options.replace ? engine.options.replace(name) : NULL;
}

static PFN_vkVoidFunction look_up_in_device(VkDevice device, const char *name) {
    return replaced(name) ? replaced(name) : VK(GetDeviceProcAddr)(device, name);
}

static PFN_vkVoidFunction look_up_in_instance(VkInstance instance, const char *name) {
    if (strcmp(name, "vkGetDeviceProcAddr") == 0) return (PFN_vkVoidFunction)look_up_in_device;
    return replaced(name) ? replaced(name) : engine.look_up(instance, name);
}

/* Returns its place in the loader's order. */
static uint32_t find_device(fixture *f) {
    pm_device_list *list;
    ASSERT_OK(f, pm_device_list_create(NULL, &list, &f->error));
    long found = -1;
    for (size_t i = 0; i < pm_device_list_count(list) && found < 0; i++) {
        pm_device_info info = PM_INIT(pm_device_info);
        ASSERT_OK(f, pm_device_list_get(list, i, &info, &f->error));
        if (!info.usable || strcmp(info.backend, "vulkan") != 0) continue;
        found = strtol(info.id + strlen("vulkan:"), NULL, 10);
        snprintf(engine.features, sizeof engine.features, "%s",
                 engine.options.features ? engine.options.features : info.features);
    }
    pm_device_list_release(list);
    if (found < 0 && !getenv("PACKMUL_TEST_REQUIRE_VULKAN")) skip();
    assert_true(found >= 0);
    return (uint32_t)found;
}

static VkBool32 count_finding(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                              VkDebugUtilsMessageTypeFlagsEXT type,
                              const VkDebugUtilsMessengerCallbackDataEXT *data, void *user) {
    (void)severity, (void)type, (void)user;
    fprintf(stderr, "engine: %s\n", data->pMessage);
    snprintf(engine.last_finding, sizeof engine.last_finding, "%s", data->pMessageIdName);
    engine.findings++;
    return VK_FALSE;
}

static void create_instance(uint32_t version) {
    engine.loader = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
    assert_non_null(engine.loader);
    void *entry = dlsym(engine.loader, "vkGetInstanceProcAddr");
    memcpy(&engine.look_up, &entry, sizeof entry);
    bool validate = getenv("PACKMUL_VULKAN_VALIDATE") != NULL;
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = version};
    VkInstanceCreateInfo info = {
        VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .pApplicationInfo = &application,
        .enabledLayerCount = validate,
        .ppEnabledLayerNames = (const char *[]){"VK_LAYER_KHRONOS_validation"},
        .enabledExtensionCount = validate,
        .ppEnabledExtensionNames = (const char *[]){VK_EXT_DEBUG_UTILS_EXTENSION_NAME}};
    ASSERT_VK(VK(CreateInstance)(&info, NULL, &engine.instance));
    if (!validate) return;
    VkDebugUtilsMessengerCreateInfoEXT listener = {
        VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
        .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        .pfnUserCallback = count_finding};
    ASSERT_VK(
        VK(CreateDebugUtilsMessengerEXT)(engine.instance, &listener, NULL, &engine.messenger));
}

static uint32_t find_queue_family(void) {
    VkQueueFamilyProperties families[16];
    uint32_t count = 16, family = 0;
    VK(GetPhysicalDeviceQueueFamilyProperties)(engine.physical, &count, families);
    while (family < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
    return family;
}

static void append(VkDeviceCreateInfo *info, void *features, const char *extension) {
    ((VkBaseInStructure *)features)->pNext = info->pNext;
    info->pNext = features;
    const char **names = (const char **)info->ppEnabledExtensionNames;
    if (extension) names[info->enabledExtensionCount++] = extension;
}

#define FEATURES(name) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name

/* With just what packmul.h asks for, so that the layer reports any use of more. */
static void create_device(uint32_t family) {
    bool matrix = strstr(engine.features, "matrix") != NULL;
    bool subgroups = matrix || strstr(engine.features, "subgroup");
    VkPhysicalDeviceVulkan11Features v11 = {FEATURES(VULKAN_1_1_FEATURES),
                                            .storageBuffer16BitAccess = true};
    VkPhysicalDeviceVulkan12Features v12 = {FEATURES(VULKAN_1_2_FEATURES),
                                            .bufferDeviceAddress = true, .shaderFloat16 = matrix,
                                            .vulkanMemoryModel = matrix};
    VkPhysicalDeviceSubgroupSizeControlFeatures sizes = {FEATURES(SUBGROUP_SIZE_CONTROL_FEATURES),
                                                         .subgroupSizeControl = true,
                                                         .computeFullSubgroups = true};
    VkPhysicalDeviceShaderIntegerDotProductFeatures dot = {
        FEATURES(SHADER_INTEGER_DOT_PRODUCT_FEATURES), .shaderIntegerDotProduct = true};
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR units = {FEATURES(COOPERATIVE_MATRIX_FEATURES_KHR),
                                                          .cooperativeMatrix = true};
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
        FEATURES(PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR), .pipelineExecutableInfo = true};
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = family, .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    const char *extensions[4];
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue, .ppEnabledExtensionNames = extensions,
                               .pEnabledFeatures =
                                   &(VkPhysicalDeviceFeatures){.shaderInt64 = subgroups}};
    append(&info, &v11, NULL);
    append(&info, &v12, NULL);
    if (subgroups) append(&info, &sizes, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
    if (matrix) append(&info, &units, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    if (strstr(engine.features, "integer_dot"))
        append(&info, &dot, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
    if (engine.options.statistics)
        append(&info, &statistics, VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
    VkResult result = VK(CreateDevice)(engine.physical, &info, NULL, &engine.device);
    bool lacks = result == VK_ERROR_FEATURE_NOT_PRESENT || result == VK_ERROR_EXTENSION_NOT_PRESENT;
    if (lacks && engine.options.features) skip();
    ASSERT_VK(result);
}

void engine_start(void **state, engine_options options) {
    fixture *f = *state;
    engine.options = options;
    uint32_t index = find_device(f);
    uint32_t version = options.api_version ? options.api_version : VK_API_VERSION_1_3;
    create_instance(version);
    VkPhysicalDevice devices[16];
    ASSERT_VK(VK(EnumeratePhysicalDevices)(engine.instance, &(uint32_t){16}, devices));
    engine.physical = devices[index];
    uint32_t family = find_queue_family();
    create_device(family);
    VK(GetDeviceQueue)(engine.device, family, 0, &engine.queue);
    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .queueFamilyIndex = family};
    ASSERT_VK(VK(CreateCommandPool)(engine.device, &pool, NULL, &engine.pool));
    engine.shared =
        (pm_vulkan_device){sizeof engine.shared,
                           .get_instance_proc_addr = (void (*)(void))look_up_in_instance,
                           .instance = engine.instance,
                           .physical_device = engine.physical,
                           .device = engine.device,
                           .queue = engine.queue,
                           .queue_family = family,
                           .api_version = version,
                           .features = engine.features[0] ? engine.features : NULL};
    f->options.vulkan = &engine.shared;
}

/* The layer reports whatever packmul has left on the device when that is destroyed. */
int engine_teardown(void **state) {
    if (engine.pool) VK(DestroyCommandPool)(engine.device, engine.pool, NULL);
    int status = fixture_teardown(state);
    for (size_t i = 0; i < engine.buffer_count; i++) {
        VK(DestroyBuffer)(engine.device, engine.buffers[i].handle, NULL);
        VK(FreeMemory)(engine.device, engine.buffers[i].memory, NULL);
    }
    if (engine.device) VK(DestroyDevice)(engine.device, NULL);
    if (engine.messenger)
        VK(DestroyDebugUtilsMessengerEXT)(engine.instance, engine.messenger, NULL);
    if (engine.instance) VK(DestroyInstance)(engine.instance, NULL);
    if (engine.loader) dlclose(engine.loader);
    if (engine.findings) status = -1;
    memset(&engine, 0, sizeof engine);
    return status;
}

static uint32_t find_mappable_type(uint32_t allowed) {
    VkMemoryPropertyFlags flags =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkPhysicalDeviceMemoryProperties memory;
    VK(GetPhysicalDeviceMemoryProperties)(engine.physical, &memory);
    uint32_t type = 0;
    while (!(allowed >> type & 1) || (~memory.memoryTypes[type].propertyFlags & flags)) type++;
    return type;
}

engine_buffer *engine_allocate(size_t size) {
    assert_true(engine.buffer_count < sizeof engine.buffers / sizeof *engine.buffers);
    engine_buffer *made = &engine.buffers[engine.buffer_count++];
    VkBufferCreateInfo info = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    ASSERT_VK(VK(CreateBuffer)(engine.device, &info, NULL, &made->handle));
    memcpy(&made->number, &made->handle, sizeof made->number);
    VkMemoryRequirements needs;
    VK(GetBufferMemoryRequirements)(engine.device, made->handle, &needs);
    VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo allocation = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                       find_mappable_type(needs.memoryTypeBits)};
    ASSERT_VK(VK(AllocateMemory)(engine.device, &allocation, NULL, &made->memory));
    ASSERT_VK(VK(BindBufferMemory)(engine.device, made->handle, made->memory, 0));
    ASSERT_VK(VK(MapMemory)(engine.device, made->memory, 0, size, 0, (void **)&made->bytes));
    return made;
}

VkCommandBuffer engine_begin(void) {
    VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = engine.pool, .commandBufferCount = 1};
    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VkCommandBuffer commands;
    ASSERT_VK(VK(AllocateCommandBuffers)(engine.device, &info, &commands));
    ASSERT_VK(VK(BeginCommandBuffer)(commands, &begin));
    return commands;
}

void engine_run(VkCommandBuffer commands) {
    VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                         .pCommandBuffers = &commands};
    ASSERT_VK(VK(QueueSubmit)(engine.queue, 1, &info, VK_NULL_HANDLE));
    ASSERT_VK(VK(QueueWaitIdle)(engine.queue));
}
