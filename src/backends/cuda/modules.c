/* From a kernel's name to its function: in the table, in the cache on disk, or through NVRTC. */
#include "backends/cuda/device.h"

#include "core/clock.h"
#include "core/handle.h"

#include <stdlib.h>

struct pm_cuda_module {
    pm_cuda_module *next;
    pm_cuda_kernel kernel;
    pm_cu_module handle;
    pm_cu_function function; /* NULL until it is ready, and after a failure */
    bool is_building;
};

static pm_status need_nvrtc(pm_cuda_card *card, pm_error *error) {
    pm_cuda_modules *modules = &card->modules;
    const char *path = modules->nvrtc_path.text;
    pm_status status = PM_OK;
    pthread_mutex_lock(&modules->nvrtc_lock);
    bool opens = !modules->has_nvrtc;
    if (opens) status = pm_nvrtc_open(&modules->nvrtc, path, card->gpu.architecture, error);
    modules->has_nvrtc = status == PM_OK;
    pthread_mutex_unlock(&modules->nvrtc_lock);
    if (opens && status == PM_OK)
        pm_log(&card->gpu.base.settings->log, PM_LOG_INFO, "compiling for %s with NVRTC %d.%d (%s)",
               modules->nvrtc.target, modules->nvrtc.major, modules->nvrtc.minor, path);
    return status;
}

pm_status pm_cuda_modules_open(pm_cuda_card *card, pm_error *error) {
    pm_cuda_modules *modules = &card->modules;
    card->gpu.base.kernel_signature = pm_nvrtc_signature();
    bool has_worked = pm_cuda_cache_open(&modules->cache, card->gpu.base.settings,
                                         modules->nvrtc_path.text, card->gpu.architecture);
    /* An NVRTC that cannot be loaded must fail here, where `auto` can still take another device. */
    return has_worked ? PM_OK : need_nvrtc(card, error);
}

void pm_cuda_modules_close(pm_cuda_card *card) {
    for (size_t i = 0; i < PM_CUDA_BUCKETS; i++) {
        for (pm_cuda_module *module = card->modules.table[i], *next; module; module = next) {
            next = module->next;
            if (module->handle) card->driver.ModuleUnload(module->handle);
            free(module);
        }
    }
}

static pm_status get_image(pm_cuda_card *card, const pm_cuda_kernel *kernel, pm_cuda_image *image,
                           bool *was_cached, pm_error *error) {
    *was_cached = pm_cuda_cache_load(&card->modules.cache, kernel, image);
    if (*was_cached) return PM_OK;
    PM_TRY(need_nvrtc(card, error));
    PM_TRY(pm_nvrtc_compile(&card->modules.nvrtc, kernel, image, error));
    pm_cuda_cache_save(&card->modules.cache, kernel, image);
    return PM_OK;
}

typedef struct loaded {
    pm_cu_module handle;
    pm_cu_function function;
    int registers, local_bytes;
} loaded;

/* Asking for the function loads it, also where the driver would otherwise wait for its first
 * launch. All the shared memory is allowed once, since launches on other threads need different
 * amounts; each takes only what it asks for. */
