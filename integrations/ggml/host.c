#include "host.h"

#include <dlfcn.h>

host ggml;

#define SUPPORTED_VERSIONS "0.12 to 0.21, and 1.0"

/* A host that was itself opened with dlopen, as by Python, keeps its symbols out of the global
 * scope. Those of the caller's library and of its dependencies can still be had by its handle. */
static void *open_library_of(const void *address) {
    Dl_info place;
    return dladdr(address, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

bool host_look_up(void *library, const char *name, void *function) {
    void *found = library ? dlsym(library, name) : NULL;
    if (!found) found = dlsym(RTLD_DEFAULT, name);
    memcpy(function, (const void *)&found, sizeof found);
    return found;
}

static pm_status require(void *library, const char *name, void *function, pm_error *error) {
    if (host_look_up(library, name, function)) return PM_OK;
    return FAIL(error, PM_ERROR_UNSUPPORTED,
                "this program does not export %s. The plug-in needs ggml " SUPPORTED_VERSIONS
                ", as a shared library",
                name);
}

/* ggml's own number for the interface is no guard: it has stayed the same while tables changed. */
static pm_status check_version(void *library, pm_error *error) {
    const char *(*version)(void);
    size_t (*tensor_overhead)(void);
    TRY(require(library, "ggml_version", (void *)&version, error));
    TRY(require(library, "ggml_tensor_overhead", (void *)&tensor_overhead, error));
    char *rest;
    long major = strtol(version(), &rest, 10);
    long minor = *rest == '.' ? strtol(rest + 1, NULL, 10) : -1;
    if (!(major == 0 && minor >= 12 && minor <= 21) && !(major == 1 && minor == 0))
        return FAIL(error, PM_ERROR_UNSUPPORTED,
                    "this program has ggml %.40s, and the plug-in supports " SUPPORTED_VERSIONS,
                    version());
    if (tensor_overhead() != GG_TENSOR_OVERHEAD)
        return FAIL(error, PM_ERROR_UNSUPPORTED,
                    "this ggml was built with other limits: a tensor takes %zu bytes, not %d",
                    tensor_overhead(), GG_TENSOR_OVERHEAD);
    ggml.interface_version = major == 0 ? 2 : 3;
    ggml.asks_about_mappings = major > 0 || minor >= 20;
    return PM_OK;
}

/* ggml has no count of its ops and checks no bounds, but GLU is the last in all these versions. */
static pm_status learn_ops(void *library, pm_error *error) {
#define AS_NAME(name) #name,
    static const char *const names[OP_COUNT] = {"", KNOWN_OPS(AS_NAME)};
    const char *(*op_name)(int);
    TRY(require(library, "ggml_op_name", (void *)&op_name, error));
    for (int number = 0; number < MOST_GGML_OPS; number++) {
        for (op known = OP_NONE; known < OP_COUNT; known++) {
            if (strcmp(op_name(number), names[known]) == 0) ggml.ops[number] = known;
        }
        if (ggml.ops[number] == OP_GLU) break;
    }
    return PM_OK;
}

static void learn_formats(void) {
    for (size_t i = 0; pm_format_name(i); i++) {
        pm_format_info format = PM_INIT(pm_format_info);
        if (pm_format_describe(pm_format_name(i), &format, NULL) == PM_OK &&
            format.ggml_type >= 0 && format.ggml_type < MOST_GGML_TYPES)
            ggml.formats[format.ggml_type] = pm_format_name(i);
    }
}

static pm_status attach(void *library, pm_error *error) {
    TRY(check_version(library, error));
    TRY(require(library, "ggml_log_internal", (void *)&ggml.log, error));
    TRY(require(library, "ggml_op_desc", (void *)&ggml.describe_op, error));
    TRY(require(library, "ggml_nbytes", (void *)&ggml.tensor_bytes, error));
    TRY(require(library, "ggml_type_size", (void *)&ggml.type_size, error));
    TRY(require(library, "ggml_blck_size", (void *)&ggml.block_length, error));
    TRY(require(library, "ggml_backend_buffer_init", (void *)&ggml.new_buffer, error));
    TRY(require(library, "ggml_backend_cpu_buffer_type", (void *)&ggml.cpu_buffer_type, error));
    TRY(require(library, "ggml_backend_buft_is_host", (void *)&ggml.is_host_memory, error));
    if (host_look_up(library, "ggml_backend_reg_get", (void *)&ggml.registry_at) &&
        host_look_up(library, "ggml_backend_unload", (void *)&ggml.unload))
        host_look_up(library, "ggml_backend_reg_count", (void *)&ggml.registry_count);
    learn_formats();
    return learn_ops(library, error);
}

pm_status host_attach(const void *caller, pm_error *error) {
    void *library = open_library_of(caller);
    pm_status status = attach(library, error);
    if (library) dlclose(library);
    return status;
}

void host_log(void *unused, pm_log_level level, const char *message) {
    static const int levels[] = {[PM_LOG_ERROR] = GG_LOG_ERROR,
                                 [PM_LOG_WARNING] = GG_LOG_WARNING,
                                 [PM_LOG_INFO] = GG_LOG_INFO};
    (void)unused;
    /* The debugging lines, one for each product, would drown llama.cpp's own. */
    if (level != PM_LOG_DEBUG) ggml.log(levels[level], "packmul: %s\n", message);
}

gg_buffer_fields *fields_of(const gg_buffer *buffer) {
    size_t table =
        ggml.interface_version == 2 ? sizeof(gg_buffer_calls_2) : sizeof(gg_buffer_calls_3);
    return (gg_buffer_fields *)((const char *)buffer + table);
}
