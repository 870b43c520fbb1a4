/* The ggml that has loaded the plug-in: its version, its functions and its numbers for ops. */
#ifndef PLUGIN_HOST_H
#define PLUGIN_HOST_H

#include "abi.h"
#include "basics.h"

/* The ops that our C code tells apart, by ggml's names. Their numbers move between its versions.
 * Those in the tables of gpu/shaders/interface.h need not be here. */
/* clang-format off */
#define KNOWN_OPS(X) \
    X(NONE) X(VIEW) X(RESHAPE) X(PERMUTE) X(TRANSPOSE) X(MUL_MAT) X(MUL_MAT_ID) \
    X(GET_ROWS) X(SET_ROWS) X(DUP) X(CPY) X(CONT) X(REPEAT) X(CONCAT) X(ADD) X(ADD_ID) X(MUL) X(DIV) \
    X(SCALE) X(CLAMP) X(UNARY) X(GLU) X(NORM) X(RMS_NORM) X(L2_NORM) X(SUM_ROWS) X(MEAN) X(CUMSUM) \
    X(SOFT_MAX) X(ARGSORT) X(ARGMAX) X(TOP_K) X(ROPE) X(ROPE_BACK) X(FLASH_ATTN_EXT) \
    X(LIGHTNING_INDEXER) X(TOP_K_MASK) X(SSM_CONV) X(SSM_SCAN) X(GATED_DELTA_NET) \
    X(OPT_STEP_ADAMW)
#define AS_ENUMERATOR(name) OP_##name,
typedef enum op { OP_UNKNOWN, KNOWN_OPS(AS_ENUMERATOR) OP_COUNT } op;
/* clang-format on */

enum { MAX_GGML_OPS = 256, MAX_GGML_TYPES = 64 };

typedef struct host {
    /* Whether buffer types, and buffers, have the longer tables of version 3 of the interface. */
    bool has_alloc_buffer_n, has_set_tensor_n;
    bool has_mmap_support; /* in ggml_backend_dev_props */
    op ops[MAX_GGML_OPS];
    /* The library's names for ggml's types; NULL where it has none. */
    const char *formats[MAX_GGML_TYPES];

    /* ggml's functions, without the prefix ggml_ or ggml_backend_. */
    void (*log)(int level, const char *format, ...);
    const char *(*op_desc)(const ggml_tensor *); /* for UNARY and GLU, the function's name */
    size_t (*nbytes)(const ggml_tensor *);
    size_t (*type_size)(int type); /* of a block */
    int64_t (*blck_size)(int type);
    any_function buffer_init; /* its type depends on has_set_tensor_n */
    void (*buffer_free)(ggml_backend_buffer *);
    ggml_backend_buffer_type *(*cpu_buffer_type)(void);
    bool (*buft_is_host)(ggml_backend_buffer_type *);
    bool (*buft_is_meta)(ggml_backend_buffer_type *);
    size_t (*dev_count)(void);
    ggml_backend_device *(*dev_get)(size_t index);
    ggml_backend_device *(*dev_by_type)(int type);
    void (*device_register)(ggml_backend_device *);
    void (*unload)(ggml_backend_reg *);
} host;

/* Constant once host_attach() has succeeded. */
extern host ggml;

/* `caller` is an address in the code that loads us. Fails for a ggml that is not supported, and for
 * any but the first of several in one process. */
pm_status host_attach(const void *caller, pm_error *error);

/* In a library, or else among the global symbols. `function` points to a pointer to a function. */
bool host_look_up(void *library, const char *name, void *function);

/* A pm_log_fn that writes to ggml's log. */
void host_log(void *unused, pm_log_level level, const char *message);

/* One of the optional functions of a device's registry, or NULL. */
void *host_proc_address(ggml_backend_device *dev, const char *name);

buffer_fields *fields_of(const ggml_backend_buffer *buffer);

#endif
