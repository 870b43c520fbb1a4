/* The ggml that has loaded the plug-in: its version, its functions and its numbers for ops. */
#ifndef PLUGIN_HOST_H
#define PLUGIN_HOST_H

#include "abi.h"
#include "basics.h"

/* The ops that we know, by ggml's names. Their numbers move between its versions. */
/* clang-format off */
#define KNOWN_OPS(X) \
    X(NONE) X(VIEW) X(RESHAPE) X(PERMUTE) X(TRANSPOSE) X(MUL_MAT) X(MUL_MAT_ID) \
    X(GET_ROWS) X(SET_ROWS) X(DUP) X(CPY) X(CONT) X(ADD) X(SUB) X(MUL) X(DIV) X(SCALE) X(CLAMP) \
    X(UNARY) X(GLU) X(NORM) X(RMS_NORM) X(SUM_ROWS) X(SOFT_MAX) X(ROPE) X(ARGSORT) \
    X(FLASH_ATTN_EXT)
#define AS_ENUMERATOR(name) OP_##name,
typedef enum op { OP_UNKNOWN, KNOWN_OPS(AS_ENUMERATOR) OP_COUNT } op;
/* clang-format on */

enum { MOST_GGML_OPS = 256, MOST_GGML_TYPES = 64 };

typedef struct host {
    int interface_version;
    bool asks_about_mappings; /* gg_device_properties.loads_from_mappings */
    op ops[MOST_GGML_OPS];
    const char
        *formats[MOST_GGML_TYPES]; /* the library's names for types; NULL where it has none */

    void (*log)(int level, const char *format, ...);
    const char *(*describe_op)(const gg_tensor *); /* for UNARY and GLU, the function's name */
    size_t (*tensor_bytes)(const gg_tensor *);
    size_t (*type_size)(int type); /* of a block */
    int64_t (*block_length)(int type);
    gg_unused new_buffer; /* its type depends on the interface's version */
    gg_buffer_type *(*cpu_buffer_type)(void);
    bool (*is_host_memory)(gg_buffer_type *);

    /* NULL in a program that has ggml's base library alone. */
    size_t (*registry_count)(void);
    gg_registry *(*registry_at)(size_t index);
    void (*unload)(gg_registry *);
} host;

/* Constant once host_attach() has succeeded. */
extern host ggml;

/* `caller` is an address in the code that loads us. Fails for a ggml that is not supported. */
pm_status host_attach(const void *caller, pm_error *error);

/* In a library, or else among the global symbols. `function` points to a pointer to a function. */
bool host_look_up(void *library, const char *name, void *function);

/* A pm_log_fn that writes to ggml's log. */
void host_log(void *unused, pm_log_level level, const char *message);

gg_buffer_fields *fields_of(const gg_buffer *buffer);

#endif
