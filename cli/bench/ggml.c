#include "ggml.h"

#include "report.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define VERSION(major, minor, patch) ((major)*1000000L + (minor)*1000L + (patch))

enum { GGML_LOG_ERROR = 4 };

static const char *const LIBRARY_NAMES[] = {"libggml.so.0", "libggml.so", "libggml.dylib"};

/* An installed ggml may have no run path, and then finds its own parts only if they are loaded. */
static void load_parts(const char *folder) {
    static const char *const parts[] = {"base", "cpu", "blas", "vulkan", "rpc"};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/libggml-%s.so.0", folder, parts[i]);
        dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
}

/* Keeps in `why` the complaint about a library that exists, or else about the first name. */
static void *open_in(const char *folder, char *why, size_t why_size) {
    for (size_t i = 0; i < COUNT_OF(LIBRARY_NAMES); i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s%s%s", folder, *folder ? "/" : "", LIBRARY_NAMES[i]);
        void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (!handle && *folder && access(path, F_OK) == 0) {
            load_parts(folder);
            handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        }
        if (handle) return handle;
        const char *message = dlerror();
        if (message && (!*why || !strstr(message, LIBRARY_NAMES[i])))
            snprintf(why, why_size, "%s", message);
    }
    return NULL;
}

static void *open_under(const char *prefix, char *why, size_t why_size) {
    char folder[2048];
    if (!prefix || !*prefix) return NULL;
    snprintf(folder, sizeof folder, "%s/lib", prefix);
    return open_in(folder, why, why_size);
}

static int find_library(const char *folder, void **handle) {
    char why[1024] = "";
    if (!folder) folder = getenv("PACKMUL_GGML_DIR");
    if (folder && *folder) {
        *handle = open_in(folder, why, sizeof why);
        if (!*handle) *handle = open_under(folder, why, sizeof why);
        return *handle ? STATUS_OK : FAIL("cannot load ggml from '%s': %s", folder, why);
    }
    *handle = open_in("", why, sizeof why);
    const char *prefixes[] = {getenv("CONDA_PREFIX"), "/usr/local", "/opt/homebrew",
                              "/home/linuxbrew/.linuxbrew"};
    for (size_t i = 0; !*handle && i < COUNT_OF(prefixes); i++)
        *handle = open_under(prefixes[i], why, sizeof why);
    if (*handle) return STATUS_OK;
    return FAIL("cannot load ggml (%s); install llama.cpp, or name the folder of its libggml with "
                "--ggml-dir or $PACKMUL_GGML_DIR",
                why);
}

static int bind_functions(ggml_library *self, void *handle) {
    static const struct {
        const char *name;
        size_t offset;
    } functions[] = {
#define GGML_ENTRY(result, name, parameters) {"ggml_" #name, offsetof(ggml_api, name)},
        GGML_FUNCTIONS(GGML_ENTRY)
#undef GGML_ENTRY
    };
    Dl_info where;
    void *own = dlsym(handle, "ggml_backend_dev_count");
    snprintf(self->path, sizeof self->path, "%s",
             own && dladdr(own, &where) ? where.dli_fname : "libggml");
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        void *address = dlsym(handle, functions[i].name);
        if (!address)
            return FAIL("'%s' has no %s; ggml 0.9.4 or later is needed", self->path,
                        functions[i].name);
        memcpy((char *)&self->api + functions[i].offset, &address, sizeof address);
    }
    return STATUS_OK;
}

static int check_version(ggml_library *self) {
    char *rest;
    const char *text = self->api.version();
    long major = strtol(text, &rest, 10);
    long minor = *rest == '.' ? strtol(rest + 1, &rest, 10) : 0;
    long patch = *rest == '.' ? strtol(rest + 1, &rest, 10) : 0;
    if (major != 0 || minor < 0 || minor > 999 || patch < 0 || patch > 999 ||
        VERSION(0, minor, patch) < VERSION(0, 9, 4))
        return FAIL("'%s' is ggml %s; versions from 0.9.4 and below 1 are supported", self->path,
                    text);
    self->type_count = minor >= 16 ? 43 : minor >= 10 ? 42 : 40;
    return STATUS_OK;
}

