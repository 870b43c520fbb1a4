/* The routes that the planner chooses for AMD's GPUs keep their sums in registers.
 *
 * With RADV_FORCE_FAMILY, Mesa's RADV compiles for a GPU that is not there. That device has no
 * memory and runs nothing, so an engine hands it to packmul with those parts pretended. */
#include "bench/cases.h"
#include "engine.h"
#include "runtime/context.h"

#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint32_t compute_units;
static struct {
    uint64_t pipelines, figures; /* of those below, as a check of their names */
    uint64_t spilled, scratch_bytes, registers;
} compiled;

static void read_statistics(VkPipeline pipeline) {
    VkPipelineExecutableStatisticKHR items[64];
    uint32_t count = 64;
    for (uint32_t i = 0; i < count; i++)
        items[i] = (VkPipelineExecutableStatisticKHR){
            .sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR};
    VkPipelineExecutableInfoKHR info = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                        .pipeline = pipeline};
    ASSERT_VK(VK(GetPipelineExecutableStatisticsKHR)(engine.device, &info, &count, items));
    compiled.pipelines++;
    for (uint32_t i = 0; i < count; i++) {
        const char *name = items[i].name;
        uint64_t value = items[i].value.u64;
        bool spills = strcmp(name, "Spilled SGPRs") == 0 || strcmp(name, "Spilled VGPRs") == 0;
        bool scratch = strcmp(name, "Scratch size") == 0;
        compiled.figures += spills || scratch;
        if (spills) compiled.spilled += value;
        if (scratch) compiled.scratch_bytes += value;
        if (strcmp(name, "VGPRs") == 0 && value > compiled.registers) compiled.registers = value;
    }
}

static VkResult compile(VkDevice device, VkPipelineCache cache, uint32_t count,
                        const VkComputePipelineCreateInfo *infos,
                        const VkAllocationCallbacks *allocator, VkPipeline *pipelines) {
    for (uint32_t i = 0; i < count; i++) {
        VkComputePipelineCreateInfo info = infos[i];
        info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
        ASSERT_VK(VK(CreateComputePipelines)(device, cache, 1, &info, allocator, &pipelines[i]));
        read_statistics(pipelines[i]);
    }
    return VK_SUCCESS;
}

