/* A small inference engine's side of Vulkan: its own instance, device, memory and commands. It
 * shares no code with the library. There is one at a time, since Vulkan's functions take no user
 * pointer. */
#ifndef PM_TESTS_VULKAN_ENGINE_H
#define PM_TESTS_VULKAN_ENGINE_H

#include "support/fixture.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

/* Any function of the engine's instance or device: VK(QueueWaitIdle)(engine.queue). */
#define VK(name) ((PFN_vk##name)engine_function("vk" #name))
#define ASSERT_VK(call) assert_int_equal(call, VK_SUCCESS)

typedef struct engine_buffer {
    VkBuffer handle;
    VkDeviceMemory memory;
    uint64_t number; /* the handle, as packmul takes it */
    unsigned char *bytes;
} engine_buffer;

typedef struct engine_options {
    const char *features; /* to turn on; NULL: all that packmul finds on the device */
    uint32_t api_version; /* 0: Vulkan 1.3 */
    bool statistics;      /* VK_KHR_pipeline_executable_properties */
    /* What packmul gets in place of a Vulkan function, or NULL for the real one. */
    PFN_vkVoidFunction (*replace)(const char *name);
} engine_options;

typedef struct engine_state {
    engine_options options;
    char features[64];
    void *loader;
    PFN_vkGetInstanceProcAddr look_up;
    VkInstance instance;
    VkDebugUtilsMessengerEXT messenger; /* none unless $PACKMUL_VULKAN_VALIDATE is set */
    VkPhysicalDevice physical;
    VkDevice device;
    VkQueue queue;
    VkCommandPool pool;
    engine_buffer buffers[4];
    size_t buffer_count;
    pm_vulkan_device shared; /* with no locks */
    atomic_int findings;     /* of the validation layer; any that remain fail the test */
    char last_finding[128];  /* its identifier */
} engine_state;

extern engine_state engine;

int engine_teardown(void **state);
#define WITH_ENGINE(test)                                                                          \
    { #test, test, fixture_setup, engine_teardown, NULL }

/* Starts the engine on the first usable Vulkan device, and points the fixture's options at it. */
void engine_start(void **state, engine_options options);
PFN_vkVoidFunction engine_function(const char *name);

/* Mapped, and freed with the engine. */
engine_buffer *engine_allocate(size_t size);
VkCommandBuffer engine_begin(void);
/* Submits ended commands, and waits. */
void engine_run(VkCommandBuffer commands);

#endif
