#include "ggml.h"

#include "base/lists.h"
#include "base/report.h"
#include "base/text.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define VERSION(major, minor, patch) ((major)*1000000L + (minor)*1000L + (patch))

enum { GGML_LOG_ERROR = 4 };

static const char *const SUFFIXES[] = {".so.1", ".so.0", ".so", ".dylib"};

/* For each of our features, those of ggml's that do its job. */
static const struct {
    const char *ours, *theirs;
} COUNTERPARTS[] = {
    {"avx2", "AVX2"},
    {"avx_vnni", "AVX_VNNI,AVX512_VNNI"},
    {"avx512_vnni", "AVX512_VNNI"},
    {"dotprod", "DOTPROD"},
    {"i8mm", "MATMUL_INT8"},
    {"integer_dot", "int dot"},
    {"matrix", "*coopmat*,ARCHS"}, /* Its CUDA back end always uses tensor cores. */
};

/* An installed ggml may have no run path, and then finds its own parts only if they are loaded. */
static void load_parts(const char *folder, const char *suffix) {
    static const char *const parts[] = {"base", "cpu", "blas", "vulkan", "rpc"};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/libggml-%s%s", folder, parts[i], suffix);
        dlopen(path, RTLD_NOW | RTLD_LOCAL);
    }
}

/* Keeps in `why` the complaint about a library that exists, or else about the first name. */
static void *open_in(const char *folder, char *why, size_t why_size) {
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++) {
        char name[32], path[4096];
        snprintf(name, sizeof name, "libggml%s", SUFFIXES[i]);
        snprintf(path, sizeof path, "%s%s%s", folder, *folder ? "/" : "", name);
        void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (!handle && *folder && access(path, F_OK) == 0) {
            load_parts(folder, SUFFIXES[i]);
            handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        }
        if (handle) return handle;
        const char *message = dlerror();
        if (message && (!*why || !strstr(message, name))) snprintf(why, why_size, "%s", message);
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
    bool is_sane =
        major >= 0 && major < 2 && minor >= 0 && minor < 1000 && patch >= 0 && patch < 1000;
    long version = is_sane ? VERSION(major, minor, patch) : 0;
    if (version < VERSION(0, 9, 4))
        return FAIL("'%s' is ggml %s; versions from 0.9.4 and below 2 are supported", self->path,
                    text);
    self->type_count = version >= VERSION(1, 0, 0)    ? 44
                       : version >= VERSION(0, 16, 0) ? 43
                       : version >= VERSION(0, 10, 0) ? 42
                                                      : 40;
    return STATUS_OK;
}

/* The Vulkan back end tells what it was built with only in a line of its log for each device. */
static void note_vulkan_features(ggml_library *self, const char *line) {
    static const char label[] = "| matrix cores: ";
    const char *matrix = strstr(line, label);
    if (!matrix || !strstr(line, self->hardware)) return;
    matrix += strlen(label);
    char kind[32];
    snprintf(kind, sizeof kind, "%.*s", (int)strcspn(matrix, " \n"), matrix);
    snprintf(self->features, sizeof self->features, "%s%s",
             strstr(line, "| int dot: 1") ? "int dot," : "",
             strcmp(kind, "none") == 0 ? "no matrix cores" : kind);
}

static void drop_log(int level, const char *text, void *user) {
    (void)level, (void)text, (void)user;
}

static void take_log(int level, const char *text, void *user) {
    ggml_library *self = user;
    int length = (int)strcspn(text, "\n");
    note_vulkan_features(self, text);
    if (length && (self->verbose || level == GGML_LOG_ERROR))
        report(level == GGML_LOG_ERROR ? PM_LOG_WARNING : PM_LOG_INFO, "ggml: %.*s", length, text);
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

static void ask_features(ggml_library *self) {
    typedef struct ggml_backend_feature {
        const char *name, *value;
    } ggml_backend_feature;
    const ggml_backend_feature *(*get_features)(ggml_registry *);
    ggml_registry *registry = self->api.backend_dev_backend_reg(self->device);
    void *address = self->api.backend_reg_get_proc_address(registry, "ggml_backend_get_features");
    memcpy(&get_features, &address, sizeof address);
    if (!get_features) return;
    for (const ggml_backend_feature *each = get_features(registry); each->name; each++)
        append_item(self->features, sizeof self->features, ",", each->name);
    if (!*self->features) append_item(self->features, sizeof self->features, ",", "none");
}

static bool has_any(const char *list, const char *patterns) {
    for (list_item item; list_next(&list, &item);)
        if (list_matches(patterns, item.text)) return true;
    return false;
}

static void find_lacks(ggml_library *self, const pm_device_info *ours) {
    for (size_t i = 0; *self->features && i < COUNT_OF(COUNTERPARTS); i++)
        if (has_any(ours->features, COUNTERPARTS[i].ours) &&
            !has_any(self->features, COUNTERPARTS[i].theirs))
            append_item(self->lacks, sizeof self->lacks, ",", COUNTERPARTS[i].ours);
    if (*self->lacks)
        report(PM_LOG_WARNING,
               "this ggml does without %s, which packmul uses here, so the ratios may flatter "
               "packmul; compare with a build that has it, or give --disable %s",
               self->lacks, self->lacks);
}

int ggml_open(ggml_library *self, const char *folder, const pm_device_info *ours, size_t threads,
              bool verbose) {
    void *handle;
    *self = (ggml_library){.verbose = verbose, .hardware = ours->name};
    TRY(find_library(folder, &handle));
    TRY(bind_functions(self, handle));
    TRY(check_version(self));
    self->api.log_set(take_log, self);
    self->device = find_or_load_device(self, ours);
    if (!self->device) return refuse_devices(self, ours);
    self->backend = self->api.backend_dev_init(self->device, NULL);
    if (!self->backend)
        return FAIL("ggml cannot open %s", self->api.backend_dev_name(self->device));
    if (ours->kind == PM_DEVICE_CPU) set_up_cpu(self, threads);
    ask_features(self);
    find_lacks(self, ours);
    return STATUS_OK;
}

void ggml_close(ggml_library *self) {
    if (self->backend) self->api.backend_free(self->backend);
    self->backend = NULL;
    /* The library outlives `self`, and may log as the process ends. */
    if (self->api.log_set) self->api.log_set(drop_log, NULL);
}
