#include "backends/cuda/nvrtc.h"

#include "core/handle.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

/* It defines CUDA_SIGNATURE, and the arrays source_names and source_texts. */
#include "cuda_kernels.inc"

enum { NVRTC_OUT_OF_MEMORY = 1, MOST_ARCHITECTURES = 256, HOPPER = 90 };

#define SYMBOL(name, ...) {"nvrtc" #name, offsetof(pm_nvrtc, name)},

static const struct {
    const char *name;
    size_t offset;
} symbols[] = {PM_NVRTC_FUNCTIONS(SYMBOL)};

uint64_t pm_nvrtc_signature(void) { return CUDA_SIGNATURE; }

static pm_status status_of(int result, const char *action, pm_error *error) {
    if (result == 0) return PM_OK;
    if (result == NVRTC_OUT_OF_MEMORY) return PM_NO_MEMORY(error, "NVRTC");
    return PM_FAIL(error, PM_ERROR_DRIVER, "NVRTC cannot %s (error %d)", action, result);
}

#define NVRTC_TRY(call, action) PM_TRY(status_of(nvrtc->call, action, error))

static pm_status choose_target(pm_nvrtc *nvrtc, uint32_t architecture, pm_error *error) {
    int known[MOST_ARCHITECTURES], count = 0, newest = 0;
    NVRTC_TRY(GetNumSupportedArchs(&count), "list its architectures");
    if (count > MOST_ARCHITECTURES) count = 0;
    if (count > 0) NVRTC_TRY(GetSupportedArchs(known), "list its architectures");
    for (int i = 0; i < count; i++)
        if (known[i] > newest && known[i] <= (int)architecture) newest = known[i];
    if (newest == 0)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "NVRTC %d.%d cannot compile for sm_%u",
                       nvrtc->major, nvrtc->minor, architecture);
    /* The suffix allows wgmma, which no later card has. */
    snprintf(nvrtc->target, sizeof nvrtc->target, "%s_%d%s",
             newest == (int)architecture ? "sm" : "compute", newest,
             architecture == HOPPER ? "a" : "");
    return PM_OK;
}

/* NVRTC opens this library by its bare name, which fails outside the loader's path unless it is
 * loaded already. */
static void load_builtins(const pm_nvrtc *nvrtc, const char *neighbour) {
    char name[64];
    pm_path path;
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.%d", nvrtc->major, nvrtc->minor);
    if (pm_path_beside(neighbour, name, &path, NULL) != PM_OK) return;
    void *library = dlopen(path.text, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (library) dlclose(library);
}

pm_status pm_nvrtc_open(pm_nvrtc *nvrtc, const char *path, uint32_t architecture, pm_error *error) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) return PM_FAIL(error, PM_ERROR_NO_DEVICE, "cannot load NVRTC: %s", dlerror());
    const char *missing = NULL;
    for (size_t i = 0; i < PM_COUNT(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        memcpy((char *)nvrtc + symbols[i].offset, &function, sizeof function);
        if (!function) missing = symbols[i].name;
    }
    dlclose(library);
    if (missing)
        return PM_FAIL(error, PM_ERROR_NO_DEVICE, "%.512s is not NVRTC: it lacks %s", path,
                       missing);
    NVRTC_TRY(Version(&nvrtc->major, &nvrtc->minor), "tell its version");
    load_builtins(nvrtc, path);
    return choose_target(nvrtc, architecture, error);
}

static pm_status report_log(const pm_nvrtc *nvrtc, pm_nvrtc_program program,
                            const pm_cuda_kernel *kernel, int result, pm_error *error) {
    size_t size = 0;
    char *log = nvrtc->GetProgramLogSize(program, &size) == 0 ? calloc(size + 1, 1) : NULL;
    if (log) nvrtc->GetProgramLog(program, log);
    /* A message is one line. */
    for (char *end = log; end && (end = strchr(end, '\n'));) *end = ' ';
    pm_set_error(error, PM_ERROR_DRIVER,
                 "NVRTC %d.%d cannot compile %s for %s (error %d): %s; with %s", nvrtc->major,
                 nvrtc->minor, kernel->file, nvrtc->target, result, log ? log : "",
                 kernel->defines);
    free(log);
    return PM_ERROR_DRIVER;
}

static pm_status run_compiler(const pm_nvrtc *nvrtc, pm_nvrtc_program program,
                              const pm_cuda_kernel *kernel, pm_error *error) {
    char target[64], defines[3 * sizeof kernel->defines], *next = defines;
    snprintf(target, sizeof target, "--gpu-architecture=%s", nvrtc->target);
    const char *options[3 + sizeof kernel->defines / 2] = {target, "--std=c++17"};
    int count = 2;
    /* From 12.9 on it would keep a copy of each kernel, also where the user wants no cache. */
    if (nvrtc->major > 12 || nvrtc->minor >= 9) options[count++] = "--no-cache";
    for (const char *word = kernel->defines; *(word += strspn(word, " "));) {
        int length = (int)strcspn(word, " ");
        options[count++] = next;
        next +=
            1 + snprintf(next, (size_t)(defines + sizeof defines - next), "-D%.*s", length, word);
        word += length;
    }
    int result = nvrtc->CompileProgram(program, count, options);
    if (result == 0 || result == NVRTC_OUT_OF_MEMORY) return status_of(result, "compile", error);
    return report_log(nvrtc, program, kernel, result, error);
}

static pm_status take_image(const pm_nvrtc *nvrtc, pm_nvrtc_program program, pm_cuda_image *image,
                            pm_error *error) {
    bool is_cubin = nvrtc->target[0] == 's';
    int result = (is_cubin ? nvrtc->GetCUBINSize : nvrtc->GetPTXSize)(program, &image->size);
    PM_TRY(status_of(result, "give its code", error));
    image->bytes = malloc(image->size);
    if (!image->bytes) return PM_NO_MEMORY(error, "a kernel");
    result = (is_cubin ? nvrtc->GetCUBIN : nvrtc->GetPTX)(program, image->bytes);
    return status_of(result, "give its code", error);
}

pm_status pm_nvrtc_compile(const pm_nvrtc *nvrtc, const pm_cuda_kernel *kernel,
                           pm_cuda_image *image, pm_error *error) {
    const char *source = NULL, *headers[PM_COUNT(source_names)], *names[PM_COUNT(source_names)];
    int count = 0;
    for (size_t i = 0; i < PM_COUNT(source_names); i++) {
        if (strcmp(source_names[i], kernel->file) == 0) {
            source = source_texts[i];
        } else {
            names[count] = source_names[i];
            headers[count++] = source_texts[i];
        }
    }
    if (!source) return PM_FAIL(error, PM_ERROR_NOT_FOUND, "there is no kernel %s", kernel->file);
    pm_nvrtc_program program;
    NVRTC_TRY(CreateProgram(&program, source, kernel->file, count, headers, names),
              "take a kernel");
    pm_status status = run_compiler(nvrtc, program, kernel, error);
    if (status == PM_OK) status = take_image(nvrtc, program, image, error);
    nvrtc->DestroyProgram(&program);
    return status;
}
