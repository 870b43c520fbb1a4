/* What Vulkan allows a GPU, and neither lavapipe nor NVIDIA does. Products really run. */
#include "disguise.h"
#include "life.h"

#include <string.h>

#define DISCRETE VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
#define INTEGRATED VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU

enum { MIB = 1 << 20 };

/* This driver is known to keep subnormals, which spares each test the probe for that. */
static void without_probe(gpu_properties gpu) { gpu.v12->driverID = VK_DRIVER_ID_MESA_RADV; }

static fixture *open_plain(void **state) {
    ((fixture *)*state)->options.disable = "matrix";
    return fixture_open(state, NULL);
}

static void assert_multiplies(fixture *f) {
    life *self = life_make(f);
    self->lent = f->context;
    life_live(self, (step[]){ONE_PRODUCT, NULL});
}

static pm_device_info info_of(fixture *f) {
    pm_device_info info = PM_INIT(pm_device_info);
    ASSERT_OK(f, pm_context_device(f->context, &info, &f->error));
    return info;
}

/* ---- Memory ---- */

enum {
    LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
    COHERENT = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
    NEEDS_A_FEATURE = VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD
};

/* A phone's types, of which the cached one is not coherent, on the heaps of an AMD laptop. */
static const VkPhysicalDeviceMemoryProperties MEMORY = {
    4,
    {{LOCAL, 0},
     {VISIBLE | CACHED, 1},
     {VISIBLE | COHERENT, 1},
     {VISIBLE | COHERENT | CACHED | NEEDS_A_FEATURE, 1}},
    2,
    {{16 * MIB, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {64 * MIB, 0}}};

static struct {
    uint64_t local_bytes, largest; /* ever allocated */
    uint32_t last_type;
    bool mapped_wrong_type;
} memory;

static void describe_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *properties) {
    (void)device;
    *properties = MEMORY;
    memset(&memory, 0, sizeof memory);
}

static void allow_every_type(VkDevice device, VkBuffer buffer, VkMemoryRequirements *needs) {
    driver.real.GetBufferMemoryRequirements(device, buffer, needs);
    needs->memoryTypeBits = (1U << MEMORY.memoryTypeCount) - 1;
}

static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo *info,
                         const VkAllocationCallbacks *allocator, VkDeviceMemory *made) {
    uint32_t heap = MEMORY.memoryTypes[info->memoryTypeIndex].heapIndex;
    assert_in_range(info->allocationSize, 1, MEMORY.memoryHeaps[heap].size);
    if (heap == 0 && memory.local_bytes + info->allocationSize > MEMORY.memoryHeaps[0].size)
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    if (heap == 0) memory.local_bytes += info->allocationSize;
    if (info->allocationSize > memory.largest) memory.largest = info->allocationSize;
    memory.last_type = info->memoryTypeIndex;
    VkMemoryAllocateInfo real = *info;
    real.memoryTypeIndex = 0;
    return driver.real.AllocateMemory(device, &real, allocator, made);
}

static VkResult map(VkDevice device, VkDeviceMemory allocation, VkDeviceSize offset,
                    VkDeviceSize size, VkFlags flags, void **mapped) {
    memory.mapped_wrong_type |=
        MEMORY.memoryTypes[memory.last_type].propertyFlags != (VISIBLE | COHERENT);
    return driver.real.MapMemory(device, allocation, offset, size, flags, mapped);
}

static const driver_override OTHER_MEMORY[] = {
    OVERRIDE(GetPhysicalDeviceMemoryProperties, describe_memory),
    OVERRIDE(GetBufferMemoryRequirements, allow_every_type),
    OVERRIDE(AllocateMemory, allocate),
    OVERRIDE(MapMemory, map),
    {0}};

static void an_integrated_gpu_uses_all_heaps_and_maps_coherent_memory(void **state) {
    disguise_as(INTEGRATED, without_probe, OTHER_MEMORY);
    fixture *f = open_plain(state);
    assert_false(memory.mapped_wrong_type);
    assert_int_equal(info_of(f).memory_bytes, 80 * MIB);
    fixture_buffer(f, NULL, 20 * MIB);
    assert_int_equal(memory.local_bytes, 0);
    fixture_buffer(f, NULL, 16 * MIB);
    assert_int_equal(memory.local_bytes, 16 * MIB);
    assert_multiplies(f);
}

