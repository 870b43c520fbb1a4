/* The binary interface between ggml and a back end. ggml does not install the header for most of
 * it, so it is declared here, with ggml's own names. host.c checks the
 * version, and the lengths of the tables, before any is used. */
#ifndef PLUGIN_ABI_H
#define PLUGIN_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ggml_backend_buffer ggml_backend_buffer;
typedef struct ggml_backend_buffer_type
    ggml_backend_buffer_type; /* its layout is one of the two below */
typedef struct ggml_backend ggml_backend;
typedef struct ggml_backend_device ggml_backend_device;
typedef struct ggml_backend_reg ggml_backend_reg;

/* The type of the entries that we leave empty. */
typedef void (*any_function)(void);

enum { GGML_STATUS_SUCCESS = 0, GGML_STATUS_FAILED = -1, GGML_STATUS_ALLOC_FAILED = -2 };
enum { GGML_LOG_LEVEL_DEBUG = 1, GGML_LOG_LEVEL_INFO, GGML_LOG_LEVEL_WARN, GGML_LOG_LEVEL_ERROR };
enum {
    GGML_BACKEND_DEVICE_TYPE_CPU,
    GGML_BACKEND_DEVICE_TYPE_GPU,
    GGML_BACKEND_DEVICE_TYPE_IGPU,
    GGML_BACKEND_DEVICE_TYPE_ACCEL
};
enum { GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1, GGML_BACKEND_BUFFER_USAGE_COMPUTE };
enum { GGML_TENSOR_FLAG_OUTPUT = 2, GGML_TENSOR_FLAG_COMPUTE = 16 };

/* The numbers of types are those of GGUF files, and never move. */
enum {
    GGML_TYPE_F32 = 0,
    GGML_TYPE_F16 = 1,
    GGML_TYPE_Q4_0 = 2,
    GGML_TYPE_Q4_1 = 3,
    GGML_TYPE_Q5_0 = 6,
    GGML_TYPE_Q5_1 = 7,
    GGML_TYPE_Q8_0 = 8,
    GGML_TYPE_IQ4_NL = 20,
    GGML_TYPE_I32 = 26,
    GGML_TYPE_I64 = 27,
    GGML_TYPE_BF16 = 30,
    GGML_TYPE_NVFP4 = 40
};

enum { GGML_MAX_DIMS = 4, OP_PARAM_COUNT = 16, GGML_MAX_SRC = 10, TENSOR_OVERHEAD = 368 };

typedef struct ggml_tensor {
    int type;
    ggml_backend_buffer *buffer;
    int64_t ne[GGML_MAX_DIMS]; /* lengths, innermost first */
    size_t nb[GGML_MAX_DIMS];  /* strides in bytes */
    int op;
    int32_t op_params[OP_PARAM_COUNT];
    int32_t flags;
    struct ggml_tensor *src[GGML_MAX_SRC];
    struct ggml_tensor *view_src; /* the owner of its memory, if that is another tensor */
    size_t view_offs;
    char *data;
    char name[64];
    void *extra;
    char padding[8];
} ggml_tensor;

/* A part of a graph shares the counts of uses with the whole. */
typedef struct ggml_cgraph {
    int size, n_nodes, n_leafs;
    ggml_tensor **nodes, **grads, **grad_accs, **leafs;
    int32_t *use_counts; /* by slot of the hash set */
    struct {
        size_t size;
        uint32_t *used; /* a bit for each slot */
        ggml_tensor **keys;
    } visited_hash_set;
    int order;
    uint64_t uid; /* if it is not 0, a graph with the same one has not changed */
} ggml_cgraph;

/* ---- Buffers: the two tables that differ between versions 2 and 3 of the interface ---- */

typedef struct ggml_backend_buffer_type_v2 {
    const char *(*get_name)(ggml_backend_buffer_type *);
    ggml_backend_buffer *(*alloc_buffer)(ggml_backend_buffer_type *, size_t size);
    size_t (*get_alignment)(ggml_backend_buffer_type *);
    size_t (*get_max_size)(ggml_backend_buffer_type *);
    size_t (*get_alloc_size)(ggml_backend_buffer_type *, const ggml_tensor *);
    bool (*is_host)(ggml_backend_buffer_type *);
    ggml_backend_device *device;
    void *context;
} ggml_backend_buffer_type_v2;

