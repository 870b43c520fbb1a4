/* The few functions of CUDA's driver that the wrapper calls. They are looked up at run time, so
 * that building needs no toolkit. */
#ifndef PLUGIN_CUDA_DRIVER_H
#define PLUGIN_CUDA_DRIVER_H

#include "common/host.h"

typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUgraphNode_st *CUgraphNode;

typedef struct CUgraphEdgeData {
    unsigned char opaque[8];
} CUgraphEdgeData;

enum {
    CU_STREAM_NON_BLOCKING = 1,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
};

/* The name without "cu", the suffix of its symbol, and the parameters. Each returns a CUresult. */
/* clang-format off */
#define DRIVER_FUNCTIONS(X) \
    X(Init, "", unsigned flags) \
    X(GetErrorString, "", int result, const char **text) \
    X(DeviceGetCount, "", int *count) \
    X(DeviceGetAttribute, "", int *value, int attribute, int device) \
    X(CtxSetCurrent, "", void *context) \
    X(PointerGetAttribute, "", void *value, int attribute, unsigned long long address) \
    X(MemcpyDtoDAsync, "_v2", unsigned long long target, unsigned long long source, size_t size, \
      CUstream stream) \
    X(StreamCreate, "", CUstream *stream, unsigned flags) \
    X(StreamDestroy, "_v2", CUstream stream) \
    X(StreamSynchronize, "", CUstream stream) \
    X(StreamWaitEvent, "", CUstream stream, CUevent event, unsigned flags) \
    X(StreamBeginCapture, "_v2", CUstream stream, int mode) \
    X(StreamEndCapture, "", CUstream stream, CUgraph *graph) \
    X(EventCreate, "", CUevent *event, unsigned flags) \
    X(EventDestroy, "_v2", CUevent event) \
    X(EventRecord, "", CUevent event, CUstream stream) \
    X(GraphInstantiateWithFlags, "", CUgraphExec *runnable, CUgraph graph, \
      unsigned long long flags) \
    X(GraphLaunch, "", CUgraphExec runnable, CUstream stream) \
    X(GraphDestroy, "", CUgraph graph) \
    X(GraphExecDestroy, "", CUgraphExec runnable) \
    X(GraphGetNodes, "", CUgraph graph, CUgraphNode *nodes, size_t *count)
/* These are NULL before driver 545, whose graphs start no kernel early. */
#define NEWER_DRIVER_FUNCTIONS(X) \
    X(GraphNodeGetDependencies, "_v2", CUgraphNode node, CUgraphNode *sources, \
      CUgraphEdgeData *edges, size_t *count) \
    X(GraphRemoveDependencies, "_v2", CUgraph graph, const CUgraphNode *sources, \
      const CUgraphNode *targets, const CUgraphEdgeData *edges, size_t count)
#define AS_MEMBER(name, suffix, ...) int (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
/* clang-format on */

/* Constant once driver_open() has succeeded. */
extern struct driver { DRIVER_FUNCTIONS(AS_MEMBER) NEWER_DRIVER_FUNCTIONS(AS_MEMBER) } cu;

pm_status driver_open(pm_error *error);

/* `what` completes the words "CUDA failed to". */
pm_status driver_status(int result, const char *what, pm_error *error);

#define CU_TRY(call, what) TRY(driver_status(cu.call, what, error))

#endif
