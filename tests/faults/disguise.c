#include "disguise.h"

static VkPhysicalDeviceType pretended_type;
static void (*edit_properties)(gpu_properties gpu);

static void describe(VkPhysicalDevice device, VkPhysicalDeviceProperties *properties) {
    driver.real.GetPhysicalDeviceProperties(device, properties);
    properties->deviceType = pretended_type;
}

/* What was not asked for goes to waste. */
static void *find_struct(void *chain, VkStructureType type) {
    static VkPhysicalDeviceVulkan12Properties largest;
    VkBaseOutStructure *link = chain;
    while (link && link->sType != type) link = link->pNext;
    return link ? (void *)link : &largest;
}

#define PROPERTIES(chain, name)                                                                    \
    find_struct(chain, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name##_PROPERTIES)

static void describe_in_full(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *all) {
    driver.real.GetPhysicalDeviceProperties2(device, all);
    all->properties.deviceType = pretended_type;
    if (edit_properties)
        edit_properties((gpu_properties){
            &all->properties.limits, PROPERTIES(all, VULKAN_1_1), PROPERTIES(all, VULKAN_1_2),
            PROPERTIES(all, MAINTENANCE_4), PROPERTIES(all, SHADER_INTEGER_DOT_PRODUCT)});
}

static void require_software_driver(void) {
    pm_device_list *list;
    pm_device_info last = PM_INIT(pm_device_info);
    assert_int_equal(pm_device_list_create(NULL, &list, NULL), PM_OK);
    size_t count = pm_device_list_count(list);
    assert_int_equal(pm_device_list_get(list, count - 1, &last, NULL), PM_OK);
    pm_device_list_release(list);
    if (count > 2 || (count == 2 && last.kind != PM_DEVICE_SOFTWARE_GPU)) skip();
}

void disguise_as(VkPhysicalDeviceType type, void (*edit)(gpu_properties gpu),
                 const driver_override *overrides) {
    static const driver_override own[] = {OVERRIDE(GetPhysicalDeviceProperties, describe),
                                          OVERRIDE(GetPhysicalDeviceProperties2, describe_in_full),
                                          {0}};
    if (!driver.disguise) require_software_driver();
    pretended_type = type;
    edit_properties = edit;
    driver.disguise = own;
    driver.overrides = overrides;
}

int disguise_teardown(void **state) {
    driver.disguise = driver.overrides = NULL;
    return fixture_teardown(state);
}