typedef struct ggml_backend_buffer_type_v3 {
    const char *(*get_name)(ggml_backend_buffer_type *);
    ggml_backend_buffer *(*alloc_buffer)(ggml_backend_buffer_type *, size_t size);
    any_function alloc_buffer_n;
    size_t (*get_alignment)(ggml_backend_buffer_type *);
    size_t (*get_max_size)(ggml_backend_buffer_type *);
    size_t (*get_alloc_size)(ggml_backend_buffer_type *, const ggml_tensor *);
    any_function get_alloc_size_n;
    bool (*is_host)(ggml_backend_buffer_type *);
    ggml_backend_device *device;
    void *context;
} ggml_backend_buffer_type_v3;

typedef struct ggml_backend_buffer_i_v2 {
    void (*free_buffer)(ggml_backend_buffer *);
    void *(*get_base)(ggml_backend_buffer *);
    any_function init_tensor;
    void (*memset_tensor)(ggml_backend_buffer *, ggml_tensor *, uint8_t value, size_t offset,
                          size_t size);
    void (*set_tensor)(ggml_backend_buffer *, ggml_tensor *, const void *data, size_t offset,
                       size_t size);
    void (*get_tensor)(ggml_backend_buffer *, const ggml_tensor *, void *data, size_t offset,
                       size_t size);
    void (*set_tensor_2d)(ggml_backend_buffer *, ggml_tensor *, const void *data, size_t offset,
                          size_t size, size_t count, size_t tensor_stride, size_t data_stride);
    void (*get_tensor_2d)(ggml_backend_buffer *, const ggml_tensor *, void *data, size_t offset,
                          size_t size, size_t count, size_t tensor_stride, size_t data_stride);
    bool (*cpy_tensor)(ggml_backend_buffer *, const ggml_tensor *source, ggml_tensor *target);
    void (*clear)(ggml_backend_buffer *, uint8_t value);
    any_function reset;
} ggml_backend_buffer_i_v2;

typedef struct ggml_backend_buffer_i_v3 {
    ggml_backend_buffer_i_v2 older;
    void (*set_tensor_n)(ggml_backend_buffer *, ggml_tensor *const *tensors,
                         const void *const *data, const size_t *offsets, const size_t *sizes,
                         size_t count);
    void (*get_tensor_n)(ggml_backend_buffer *, const ggml_tensor *const *tensors,
                         void *const *data, const size_t *offsets, const size_t *sizes,
                         size_t count);
    bool (*cpy_tensor_n)(ggml_backend_buffer *, const ggml_tensor *const *sources,
                         ggml_tensor *const *targets, size_t count);
} ggml_backend_buffer_i_v3;

/* What follows the table in a ggml_backend_buffer. */
typedef struct buffer_fields {
    ggml_backend_buffer_type *buft;
    void *context;
    size_t size;
    int usage;
} buffer_fields;

/* ---- Back ends, devices and their registry ---- */

typedef struct ggml_backend_event {
    ggml_backend_device *device;
    void *context;
} ggml_backend_event;

