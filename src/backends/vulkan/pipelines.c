/* The embedded shaders, and their pipelines: compiled on first use, kept until the device closes.
 */
#include "backends/vulkan/device.h"

#include "backends/gpu/schedule.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* clang-format off */
static const uint32_t vector_f32[] =
#include "vector_f32.spv.inc"
, vector_f32_subgroups[] =
#include "vector_f32_subgroups.spv.inc"
, vector_i8[] =
#include "vector_i8.spv.inc"
, vector_i8_subgroups[] =
#include "vector_i8_subgroups.spv.inc"
, tiled_f32[] =
#include "tiled_f32.spv.inc"
, tiled_i8[] =
#include "tiled_i8.spv.inc"
, fragment[] =
#include "fragment.spv.inc"
, fragment_fenced[] =
#include "fragment_fenced.spv.inc"
, fragment_staged[] =
#include "fragment_staged.spv.inc"
, fragment_vectors[] =
#include "fragment_vectors.spv.inc"
, shallow[] =
#include "shallow.spv.inc"
, rowwise[] =
#include "rowwise.spv.inc"
, list[] =
#include "list.spv.inc"
, prepare[] =
#include "prepare.spv.inc"
, finish[] =
#include "finish.spv.inc"
, gather[] =
#include "gather.spv.inc"
, round_input[] =
#include "round.spv.inc"
, probe[] =
#include "probe.spv.inc"
, pack[] =
#include "pack.spv.inc"
, vector_f32_wide[] =
#include "vector_f32_wide.spv.inc"
, vector_i8_wide[] =
#include "vector_i8_wide.spv.inc"
, tiled_f32_wide[] =
#include "tiled_f32_wide.spv.inc"
, tiled_i8_wide[] =
#include "tiled_i8_wide.spv.inc"
, list_wide[] =
#include "list_wide.spv.inc"
, finish_wide[] =
#include "finish_wide.spv.inc"
, gather_wide[] =
#include "gather_wide.spv.inc"
, round_wide[] =
#include "round_wide.spv.inc"
, pack_wide[] =
#include "pack_wide.spv.inc"
;
/* clang-format on */

#define CODE_OF(array) array, sizeof(array)

static const struct shader {
    const uint32_t *code;
    size_t size;
    bool needs_full_subgroups;
} shaders[PM_VK_SHADER_COUNT] = {
    [PM_VK_VECTOR_F32] = {CODE_OF(vector_f32), false},
    [PM_VK_VECTOR_F32_SUBGROUPS] = {CODE_OF(vector_f32_subgroups), true},
    [PM_VK_VECTOR_I8] = {CODE_OF(vector_i8), false},
    [PM_VK_VECTOR_I8_SUBGROUPS] = {CODE_OF(vector_i8_subgroups), true},
    [PM_VK_TILED_F32] = {CODE_OF(tiled_f32), false},
    [PM_VK_TILED_I8] = {CODE_OF(tiled_i8), false},
    [PM_VK_FRAGMENT] = {CODE_OF(fragment), true},
    [PM_VK_FRAGMENT_FENCED] = {CODE_OF(fragment_fenced), true},
    [PM_VK_FRAGMENT_STAGED] = {CODE_OF(fragment_staged), true},
    [PM_VK_SHALLOW] = {CODE_OF(shallow), true},
    [PM_VK_ROWWISE] = {CODE_OF(rowwise), true},
    [PM_VK_LIST] = {CODE_OF(list), false},
    [PM_VK_PREPARE] = {CODE_OF(prepare), true},
    [PM_VK_FINISH] = {CODE_OF(finish), false},
    [PM_VK_GATHER] = {CODE_OF(gather), false},
    [PM_VK_ROUND] = {CODE_OF(round_input), false},
    [PM_VK_PROBE] = {CODE_OF(probe), true},
    [PM_VK_PACK] = {CODE_OF(pack), false},
};

