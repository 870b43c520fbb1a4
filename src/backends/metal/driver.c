/* Metal through the Objective-C runtime, so that building needs no SDK.
 *
 * objc_msgSend must be called as the method's exact type, which each SEND spells out. NSUInteger
 * and the enumerations are 64 bits wide. A method whose name starts with "new" or "alloc" gives an
 * object to release; any other's lives until the autorelease pool is popped. */
#include "backends/metal/driver.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#ifdef __APPLE__
#define FRAMEWORK "/System/Library/Frameworks/Metal.framework/Metal"
#else
#define FRAMEWORK NULL /* the process itself, into which the tests load their emulator */
#endif

typedef pm_mtl_object *id;
typedef void *SEL;

typedef struct MTLSize {
    uint64_t width, height, depth;
} MTLSize;

typedef struct NSOperatingSystemVersion {
    int64_t majorVersion, minorVersion, patchVersion;
} NSOperatingSystemVersion;

enum {
    NSUTF8StringEncoding = 4,
    MTLGPUFamilyApple5 = 1005,
    MTLGPUFamilyApple7 = 1007,
    MTLGPUFamilyMac2 = 2002,
    MTLResourceStorageModeShared = 0,
    MTLLanguageVersion3_0 = 3 << 16,
    MTLDataTypeUInt = 33,
    MTLDispatchTypeConcurrent = 1,
    MTLBarrierScopeBuffers = 1,
    MTLCommandBufferStatusCompleted = 4,
    MTLCommandBufferErrorTimeout = 2,
    MTLCommandBufferErrorPageFault = 3,
    MTLCommandBufferErrorAccessRevoked = 4,
    MTLCommandBufferErrorOutOfMemory = 8,
    MTLCommandBufferErrorDeviceRemoved = 11
};

#define LIST(...) __VA_ARGS__
#define GET(result, receiver, name)                                                                \
    ((result(*)(id, SEL))driver->send)(receiver, driver->selector(name))
#define SEND(result, receiver, name, types, ...)                                                   \
    ((result(*)(id, SEL, LIST types))driver->send)(receiver, driver->selector(name), __VA_ARGS__)

static id make_string(const pm_mtl_driver *driver, const char *text) {
    return SEND(id, driver->find_class("NSString"),
                "stringWithCString:encoding:", (const char *, uint64_t), text,
                NSUTF8StringEncoding);
}

static const char *text_of(const pm_mtl_driver *driver, id string) {
    const char *text = string ? GET(const char *, string, "UTF8String") : NULL;
    return text ? text : "";
}

/* A compiler's report has many lines, and a message must have one. */
static pm_status fail(const pm_mtl_driver *driver, pm_status status, const char *action, id cause,
                      pm_error *error) {
    const char *text = cause ? text_of(driver, GET(id, cause, "localizedDescription")) : "";
    pm_set_error(error, status, "Metal could not %s: %s", action, *text ? text : "no reason given");
    for (char *at = error ? error->message : NULL; at && *at; at++)
        if ((unsigned char)*at < ' ') *at = ' ';
    return status;
}

void pm_mtl_release(const pm_mtl_driver *driver, id object) {
    if (!object) return;
    void *pool = driver->push_pool();
    GET(void, object, "release");
    driver->pop_pool(pool);
}

static bool supports(const pm_mtl_driver *driver, int64_t family) {
    return SEND(bool, driver->gpu, "supportsFamily:", (int64_t), family);
}

static void read_facts(const pm_mtl_driver *driver, pm_mtl_facts *facts) {
    id gpu = driver->gpu, process = GET(id, driver->find_class("NSProcessInfo"), "processInfo");
    NSOperatingSystemVersion oldest = {14, 0, 0};
    *facts = (pm_mtl_facts){.is_recent = SEND(bool, process, "isOperatingSystemAtLeastVersion:",
                                              (NSOperatingSystemVersion), oldest)};
    snprintf(facts->name, sizeof facts->name, "%s", text_of(driver, GET(id, gpu, "name")));
    snprintf(facts->system, sizeof facts->system, "%s",
             text_of(driver, GET(id, process, "operatingSystemVersionString")));
    if (!facts->is_recent) return;
    id architecture = GET(id, gpu, "architecture");
    snprintf(facts->architecture, sizeof facts->architecture, "%s",
             architecture ? text_of(driver, GET(id, architecture, "name")) : "");
    facts->is_apple_silicon = supports(driver, MTLGPUFamilyApple5);
    facts->has_simd_matrices = supports(driver, MTLGPUFamilyApple7);
    facts->has_simd_sums = facts->has_simd_matrices || supports(driver, MTLGPUFamilyMac2);
    facts->memory_bytes = GET(uint64_t, gpu, "recommendedMaxWorkingSetSize");
    facts->buffer_bytes = GET(uint64_t, gpu, "maxBufferLength");
    facts->local_bytes = GET(uint64_t, gpu, "maxThreadgroupMemoryLength");
}