struct ggml_backend {
    const uint8_t *guid; /* 16 bytes */
    const char *(*get_name)(ggml_backend *);
    void (*free)(ggml_backend *);
    void (*set_tensor_async)(ggml_backend *, ggml_tensor *, const void *data, size_t offset,
                             size_t size);
    void (*get_tensor_async)(ggml_backend *, const ggml_tensor *, void *data, size_t offset,
                             size_t size);
    void (*set_tensor_2d_async)(ggml_backend *, ggml_tensor *, const void *data, size_t offset,
                                size_t size, size_t count, size_t tensor_stride,
                                size_t data_stride);
    void (*get_tensor_2d_async)(ggml_backend *, const ggml_tensor *, void *data, size_t offset,
                                size_t size, size_t count, size_t tensor_stride,
                                size_t data_stride);
    bool (*cpy_tensor_async)(ggml_backend *from, ggml_backend *to, const ggml_tensor *source,
                             ggml_tensor *target);
    void (*synchronize)(ggml_backend *);
    any_function graph_plan_create, graph_plan_free, graph_plan_update, graph_plan_compute;
    int (*graph_compute)(ggml_backend *, ggml_cgraph *);
    void (*event_record)(ggml_backend *, ggml_backend_event *);
    void (*event_wait)(ggml_backend *, ggml_backend_event *);
    /* It is called before the nodes have memory. Only later versions pass `parameters`. */
    void (*graph_optimize)(ggml_backend *, ggml_cgraph *, void *parameters);
    ggml_backend_device *device;
    void *context;
};

typedef struct ggml_backend_dev_props {
    const char *name, *description;
    size_t memory_free, memory_total;
    int type;
    const char *device_id; /* the PCI address, or NULL */
    bool async, host_buffer, buffer_from_host_ptr, events;
    bool mmap_support; /* since ggml 0.20; before that, this byte is padding */
} ggml_backend_dev_props;

struct ggml_backend_device {
    const char *(*get_name)(ggml_backend_device *);
    const char *(*get_description)(ggml_backend_device *);
    void (*get_memory)(ggml_backend_device *, size_t *free_bytes, size_t *total_bytes);
    int (*get_type)(ggml_backend_device *);
    void (*get_props)(ggml_backend_device *, ggml_backend_dev_props *);
    ggml_backend *(*init_backend)(ggml_backend_device *, const char *parameters);
    ggml_backend_buffer_type *(*get_buffer_type)(ggml_backend_device *);
    ggml_backend_buffer_type *(*get_host_buffer_type)(ggml_backend_device *);
    any_function buffer_from_host_ptr;
    bool (*supports_op)(ggml_backend_device *, const ggml_tensor *);
    bool (*supports_buft)(ggml_backend_device *, ggml_backend_buffer_type *);
    bool (*offload_op)(ggml_backend_device *, const ggml_tensor *);
    ggml_backend_event *(*event_new)(ggml_backend_device *);
    void (*event_free)(ggml_backend_device *, ggml_backend_event *);
    void (*event_synchronize)(ggml_backend_device *, ggml_backend_event *);
    ggml_backend_reg *reg;
    void *context;
};

struct ggml_backend_reg {
    int api_version;
    const char *(*get_name)(ggml_backend_reg *);
    size_t (*get_device_count)(ggml_backend_reg *);
    ggml_backend_device *(*get_device)(ggml_backend_reg *, size_t index);
    void *(*get_proc_address)(ggml_backend_reg *, const char *name);
    void *context;
};

/* Functions that get_proc_address may give. Their lists end with NULL. */
#define SET_N_THREADS "ggml_backend_set_n_threads"
#define GET_EXTRA_BUFTS "ggml_backend_dev_get_extra_bufts"
#define GET_FEATURES "ggml_backend_get_features"
typedef struct ggml_backend_feature {
    const char *name, *value;
} ggml_backend_feature;
typedef ggml_backend_feature *ggml_backend_get_features_t(ggml_backend_reg *);
typedef void ggml_backend_set_n_threads_t(ggml_backend *, int threads);
typedef ggml_backend_buffer_type **ggml_backend_dev_get_extra_bufts_t(ggml_backend_device *);

/* ---- What the plug-in exports ---- */

#define PLUGIN_NAME "Packmul" /* of its registry */

#define STOCK_CUDA "CUDA" /* that of llama.cpp's back end, whose devices we wrap */

/* ggml calls it to load a back end. NULL declines. */
__attribute__((visibility("default"))) ggml_backend_reg *ggml_backend_init(void);
/* These stand in front of ggml's own if the plug-in is preloaded: see preload.c. */
__attribute__((visibility("default"))) size_t ggml_backend_reg_count(void);
__attribute__((visibility("default"))) ggml_backend_device *
ggml_backend_dev_by_name(const char *name);

#endif
