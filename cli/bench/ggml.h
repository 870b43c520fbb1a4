/* The part of ggml's interface that the benchmark calls, in a library found at run time. Its
 * structs stay opaque, so that one declaration serves all the supported versions. */
#ifndef CLI_BENCH_GGML_H
#define CLI_BENCH_GGML_H

#include "packmul.h"

typedef struct ggml_context ggml_context;
typedef struct ggml_tensor ggml_tensor;
typedef struct ggml_graph ggml_graph;
typedef struct ggml_backend ggml_backend;
typedef struct ggml_device ggml_device;
typedef struct ggml_registry ggml_registry;
typedef struct ggml_buffer ggml_buffer;
typedef struct ggml_buffer_type ggml_buffer_type;

typedef struct ggml_init_params {
    size_t size;
    void *memory;
    bool no_data;
} ggml_init_params;

enum { GGML_F32 = 0, GGML_I32 = 26, GGML_CPU_DEVICE = 0, GGML_WEIGHTS_USAGE = 1 };

/* X(result, name without "ggml_", parameters) */
/* clang-format off */
#define GGML_FUNCTIONS(X)                                                                          \
    X(const char *, version, (void))                                                               \
    X(void, log_set, (void (*)(int, const char *, void *), void *))                                \
    X(ggml_context *, init, (ggml_init_params))                                                    \
    X(void, free, (ggml_context *))                                                                \
    X(size_t, nbytes, (const ggml_tensor *))                                                       \
    X(ggml_tensor *, new_tensor_3d, (ggml_context *, int, int64_t, int64_t, int64_t))              \
    X(ggml_tensor *, mul_mat, (ggml_context *, ggml_tensor *, ggml_tensor *))                      \
    X(ggml_tensor *, mul_mat_id, (ggml_context *, ggml_tensor *, ggml_tensor *, ggml_tensor *))    \
    X(ggml_graph *, new_graph, (ggml_context *))                                                   \
    X(void, build_forward_expand, (ggml_graph *, ggml_tensor *))                                   \
    X(void, backend_load_all_from_path, (const char *))                                            \
    X(size_t, backend_dev_count, (void))                                                           \
    X(ggml_device *, backend_dev_get, (size_t))                                                    \
    X(const char *, backend_dev_name, (ggml_device *))                                             \
    X(const char *, backend_dev_description, (ggml_device *))                                      \
    X(int, backend_dev_type, (ggml_device *))                                                      \
    X(ggml_registry *, backend_dev_backend_reg, (ggml_device *))                                   \
    X(const char *, backend_reg_name, (ggml_registry *))                                           \
    X(void *, backend_reg_get_proc_address, (ggml_registry *, const char *))                       \
    X(ggml_backend *, backend_dev_init, (ggml_device *, const char *))                             \
    X(ggml_buffer_type *, backend_dev_buffer_type, (ggml_device *))                                \
    X(bool, backend_dev_supports_op, (ggml_device *, const ggml_tensor *))                         \
    X(void, backend_free, (ggml_backend *))                                                        \
    X(size_t, backend_buft_get_alloc_size, (ggml_buffer_type *, const ggml_tensor *))              \
    X(ggml_buffer *, backend_buft_alloc_buffer, (ggml_buffer_type *, size_t))                      \
    X(void *, backend_buffer_get_base, (ggml_buffer *))                                            \
    X(void, backend_buffer_set_usage, (ggml_buffer *, int))                                        \
    X(void, backend_buffer_free, (ggml_buffer *))                                                  \
    X(int, backend_tensor_alloc, (ggml_buffer *, ggml_tensor *, void *))                           \
    X(void, backend_tensor_set, (ggml_tensor *, const void *, size_t, size_t))                     \
    X(void, backend_tensor_get, (const ggml_tensor *, void *, size_t, size_t))                     \
    X(int, backend_graph_compute, (ggml_backend *, ggml_graph *))
/* clang-format on */

typedef struct ggml_api {
#define GGML_FIELD(result, name, parameters) result(*name) parameters; // NOLINT
    GGML_FUNCTIONS(GGML_FIELD)
#undef GGML_FIELD
} ggml_api;

/* The library with one of its devices open. It stays loaded: its back ends cannot be unloaded. */
typedef struct ggml_library {
    ggml_api api;
    char path[4096];
    int type_count; /* a higher type makes it abort */
    bool verbose;
    const char *hardware; /* the name of our device */
    /* Lists: what its kernels use, in its own words, and which of our device's features they leave
     * unused. Both are empty if it does not tell. */
    char features[512], lacks[128];
    ggml_device *device;
    ggml_backend *backend;
    /* Ends with NULL, or is NULL: where the CPU keeps weights that it repacks. */
    ggml_buffer_type **repacking;
} ggml_library;

/* Opens the device that is the same hardware as `ours`. `folder` may be NULL. Returns an exit
 * status, having reported any failure. */
int ggml_open(ggml_library *self, const char *folder, const pm_device_info *ours, size_t threads,
              bool verbose);
void ggml_close(ggml_library *self);

#endif