static bool load(void *framework, const char *name, void *function) {
    void *address = dlsym(framework, name);
    memcpy(function, &address, sizeof address);
    return address;
}

/* MTLCreateSystemDefaultDevice would give nothing to a program without Core Graphics. The framework
 * is never closed, since Objective-C classes cannot be unloaded. */
pm_status pm_mtl_driver_open(pm_mtl_driver *driver, pm_mtl_facts *facts, pm_error *error) {
    *driver = (pm_mtl_driver){0};
    id (*copy_all_devices)(void);
    void *framework = dlopen(FRAMEWORK, RTLD_LAZY | RTLD_LOCAL);
    if (!framework || !load(framework, "MTLCopyAllDevices", &copy_all_devices))
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "this system has no Metal, which needs macOS");
    if (!load(framework, "objc_msgSend", &driver->send) ||
        !load(framework, "sel_registerName", &driver->selector) ||
        !load(framework, "objc_getClass", &driver->find_class) ||
        !load(framework, "objc_autoreleasePoolPush", &driver->push_pool) ||
        !load(framework, "objc_autoreleasePoolPop", &driver->pop_pool))
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "Metal came without the Objective-C runtime");

    void *pool = driver->push_pool();
    id gpus = copy_all_devices();
    if (gpus && GET(uint64_t, gpus, "count") > 0) {
        driver->gpu = GET(id, SEND(id, gpus, "objectAtIndex:", (uint64_t), 0), "retain");
        read_facts(driver, facts);
    }
    pm_mtl_release(driver, gpus);
    driver->pop_pool(pool);
    return driver->gpu ? PM_OK : PM_FAIL(error, PM_ERROR_NO_DEVICE, "Metal lists no GPU");
}

void pm_mtl_driver_close(pm_mtl_driver *driver) { pm_mtl_release(driver, driver->gpu); }

pm_status pm_mtl_new_queue(const pm_mtl_driver *driver, id *queue, pm_error *error) {
    void *pool = driver->push_pool();
    *queue = GET(id, driver->gpu, "newCommandQueue");
    driver->pop_pool(pool);
    return *queue ? PM_OK : fail(driver, PM_ERROR_DRIVER, "create a command queue", NULL, error);
}

pm_status pm_mtl_new_buffer(const pm_mtl_driver *driver, uint64_t size, id *buffer, void **host,
                            pm_error *error) {
    void *pool = driver->push_pool();
    *buffer = SEND(id, driver->gpu, "newBufferWithLength:options:", (uint64_t, uint64_t), size,
                   MTLResourceStorageModeShared);
    *host = *buffer ? GET(void *, *buffer, "contents") : NULL;
    driver->pop_pool(pool);
    if (*host) return PM_OK;
    pm_mtl_release(driver, *buffer);
    *buffer = NULL;
    return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY, "Metal could not allocate %" PRIu64 " bytes",
                   size);
}

/* Fast math would lose infinities, NaNs and the order of sums. The language's default version
 * follows the SDK that the process's executable was linked with, which may be old. */
pm_status pm_mtl_new_library(const pm_mtl_driver *driver, const char *source, id *library,
                             pm_error *error) {
    void *pool = driver->push_pool();
    id cause = NULL, options = GET(id, driver->find_class("MTLCompileOptions"), "new");
    SEND(void, options, "setFastMathEnabled:", (bool), false);
    SEND(void, options, "setLanguageVersion:", (uint64_t), MTLLanguageVersion3_0);
    *library = SEND(id, driver->gpu, "newLibraryWithSource:options:error:", (id, id, id *),
                    make_string(driver, source), options, &cause);
    pm_status status =
        *library ? PM_OK : fail(driver, PM_ERROR_DRIVER, "compile the kernels", cause, error);
    pm_mtl_release(driver, options);
    driver->pop_pool(pool);
    return status;
}

static id new_function(const pm_mtl_driver *driver, id library, const char *name,
                       const uint32_t *constants, id *cause) {
    id values = GET(id, driver->find_class("MTLFunctionConstantValues"), "new");
    for (uint64_t i = 0; i < CONSTANT_COUNT; i++)
        SEND(void, values, "setConstantValue:type:atIndex:", (const void *, uint64_t, uint64_t),
             &constants[i], MTLDataTypeUInt, i);
    id function = SEND(id, library, "newFunctionWithName:constantValues:error:", (id, id, id *),
                       make_string(driver, name), values, cause);
    pm_mtl_release(driver, values);
    return function;
}

pm_status pm_mtl_new_pipeline(const pm_mtl_driver *driver, id library, const char *name,
                              const uint32_t constants[CONSTANT_COUNT], pm_mtl_pipeline *pipeline,
                              pm_error *error) {
    void *pool = driver->push_pool();
    id cause = NULL, state = NULL;
    id function = new_function(driver, library, name, constants, &cause);
    if (function)
        state = SEND(id, driver->gpu, "newComputePipelineStateWithFunction:error:", (id, id *),
                     function, &cause);
    if (state)
        *pipeline = (pm_mtl_pipeline){state, GET(uint64_t, state, "maxTotalThreadsPerThreadgroup"),
                                      GET(uint64_t, state, "threadExecutionWidth"),
                                      GET(uint64_t, state, "staticThreadgroupMemoryLength")};
    char action[64];
    snprintf(action, sizeof action, "compile %s", name);
    pm_status status = state ? PM_OK : fail(driver, PM_ERROR_DRIVER, action, cause, error);
    pm_mtl_release(driver, function);
    driver->pop_pool(pool);
    return status;
}