/* Of the shaders that do without 64-bit integers, the variants that hold addresses in them. */
static const struct shader wide_shaders[PM_VK_SHADER_COUNT] = {
    [PM_VK_VECTOR_F32] = {CODE_OF(vector_f32_wide), false},
    [PM_VK_VECTOR_I8] = {CODE_OF(vector_i8_wide), false},
    [PM_VK_TILED_F32] = {CODE_OF(tiled_f32_wide), false},
    [PM_VK_TILED_I8] = {CODE_OF(tiled_i8_wide), false},
    [PM_VK_LIST] = {CODE_OF(list_wide), false},
    [PM_VK_FINISH] = {CODE_OF(finish_wide), false},
    [PM_VK_GATHER] = {CODE_OF(gather_wide), false},
    [PM_VK_ROUND] = {CODE_OF(round_wide), false},
    [PM_VK_PACK] = {CODE_OF(pack_wide), false},
};

/* The variant of PM_VK_FRAGMENT for the formats of shaders/vectors.h. */
static const struct shader vectors_shader = {CODE_OF(fragment_vectors), true};

struct pm_vk_pipeline {
    pm_vk_pipeline *next;
    pm_vk_kernel kernel;
    VkPipeline handle; /* none while it compiles, or after a failure */
    bool compiling;
};

/* FNV-1a of all shaders, a word at a time. */
static uint64_t kernel_signature(void) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const struct shader *shader = shaders; shader < shaders + PM_VK_SHADER_COUNT; shader++) {
        for (size_t i = 0; i < shader->size / sizeof *shader->code; i++)
            hash = (hash ^ shader->code[i]) * 0x100000001b3;
    }
    return hash;
}

pm_status pm_vk_pipelines_open(pm_vk_device *device, pm_error *error) {
    device->base.kernel_signature = kernel_signature();
    VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(pm_vk_arguments)};
    VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &range};
    VkPipelineLayout layout;
    PM_VK_TRY(device->vk.CreatePipelineLayout(device->handle, &info, NULL, &layout),
              "create a pipeline layout");
    device->pipeline_layout = layout;
    return PM_OK;
}

void pm_vk_pipelines_close(pm_vk_device *device) {
    for (size_t i = 0; i < PM_VK_PIPELINE_BUCKETS; i++) {
        for (pm_vk_pipeline *entry = device->pipelines[i], *next; entry; entry = next) {
            next = entry->next;
            device->vk.DestroyPipeline(device->handle, entry->handle, NULL);
            free(entry);
        }
    }
    device->vk.DestroyPipelineLayout(device->handle, device->pipeline_layout, NULL);
}

/* Registers, spills and the like, in the driver's own words. */
static void log_statistics(const pm_vk_device *device, VkPipeline pipeline,
                           const pm_vk_kernel *kernel, const char *purpose) {
    VkPipelineExecutableStatisticKHR items[32];
    uint32_t count = PM_COUNT(items);
    for (uint32_t i = 0; i < count; i++)
        items[i] = (VkPipelineExecutableStatisticKHR){
            .sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR};
    VkPipelineExecutableInfoKHR info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                        .pipeline = pipeline};
    if (device->vk.GetPipelineExecutableStatisticsKHR(device->handle, &info, &count, items) < 0)
        return;
    char line[1536] = "";
    for (uint32_t i = 0; i < count; i++) {
        if (items[i].format != VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR &&
            items[i].format != VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR)
            continue;
        size_t used = strlen(line);
        snprintf(line + used, sizeof line - used, "; %.60s=%" PRIu64, items[i].name,
                 items[i].value.u64);
    }
    pm_log(&device->base.settings->log, PM_LOG_INFO, "statistics of %s, %u bits%s", purpose,
           VALUE(BITS), line);
}

