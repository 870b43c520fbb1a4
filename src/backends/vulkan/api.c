#include "backends/vulkan/api.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#ifdef __APPLE__
#define LOADER "libvulkan.1.dylib"
#else
#define LOADER "libvulkan.so.1"
#endif

#define VALIDATION_LAYER "VK_LAYER_KHRONOS_validation"
#define NO_DRIVER                                                                                  \
    "no Vulkan driver was found: install your GPU's (on Debian and Ubuntu, mesa-vulkan-drivers "   \
    "or NVIDIA's)"

bool pm_vk_switch_is_on(const char *variable) {
    const char *value = getenv(variable);
    return value && *value && strcmp(value, "0") != 0;
}

pm_status pm_vk_status(VkResult result, const char *action, pm_error *error) {
    switch (result) {
    case VK_SUCCESS: return PM_OK;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return PM_FAIL(error, PM_ERROR_HOST_MEMORY, "cannot %s: out of host memory", action);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY, "cannot %s: out of device memory", action);
    case VK_ERROR_TOO_MANY_OBJECTS:
        return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY,
                       "cannot %s: the driver allows no more allocations; keep several weights in "
                       "one buffer",
                       action);
    case VK_ERROR_DEVICE_LOST:
        return PM_FAIL(error, PM_ERROR_DEVICE_LOST,
                       "cannot %s: the Vulkan device was lost; open a new context", action);
    case VK_ERROR_INCOMPATIBLE_DRIVER: return PM_FAIL(error, PM_ERROR_NO_DEVICE, NO_DRIVER);
    default:
        return PM_FAIL(error, PM_ERROR_DRIVER, "cannot %s: the Vulkan driver returned VkResult %d",
                       action, (int)result);
    }
}

static VKAPI_ATTR VkBool32 VKAPI_CALL log_finding(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                                                  VkDebugUtilsMessageTypeFlagsEXT type,
                                                  const VkDebugUtilsMessengerCallbackDataEXT *data,
                                                  void *log) {
    (void)severity, (void)type;
    pm_log(log, PM_LOG_ERROR, "Vulkan validation: %s", data->pMessage);
    return VK_FALSE;
}

static pm_status missing_function(const char *name, pm_error *error) {
    return PM_FAIL(error, PM_ERROR_NO_DEVICE, "the Vulkan driver has no %s: it is older than 1.2",
                   name);
}

static pm_status load_instance_functions(pm_vk_api *api, pm_error *error) {
    const char *missing = NULL;
#define LOAD(name) api->name = (PFN_vk##name)api->GetInstanceProcAddr(api->instance, "vk" #name);
#define REQUIRE(name) missing = api->name ? missing : "vk" #name;
    PM_VK_INSTANCE_FUNCTIONS(LOAD)
    PM_VK_OPTIONAL_FUNCTIONS(LOAD)
    PM_VK_INSTANCE_FUNCTIONS(REQUIRE)
#undef LOAD
    return missing ? missing_function(missing, error) : PM_OK;
}

pm_status pm_vk_api_load_device(pm_vk_api *api, VkDevice device, pm_error *error) {
    const char *missing = NULL;
#define LOAD(name) api->name = (PFN_vk##name)api->GetDeviceProcAddr(device, "vk" #name);
    PM_VK_DEVICE_FUNCTIONS(LOAD)
    PM_VK_DEVICE_FUNCTIONS(REQUIRE)
    return missing ? missing_function(missing, error) : PM_OK;
}

#define GLOBAL_FUNCTION(api, name) ((PFN_vk##name)(api)->GetInstanceProcAddr(NULL, "vk" #name))

static bool has_instance_extension(const pm_vk_api *api, const char *name) {
    VkExtensionProperties extensions[64];
    uint32_t count = PM_COUNT(extensions);
    if (GLOBAL_FUNCTION(api, EnumerateInstanceExtensionProperties)(NULL, &count, extensions) < 0)
        return false;
    for (uint32_t i = 0; i < count; i++) {
        if (strcmp(extensions[i].extensionName, name) == 0) return true;
    }
    return false;
}