/* `last` is the command before it in the encoder, whose state remains, or NULL. */
static void encode(const pm_mtl_driver *driver, id encoder, const pm_mtl_command *command,
                   const pm_mtl_command *last) {
    if (last && command->waits)
        SEND(void, encoder, "memoryBarrierWithScope:", (uint64_t), MTLBarrierScopeBuffers);
    if (!last || last->pipeline != command->pipeline)
        SEND(void, encoder, "setComputePipelineState:", (id), command->pipeline);
    for (uint64_t i = 0; i < OPERAND_COUNT; i++) {
        if (last && last->buffers[i] == command->buffers[i]) continue;
        SEND(void, encoder, "setBuffer:offset:atIndex:", (id, uint64_t, uint64_t),
             command->buffers[i], 0, i);
    }
    SEND(void, encoder, "setBytes:length:atIndex:", (const void *, uint64_t, uint64_t),
         &command->arguments, sizeof command->arguments, BIND_ARGUMENTS);
    for (uint64_t i = 0; i < LOCAL_COUNT; i++) {
        if (last && last->local_bytes[i] == command->local_bytes[i]) continue;
        SEND(void, encoder, "setThreadgroupMemoryLength:atIndex:", (uint64_t, uint64_t),
             command->local_bytes[i], i);
    }
    MTLSize grid = {command->grid[0], command->grid[1], command->grid[2]};
    MTLSize threads = {command->threads, 1, 1};
    SEND(void, encoder, "dispatchThreadgroups:threadsPerThreadgroup:", (MTLSize, MTLSize), grid,
         threads);
}

pm_status pm_mtl_new_command_buffer(const pm_mtl_driver *driver, id queue, id *buffer,
                                    pm_error *error) {
    void *pool = driver->push_pool();
    id made = GET(id, queue, "commandBuffer");
    *buffer = made ? GET(id, made, "retain") : NULL;
    driver->pop_pool(pool);
    return made ? PM_OK : fail(driver, PM_ERROR_DRIVER, "create a command buffer", NULL, error);
}

/* Metal orders the encoders of a queue by the buffers that they use. */
pm_status pm_mtl_encode(const pm_mtl_driver *driver, id buffer, pm_mtl_commands commands,
                        pm_error *error) {
    void *pool = driver->push_pool();
    id encoder = SEND(id, buffer, "computeCommandEncoderWithDispatchType:", (uint64_t),
                      MTLDispatchTypeConcurrent);
    if (encoder) {
        pm_mtl_command turns[2];
        for (size_t i = commands.first; i < commands.end; i++) {
            turns[i % 2] = commands.at(commands.user, i);
            encode(driver, encoder, &turns[i % 2], i > commands.first ? &turns[1 - i % 2] : NULL);
        }
        GET(void, encoder, "endEncoding");
    }
    driver->pop_pool(pool);
    return encoder
               ? PM_OK
               : fail(driver, PM_ERROR_DRIVER, "create a command buffer's encoder", NULL, error);
}

void pm_mtl_commit(const pm_mtl_driver *driver, id buffer) {
    void *pool = driver->push_pool();
    GET(void, buffer, "commit");
    driver->pop_pool(pool);
}

/* After a timeout or a fault, macOS may ignore the queue's later work. */
static pm_status status_of(int64_t code) {
    switch (code) {
    case MTLCommandBufferErrorOutOfMemory: return PM_ERROR_DEVICE_MEMORY;
    case MTLCommandBufferErrorTimeout:
    case MTLCommandBufferErrorPageFault:
    case MTLCommandBufferErrorAccessRevoked:
    case MTLCommandBufferErrorDeviceRemoved: return PM_ERROR_DEVICE_LOST;
    default: return PM_ERROR_DRIVER;
    }
}

pm_status pm_mtl_finish(const pm_mtl_driver *driver, id running, double times[2], pm_error *error) {
    void *pool = driver->push_pool();
    GET(void, running, "waitUntilCompleted");
    times[0] = GET(double, running, "GPUStartTime");
    times[1] = GET(double, running, "GPUEndTime");
    pm_status status = PM_OK;
    if (GET(uint64_t, running, "status") != MTLCommandBufferStatusCompleted) {
        id cause = GET(id, running, "error");
        status = fail(driver, status_of(cause ? GET(int64_t, cause, "code") : 0),
                      "run a command buffer", cause, error);
    }
    pm_mtl_release(driver, running);
    driver->pop_pool(pool);
    return status;
}
