#include "backends/vulkan/physical.h"

#include "backends/gpu/layout.h"
#include "core/numbers.h"

#include <stdio.h>
#include <stdlib.h>

#define PORTABILITY_SUBSET "VK_KHR_portability_subset" /* its macro is in the beta header */

typedef struct extension_list {
    VkExtensionProperties *items;
    uint32_t count;
} extension_list;

typedef struct feature_chain {
    VkPhysicalDeviceFeatures2 base;
    VkPhysicalDeviceVulkan11Features v11;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceSubgroupSizeControlFeatures size_control;
    VkPhysicalDeviceShaderIntegerDotProductFeatures dot;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix;
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics;
} feature_chain;

typedef struct property_chain {
    VkPhysicalDeviceProperties2 base;
    VkPhysicalDeviceVulkan11Properties v11;
    VkPhysicalDeviceVulkan12Properties v12;
    VkPhysicalDeviceMaintenance4Properties buffers;
    VkPhysicalDeviceShaderIntegerDotProductProperties dot;
    VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia;
    VkPhysicalDeviceShaderCoreProperties2AMD amd;
    VkPhysicalDevicePCIBusInfoPropertiesEXT bus;
} property_chain;

static void link_struct(void *head, void *member, VkStructureType type) {
    VkBaseOutStructure *first = head, *added = member;
    added->sType = type;
    added->pNext = first->pNext;
    first->pNext = added;
}

#define LINK(chain, member, type)                                                                  \
    link_struct(&(chain)->base, &(chain)->member, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type)

/* Links the structs that these pm_feature bits need. */
static void link_features(feature_chain *chain, uint64_t features, bool statistics) {
    chain->base.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
    LINK(chain, v11, VULKAN_1_1_FEATURES);
    LINK(chain, v12, VULKAN_1_2_FEATURES);
    if (features & (PM_FEATURE_SUBGROUP | PM_FEATURE_MATRIX))
        LINK(chain, size_control, SUBGROUP_SIZE_CONTROL_FEATURES);
    if (features & PM_FEATURE_INTEGER_DOT) LINK(chain, dot, SHADER_INTEGER_DOT_PRODUCT_FEATURES);
    if (features & PM_FEATURE_MATRIX) LINK(chain, matrix, COOPERATIVE_MATRIX_FEATURES_KHR);
    if (statistics) LINK(chain, statistics, PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR);
}

static bool has_extension(const extension_list *extensions, const char *name) {
    for (uint32_t i = 0; i < extensions->count; i++) {
        if (strcmp(extensions->items[i].extensionName, name) == 0) return true;
    }
    return false;
}

/* The features whose structs the device knows. */
static uint64_t known_features(const extension_list *extensions, uint32_t version) {
    bool core = version >= VK_API_VERSION_1_3;
    uint64_t features = 0;
    if (core || has_extension(extensions, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME))
        features |= PM_FEATURE_INTEGER_DOT;
    if (core || has_extension(extensions, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) {
        features |= PM_FEATURE_SUBGROUP;
        if (has_extension(extensions, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME))
            features |= PM_FEATURE_MATRIX;
    }
    return features;
}

void pm_vk_physical_drop(pm_vk_physical *physical, uint64_t features, const char *reason) {
    pm_description *description = &physical->description;
    if (reason && (physical->features & features)) {
        size_t used = strlen(description->note);
        snprintf(description->note + used, sizeof description->note - used, "%s%s",
                 used ? "; " : "", reason);
    }
    physical->features &= ~features;
    pm_features_print(physical->features, description->features, sizeof description->features);
}

/* The shape with the fewest tokens, since short products waste the least on it. */
static bool find_fragment_shape(const pm_vk_api *api, pm_vk_physical *physical) {
    VkCooperativeMatrixPropertiesKHR shapes[128];
    uint32_t count = PM_COUNT(shapes);
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!api->GetPhysicalDeviceCooperativeMatrixPropertiesKHR ||
        api->GetPhysicalDeviceCooperativeMatrixPropertiesKHR(physical->handle, &count, shapes) < 0)
        return false;
    pm_vk_fragment_shape *best = &physical->fragment;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++) {
        bool usable = s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation &&
                      s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
                      s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType &&
                      s->MSize % 4 == 0 && BAND_ROWS % s->MSize == 0 && s->NSize <= 16 &&
                      s->KSize <= CHUNK_COLUMNS;
        bool better = !best->rows || s->KSize > best->depth ||
                      (s->KSize == best->depth && s->NSize < best->tokens);
        if (usable && better) *best = (pm_vk_fragment_shape){s->MSize, s->NSize, s->KSize};
    }
    return best->rows != 0;
}