static VkResult create_module(const pm_vk_device *device, const struct shader *shader,
                              VkShaderModule *module) {
    uint32_t *code = malloc(shader->size + PM_VK_FLOAT_MODE_WORDS * sizeof *code);
    if (!code) return VK_ERROR_OUT_OF_HOST_MEMORY;
    size_t words = pm_vk_float_modes_add(device->physical.float_modes, shader->code,
                                         shader->size / sizeof *code, code);
    VkShaderModuleCreateInfo info = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                     .codeSize = words * sizeof *code,
                                     .pCode = code};
    VkResult result = device->vk.CreateShaderModule(device->handle, &info, NULL, module);
    free(code);
    return result;
}

pm_status pm_vk_create_shader(pm_device *base, const uint32_t *code, size_t size, uint64_t *handle,
                              pm_error *error) {
    if (!pm_vk_has_entry_point(code, size / sizeof *code))
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "code is not SPIR-V with an entry point");
    VkShaderModule module;
    PM_VK_TRY(create_module((pm_vk_device *)base, &(struct shader){code, size, false}, &module),
              "create a shader module");
    memcpy(handle, (const void *)&module, sizeof *handle);
    return PM_OK;
}

static VkResult compile(pm_vk_device *device, const pm_vk_kernel *kernel, VkPipeline *pipeline) {
    const struct shader *shader = &shaders[kernel->shader];
    if (device->physical.needs_wide_addresses && wide_shaders[kernel->shader].code)
        shader = &wide_shaders[kernel->shader];
    if (VALUE(VECTORS) && kernel->shader == PM_VK_FRAGMENT) shader = &vectors_shader;
    VkShaderModule module;
    VkResult result = create_module(device, shader, &module);
    if (result != VK_SUCCESS) return result;

    VkSpecializationMapEntry entries[CONSTANT_COUNT];
    for (uint32_t id = 0; id < CONSTANT_COUNT; id++)
        entries[id] = (VkSpecializationMapEntry){id, id * sizeof(uint32_t), sizeof(uint32_t)};
    VkSpecializationInfo constants = {CONSTANT_COUNT, entries, sizeof kernel->constants,
                                      kernel->constants};
    VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .flags =
            device->physical.has_statistics ? VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR : 0,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module,
                  .pName = "main",
                  .pSpecializationInfo = &constants},
        .layout = device->pipeline_layout};
    /* Without the flag that lets it vary, a SPIR-V 1.5 shader gets the size that the device
     * reports, which is the one that the probe ran at. */
    if (shader->needs_full_subgroups)
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    result =
        device->vk.CreateComputePipelines(device->handle, VK_NULL_HANDLE, 1, &info, NULL, pipeline);
    device->vk.DestroyShaderModule(device->handle, module, NULL);
    return result;
}

/* FNV-1a, a word at a time. */
static size_t bucket_of(const pm_vk_kernel *kernel) {
    uint32_t hash = 2166136261U ^ kernel->shader;
    for (size_t i = 0; i < CONSTANT_COUNT; i++) hash = (hash ^ kernel->constants[i]) * 16777619U;
    return (hash >> 16) % PM_VK_PIPELINE_BUCKETS;
}

static pm_vk_pipeline *find(const pm_vk_device *device, const pm_vk_kernel *kernel) {
    pm_vk_pipeline *entry = device->pipelines[bucket_of(kernel)];
    while (entry && memcmp(&entry->kernel, kernel, sizeof *kernel) != 0) entry = entry->next;
    return entry;
}

static pm_vk_pipeline *find_or_add(pm_vk_device *device, const pm_vk_kernel *kernel) {
    pm_vk_pipeline **bucket = &device->pipelines[bucket_of(kernel)], *found = find(device, kernel);
    if (found) return found;
    pm_vk_pipeline *added = malloc(sizeof *added);
    if (!added) return NULL;
    *added = (pm_vk_pipeline){.next = *bucket, .kernel = *kernel};
    return *bucket = added;
}

/* Compiles the pipeline unless it is ready. If another thread is at it, this waits for that thread,
 * or else gives no pipeline. */
