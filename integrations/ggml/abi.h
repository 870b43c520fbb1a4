/* The binary interface between ggml and a back end. ggml does not install the header for most of
 * it, so it is declared here, under our own names. host.c checks the version before any is used. */
#ifndef PLUGIN_ABI_H
#define PLUGIN_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct gg_buffer gg_buffer;
typedef struct gg_buffer_type gg_buffer_type; /* its layout is one of the two below */
typedef struct gg_backend gg_backend;
typedef struct gg_device gg_device;
typedef struct gg_registry gg_registry;

/* An entry of a table that we leave empty. */
typedef void (*gg_unused)(void);

enum { GG_SUCCESS = 0, GG_FAILED = -1, GG_ALLOCATION_FAILED = -2 };
enum { GG_LOG_DEBUG = 1, GG_LOG_INFO, GG_LOG_WARNING, GG_LOG_ERROR };
enum { GG_DEVICE_GPU = 1, GG_DEVICE_INTEGRATED_GPU, GG_DEVICE_ACCELERATOR };
enum { GG_USAGE_WEIGHTS = 1, GG_USAGE_COMPUTE };
enum { GG_FLAG_OUTPUT = 2, GG_FLAG_COMPUTE = 16 };

/* The numbers of types are those of GGUF files, and never move. */
enum {
    GG_F32 = 0,
    GG_F16 = 1,
    GG_Q4_0 = 2,
    GG_Q4_1 = 3,
    GG_Q5_0 = 6,
    GG_Q5_1 = 7,
    GG_Q8_0 = 8,
    GG_IQ4_NL = 20,
    GG_I32 = 26,
    GG_I64 = 27,
    GG_BF16 = 30
};

enum { GG_AXES = 4, GG_PARAMETERS = 16, GG_SOURCES = 10, GG_TENSOR_OVERHEAD = 368 };

typedef struct gg_tensor {
    int type;
    gg_buffer *buffer;
    int64_t ne[GG_AXES]; /* lengths, innermost first */
    size_t nb[GG_AXES];  /* strides in bytes */
    int op;
    int32_t parameters[GG_PARAMETERS];
    int32_t flags;
    struct gg_tensor *src[GG_SOURCES];
    struct gg_tensor *viewed; /* the owner of its memory, if that is another tensor */
    size_t view_offset;
    char *data;
    char name[64];
    void *extra;
    char padding[8];
} gg_tensor;

/* A part of a graph shares the table of uses with the whole. */
typedef struct gg_graph {
    int capacity, node_count, leaf_count;
    gg_tensor **nodes, **gradients, **gradient_sums, **leaves;
    int32_t *uses; /* by slot of the hash table that follows */
    size_t slot_count;
    uint32_t *slot_is_used; /* bits */
    gg_tensor **slots;
    int order;
    uint64_t uid; /* if it is not 0, a graph with the same one has not changed */
} gg_graph;

/* ---- Buffers: the two tables that differ between versions 2 and 3 of the interface ---- */

typedef struct gg_buffer_type_2 {
    const char *(*name)(gg_buffer_type *);
    gg_buffer *(*allocate)(gg_buffer_type *, size_t size);
    size_t (*alignment)(gg_buffer_type *);
    size_t (*largest_buffer)(gg_buffer_type *);
    size_t (*room_for)(gg_buffer_type *, const gg_tensor *);
    gg_unused is_host;
    gg_device *device;
    void *context;
} gg_buffer_type_2;

typedef struct gg_buffer_type_3 {
    const char *(*name)(gg_buffer_type *);
    gg_buffer *(*allocate)(gg_buffer_type *, size_t size);
    gg_unused allocate_several;
    size_t (*alignment)(gg_buffer_type *);
    size_t (*largest_buffer)(gg_buffer_type *);
    size_t (*room_for)(gg_buffer_type *, const gg_tensor *);
    gg_unused room_for_several, is_host;
    gg_device *device;
    void *context;
} gg_buffer_type_3;

typedef struct gg_buffer_calls_2 {
    void (*free)(gg_buffer *);
    void *(*base)(gg_buffer *);
    gg_unused start_tensor;
    void (*fill)(gg_buffer *, gg_tensor *, uint8_t value, size_t offset, size_t size);
    void (*write)(gg_buffer *, gg_tensor *, const void *data, size_t offset, size_t size);
    void (*read)(gg_buffer *, const gg_tensor *, void *data, size_t offset, size_t size);
    gg_unused write_2d, read_2d, copy;
    void (*clear)(gg_buffer *, uint8_t value);
    gg_unused reset;
} gg_buffer_calls_2;

typedef struct gg_buffer_calls_3 {
    gg_buffer_calls_2 older;
    gg_unused write_several, read_several, copy_several;
} gg_buffer_calls_3;

/* What follows the table in a gg_buffer. */
typedef struct gg_buffer_fields {
    gg_buffer_type *type;
    void *context;
    size_t size;
    int usage;
} gg_buffer_fields;

/* ---- Back ends, devices and their registry ---- */

struct gg_backend {
    const uint8_t *guid; /* 16 bytes */
    const char *(*name)(gg_backend *);
    void (*free)(gg_backend *);
    gg_unused asynchronous[6], plans[4];
    int (*compute)(gg_backend *, gg_graph *);
    gg_unused events[2];
    /* Before memory is given to the nodes. Version 3 passes a third argument. */
    void (*optimize)(gg_backend *, gg_graph *);
    gg_device *device;
    void *context;
};

typedef struct gg_device_properties {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    int type;
    const char *bus_id; /* or NULL */
    bool is_asynchronous, has_host_buffers, wraps_host_memory, has_events;
    bool loads_from_mappings; /* since ggml 0.20; before that, these bytes are padding */
} gg_device_properties;

struct gg_device {
    const char *(*name)(gg_device *);
    const char *(*description)(gg_device *);
    void (*memory)(gg_device *, size_t *free_bytes, size_t *total_bytes);
    int (*type)(gg_device *);
    void (*properties)(gg_device *, gg_device_properties *);
    gg_backend *(*start)(gg_device *, const char *parameters);
    gg_buffer_type *(*buffer_type)(gg_device *);
    gg_unused host_buffer_type, wrap_host_memory;
    bool (*supports_op)(gg_device *, const gg_tensor *);
    bool (*supports_buffer_type)(gg_device *, gg_buffer_type *);
    gg_unused wants_offloaded_op, events[3];
    gg_registry *registry;
    void *context;
};

struct gg_registry {
    int interface_version;
    const char *(*name)(gg_registry *);
    size_t (*device_count)(gg_registry *);
    gg_device *(*device)(gg_registry *, size_t index);
    void *(*function)(gg_registry *, const char *name);
    void *context;
};

/* The one function that the plug-in exports. NULL declines to load. */
__attribute__((visibility("default"))) gg_registry *ggml_backend_init(void);

#endif
