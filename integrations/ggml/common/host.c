#include "host.h"

#include <dlfcn.h>

host ggml;

#define SUPPORTED_VERSIONS "0.12 to 1.0"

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
    if (!(major == 0 && minor >= 12) && !(major == 1 && minor == 0))
        return FAIL(error, PM_ERROR_UNSUPPORTED,
                    "this program has ggml %.40s, and the plug-in supports " SUPPORTED_VERSIONS,
                    version());
    if (tensor_overhead() != TENSOR_OVERHEAD)
        return FAIL(error, PM_ERROR_UNSUPPORTED,
                    "this ggml was built with other limits: a tensor takes %zu bytes, not %d",
                    tensor_overhead(), TENSOR_OVERHEAD);
    ggml.has_mmap_support = major > 0 || minor >= 20;
    return PM_OK;
}

static size_t buffer_table_bytes(void) {
    return ggml.has_set_tensor_n ? sizeof(ggml_backend_buffer_i_v3)
                                 : sizeof(ggml_backend_buffer_i_v2);
}

/* llama.cpp changes its ggml between releases, so the version does not settle the tables. Two new
 * functions tell which of them have grown. Then ggml is asked for the field that follows each
 * table, in a mock object whose every word holds its own offset, and the answer must be our offset.
 */
static pm_status check_tables(void *library, pm_error *error) {
    any_function found;
    ggml.has_alloc_buffer_n = host_look_up(library, "ggml_backend_buft_alloc_buffer_n", &found);
    ggml.has_set_tensor_n = host_look_up(library, "ggml_backend_tensor_set_n", &found);
    const struct {
        const char *table, *getter;
        size_t offset;
    } checks[] = {{"ggml_backend_buffer_type_i", "ggml_backend_buft_get_device",
                   ggml.has_alloc_buffer_n ? offsetof(ggml_backend_buffer_type_v3, device)
                                           : offsetof(ggml_backend_buffer_type_v2, device)},
                  {"ggml_backend_buffer_i", "ggml_backend_buffer_get_type", buffer_table_bytes()},
                  {"ggml_backend_i", "ggml_backend_get_device", offsetof(ggml_backend, device)},
                  {"ggml_backend_device_i", "ggml_backend_dev_backend_reg",
                   offsetof(ggml_backend_device, reg)}};
    uintptr_t mock[128];
    for (size_t i = 0; i < COUNT(mock); i++) mock[i] = i * sizeof *mock;
    for (size_t i = 0; i < COUNT(checks); i++) {
        void *(*getter)(void *);
        TRY(require(library, checks[i].getter, (void *)&getter, error));
        if ((uintptr_t)getter(mock) != checks[i].offset)
            return FAIL(error, PM_ERROR_UNSUPPORTED,
                        "this ggml's %s has another length than in the versions that the plug-in "
                        "knows",
                        checks[i].table);
    }
    return PM_OK;
}

/* ggml has no count of its ops and checks no bounds, but all that we know come before GLU. */
static pm_status learn_ops(void *library, pm_error *error) {
#define AS_NAME(name) #name,
    static const char *const names[OP_COUNT] = {"", KNOWN_OPS(AS_NAME)};
    const char *(*op_name)(int);
    TRY(require(library, "ggml_op_name", (void *)&op_name, error));
    for (int number = 0; number < MAX_GGML_OPS; number++) {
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
            format.ggml_type >= 0 && format.ggml_type < MAX_GGML_TYPES)
            ggml.formats[format.ggml_type] = pm_format_name(i);
    }
}

static pm_status attach(void *library, pm_error *error) {
    static any_function attached; /* a function that tells one ggml from another */
    any_function own;
    host_look_up(library, "ggml_version", (void *)&own);
    if (attached)
        return attached == own ? PM_OK
                               : FAIL(error, PM_ERROR_UNSUPPORTED,
                                      "it already serves another ggml in this process");
    TRY(check_version(library, error));
    TRY(check_tables(library, error));
    const struct {
        const char *name;
        void *function;
    } needed[] = {{"ggml_log_internal", (void *)&ggml.log},
                  {"ggml_op_desc", (void *)&ggml.op_desc},
                  {"ggml_nbytes", (void *)&ggml.nbytes},
                  {"ggml_type_size", (void *)&ggml.type_size},
                  {"ggml_blck_size", (void *)&ggml.blck_size},
                  {"ggml_backend_buffer_init", (void *)&ggml.buffer_init},
                  {"ggml_backend_buffer_free", (void *)&ggml.buffer_free},
                  {"ggml_backend_cpu_buffer_type", (void *)&ggml.cpu_buffer_type},
                  {"ggml_backend_buft_is_host", (void *)&ggml.buft_is_host},
                  {"ggml_backend_buft_is_meta", (void *)&ggml.buft_is_meta},
                  {"ggml_backend_dev_count", (void *)&ggml.dev_count},
                  {"ggml_backend_dev_get", (void *)&ggml.dev_get},
                  {"ggml_backend_dev_by_type", (void *)&ggml.dev_by_type},
                  {"ggml_backend_device_register", (void *)&ggml.device_register},
                  {"ggml_backend_unload", (void *)&ggml.unload}};
    for (size_t i = 0; i < COUNT(needed); i++)
        TRY(require(library, needed[i].name, needed[i].function, error));
    learn_formats();
    TRY(learn_ops(library, error));
    attached = own;
    return PM_OK;
}

pm_status host_attach(const void *caller, pm_error *error) {
    void *library = open_library_of(caller);
    pm_status status = attach(library, error);
    if (library) dlclose(library);
    return status;
}

void host_log(void *unused, pm_log_level level, const char *message) {
    static const int levels[] = {[PM_LOG_ERROR] = GGML_LOG_LEVEL_ERROR,
                                 [PM_LOG_WARNING] = GGML_LOG_LEVEL_WARN,
                                 [PM_LOG_INFO] = GGML_LOG_LEVEL_DEBUG};
    (void)unused;
    /* Our notes are for those who ask llama.cpp for all of its log. The debugging lines, one for
     * each product, would drown even that. */
    if (level != PM_LOG_DEBUG) ggml.log(levels[level], "packmul: %s\n", message);
}

void *host_proc_address(ggml_backend_device *dev, const char *name) {
    ggml_backend_reg *reg = dev->reg;
    return reg && reg->get_proc_address ? reg->get_proc_address(reg, name) : NULL;
}

buffer_fields *fields_of(const ggml_backend_buffer *buffer) {
    return (buffer_fields *)((const char *)buffer + buffer_table_bytes());
}
