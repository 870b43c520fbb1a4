#include "driver.h"

#include "fault.h"
#include "kept_pipelines.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

driver_state driver;

#define FAIL_IF_STRUCK(name)                                                                       \
    if (fault_strikes(DRIVER_FAULT, "vk" #name)) return driver.failure

#define MAY_FAIL(name, parameters, arguments)                                                      \
    static VkResult name parameters {                                                              \
        FAIL_IF_STRUCK(name);                                                                      \
        return driver.real.name arguments;                                                         \
    }

static VkResult counted(VkResult result) {
    driver.handles += result == VK_SUCCESS;
    return result;
}

static void count_release(bool exists) {
    driver.handles -= exists;
    driver.early_releases += exists && driver.is_busy;
}

typedef const VkAllocationCallbacks *Allocator;

/* After a failure, Vulkan leaves the handle undefined. */
#define HANDLE(create, destroy, Parent, Info, Handle)                                              \
    static VkResult create(Parent parent, const Info *info, Allocator allocator, Handle made[]) {  \
        memset((void *)made, 0xa5, sizeof(Handle));                                                \
        FAIL_IF_STRUCK(create);                                                                    \
        return counted(driver.real.create(parent, info, allocator, made));                         \
    }                                                                                              \
    static void destroy(Parent parent, Handle handle, Allocator allocator) {                       \
        count_release(handle);                                                                     \
        driver.real.destroy(parent, handle, allocator);                                            \
    }
#define DEVICE_HANDLE(kind)                                                                        \
    HANDLE(Create##kind, Destroy##kind, VkDevice, Vk##kind##CreateInfo, Vk##kind)

DEVICE_HANDLE(Buffer)
DEVICE_HANDLE(ShaderModule)
DEVICE_HANDLE(PipelineLayout)
DEVICE_HANDLE(CommandPool)
DEVICE_HANDLE(Fence)
DEVICE_HANDLE(QueryPool)
HANDLE(AllocateMemory, FreeMemory, VkDevice, VkMemoryAllocateInfo, VkDeviceMemory)
HANDLE(CreateDebugUtilsMessengerEXT, DestroyDebugUtilsMessengerEXT, VkInstance,
       VkDebugUtilsMessengerCreateInfoEXT, VkDebugUtilsMessengerEXT)

MAY_FAIL(EnumeratePhysicalDevices, (VkInstance a, uint32_t *b, VkPhysicalDevice *c), (a, b, c))
MAY_FAIL(EnumerateDeviceExtensionProperties,
         (VkPhysicalDevice a, const char *b, uint32_t *c, VkExtensionProperties *d), (a, b, c, d))
MAY_FAIL(BindBufferMemory, (VkDevice a, VkBuffer b, VkDeviceMemory c, VkDeviceSize d), (a, b, c, d))
MAY_FAIL(MapMemory,
         (VkDevice a, VkDeviceMemory b, VkDeviceSize c, VkDeviceSize d, VkFlags e, void **f),
         (a, b, c, d, e, f))
MAY_FAIL(AllocateCommandBuffers,
         (VkDevice a, const VkCommandBufferAllocateInfo *b, VkCommandBuffer *c), (a, b, c))
MAY_FAIL(BeginCommandBuffer, (VkCommandBuffer a, const VkCommandBufferBeginInfo *b), (a, b))
MAY_FAIL(ResetFences, (VkDevice a, uint32_t b, const VkFence *c), (a, b, c))

/* A failed end also ends the recording. */
static VkResult EndCommandBuffer(VkCommandBuffer commands) {
    VkResult result = driver.real.EndCommandBuffer(commands);
    FAIL_IF_STRUCK(EndCommandBuffer);
    return result;
}

static _Thread_local size_t last_code_size;

static VkResult measure_module(VkDevice device, const VkShaderModuleCreateInfo *info,
                               Allocator allocator, VkShaderModule *made) {
    last_code_size = info->codeSize;
    return CreateShaderModule(device, info, allocator, made);
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *info, Allocator allocator,
                                       VkPipeline *made) {
    (void)cache, (void)count, (void)allocator;
    FAIL_IF_STRUCK(CreateComputePipelines);
    /* A context compiles on all of its threads. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    VkResult result = kept_pipeline_for(device, *info, last_code_size, made);
    pthread_mutex_unlock(&lock);
    return counted(result);
}

static void DestroyPipeline(VkDevice device, VkPipeline pipeline, Allocator allocator) {
    (void)device, (void)allocator;
    count_release(pipeline);
}

static VkQueue queue_of(VkDevice device) {
    VkQueue queue;
    driver.real.GetDeviceQueue(device, 0, 0, &queue);
    return queue;
}

/* A lost device runs nothing any more, so its real work is seen to its end. */
static bool is_lost(VkQueue queue, const char *call) {
    if (fault_strikes(DEVICE_LOSS, call)) driver.lost = queue;
    if (queue != driver.lost) return false;
    driver.real.QueueWaitIdle(queue);
    driver.is_busy = false;
    return true;
}

#define MAY_LOSE(name, queue)                                                                      \
    if (is_lost(queue, "vk" #name)) return VK_ERROR_DEVICE_LOST;                                   \
    FAIL_IF_STRUCK(name)

static VkResult waited(VkResult result) {
    if (result == VK_SUCCESS) driver.is_busy = false;
    return result;
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *info,
                            VkFence fence) {
    MAY_LOSE(QueueSubmit, queue);
    driver.is_busy = true;
    return driver.real.QueueSubmit(queue, count, info, fence);
}

static VkResult QueueWaitIdle(VkQueue queue) {
    MAY_LOSE(QueueWaitIdle, queue);
    return waited(driver.real.QueueWaitIdle(queue));
}

static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                              uint64_t timeout) {
    MAY_LOSE(WaitForFences, queue_of(device));
    return waited(driver.real.WaitForFences(device, count, fences, all, timeout));
}

static VkResult GetFenceStatus(VkDevice device, VkFence fence) {
    /* One poll stands for the thousands that a GPU's fence may get. */
    return WaitForFences(device, 1, &fence, VK_TRUE, UINT64_MAX);
}

static VkResult GetQueryPoolResults(VkDevice device, VkQueryPool pool, uint32_t first,
                                    uint32_t count, size_t size, void *data, VkDeviceSize stride,
                                    VkFlags flags) {
    MAY_LOSE(GetQueryPoolResults, queue_of(device));
    return driver.real.GetQueryPoolResults(device, pool, first, count, size, data, stride, flags);
}

static VkResult CreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                             Allocator allocator, VkDevice *made) {
    FAIL_IF_STRUCK(CreateDevice);
    return counted(driver.real.CreateDevice(physical, info, allocator, made));
}

static void DestroyDevice(VkDevice device, Allocator allocator) {
    count_release(device);
    if (queue_of(device) == driver.lost) driver.lost = NULL;
    kept_pipelines_destroy(device);
    driver.real.DestroyDevice(device, allocator);
}

/* The loader's functions find their driver by their first argument, so they serve all instances. */
static VkResult CreateInstance(const VkInstanceCreateInfo *info, Allocator allocator,
                               VkInstance *made) {
    FAIL_IF_STRUCK(CreateInstance);
    PFN_vkGetInstanceProcAddr look_up = driver.real.GetInstanceProcAddr;
    VkResult result =
        ((PFN_vkCreateInstance)look_up(NULL, "vkCreateInstance"))(info, allocator, made);
    if (result != VK_SUCCESS) return result;
#define LOAD(name)                                                                                 \
    if (!driver.real.name) driver.real.name = (PFN_vk##name)look_up(*made, "vk" #name);
    PM_VK_INSTANCE_FUNCTIONS(LOAD)
    PM_VK_OPTIONAL_FUNCTIONS(LOAD)
    PM_VK_DEVICE_FUNCTIONS(LOAD)
    return counted(result);
}

static void DestroyInstance(VkInstance instance, Allocator allocator) {
    count_release(instance);
    driver.real.DestroyInstance(instance, allocator);
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name);

/* clang-format off */
#define OWN(name) OVERRIDE(name, name),
#define BOTH(kind) OWN(Create##kind) OWN(Destroy##kind)
static const driver_override stand_ins[] = {
    BOTH(Instance) BOTH(Device) BOTH(DebugUtilsMessengerEXT) BOTH(Buffer)
    OVERRIDE(CreateShaderModule, measure_module), OWN(DestroyShaderModule)
    BOTH(PipelineLayout) BOTH(CommandPool) BOTH(Fence) BOTH(QueryPool)
    OWN(AllocateMemory) OWN(FreeMemory) OWN(CreateComputePipelines) OWN(DestroyPipeline)
    OWN(EnumeratePhysicalDevices) OWN(EnumerateDeviceExtensionProperties) OWN(GetDeviceProcAddr)
    OWN(BindBufferMemory) OWN(MapMemory) OWN(AllocateCommandBuffers) OWN(BeginCommandBuffer)
    OWN(EndCommandBuffer) OWN(ResetFences) OWN(QueueSubmit) OWN(QueueWaitIdle) OWN(WaitForFences)
    OWN(GetFenceStatus) OWN(GetQueryPoolResults) {0}};
/* clang-format on */

static const driver_override *find(const driver_override *list, const char *name) {
    for (; list && list->name; list++) {
        if (strcmp(list->name, name) == 0) return list;
    }
    return NULL;
}

static PFN_vkVoidFunction choose(const char *name, PFN_vkVoidFunction real) {
    const driver_override *found = find(driver.overrides, name);
    if (!found) found = find(driver.disguise, name);
    if (!found) found = find(stand_ins, name);
    return found && real ? found->function : real;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    return choose(name, driver.real.GetDeviceProcAddr(device, name));
}

static PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *name) {
    return choose(name, driver.real.GetInstanceProcAddr(instance, name));
}

void *__real_dlsym(void *library, const char *name);
void *__wrap_dlsym(void *library, const char *name);

void *__wrap_dlsym(void *library, const char *name) {
    void *symbol = __real_dlsym(library, name);
    if (!symbol || strcmp(name, "vkGetInstanceProcAddr") != 0) return symbol;
    /* The functions in driver.real must stay where they are. */
    if (!driver.real.library) driver.real.library = dlopen("libvulkan.so.1", RTLD_NOW);
    memcpy((void *)&driver.real.GetInstanceProcAddr, (void *)&symbol, sizeof symbol);
    memcpy((void *)&symbol, (void *)&(PFN_vkGetInstanceProcAddr){GetInstanceProcAddr},
           sizeof symbol);
    return symbol;
}
