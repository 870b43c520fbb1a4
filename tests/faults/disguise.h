/* Makes lavapipe describe itself as another GPU. */
#ifndef PM_TESTS_FAULTS_DISGUISE_H
#define PM_TESTS_FAULTS_DISGUISE_H

#include "driver.h"
#include "support/fixture.h"

typedef struct gpu_properties {
    VkPhysicalDeviceLimits *limits;
    VkPhysicalDeviceVulkan11Properties *v11;
    VkPhysicalDeviceVulkan12Properties *v12;
    VkPhysicalDeviceMaintenance4Properties *buffers;
    VkPhysicalDeviceShaderIntegerDotProductProperties *dot;
} gpu_properties;

/* For the contexts that are opened from now on. `edit` and `overrides` may be NULL. The test is
 * skipped where there is a real GPU. */
void disguise_as(VkPhysicalDeviceType type, void (*edit)(gpu_properties gpu),
                 const driver_override *overrides);

int disguise_teardown(void **state);
#define IN_DISGUISE(test)                                                                          \
    { #test, test, fixture_setup, disguise_teardown, "vulkan" }

#endif