static void a_discrete_gpu_keeps_to_its_own_memory(void **state) {
    disguise_as(DISCRETE, without_probe, OTHER_MEMORY);
    fixture *f = open_plain(state);
    pm_buffer *buffer;
    fixture_buffer(f, NULL, 10 * MIB);
    for (uint64_t size = 10 * MIB; size <= 20 * MIB; size *= 2)
        ASSERT_FAILS(f, pm_buffer_create(f->context, size, &buffer, &f->error),
                     PM_ERROR_DEVICE_MEMORY, "out of device memory");
}

enum { MOST_ALLOCATIONS = 64, STAGING_BUFFERS = 2 };

static void with_few_and_short_buffers(gpu_properties gpu) {
    without_probe(gpu);
    gpu.limits->maxMemoryAllocationCount = MOST_ALLOCATIONS;
    gpu.buffers->maxBufferSize = 6 * MIB + 100;
}

static void limits_on_buffers_are_kept(void **state) {
    disguise_as(DISCRETE, with_few_and_short_buffers, OTHER_MEMORY);
    fixture *f = open_plain(state);
    fixture_buffer(f, NULL, 13 * MIB);
    assert_int_equal(memory.largest, 6 * MIB);
    for (int round = 0; round < 2; round++) {
        fixture_clear(f);
        for (size_t i = STAGING_BUFFERS; i < MOST_ALLOCATIONS; i++) fixture_buffer(f, NULL, 4);
        pm_buffer *buffer;
        ASSERT_FAILS(f, pm_buffer_create(f->context, 4, &buffer, &f->error), PM_ERROR_DEVICE_MEMORY,
                     "keep several weights in one buffer");
    }
}

/* ---- The clock and the queues ---- */

static uint32_t timestamp_bits;

/* After lavapipe's own family come one that computes with no clock, and one that only copies. */
static void describe_families(VkPhysicalDevice device, uint32_t *count,
                              VkQueueFamilyProperties *families) {
    *count = 1;
    driver.real.GetPhysicalDeviceQueueFamilyProperties(device, count, families);
    families[0].timestampValidBits = timestamp_bits;
    families[(*count)++] = (VkQueueFamilyProperties){VK_QUEUE_COMPUTE_BIT, .queueCount = 1};
    families[(*count)++] = (VkQueueFamilyProperties){VK_QUEUE_TRANSFER_BIT, .queueCount = 1};
}

static VkResult read_wrapping_clock(VkDevice device, VkQueryPool pool, uint32_t first,
                                    uint32_t count, size_t size, void *data, VkDeviceSize stride,
                                    VkFlags flags) {
    (void)device, (void)pool, (void)count, (void)size, (void)stride, (void)flags;
    assert_int_equal(timestamp_bits, 36);
    *(uint64_t *)data = first == 0 ? ((uint64_t)1 << 36) - 100 : 400;
    return VK_SUCCESS;
}

static void with_a_slow_clock(gpu_properties gpu) {
    without_probe(gpu);
    gpu.limits->timestampPeriod = 80;
}

static const driver_override OTHER_QUEUES[] = {
    OVERRIDE(GetPhysicalDeviceQueueFamilyProperties, describe_families),
    OVERRIDE(GetQueryPoolResults, read_wrapping_clock),
    {0}};

static double time_a_gather(void **state, uint32_t bits) {
    timestamp_bits = bits;
    disguise_as(INTEGRATED, with_a_slow_clock, OTHER_QUEUES);
    fixture *f = open_plain(state);
    pm_weight_desc desc = {sizeof desc, "f32", .m = 1, .k = 1};
    pm_gather gather = {sizeof gather, fixture_weight(f, &desc, NULL, NULL),
                        .ids.buffer = fixture_buffer(f, &(int32_t){0}, 4),
                        .y.buffer = fixture_buffer(f, NULL, 4), .n = 1};
    pm_recording *recording = fixture_recording(f);
    double seconds = -1;
    ASSERT_OK(f, pm_record_gather(recording, &gather, &f->error));
    ASSERT_OK(f, pm_recording_submit(recording, &f->error));
    ASSERT_OK(f, pm_recording_wait(recording, &seconds, &f->error));
    return seconds;
}

static void a_short_clock_may_wrap_and_the_hosts_stands_in_for_none(void **state) {
    assert_float_equal(time_a_gather(state, 36) * 1e9, 500 * 80, 0.01);
    assert_true(time_a_gather(state, 0) >= 0);
}