static void pretend_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *memory) {
    (void)device;
    *memory = (VkPhysicalDeviceMemoryProperties){
        1,
        {{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
              VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
          0}},
        1,
        {{UINT64_C(8) << 30, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
}

static void pretend_units(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *properties) {
    VK(GetPhysicalDeviceProperties2)(device, properties);
    for (VkBaseOutStructure *link = properties->pNext; link; link = link->pNext) {
        if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD)
            ((VkPhysicalDeviceShaderCoreProperties2AMD *)link)->activeComputeUnitCount =
                compute_units;
    }
}

static void pretend_needs(VkDevice device, VkBuffer buffer, VkMemoryRequirements *needs) {
    VK(GetBufferMemoryRequirements)(device, buffer, needs);
    needs->memoryTypeBits = 1;
}

/* Its pages are never touched, except for those of the staging buffers. */
static VkResult pretend_allocation(VkDevice device, const VkMemoryAllocateInfo *info,
                                   const VkAllocationCallbacks *allocator, void **memory) {
    (void)device, (void)allocator;
    *memory = malloc(info->allocationSize);
    return *memory ? VK_SUCCESS : VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

static void pretend_release(VkDevice device, void *memory, const VkAllocationCallbacks *allocator) {
    (void)device, (void)allocator;
    free(memory);
}

static VkResult pretend_mapping(VkDevice device, void *memory, VkDeviceSize offset,
                                VkDeviceSize size, VkMemoryMapFlags flags, void **mapped) {
    (void)device, (void)size, (void)flags;
    *mapped = (char *)memory + offset;
    return VK_SUCCESS;
}

/* In place of any function whose result is VK_SUCCESS, an address or nothing. */
static uint64_t do_nothing(void) { return 0; }

static PFN_vkVoidFunction pretend(const char *name) {
    static const struct {
        const char *pattern;
        PFN_vkVoidFunction function;
    } replacements[] = {
        {"vkCreateComputePipelines", (PFN_vkVoidFunction)compile},
        {"vkGetPhysicalDeviceMemoryProperties", (PFN_vkVoidFunction)pretend_memory},
        {"vkGetPhysicalDeviceProperties2", (PFN_vkVoidFunction)pretend_units},
        {"vkGetBufferMemoryRequirements", (PFN_vkVoidFunction)pretend_needs},
        {"vkAllocateMemory", (PFN_vkVoidFunction)pretend_allocation},
        {"vkFreeMemory", (PFN_vkVoidFunction)pretend_release},
        {"vkMapMemory", (PFN_vkVoidFunction)pretend_mapping},
        {"vkBindBufferMemory,vkGetBufferDeviceAddress,vkCmd*,vkQueue*,vk*Fence*,vk*Command*,"
         "vk*Query*",
         (PFN_vkVoidFunction)do_nothing}};
    for (size_t i = 0; i < sizeof replacements / sizeof *replacements; i++)
        if (list_matches(replacements[i].pattern, name)) return replacements[i].function;
    return NULL;
}

/* Nothing runs here, so the self-check would reject every route. */
static void trust_every_family(pm_context *context) {
    for (size_t i = 0; i < context->device->route_count; i++) {
        pm_finding finding = {.wrong = false};
        snprintf(finding.family, sizeof finding.family, "%s", context->device->routes[i].family);
        pm_trust_add(&context->planner.trust, &finding);
    }
}

static fixture *open_family(void **state, const char *family, uint32_t units) {
    glob_t manifests;
    if (glob("/usr/share/vulkan/icd.d/radeon_icd*.json", 0, NULL, &manifests) != 0) {
        print_message("RADV is missing: install mesa-vulkan-drivers\n");
        assert_null(getenv("PACKMUL_TEST_REQUIRE_VULKAN"));
        skip();
    }
    /* The last, since a 32-bit driver's would come first. */
    setenv("VK_DRIVER_FILES", manifests.gl_pathv[manifests.gl_pathc - 1], 1);
    globfree(&manifests);
    setenv("RADV_FORCE_FAMILY", family, 1);
    unsetenv("PACKMUL_VULKAN_VALIDATE");
    compute_units = units;
    memset(&compiled, 0, sizeof compiled);
    engine_start(state, (engine_options){.statistics = true, .replace = pretend});
    fixture *f = *state;
    f->options.cache = "";
    f->opened = trust_every_family;
    return fixture_open(state, NULL);
}

static pm_view matrices_view(fixture *f, pm_dtype type, uint64_t count, uint64_t elements) {
    return (pm_view){fixture_buffer(f, NULL, count * elements * element_size(type)),
                     .batch_stride = {elements}, .type = type};
}

/* Laid out as `packmul bench` does, with no values. */
static pm_product product_of(fixture *f, const bench_case *item) {
    problem task = case_problem(item);
    uint64_t batch = task.batch[0];
    pm_product product = {sizeof product, .x = matrices_view(f, PM_F32, batch, task.n * task.k),
                          .y = matrices_view(f, PM_F32, batch, task.n * task.m), .n = task.n,
                          .batch = {batch}};
    if (task.unpacked) {
        product.unpacked = matrices_view(f, PM_F16, batch, task.m * task.k);
        product.unpacked_m = task.m;
        product.unpacked_k = task.k;
        product.weight_batch[0] = batch;
        return product;
    }
    pm_weight_desc desc = {sizeof desc, task.format, .m = task.m, .k = task.k,
                           .count = problem_matrices(&task)};
    product.weight = fixture_weight(f, &desc, NULL, NULL);
    if (task.experts) {
        product.experts.buffer = fixture_buffer(f, NULL, task.n * batch * sizeof(int32_t));
        product.x.batch_stride[0] = 0;
        product.y.batch_stride[0] = task.m;
        product.y.row_stride = batch * task.m;
    }
    return product;
}

/* Of the pipelines that no earlier case has compiled. `route` may be NULL. */
static bool case_spills(fixture *f, const bench_case *item, const char *route) {
    pm_product product = product_of(f, item);
    product.route = route;
    size_t index;
    pm_route_info chosen = PM_INIT(pm_route_info);
    ASSERT_OK(f, pm_route_choose(f->context, &product, &index, &f->error));
    ASSERT_OK(f, pm_route_describe(f->context, index, NULL, &chosen, &f->error));
    pm_recording *recording = fixture_recording(f);
    compiled.spilled = compiled.scratch_bytes = compiled.registers = 0;
    ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
    ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
    fixture_clear(f);
    assert_true(compiled.pipelines > 0);
    assert_int_equal(compiled.figures, 3 * compiled.pipelines);

    bool spills = compiled.spilled || compiled.scratch_bytes;
    if (compiled.registers)
        print_message("%s%s %s %" PRIu64 "x%" PRIu64 "x%" PRIu64 " on %s: %" PRIu64
                      " registers, %" PRIu64 " spilled, %" PRIu64 " bytes of scratch\n",
                      spills ? "SPILLS: " : "", item->class_name, item->format.name, item->m,
                      item->n, item->k, chosen.name, compiled.registers, compiled.spilled,
                      compiled.scratch_bytes);
    return spills;
}

static void check_cases(fixture *f) {
    case_list list = {0};
    assert_int_equal(
        cases_from_file(&list, &(case_request){0}, PM_SOURCE_DIR "/benchmarks/cases.tsv"), 0);
    size_t spilling = 0;
    for (size_t i = 0; i < list.count; i++) spilling += case_spills(f, &list.cases[i], NULL);
    free(list.cases);
    assert_true(compiled.pipelines > 0);
    assert_int_equal(spilling, 0);
}

static void nothing_spills_on_an_rx_470(void **state) {
    check_cases(open_family(state, "polaris10", 32));
}

static void nothing_spills_on_an_rx_6900(void **state) {
    check_cases(open_family(state, "navi21", 80));
}

/* A thread's 320 sums outnumber its 256 registers. */
static void a_huge_tile_spills(void **state) {
    const char *route = "tiled_f32.16x20.8x8x1.w1x1";
    setenv("PACKMUL_VULKAN_ROUTES", route, 1);
    fixture *f = open_family(state, "polaris10", 32);
    unsetenv("PACKMUL_VULKAN_ROUTES");
    bench_case item = {"deliberate", PM_INIT(pm_format_info), 512, 512, 512, .batch = 1};
    ASSERT_OK(f, pm_format_describe("q8_0", &item.format, &f->error));
    assert_true(case_spills(f, &item, route));
}

int main(void) {
    const struct CMUnitTest tests[] = {WITH_ENGINE(nothing_spills_on_an_rx_470),
                                       WITH_ENGINE(nothing_spills_on_an_rx_6900),
                                       WITH_ENGINE(a_huge_tile_spills)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