static pm_status set_up_function(const pm_cuda_card *card, loaded *own, pm_error *error) {
    const pm_cu_driver *cu = &card->driver;
    int fixed_bytes;
    PM_CU_TRY(ModuleGetFunction(&own->function, own->handle, "run"), "find a kernel");
    PM_CU_TRY(FuncGetAttribute(&own->registers, PM_CU_FUNC_ATTRIBUTE_NUM_REGS, own->function),
              "describe a kernel");
    PM_CU_TRY(
        FuncGetAttribute(&own->local_bytes, PM_CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, own->function),
        "describe a kernel");
    PM_CU_TRY(FuncGetAttribute(&fixed_bytes, PM_CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, own->function),
              "describe a kernel");
    PM_CU_TRY(FuncSetAttribute(own->function, PM_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               (int)card->most_shared_bytes - fixed_bytes),
              "allow a kernel its shared memory");
    return PM_CU_CALL(FuncSetAttribute(own->function,
                                       PM_CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                       PM_CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
                      "allow a kernel its shared memory");
}

static pm_status load(const pm_cuda_card *card, const pm_cuda_image *image, loaded *own,
                      pm_error *error) {
    const pm_cu_driver *cu = &card->driver;
    int mode;
    PM_TRY(pm_cu_enter(cu, card->context, &mode, error));
    pm_status status = PM_CU_CALL(ModuleLoadData(&own->handle, image->bytes), "load a kernel");
    if (status == PM_OK) {
        status = set_up_function(card, own, error);
        if (status != PM_OK) cu->ModuleUnload(own->handle);
    }
    pm_cu_leave(cu, mode);
    return status;
}

static pm_status build(pm_cuda_card *card, const pm_cuda_kernel *kernel, loaded *own,
                       pm_error *error) {
    double start = pm_now();
    pm_cuda_image image = {0};
    bool was_cached;
    pm_status status = get_image(card, kernel, &image, &was_cached, error);
    if (status == PM_OK) status = load(card, &image, own, error);
    free(image.bytes);
    if (status == PM_OK)
        pm_log(&card->gpu.base.settings->log, PM_LOG_DEBUG,
               "%s %s in %.0f ms: %d registers, %d local bytes; %s",
               was_cached ? "loaded" : "compiled", kernel->file, (pm_now() - start) * 1e3,
               own->registers, own->local_bytes, kernel->defines);
    return status;
}

/* Builds the module unless it is ready. If another thread is at it, this waits or leaves it. */
static pm_status settle(pm_cuda_card *card, pm_cuda_module *module, bool waits, pm_error *error) {
    pm_cuda_modules *modules = &card->modules;
    pthread_mutex_lock(&modules->lock);
    while (waits && module->is_building) pthread_cond_wait(&modules->settled, &modules->lock);
    bool builds = !module->function && !module->is_building;
    if (builds) module->is_building = true;
    pthread_mutex_unlock(&modules->lock);
    if (!builds) return PM_OK;

    loaded own;
    pm_status status = build(card, &module->kernel, &own, error);
    pthread_mutex_lock(&modules->lock);
    if (status == PM_OK) module->handle = own.handle, module->function = own.function;
    module->is_building = false;
    pthread_cond_broadcast(&modules->settled);
    pthread_mutex_unlock(&modules->lock);
    return status;
}

/* The modules of one program. */
typedef struct order {
    pm_cuda_card *card;
    pm_cuda_module **all;     /* one for each dispatch */
    pm_cuda_module **missing; /* each once */
    size_t missing_count;
} order;

/* Under the lock. It is NULL if there is no memory. */
static pm_cuda_module *find_or_add(pm_cuda_modules *modules, const pm_cuda_kernel *kernel) {
    pm_cuda_module **place = &modules->table[pm_cuda_kernel_hash(kernel) % PM_CUDA_BUCKETS];
    while (*place && memcmp(&(*place)->kernel, kernel, sizeof *kernel) != 0)
        place = &(*place)->next;
    if (!*place && (*place = calloc(1, sizeof **place))) (*place)->kernel = *kernel;
    return *place;
}

static bool list_modules(order *self, const pm_gpu_schedule *schedule) {
    pm_cuda_modules *modules = &self->card->modules;
    size_t done = 0;
    pthread_mutex_lock(&modules->lock);
    for (; done < schedule->dispatch_count; done++) {
        pm_cuda_module *module =
            find_or_add(modules, &pm_cuda_dispatch_of(&schedule->dispatches[done])->kernel);
        if (!module) break;
        self->all[done] = module;
        if (module->function) continue;
        size_t at = 0;
        while (at < self->missing_count && self->missing[at] != module) at++;
        if (at == self->missing_count) self->missing[self->missing_count++] = module;
    }
    pthread_mutex_unlock(&modules->lock);
    return done == schedule->dispatch_count;
}

static pm_status build_task(void *argument, size_t index, pm_error *error) {
    const order *self = argument;
    return settle(self->card, self->missing[index], false, error);
}

static pm_status fill_order(order *self, const pm_gpu_schedule *schedule, pm_error *error) {
    if (!self->all || !self->missing || !list_modules(self, schedule))
        return PM_NO_MEMORY(error, "a program's kernels");
    PM_TRY(pm_parallel_try(self->card->gpu.base.settings, self->missing_count, build_task, self,
                           error));
    /* Tasks must not wait, so those that other callers were building are awaited here. */
    for (size_t i = 0; i < self->missing_count; i++)
        PM_TRY(settle(self->card, self->missing[i], true, error));
    return PM_OK;
}

pm_status pm_cuda_functions_for(pm_cuda_card *card, const pm_gpu_schedule *schedule,
                                pm_cu_function *functions, pm_error *error) {
    size_t count = schedule->dispatch_count;
    order self = {.card = card,
                  .all = calloc(count, sizeof(pm_cuda_module *)),
                  .missing = calloc(count, sizeof(pm_cuda_module *))};
    pm_status status = fill_order(&self, schedule, error);
    for (size_t i = 0; i < count && status == PM_OK; i++) functions[i] = self.all[i]->function;
    free(self.all);
    free(self.missing);
    return status;
}

pm_status pm_cuda_function_for(pm_cuda_card *card, const pm_cuda_kernel *kernel,
                               pm_cu_function *function, pm_error *error) {
    pthread_mutex_lock(&card->modules.lock);
    pm_cuda_module *module = find_or_add(&card->modules, kernel);
    pthread_mutex_unlock(&card->modules.lock);
    if (!module) return PM_NO_MEMORY(error, "a kernel");
    PM_TRY(settle(card, module, true, error));
    *function = module->function;
    return PM_OK;
}