/* The deny list. It comes before any probe, since a broken driver may crash in one. */
static void deny_broken_features(const property_chain *properties, pm_vk_physical *physical) {
    uint32_t lanes = properties->v11.subgroupSize;
    VkDriverId driver = properties->v12.driverID;
    /* AMD's own drivers emulate matrices, slowly, on GPUs that have no units for them. Those units
     * came in RDNA 3, along with a dot product of signed and unsigned bytes. */
    if ((driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE) &&
        !properties->dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
        pm_vk_physical_drop(physical, PM_FEATURE_MATRIX, NULL);
    if (driver != VK_DRIVER_ID_MESA_LLVMPIPE) return;
    /* Its compiler overruns its stack when more than 8 lanes each make an address of two words. */
    physical->needs_wide_addresses = lanes > 8;
    if (lanes != 8)
        pm_vk_physical_drop(physical, PM_FEATURE_MATRIX,
                            "matrix is off: lavapipe's crashes unless subgroups have 8 lanes");
}

static void choose_features(const pm_vk_api *api, const feature_chain *features,
                            const property_chain *properties, pm_vk_physical *physical) {
    const VkPhysicalDeviceVulkan11Properties *v11 = &properties->v11;
    VkSubgroupFeatureFlags operations = VK_SUBGROUP_FEATURE_BASIC_BIT |
                                        VK_SUBGROUP_FEATURE_SHUFFLE_BIT |
                                        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT;
    bool subgroups = features->base.features.shaderInt64 &&
                     features->size_control.subgroupSizeControl &&
                     features->size_control.computeFullSubgroups &&
                     (v11->subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT) &&
                     (v11->subgroupSupportedOperations & operations) == operations &&
                     v11->subgroupSize >= STEP_CHUNKS;
    if (!subgroups) pm_vk_physical_drop(physical, PM_FEATURE_SUBGROUP | PM_FEATURE_MATRIX, NULL);

    /* An emulated dot product is slower than floats. A software driver keeps it, for the tests. */
    bool fast_dot = properties->dot.integerDotProduct4x8BitPackedSignedAccelerated ||
                    physical->description.kind == PM_DEVICE_SOFTWARE_GPU;
    if (!features->dot.shaderIntegerDotProduct || !fast_dot)
        pm_vk_physical_drop(physical, PM_FEATURE_INTEGER_DOT, NULL);

    if (!features->matrix.cooperativeMatrix) pm_vk_physical_drop(physical, PM_FEATURE_MATRIX, NULL);
    deny_broken_features(properties, physical);
    if (!physical->float_modes.rounds_to_nearest)
        pm_vk_physical_drop(physical, PM_FEATURE_MATRIX,
                            "matrix is off: the driver does not promise to round f16 to nearest");
    if ((physical->features & PM_FEATURE_MATRIX) &&
        !(features->v12.shaderFloat16 && features->v12.vulkanMemoryModel &&
          find_fragment_shape(api, physical)))
        pm_vk_physical_drop(physical, PM_FEATURE_MATRIX,
                            "matrix is off: the driver has no f16 product with f32 sums");
}

enum { MOST_FAMILIES = 32 };

bool pm_vk_physical_use_family(const pm_vk_api *api, pm_vk_physical *physical, uint32_t family) {
    VkQueueFamilyProperties families[MOST_FAMILIES];
    uint32_t count = MOST_FAMILIES;
    api->GetPhysicalDeviceQueueFamilyProperties(physical->handle, &count, families);
    if (family >= count || !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) return false;
    physical->queue_family = family;
    physical->timestamp_bits = families[family].timestampValidBits;
    return true;
}

/* The first family that computes: on every GPU we know it is also the fastest to dispatch on. */
static bool find_queue_family(const pm_vk_api *api, pm_vk_physical *physical) {
    uint32_t family = 0;
    while (family < MOST_FAMILIES && !pm_vk_physical_use_family(api, physical, family)) family++;
    return family < MOST_FAMILIES;
}

/* Rounded down, since a driver pads a buffer to its alignment before the limit applies. */
static uint64_t largest_allocation(const property_chain *properties) {
    enum { LARGEST_ALIGNMENT = 2 << 20 };
    uint64_t size = properties->v11.maxMemoryAllocationSize;
    if (properties->buffers.maxBufferSize) size = pm_min(size, properties->buffers.maxBufferSize);
    return size / LARGEST_ALIGNMENT * LARGEST_ALIGNMENT;
}

static void read_limits(const property_chain *properties, const pm_limits *wanted,
                        pm_vk_physical *physical) {
    const VkPhysicalDeviceLimits *own = &properties->base.properties.limits;
    const uint32_t *counts = own->maxComputeWorkGroupCount;
    /* Far inside the shortest watchdogs, of about 2 s, even if the estimate is ten times too low.
     */
    const uint64_t submit_microseconds = 100000;
    uint64_t threads = pm_min(own->maxComputeWorkGroupInvocations, own->maxComputeWorkGroupSize[0]);
    physical->limits = (pm_limits){
        .allocation = pm_min(wanted->allocation, largest_allocation(properties)),
        .shared = pm_min(wanted->shared, own->maxComputeSharedMemorySize),
        .workgroups = pm_min(wanted->workgroups, pm_min(counts[0], pm_min(counts[1], counts[2]))),
        .threads = pm_min(wanted->threads, threads),
        .submit_microseconds = wanted->submit_microseconds};
    if (physical->description.kind != PM_DEVICE_SOFTWARE_GPU)
        physical->limits.submit_microseconds =
            pm_min(wanted->submit_microseconds, submit_microseconds);
    physical->most_allocations = own->maxMemoryAllocationCount;
    physical->timestamp_seconds = own->timestampPeriod * 1e-9;
}

/* Vulkan names no architecture, but chips of one design share the high byte of their PCI ids. */
static void name_architecture(pm_vk_physical *physical) {
    char number[16];
    snprintf(number, sizeof number, "%04x", physical->vendor);
    const char *vendor = physical->vendor == 0x10de        ? "nvidia"
                         : physical->vendor == 0x1002      ? "amd"
                         : physical->vendor == PM_VK_INTEL ? "intel"
                                                           : number;
    snprintf(physical->description.architecture, sizeof physical->description.architecture,
             "%s-%02xxx", vendor, physical->device_id >> 8);
}

static void describe(const VkPhysicalDeviceProperties *properties, pm_vk_physical *physical) {
    pm_description *description = &physical->description;
    description->backend = "vulkan";
    snprintf(description->name, sizeof description->name, "%s", properties->deviceName);
    description->kind =
        properties->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU            ? PM_DEVICE_SOFTWARE_GPU
        : properties->deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? PM_DEVICE_DISCRETE_GPU
                                                                         : PM_DEVICE_INTEGRATED_GPU;
    physical->has_unified_memory = properties->deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    for (uint32_t i = 0; i < physical->memory.memoryHeapCount; i++) {
        const VkMemoryHeap *heap = &physical->memory.memoryHeaps[i];
        if (physical->has_unified_memory)
            description->memory_bytes += heap->size;
        else if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            description->memory_bytes = pm_max(description->memory_bytes, heap->size);
    }
    description->vendor_id = physical->vendor = properties->vendorID;
    physical->device_id = properties->deviceID;
    name_architecture(physical);
}

/* Returns why the device is of no use, or NULL. */
static const char *examine(const pm_vk_api *api, const extension_list *extensions,
                           const pm_settings *settings, pm_vk_physical *physical) {
    if (physical->version < VK_API_VERSION_1_2) return "its driver is older than Vulkan 1.2";
    uint64_t known = known_features(extensions, physical->version);
    feature_chain features = {0};
    link_features(&features, known, false);
    api->GetPhysicalDeviceFeatures2(physical->handle, &features.base);

    property_chain properties = {.base.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    LINK(&properties, v11, VULKAN_1_1_PROPERTIES);
    LINK(&properties, v12, VULKAN_1_2_PROPERTIES);
    if (physical->version >= VK_API_VERSION_1_3 ||
        has_extension(extensions, VK_KHR_MAINTENANCE_4_EXTENSION_NAME))
        LINK(&properties, buffers, MAINTENANCE_4_PROPERTIES);
    if (known & PM_FEATURE_INTEGER_DOT)
        LINK(&properties, dot, SHADER_INTEGER_DOT_PRODUCT_PROPERTIES);
    if (has_extension(extensions, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME))
        LINK(&properties, nvidia, SHADER_SM_BUILTINS_PROPERTIES_NV);
    if (has_extension(extensions, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME))
        LINK(&properties, amd, SHADER_CORE_PROPERTIES_2_AMD);
    bool has_bus = has_extension(extensions, VK_EXT_PCI_BUS_INFO_EXTENSION_NAME);
    if (has_bus) LINK(&properties, bus, PCI_BUS_INFO_PROPERTIES_EXT);
    api->GetPhysicalDeviceProperties2(physical->handle, &properties.base);

    pm_description *description = &physical->description;
    snprintf(description->driver, sizeof description->driver, "%.100s %.150s",
             properties.v12.driverName, properties.v12.driverInfo);
    description->subgroup_size = properties.v11.subgroupSize;
    if (has_bus)
        snprintf(description->bus_id, sizeof description->bus_id, "%04x:%02x:%02x.%x",
                 properties.bus.pciDomain & 0xffff, properties.bus.pciBus & 0xff,
                 properties.bus.pciDevice & 0xff, properties.bus.pciFunction & 0xf);
    if (!features.v12.bufferDeviceAddress) return "its driver has no bufferDeviceAddress";
    if (!features.v11.storageBuffer16BitAccess) return "its driver has no storageBuffer16BitAccess";
    if (!find_queue_family(api, physical)) return "it has no queue that computes";

    physical->cores = properties.nvidia.shaderSMCount + properties.amd.activeComputeUnitCount;
    physical->is_portability_subset = has_extension(extensions, PORTABILITY_SUBSET);
    physical->has_statistics =
        pm_vk_switch_is_on("PACKMUL_VULKAN_STATISTICS") &&
        has_extension(extensions, VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
    read_limits(&properties, &settings->limits, physical);
    physical->float_modes =
        pm_vk_float_modes_for(&properties.v12, properties.base.properties.deviceType);
    physical->features = known;
    pm_vk_physical_drop(physical, settings->disabled, NULL);
    choose_features(api, &features, &properties, physical);
    return NULL;
}

pm_status pm_vk_physical_examine(const pm_vk_api *api, VkPhysicalDevice handle,
                                 const pm_settings *settings, pm_vk_physical *physical,
                                 pm_error *error) {
    VkPhysicalDeviceProperties properties;
    api->GetPhysicalDeviceProperties(handle, &properties);
    *physical = (pm_vk_physical){.handle = handle,
                                 .version = (uint32_t)pm_min(api->version, properties.apiVersion)};
    api->GetPhysicalDeviceMemoryProperties(handle, &physical->memory);
    describe(&properties, physical);

    extension_list extensions = {0};
    const char *action = "list a device's extensions";
    PM_VK_TRY(api->EnumerateDeviceExtensionProperties(handle, NULL, &extensions.count, NULL),
              action);
    extensions.items = calloc(extensions.count + 1, sizeof *extensions.items);
    if (!extensions.items) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, action, error);
    VkResult result =
        api->EnumerateDeviceExtensionProperties(handle, NULL, &extensions.count, extensions.items);
    if (result == VK_SUCCESS) {
        pm_description *description = &physical->description;
        const char *problem = examine(api, &extensions, settings, physical);
        description->usable = !problem;
        if (problem) snprintf(description->note, sizeof description->note, "%s", problem);
    }
    free(extensions.items);
    return pm_vk_status(result, action, error);
}

pm_status pm_vk_physical_list(const pm_vk_api *api, VkPhysicalDevice **handles, uint32_t *count,
                              pm_error *error) {
    const char *action = "list the Vulkan devices";
    VkResult result = api->EnumeratePhysicalDevices(api->instance, count, NULL);
    /* The loader answers so when drivers are installed but none finds its hardware. */
    if (result == VK_ERROR_INITIALIZATION_FAILED || (result == VK_SUCCESS && *count == 0))
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "no installed Vulkan driver found a device");
    PM_VK_TRY(result, action);
    *handles = calloc(*count, sizeof(VkPhysicalDevice));
    if (!*handles) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, action, error);
    result = api->EnumeratePhysicalDevices(api->instance, count, *handles);
    if (result >= 0) return PM_OK;
    free(*handles);
    *handles = NULL;
    return pm_vk_status(result, action, error);
}

