/* CUDA's driver API, opened at run time. The little of it that packmul uses is declared here, so
 * that building needs no toolkit. A test compares these declarations with cuda.h. */
#ifndef PM_CUDA_DRIVER_H
#define PM_CUDA_DRIVER_H

#include "core/error.h"

typedef struct CUctx_st *pm_cu_context;
typedef struct CUstream_st *pm_cu_stream;
typedef struct CUevent_st *pm_cu_event;
typedef struct CUmod_st *pm_cu_module;
typedef struct CUfunc_st *pm_cu_function;
typedef struct CUgraph_st *pm_cu_graph;
typedef struct CUgraphExec_st *pm_cu_graph_exec;

/* Each has the value of the name in cuda.h that lacks the prefix PM_. */
enum {
    PM_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
    PM_CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5,
    PM_CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13,
    PM_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    PM_CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT = 17,
    PM_CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
    PM_CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
    PM_CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34,
    PM_CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36,
    PM_CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37,
    PM_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39,
    PM_CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50,
    PM_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    PM_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    PM_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    PM_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,

    PM_CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
    PM_CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3,
    PM_CU_FUNC_ATTRIBUTE_NUM_REGS = 4,
    PM_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    PM_CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9,
    PM_CU_SHAREDMEM_CARVEOUT_MAX_SHARED = 100,

    PM_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    PM_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,

    PM_CU_STREAM_NON_BLOCKING = 1,
    PM_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    PM_CU_EVENT_RECORD_EXTERNAL = 1,

    PM_CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
    PM_CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
    PM_CU_TENSOR_MAP_SWIZZLE_128B = 3,
    PM_CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3,
    PM_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,

    PM_CUDA_ERROR_OUT_OF_MEMORY = 2,
    PM_CUDA_ERROR_DEINITIALIZED = 4,
    PM_CUDA_ERROR_ECC_UNCORRECTABLE = 214,
    PM_CUDA_ERROR_NVLINK_UNCORRECTABLE = 220,
    PM_CUDA_ERROR_CONTAINED = 226,
    PM_CUDA_ERROR_ILLEGAL_ADDRESS = 700,
    PM_CUDA_ERROR_LAUNCH_TIMEOUT = 702,
    PM_CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
    PM_CUDA_ERROR_ASSERT = 710,
    PM_CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
    PM_CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
    PM_CUDA_ERROR_MISALIGNED_ADDRESS = 716,
    PM_CUDA_ERROR_INVALID_ADDRESS_SPACE = 717,
    PM_CUDA_ERROR_INVALID_PC = 718,
    PM_CUDA_ERROR_LAUNCH_FAILED = 719
};

typedef struct pm_cu_launch_attribute {
    uint32_t id;
    _Alignas(8) uint32_t value[16]; /* a cluster's three sizes, or one flag */
} pm_cu_launch_attribute;

typedef struct pm_cu_launch_config {
    uint32_t grid[3], block[3], shared_bytes;
    pm_cu_stream stream;
    pm_cu_launch_attribute *attributes;
    uint32_t attribute_count;
} pm_cu_launch_config;

typedef struct pm_cu_tensor_map {
    _Alignas(128) uint64_t opaque[16];
} pm_cu_tensor_map;

/* The name without "cu", the suffix of its symbol, and the parameters. Each returns a CUresult.
 * Every driver since CUDA 12.0 has these symbols. */
