/* The places where users have NVRTC. */
#include "backends/cuda/nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OLDEST_MAJOR = 12 };

typedef struct search {
    int newest_major; /* A driver runs the code of its own major version and of older ones. */
    pm_path *path;
} search;

static bool ask_loader(const search *self, int flags) {
    for (int major = self->newest_major; major >= OLDEST_MAJOR; major--) {
        char name[32];
        snprintf(name, sizeof name, "libnvrtc.so.%d", major);
        void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL | flags);
        if (!library) continue;
        Dl_info info;
        bool found = dladdr(dlsym(library, "nvrtcVersion"), &info);
        if (found) snprintf(self->path->text, sizeof self->path->text, "%s", info.dli_fname);
        dlclose(library);
        if (found) return true;
    }
    return false;
}

/* The folder is the first `length` bytes of `root`, and then `rest`. */
static bool look_in(const search *self, const char *root, size_t length, const char *rest) {
    if (length == 0 || length >= sizeof self->path->text) return false;
    for (int major = self->newest_major; major >= OLDEST_MAJOR; major--) {
        int size = snprintf(self->path->text, sizeof self->path->text, "%.*s%s/libnvrtc.so.%d",
                            (int)length, root, rest, major);
        if ((size_t)size < sizeof self->path->text && access(self->path->text, R_OK) == 0)
            return true;
    }
    return false;
}

static bool look_in_list(const search *self, const char *folders) {
    for (size_t length; folders && *folders; folders += length + (folders[length] == ':')) {
        length = strcspn(folders, ":");
        if (look_in(self, folders, length, "")) return true;
    }
    return false;
}

static bool look_in_toolkit(const search *self, const char *root) {
    return root && (look_in(self, root, strlen(root), "/lib64") ||
                    look_in(self, root, strlen(root), "/lib"));
}

/* NVIDIA's Python packages, which PyTorch brings, are laid out differently for CUDA 13 and 12. */
static bool look_in_packages(const search *self, const char *root, size_t length) {
    return look_in(self, root, length, "/nvidia/cu13/lib") ||
           look_in(self, root, length, "/nvidia/cuda_nvrtc/lib");
}

/* In the file's own folder, and among the Python packages that it is a part of. */
static bool look_near(const search *self, const char *file) {
    static const char PACKAGES[] = "-packages/";
    const char *name = strrchr(file, '/'), *packages = strstr(file, PACKAGES);
    return (name && look_in_packages(self, file, (size_t)(name - file))) ||
           (packages &&
            look_in_packages(self, file, (size_t)(packages - file) + strlen(PACKAGES) - 1));
}

static bool look_near_packmul(const search *self) {
    static const char in_the_library = 0;
    Dl_info info;
    pm_path program = {""};
    return (dladdr(&in_the_library, &info) && info.dli_fname[0] == '/' &&
            look_near(self, info.dli_fname)) ||
           (readlink("/proc/self/exe", program.text, sizeof program.text - 1) > 0 &&
            look_near(self, program.text));
}

static bool look_in_environment(const search *self, const char *root) {
    pm_path pattern;
    glob_t folders = {0};
    if (!root || !*root || pm_path_inside(root, "lib/python3*/site-packages", &pattern, NULL))
        return false;
    bool found = look_in_toolkit(self, root);
    if (glob(pattern.text, 0, NULL, &folders) == 0) {
        for (size_t i = 0; i < folders.gl_pathc && !found; i++)
            found = look_in_packages(self, folders.gl_pathv[i], strlen(folders.gl_pathv[i]));
    }
    globfree(&folders);
    return found;
}

pm_status pm_nvrtc_find(int driver_version, pm_path *path, pm_error *error) {
    const char *chosen = getenv("PACKMUL_NVRTC");
    if (chosen && *chosen) {
        snprintf(path->text, sizeof path->text, "%s", chosen);
        if (access(chosen, R_OK) == 0) return PM_OK;
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "NVRTC is not at PACKMUL_NVRTC=%.256s", chosen);
    }
    const search self = {driver_version / 1000, path};
    if (ask_loader(&self, RTLD_NOLOAD) || look_in_list(&self, getenv("LD_LIBRARY_PATH")) ||
        look_near_packmul(&self) || look_in_environment(&self, getenv("VIRTUAL_ENV")) ||
        look_in_environment(&self, getenv("CONDA_PREFIX")) ||
        look_in_toolkit(&self, getenv("CUDA_HOME")) ||
        look_in_toolkit(&self, getenv("CUDA_PATH")) || look_in_toolkit(&self, "/usr/local/cuda") ||
        ask_loader(&self, RTLD_NODELETE))
        return PM_OK;
    return PM_FAIL(error, PM_ERROR_NO_DEVICE,
                   "CUDA needs NVRTC %s, which was not found; pip install 'packmul[cuda]' brings "
                   "it, as does a CUDA toolkit",
                   self.newest_major > OLDEST_MAJOR ? "12 or 13" : "12");
}