static pm_status settle(pm_vk_device *device, pm_vk_request *request, bool waits, pm_error *error) {
    const pm_vk_kernel *kernel = request->kernel;
    pthread_mutex_lock(&device->pipeline_lock);
    pm_vk_pipeline *entry = find_or_add(device, kernel);
    while (waits && entry && entry->compiling)
        pthread_cond_wait(&device->pipeline_compiled, &device->pipeline_lock);
    VkResult result = entry ? VK_SUCCESS : VK_ERROR_OUT_OF_HOST_MEMORY;
    if (entry && !entry->handle && !entry->compiling) {
        /* Compiling takes up to seconds, so other threads go on meanwhile. */
        entry->compiling = true;
        pthread_mutex_unlock(&device->pipeline_lock);
        VkPipeline compiled = VK_NULL_HANDLE;
        result = compile(device, kernel, &compiled);
        if (result == VK_SUCCESS && device->physical.has_statistics)
            log_statistics(device, compiled, kernel, request->purpose);
        pthread_mutex_lock(&device->pipeline_lock);
        if (result == VK_SUCCESS) entry->handle = compiled;
        entry->compiling = false;
        pthread_cond_broadcast(&device->pipeline_compiled);
    }
    if (entry) request->pipeline = entry->handle;
    pthread_mutex_unlock(&device->pipeline_lock);
    if (result == VK_SUCCESS) return PM_OK;
    char action[96];
    snprintf(action, sizeof action, "compile the kernel for %s", request->purpose);
    return pm_vk_status(result, action, error);
}

pm_status pm_vk_pipeline_for(pm_vk_device *device, const pm_vk_kernel *kernel, const char *purpose,
                             VkPipeline *pipeline, pm_error *error) {
    pm_vk_request request = {kernel, purpose, VK_NULL_HANDLE};
    PM_TRY(settle(device, &request, true, error));
    *pipeline = request.pipeline;
    return PM_OK;
}

typedef struct order {
    pm_vk_device *device;
    pm_vk_request *requests;
} order;

static pm_status compile_task(void *argument, size_t index, pm_error *error) {
    const order *self = argument;
    pm_vk_request *request = &self->requests[index];
    return request->kernel ? settle(self->device, request, false, error) : PM_OK;
}

static bool all_are_ready(pm_vk_device *device, const pm_vk_request *requests, size_t count) {
    bool are_ready = true;
    pthread_mutex_lock(&device->pipeline_lock);
    for (size_t i = 0; i < count && are_ready; i++) {
        const pm_vk_kernel *kernel = requests[i].kernel;
        const pm_vk_pipeline *entry = kernel ? find(device, kernel) : NULL;
        are_ready = !kernel || (entry && entry->handle);
    }
    pthread_mutex_unlock(&device->pipeline_lock);
    return are_ready;
}

pm_status pm_vk_pipelines_for(pm_vk_device *device, pm_vk_request *requests, size_t count,
                              pm_error *error) {
    if (!all_are_ready(device, requests, count))
        PM_TRY(pm_parallel_try(device->base.settings, count, compile_task,
                               &(order){device, requests}, error));
    /* Tasks must not wait, so those that another thread was compiling are awaited here. */
    for (size_t i = 0; i < count; i++) {
        if (requests[i].kernel) PM_TRY(settle(device, &requests[i], true, error));
    }
    return PM_OK;
}

void pm_vk_encode_dispatch(const pm_vk_device *device, VkCommandBuffer commands,
                           VkPipeline pipeline, const pm_vk_arguments *arguments,
                           const uint32_t grid[3]) {
    pm_vk_arguments part = *arguments;
    uint32_t first[3], size[3];
    device->vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    for (uint64_t i = 0; pm_gpu_grid_part(grid, device->base.limits.workgroups, i, first, size);
         i++) {
        part.first_x = first[0];
        part.first_y = first[1];
        part.first_z = first[2];
        device->vk.CmdPushConstants(commands, device->pipeline_layout, VK_SHADER_STAGE_COMPUTE_BIT,
                                    0, sizeof part, &part);
        device->vk.CmdDispatch(commands, size[0], size[1], size[2]);
    }
}