/* clang-format off */
#define PM_CU_FUNCTIONS(X) \
    X(Init, "", unsigned flags) \
    X(DriverGetVersion, "", int *version) \
    X(GetErrorString, "", int result, const char **text) \
    X(DeviceGetCount, "", int *count) \
    X(DeviceGet, "", int *device, int ordinal) \
    X(DeviceGetName, "", char *name, int size, int device) \
    X(DeviceGetAttribute, "", int *value, int attribute, int device) \
    X(DeviceTotalMem, "_v2", size_t *bytes, int device) \
    X(DevicePrimaryCtxRetain, "", pm_cu_context *context, int device) \
    X(DevicePrimaryCtxRelease, "_v2", int device) \
    X(CtxPushCurrent, "_v2", pm_cu_context context) \
    X(CtxPopCurrent, "_v2", pm_cu_context *context) \
    X(CtxGetDevice, "", int *device) \
    X(ThreadExchangeStreamCaptureMode, "", int *mode) \
    X(MemAlloc, "_v2", uint64_t *address, size_t size) \
    X(MemFree, "_v2", uint64_t address) \
    X(MemHostAlloc, "", void **host, size_t size, unsigned flags) \
    X(MemFreeHost, "", void *host) \
    X(MemcpyHtoDAsync, "_v2", uint64_t target, const void *source, size_t size, \
      pm_cu_stream stream) \
    X(MemcpyDtoHAsync, "_v2", void *target, uint64_t source, size_t size, pm_cu_stream stream) \
    X(MemsetD8Async, "", uint64_t target, unsigned char value, size_t size, pm_cu_stream stream) \
    X(StreamCreate, "", pm_cu_stream *stream, unsigned flags) \
    X(StreamDestroy, "_v2", pm_cu_stream stream) \
    X(StreamSynchronize, "", pm_cu_stream stream) \
    X(StreamBeginCapture, "_v2", pm_cu_stream stream, int mode) \
    X(StreamEndCapture, "", pm_cu_stream stream, pm_cu_graph *graph) \
    X(GraphInstantiateWithFlags, "", pm_cu_graph_exec *runnable, pm_cu_graph graph, \
      unsigned long long flags) \
    X(GraphUpload, "", pm_cu_graph_exec runnable, pm_cu_stream stream) \
    X(GraphLaunch, "", pm_cu_graph_exec runnable, pm_cu_stream stream) \
    X(GraphDestroy, "", pm_cu_graph graph) \
    X(GraphExecDestroy, "", pm_cu_graph_exec runnable) \
    X(EventCreate, "", pm_cu_event *event, unsigned flags) \
    X(EventDestroy, "_v2", pm_cu_event event) \
    X(EventRecordWithFlags, "", pm_cu_event event, pm_cu_stream stream, unsigned flags) \
    X(EventSynchronize, "", pm_cu_event event) \
    X(EventElapsedTime, "", float *milliseconds, pm_cu_event start, pm_cu_event end) \
    X(ModuleLoadData, "", pm_cu_module *module, const void *image) \
    X(ModuleUnload, "", pm_cu_module module) \
    X(ModuleGetFunction, "", pm_cu_function *function, pm_cu_module module, const char *name) \
    X(FuncGetAttribute, "", int *value, int attribute, pm_cu_function function) \
    X(FuncSetAttribute, "", pm_cu_function function, int attribute, int value) \
    X(LaunchKernelEx, "", const pm_cu_launch_config *config, pm_cu_function function, \
      void **parameters, void **extra) \
    X(TensorMapEncodeTiled, "", pm_cu_tensor_map *map, int type, uint32_t rank, void *address, \
      const uint64_t *sizes, const uint64_t *stride_bytes, const uint32_t *box, \
      const uint32_t *steps, int interleave, int swizzle, int promotion, int fill)

#define PM_CU_DECLARE(name, suffix, ...) int (*name)(__VA_ARGS__);

typedef struct pm_cu_driver {
    int version; /* 12030 for CUDA 12.3 */
    PM_CU_FUNCTIONS(PM_CU_DECLARE)
} pm_cu_driver;
/* clang-format on */

/* Starts the driver, but creates no context. There is nothing to close: the driver has threads of
 * its own, so it stays loaded. */
pm_status pm_cu_driver_open(pm_cu_driver *driver, pm_error *error);

/* Our status for a result, with a message such as "CUDA cannot allocate memory: out of memory". */
pm_status pm_cu_status(const pm_cu_driver *driver, int result, const char *action, pm_error *error);

/* These call a function of the driver `cu`, and report to `error`. */
#define PM_CU_CALL(call, action) pm_cu_status(cu, cu->call, action, error)
#define PM_CU_TRY(call, action) PM_TRY(PM_CU_CALL(call, action))

/* Makes `context` current until pm_cu_leave(). Meanwhile the thread may allocate and wait although
 * a stream is capturing a graph, which would otherwise spoil that capture. `mode` keeps what the
 * thread was allowed before. */
pm_status pm_cu_enter(const pm_cu_driver *cu, pm_cu_context context, int *mode, pm_error *error);
void pm_cu_leave(const pm_cu_driver *cu, int mode);

#endif
