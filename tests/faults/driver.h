/* A stand-in for the Vulkan loader, which the library finds through a wrapped dlsym(). It passes
 * calls on to the real one, counts handles, and is where a DRIVER_FAULT or a DEVICE_LOSS strikes.
 */
#ifndef PM_TESTS_FAULTS_DRIVER_H
#define PM_TESTS_FAULTS_DRIVER_H

#include "backends/vulkan/api.h"

typedef struct driver_override {
    const char *name;
    PFN_vkVoidFunction function;
} driver_override;

#define OVERRIDE(name, function)                                                                   \
    { "vk" #name, (PFN_vkVoidFunction)(PFN_vk##name)(function) }

typedef struct driver_state {
    pm_vk_api real;
    /* A test's own functions, and then those of disguise.c: up to one with no name, or NULL. */
    const driver_override *overrides, *disguise;
    VkResult failure;              /* of a DRIVER_FAULT */
    VkQueue lost;                  /* of the lost device, until that is destroyed */
    _Atomic long handles;          /* of all kinds, that are alive */
    bool is_busy;                  /* work was submitted, and no wait has seen it end */
    _Atomic size_t early_releases; /* of handles, while it was busy */
} driver_state;

extern driver_state driver;

#endif
