/* The entry point of a Vulkan driver that is the one it is linked with, except for the device
 * functions that the including file replaces. */
#ifndef PM_TESTS_PLUGIN_WRAPPING_DRIVER_H
#define PM_TESTS_PLUGIN_WRAPPING_DRIVER_H

#include <dlfcn.h>
#include <string.h>

/* The including file defines this. It returns `real`, or a function to take its place. */
static void *replace(const char *name, void *real);

typedef void *look_up(void *handle, const char *name);

static look_up *real_device_function;

static void *device_function(void *device, const char *name) {
    return replace(name, real_device_function(device, name));
}

look_up vk_icdGetInstanceProcAddr;
void *vk_icdGetInstanceProcAddr(void *handle, const char *name) {
    void *real = ((look_up *)dlsym(RTLD_NEXT, "vk_icdGetInstanceProcAddr"))(handle, name);
#ifdef REPLACE_IN_INSTANCE /* a function like replace(), for those of physical devices */
    real = REPLACE_IN_INSTANCE(name, real);
#endif
    if (!real || strcmp(name, "vkGetDeviceProcAddr") != 0) return real;
    real_device_function = (look_up *)real;
    return (void *)device_function;
}

#endif