static void an_engines_queue_family_must_compute(void **state) {
    disguise_as(DISCRETE, without_probe, OTHER_QUEUES);
    life *self = life_share_device(life_make(open_plain(state)));
    for (self->shared.queue_family = 2; self->shared.queue_family < 4;
         self->shared.queue_family++) {
        assert_int_equal(open_context(self), PM_ERROR_ARGUMENT);
        assert_non_null(strstr(self->error.message, "no family that computes; 0 is one"));
    }
}

static void an_engines_device_that_lacks_a_function_is_refused(void **state) {
    life *self = life_share_device(life_make(open_plain(state)));
    driver.overrides = (driver_override[]){{"vkDestroyFence", NULL}, {0}};
    assert_int_equal(open_context(self), PM_ERROR_NO_DEVICE);
    assert_non_null(strstr(self->error.message, "has no vkDestroyFence"));
}

/* ---- The portability subset ---- */

#define SUBSET "VK_KHR_portability_subset"

static VkResult list_with_subset(VkPhysicalDevice device, const char *layer, uint32_t *count,
                                 VkExtensionProperties *list) {
    VkResult result = driver.real.EnumerateDeviceExtensionProperties(device, layer, count, list);
    if (list) list[*count] = (VkExtensionProperties){SUBSET, 1};
    ++*count;
    return result;
}

static VkResult require_subset(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                               const VkAllocationCallbacks *allocator, VkDevice *made) {
    VkDeviceCreateInfo real = *info;
    assert_true(real.enabledExtensionCount > 0);
    assert_string_equal(real.ppEnabledExtensionNames[--real.enabledExtensionCount], SUBSET);
    return driver.real.CreateDevice(physical, &real, allocator, made);
}

static void the_portability_subset_is_turned_on(void **state) {
    disguise_as(INTEGRATED, without_probe,
                (driver_override[]){OVERRIDE(EnumerateDeviceExtensionProperties, list_with_subset),
                                    OVERRIDE(CreateDevice, require_subset),
                                    {0}});
    open_plain(state);
}

/* ---- Floats ---- */

/* By SPIR-V's numbers. */
enum { EXECUTION_MODE = 4 << 16 | 16, DENORM_PRESERVE = 4459, ROUNDING_MODE_RTE = 4462 };

static size_t modules, rounding_modules;

static bool asks_for_f16(const VkShaderModuleCreateInfo *info, uint32_t mode) {
    const uint32_t *end = info->pCode + info->codeSize / 4;
    for (const uint32_t *word = info->pCode + 5; word < end; word += *word >> 16) {
        if (word[0] == EXECUTION_MODE && word[2] == mode && word[3] == 16) return true;
    }
    return false;
}

static VkResult inspect_module(VkDevice device, const VkShaderModuleCreateInfo *info,
                               const VkAllocationCallbacks *allocator, VkShaderModule *made) {
    modules++;
    rounding_modules += asks_for_f16(info, ROUNDING_MODE_RTE);
    /* lavapipe does not have this mode. */
    if (asks_for_f16(info, DENORM_PRESERVE)) return VK_ERROR_FEATURE_NOT_PRESENT;
    return driver.real.CreateShaderModule(device, info, allocator, made);
}

static const driver_override INSPECTION[] = {OVERRIDE(CreateShaderModule, inspect_module), {0}};

static void by_nvidia(gpu_properties gpu) { gpu.v12->driverID = VK_DRIVER_ID_NVIDIA_PROPRIETARY; }

static void kernels_ask_to_round_to_nearest_except_on_nvidia(void **state) {
    disguise_as(DISCRETE, NULL, INSPECTION);
    assert_multiplies(fixture_open(state, NULL));
    assert_true(modules >= 2 && rounding_modules == modules);

    modules = rounding_modules = 0;
    disguise_as(DISCRETE, by_nvidia, INSPECTION);
    assert_multiplies(open_plain(state));
    assert_true(modules >= 1 && rounding_modules == 0);
}

static void that_can_keep_subnormals(gpu_properties gpu) {
    gpu.v12->shaderDenormPreserveFloat16 = true;
}

