/* The binary interface between ggml and a back end. ggml does not install the header for most of
 * it, so it is declared here, with ggml's names for the fields that we use. host.c checks the
 * version, and the lengths of the tables, before any is used. */
#ifndef PLUGIN_ABI_H
#define PLUGIN_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct gg_buffer gg_buffer;
typedef struct gg_buffer_type gg_buffer_type; /* its layout is one of the two below */
typedef struct gg_backend gg_backend;
typedef struct gg_device gg_device;
typedef struct gg_reg gg_reg;

/* An entry of a table that we leave empty. */
typedef void (*gg_unused)(void);

enum { GG_SUCCESS = 0, GG_FAILED = -1, GG_ALLOCATION_FAILED = -2 };
enum { GG_LOG_DEBUG = 1, GG_LOG_INFO, GG_LOG_WARNING, GG_LOG_ERROR };
enum { GG_DEVICE_CPU, GG_DEVICE_GPU, GG_DEVICE_INTEGRATED_GPU, GG_DEVICE_ACCELERATOR };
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
    int32_t op_params[GG_PARAMETERS];
    int32_t flags;
    struct gg_tensor *src[GG_SOURCES];
    struct gg_tensor *view_src; /* the owner of its memory, if that is another tensor */
    size_t view_offs;
    char *data;
    char name[64];
    void *extra;
    char padding[8];
} gg_tensor;

/* A part of a graph shares the counts of uses with the whole. */
typedef struct gg_graph {
    int size, n_nodes, n_leafs;
    gg_tensor **nodes, **grads, **grad_accs, **leafs;
    int32_t *use_counts; /* by slot of the hash set */
    struct {
        size_t size;
        uint32_t *used; /* a bit for each slot */
        gg_tensor **keys;
    } visited_hash_set;
    int order;
    uint64_t uid; /* if it is not 0, a graph with the same one has not changed */
} gg_graph;

/* ---- Buffers: the two tables that differ between versions 2 and 3 of the interface ---- */

typedef struct gg_buffer_type_2 {
    const char *(*get_name)(gg_buffer_type *);
    gg_buffer *(*alloc_buffer)(gg_buffer_type *, size_t size);
    size_t (*get_alignment)(gg_buffer_type *);
    size_t (*get_max_size)(gg_buffer_type *);
    size_t (*get_alloc_size)(gg_buffer_type *, const gg_tensor *);
    gg_unused is_host;
    gg_device *device;
    void *context;
} gg_buffer_type_2;

typedef struct gg_buffer_type_3 {
    const char *(*get_name)(gg_buffer_type *);
    gg_buffer *(*alloc_buffer)(gg_buffer_type *, size_t size);
    gg_unused alloc_buffer_n;
    size_t (*get_alignment)(gg_buffer_type *);
    size_t (*get_max_size)(gg_buffer_type *);
    size_t (*get_alloc_size)(gg_buffer_type *, const gg_tensor *);
    gg_unused get_alloc_size_n, is_host;
    gg_device *device;
    void *context;
} gg_buffer_type_3;

typedef struct gg_buffer_i_2 {
    void (*free_buffer)(gg_buffer *);
    void *(*get_base)(gg_buffer *);
    gg_unused init_tensor;
    void (*memset_tensor)(gg_buffer *, gg_tensor *, uint8_t value, size_t offset, size_t size);
    void (*set_tensor)(gg_buffer *, gg_tensor *, const void *data, size_t offset, size_t size);
    void (*get_tensor)(gg_buffer *, const gg_tensor *, void *data, size_t offset, size_t size);
    gg_unused set_tensor_2d, get_tensor_2d, cpy_tensor;
    void (*clear)(gg_buffer *, uint8_t value);
    gg_unused reset;
} gg_buffer_i_2;

typedef struct gg_buffer_i_3 {
    gg_buffer_i_2 older;
    gg_unused set_tensor_n, get_tensor_n, cpy_tensor_n;
} gg_buffer_i_3;

/* What follows the table in a gg_buffer. */
typedef struct gg_buffer_fields {
    gg_buffer_type *buft;
    void *context;
    size_t size;
    int usage;
} gg_buffer_fields;

/* ---- Back ends, devices and their registry ---- */

struct gg_backend {
    const uint8_t *guid; /* 16 bytes */
    const char *(*get_name)(gg_backend *);
    void (*free)(gg_backend *);
    gg_unused asynchronous[6], graph_plans[4];
    int (*graph_compute)(gg_backend *, gg_graph *);
    gg_unused events[2];
    /* It is called before the nodes have memory. Later versions pass a third argument. */
    void (*graph_optimize)(gg_backend *, gg_graph *);
    gg_device *device;
    void *context;
};

typedef struct gg_device_props {
    const char *name, *description;
    size_t memory_free, memory_total;
    int type;
    const char *device_id; /* the PCI address, or NULL */
    bool async, host_buffer, buffer_from_host_ptr, events;
    bool mmap_support; /* since ggml 0.20; before that, this byte is padding */
} gg_device_props;

struct gg_device {
    const char *(*get_name)(gg_device *);
    const char *(*get_description)(gg_device *);
    void (*get_memory)(gg_device *, size_t *free_bytes, size_t *total_bytes);
    int (*get_type)(gg_device *);
    void (*get_props)(gg_device *, gg_device_props *);
    gg_backend *(*init_backend)(gg_device *, const char *parameters);
    gg_buffer_type *(*get_buffer_type)(gg_device *);
    gg_unused get_host_buffer_type, buffer_from_host_ptr;
    bool (*supports_op)(gg_device *, const gg_tensor *);
    bool (*supports_buft)(gg_device *, gg_buffer_type *);
    gg_unused offload_op, events[3];
    gg_reg *reg;
    void *context;
};

struct gg_reg {
    int api_version;
    const char *(*get_name)(gg_reg *);
    size_t (*get_device_count)(gg_reg *);
    gg_device *(*get_device)(gg_reg *, size_t index);
    void *(*get_proc_address)(gg_reg *, const char *name);
    void *context;
};

/* Two functions that get_proc_address may give. The list of buffer types ends with NULL. */
#define GG_SET_N_THREADS "ggml_backend_set_n_threads"
#define GG_GET_EXTRA_BUFTS "ggml_backend_dev_get_extra_bufts"
typedef void gg_set_n_threads(gg_backend *, int threads);
typedef gg_buffer_type **gg_get_extra_bufts(gg_device *);

/* ---- What the plug-in exports ---- */

#define PLUGIN_NAME "Packmul" /* of its registry */

/* ggml calls it to load a back end. NULL declines. */
__attribute__((visibility("default"))) gg_reg *ggml_backend_init(void);
/* It stands in front of ggml's own if the plug-in is preloaded: see preload.c. */
__attribute__((visibility("default"))) size_t ggml_backend_reg_count(void);

#endif