pm_status pm_vk_physical_create_device(const pm_vk_api *api, const pm_vk_physical *physical,
                                       VkDevice *device, pm_error *error) {
    bool matrix = physical->features & PM_FEATURE_MATRIX;
    feature_chain features = {
        .v11 = {.storageBuffer16BitAccess = true},
        .v12 = {.bufferDeviceAddress = true, .shaderFloat16 = matrix, .vulkanMemoryModel = matrix},
        .size_control = {.subgroupSizeControl = true, .computeFullSubgroups = true},
        .dot = {.shaderIntegerDotProduct = true},
        .matrix = {.cooperativeMatrix = true},
        .statistics = {.pipelineExecutableInfo = true}};
    features.base.features.shaderInt64 =
        matrix || physical->needs_wide_addresses || (physical->features & PM_FEATURE_SUBGROUP);
    link_features(&features, physical->features, physical->has_statistics);

    const char *extensions[5];
    uint32_t count = 0;
    bool core = physical->version >= VK_API_VERSION_1_3;
    if (!core && features.size_control.sType)
        extensions[count++] = VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME;
    if (!core && features.dot.sType)
        extensions[count++] = VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME;
    if (matrix) extensions[count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    if (physical->has_statistics)
        extensions[count++] = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    if (physical->is_portability_subset) extensions[count++] = PORTABILITY_SUBSET;

    float priority = 1;
    VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = physical->queue_family,
                                     .queueCount = 1,
                                     .pQueuePriorities = &priority};
    VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = &features.base,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = count,
                               .ppEnabledExtensionNames = extensions};
    VkDevice created;
    PM_VK_TRY(api->CreateDevice(physical->handle, &info, NULL, &created), "open the Vulkan device");
    *device = created;
    return PM_OK;
}