static void kernels_ask_to_keep_subnormals_where_they_can(void **state) {
    disguise_as(DISCRETE, that_can_keep_subnormals, INSPECTION);
    life *self = life_make(open_plain(state));
    assert_int_equal(life_run(self, (step[]){ONE_PRODUCT, NULL}), PM_ERROR_DRIVER);
    assert_non_null(strstr(self->error.message, "VkResult -8"));
    life_end(self);
}

static void that_may_round_toward_zero(gpu_properties gpu) {
    without_probe(gpu);
    gpu.v12->shaderRoundingModeRTEFloat16 = false;
}

static void matrix_units_need_rounding_to_nearest(void **state) {
    if (!strstr(info_of(fixture_open(state, NULL)).features, "matrix")) skip();
    disguise_as(DISCRETE, that_may_round_toward_zero, NULL);
    pm_device_info info = info_of(fixture_open(state, NULL));
    assert_null(strstr(info.features, "matrix"));
    assert_non_null(strstr(info.note, "does not promise to round f16 to nearest"));
}

static void like_rdna_2(gpu_properties gpu) {
    gpu.v12->driverID = VK_DRIVER_ID_AMD_PROPRIETARY;
    gpu.dot->integerDotProduct4x8BitPackedMixedSignednessAccelerated = false;
}

static void like_rdna_3(gpu_properties gpu) {
    like_rdna_2(gpu);
    gpu.dot->integerDotProduct4x8BitPackedMixedSignednessAccelerated = true;
}

static void amds_own_driver_has_matrix_units_only_from_rdna_3_on(void **state) {
    if (!strstr(info_of(fixture_open(state, NULL)).features, "matrix")) skip();
    disguise_as(DISCRETE, like_rdna_2, NULL);
    assert_null(strstr(info_of(fixture_open(state, NULL)).features, "matrix"));
    disguise_as(DISCRETE, like_rdna_3, NULL);
    assert_non_null(strstr(info_of(fixture_open(state, NULL)).features, "matrix"));
}

static void an_engines_shader_must_have_an_entry_point(void **state) {
    fixture *f = open_plain(state);
    const uint32_t cut_short[] = {0x07230203, 0x10500, 0, 9, 0, 5 << 16 | 15, 5};
    uint64_t module;
    ASSERT_FAILS(
        f, pm_vulkan_create_shader(f->context, cut_short, sizeof cut_short, &module, &f->error),
        PM_ERROR_ARGUMENT, "entry point");
}

static void that_may_flush(gpu_properties gpu) { gpu.v12->shaderDenormPreserveFloat16 = false; }

/* The probe's output then stays 0, as after a flush. */
static void skip_dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    (void)commands, (void)x, (void)y, (void)z;
}

static void a_gpu_that_flushes_subnormal_scales_is_passed_over(void **state) {
    disguise_as(DISCRETE, that_may_flush, NULL);
    life *self = life_make(open_plain(state));
    driver.overrides = (driver_override[]){OVERRIDE(CmdDispatch, skip_dispatch), {0}};
    assert_int_equal(open_context(self), PM_ERROR_UNSUPPORTED);
    assert_non_null(strstr(self->error.message, "flushes subnormal f16"));
    self->options.device = "auto";
    assert_int_equal(open_context(self), PM_OK);
    assert_non_null(strstr(self->warning, "flushes subnormal f16"));
    life_end(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_DISGUISE(an_integrated_gpu_uses_all_heaps_and_maps_coherent_memory),
        IN_DISGUISE(a_discrete_gpu_keeps_to_its_own_memory),
        IN_DISGUISE(limits_on_buffers_are_kept),
        IN_DISGUISE(a_short_clock_may_wrap_and_the_hosts_stands_in_for_none),
        IN_DISGUISE(an_engines_queue_family_must_compute),
        IN_DISGUISE(an_engines_device_that_lacks_a_function_is_refused),
        IN_DISGUISE(the_portability_subset_is_turned_on),
        IN_DISGUISE(kernels_ask_to_round_to_nearest_except_on_nvidia),
        IN_DISGUISE(kernels_ask_to_keep_subnormals_where_they_can),
        IN_DISGUISE(matrix_units_need_rounding_to_nearest),
        IN_DISGUISE(amds_own_driver_has_matrix_units_only_from_rdna_3_on),
        ON_VULKAN(an_engines_shader_must_have_an_entry_point),
        IN_DISGUISE(a_gpu_that_flushes_subnormal_scales_is_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