static void log_all(int level, const char *text, void *user) {
    (void)level, (void)user;
    int length = (int)strcspn(text, "\n");
    if (length) report(PM_LOG_INFO, "ggml: %.*s", length, text);
}

static void log_errors(int level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_ERROR)
        report(PM_LOG_WARNING, "ggml: %.*s", (int)strcspn(text, "\n"), text);
}

static bool is_same_hardware(const ggml_api *ggml, ggml_device *device,
                             const pm_device_info *ours) {
    if (ours->kind == PM_DEVICE_CPU) return ggml->backend_dev_type(device) == GGML_CPU_DEVICE;
    const char *backend = ggml->backend_reg_name(ggml->backend_dev_backend_reg(device));
    return strcasecmp(backend, ours->backend) == 0 &&
           strcmp(ggml->backend_dev_description(device), ours->name) == 0;
}

static ggml_device *find_device(const ggml_api *ggml, const pm_device_info *ours) {
    for (size_t i = 0; i < ggml->backend_dev_count(); i++)
        if (is_same_hardware(ggml, ggml->backend_dev_get(i), ours)) return ggml->backend_dev_get(i);
    return NULL;
}

/* A build whose back ends are separate modules has them beside the library or the programs. */
static ggml_device *find_or_load_device(const ggml_library *self, const pm_device_info *ours) {
    static const char *const places[] = {"", "/ggml", "/ggml/backends0", "/../bin", "/../libexec"};
    const char *slash = strrchr(self->path, '/');
    ggml_device *device = find_device(&self->api, ours);
    for (size_t i = 0; !device && slash && i < COUNT_OF(places); i++) {
        char folder[sizeof self->path + 32];
        snprintf(folder, sizeof folder, "%.*s%s", (int)(slash - self->path), self->path, places[i]);
        self->api.backend_load_all_from_path(folder);
        device = find_device(&self->api, ours);
    }
    if (device) return device;
    self->api.backend_load_all_from_path(NULL);
    return find_device(&self->api, ours);
}

static int refuse_devices(const ggml_library *self, const pm_device_info *ours) {
    char names[2048] = "";
    for (size_t i = 0; i < self->api.backend_dev_count(); i++) {
        ggml_device *device = self->api.backend_dev_get(i);
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s (%s)", i ? ", " : "",
                 self->api.backend_dev_name(device), self->api.backend_dev_description(device));
    }
    return FAIL("'%s' has no %s device '%s'; it has %s%s", self->path, ours->backend, ours->name,
                *names ? names : "none",
                ours->kind == PM_DEVICE_SOFTWARE_GPU
                    ? ". It takes a software driver only with GGML_VK_VISIBLE_DEVICES=N"
                    : "");
}

static void set_up_cpu(ggml_library *self, size_t threads) {
    void (*set_threads)(ggml_backend *, int);
    ggml_buffer_type **(*extra_types)(ggml_device *);
    ggml_registry *registry = self->api.backend_dev_backend_reg(self->device);
    void *address = self->api.backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    memcpy(&set_threads, &address, sizeof address);
    if (set_threads) set_threads(self->backend, (int)threads);
    address = self->api.backend_reg_get_proc_address(registry, "ggml_backend_dev_get_extra_bufts");
    memcpy(&extra_types, &address, sizeof address);
    if (extra_types) self->repacking = extra_types(self->device);
}

int ggml_open(ggml_library *self, const char *folder, const pm_device_info *ours, size_t threads,
              bool verbose) {
    void *handle;
    *self = (ggml_library){0};
    TRY(find_library(folder, &handle));
    TRY(bind_functions(self, handle));
    TRY(check_version(self));
    self->api.log_set(verbose ? log_all : log_errors, NULL);
    self->device = find_or_load_device(self, ours);
    if (!self->device) return refuse_devices(self, ours);
    self->backend = self->api.backend_dev_init(self->device, NULL);
    if (!self->backend)
        return FAIL("ggml cannot open %s", self->api.backend_dev_name(self->device));
    if (ours->kind == PM_DEVICE_CPU) set_up_cpu(self, threads);
    return STATUS_OK;
}

void ggml_close(ggml_library *self) {
    if (self->backend) self->api.backend_free(self->backend);
    self->backend = NULL;
}