static pm_status create_instance(pm_vk_api *api, bool validate, pm_error *error) {
    if (!GLOBAL_FUNCTION(api, EnumerateInstanceVersion))
        return missing_function("vkEnumerateInstanceVersion", error);
    api->version = VK_API_VERSION_1_3;
    VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .pEngineName = "packmul",
                                     .apiVersion = api->version};
    const char *layer = VALIDATION_LAYER, *extensions[2];
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .pApplicationInfo = &application,
                                 .enabledLayerCount = validate,
                                 .ppEnabledLayerNames = &layer,
                                 .ppEnabledExtensionNames = extensions};
    if (validate) extensions[info.enabledExtensionCount++] = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
    /* Without this the loader hides MoltenVK. */
    if (has_instance_extension(api, VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME)) {
        extensions[info.enabledExtensionCount++] = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
        info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    }
    VkInstance instance;
    VkResult result = GLOBAL_FUNCTION(api, CreateInstance)(&info, NULL, &instance);
    if (result == VK_ERROR_LAYER_NOT_PRESENT)
        return PM_FAIL(error, PM_ERROR_DRIVER,
                       "PACKMUL_VULKAN_VALIDATE is set, but " VALIDATION_LAYER " does not load");
    PM_VK_TRY(result, "start Vulkan");
    api->instance = instance;
    return load_instance_functions(api, error);
}

static pm_status start(pm_vk_api *api, const pm_logger *log, pm_error *error) {
    void *entry = dlsym(api->library, "vkGetInstanceProcAddr");
    if (!entry) return PM_FAIL(error, PM_ERROR_NO_DEVICE, LOADER " is not a Vulkan loader");
    memcpy(&api->GetInstanceProcAddr, &entry, sizeof entry);

    bool validate = pm_vk_switch_is_on("PACKMUL_VULKAN_VALIDATE");
    PM_TRY(create_instance(api, validate, error));
    if (!validate) return PM_OK;
    VkDebugUtilsMessengerCreateInfoEXT info = {
        .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
        .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        .pfnUserCallback = log_finding,
        .pUserData = (void *)log};
    VkDebugUtilsMessengerEXT messenger;
    PM_VK_TRY(api->CreateDebugUtilsMessengerEXT(api->instance, &info, NULL, &messenger),
              "listen to the validation layer");
    api->messenger = messenger;
    return PM_OK;
}

pm_status pm_vk_api_open(pm_vk_api *api, const pm_logger *log, pm_error *error) {
    *api = (pm_vk_api){.library = dlopen(LOADER, RTLD_NOW | RTLD_LOCAL)};
    if (!api->library)
        return PM_FAIL(
            error, PM_ERROR_NO_DEVICE,
            "the Vulkan loader is missing (%s): install libvulkan1 and your GPU's driver",
            dlerror());
    pm_status status = start(api, log, error);
    if (status != PM_OK) pm_vk_api_close(api);
    return status;
}

pm_status pm_vk_api_adopt(pm_vk_api *api, const pm_vulkan_device *engine, pm_error *error) {
    if (!engine->get_instance_proc_addr || !engine->instance || !engine->physical_device ||
        !engine->device || !engine->queue)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "pm_vulkan_device needs get_instance_proc_addr, instance, physical_device, "
                       "device and queue");
    if (!engine->lock_queue != !engine->unlock_queue)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "pm_vulkan_device needs both lock_queue and unlock_queue, or neither");
    if (engine->api_version < VK_API_VERSION_1_2)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "pm_vulkan_device.api_version is %u.%u, and packmul needs Vulkan 1.2",
                       VK_API_VERSION_MAJOR(engine->api_version),
                       VK_API_VERSION_MINOR(engine->api_version));
    *api = (pm_vk_api){.instance = engine->instance,
                       .version = engine->api_version,
                       .GetInstanceProcAddr =
                           (PFN_vkGetInstanceProcAddr)engine->get_instance_proc_addr};
    return load_instance_functions(api, error);
}

void pm_vk_api_close(pm_vk_api *api) {
    if (!api->library) return;
    if (api->messenger) api->DestroyDebugUtilsMessengerEXT(api->instance, api->messenger, NULL);
    if (api->instance && api->DestroyInstance) api->DestroyInstance(api->instance, NULL);
    dlclose(api->library);
    *api = (pm_vk_api){0};
}
