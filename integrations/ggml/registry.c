/* ggml_backend_reg_i and the plug-in's entry point, which chooses devices by $PACKMUL_DEVICE. */
#include "backend.h"
#include "cards.h"
#include "cpu.h"
#include "cuda/devices.h"
#include "gpu/gpu.h"

enum { MAX_DEVICES = 16 }; /* llama.cpp's own limit */

static device devices[MAX_DEVICES];
static size_t device_count;
static bool are_named; /* by $PACKMUL_DEVICE: "cpu", or cards one by one */

static const char *get_name(ggml_backend_reg *self) {
    (void)self;
    return PLUGIN_NAME;
}

static size_t get_device_count(ggml_backend_reg *self) {
    (void)self;
    return device_count;
}

static ggml_backend_device *get_device(ggml_backend_reg *self, size_t index) {
    (void)self;
    return index < device_count ? &devices[index].dev : NULL;
}

/* llama.cpp asks this only of the devices that it puts layers on. Whoever names the CPU device for
 * that wants it to pack, as a GPU does, whatever --no-repack says. */
static ggml_backend_buffer_type **get_extra_bufts(ggml_backend_device *dev) {
    static ggml_backend_buffer_type *packed[2];
    device *self = dev->context;
    if (self->kind != &cpu_kind) return NULL;
    self->has_layers = true;
    packed[0] = buffer_type_of(self);
    return packed;
}

/* llama.cpp refuses `-sm row` for a back end without this function. Given no buffer type, it keeps
 * each layer's matrices whole. */
static ggml_backend_buffer_type *split_buffer_type(int main_device, const float *tensor_split) {
    (void)main_device, (void)tensor_split;
    return NULL;
}

static void *get_proc_address(ggml_backend_reg *self, const char *name) {
    (void)self;
    if (strcmp(name, "ggml_backend_split_buffer_type") == 0) return (void *)split_buffer_type;
    if (strcmp(name, GET_EXTRA_BUFTS) == 0) return (void *)get_extra_bufts;
    return strcmp(name, SET_N_THREADS) == 0 ? (void *)stream_set_threads : NULL;
}

static ggml_backend_reg registry = {.get_name = get_name,
                                    .get_device_count = get_device_count,
                                    .get_device = get_device,
                                    .get_proc_address = get_proc_address};

/* The plug-in's own kernels exist only for Vulkan. Another GPU back end of the library would also
 * list the same cards a second time. */
static bool is_candidate(const pm_device_info *info) {
    return strcmp(info->backend, "vulkan") == 0 || strcmp(info->backend, "cpu") == 0;
}

/* Why the plug-in cannot use a candidate, or NULL. */
static const char *problem_of(const pm_device_info *info) {
    if (!info->usable) return info->note;
    if (info->kind == PM_DEVICE_CPU) return NULL;
    return strstr(info->features, "subgroup") ? NULL : "the plug-in needs the feature \"subgroup\"";
}

static void offer(const pm_device_info *info) {
    if (device_count == MAX_DEVICES) return;
    device *self = &devices[device_count];
#ifdef PLUGIN_HAS_GPU
    device_describe(self, info->kind == PM_DEVICE_CPU ? &cpu_kind : &gpu_kind, info, &registry);
#else
    device_describe(self, &cpu_kind, info, &registry);
#endif
    snprintf(self->name, sizeof self->name,
             info->kind == PM_DEVICE_CPU ? "PackmulCPU" : "Packmul%zu", device_count);
    for (size_t i = 0; i < device_count; i++) self->is_repeated |= !strcmp(devices[i].id, self->id);
    device_count++;
}

static pm_device_info info_at(const pm_device_list *list, size_t index) {
    pm_device_info info = PM_INIT(pm_device_info);
    pm_device_list_get(list, index, &info, NULL);
    return info;
}

/* Those that the user has left visible, in the user's order. */
static void offer_all(const pm_device_list *list, pm_device_kind kind) {
    int positions[MAX_CARDS];
    size_t count = min_u64(pm_device_list_count(list), MAX_CARDS);
    for (size_t i = 0; i < count; i++) {
        pm_device_info info = info_at(list, i);
        positions[i] = info.kind == kind && is_candidate(&info) ? visible_position(&info) : HIDDEN;
    }
    for (int position = 0; position < MAX_CARDS; position++) {
        for (size_t i = 0; i < count; i++) {
            if (positions[i] != position) continue;
            pm_device_info info = info_at(list, i);
            if (problem_of(&info))
                ggml.log(GGML_LOG_LEVEL_WARN, "packmul: passing over %s: %s\n", info.name,
                         problem_of(&info));
            else
                offer(&info);
        }
    }
}

static pm_status offer_by_id(const pm_device_list *list, const char *id, int length,
                             pm_error *error) {
    for (size_t i = 0; i < pm_device_list_count(list); i++) {
        pm_device_info info = info_at(list, i);
        if (strcmp(info.backend, "vulkan") != 0 || strncmp(info.id, id, (size_t)length) != 0 ||
            info.id[length])
            continue;
        if (problem_of(&info))
            return FAIL(error, PM_ERROR_NO_DEVICE, "%s cannot be used: %s", info.id,
                        problem_of(&info));
        offer(&info);
        return PM_OK;
    }
    return FAIL(
        error, PM_ERROR_NO_DEVICE,
        "PACKMUL_DEVICE names \"%.*s\". It takes auto, cpu, cuda, vulkan, or GPUs as `packmul "
        "devices` lists them, such as vulkan:0,vulkan:1",
        length, id);
}

static pm_status choose(const pm_device_list *list, const char *wanted, pm_error *error) {
    bool is_auto = strcmp(wanted, "auto") == 0, is_vulkan = strcmp(wanted, "vulkan") == 0;
    if (is_auto || is_vulkan) {
        offer_all(list, PM_DEVICE_DISCRETE_GPU);
        offer_all(list, PM_DEVICE_INTEGRATED_GPU);
        if (device_count == 0) offer_all(list, is_auto ? PM_DEVICE_CPU : PM_DEVICE_SOFTWARE_GPU);
        if (device_count > 0) return PM_OK;
        return FAIL(error, PM_ERROR_NO_DEVICE,
                    "no Vulkan device can be used; `packmul devices` says why, unless a variable "
                    "such as GGML_VK_VISIBLE_DEVICES hides them");
    }
    are_named = true;
    if (strcmp(wanted, "cpu") == 0) {
        offer_all(list, PM_DEVICE_CPU);
        return PM_OK;
    }
    for (const char *id = wanted; *id; id += *id == ',') {
        size_t length = strcspn(id, ",");
        TRY(offer_by_id(list, id, (int)min_u64(length, 64), error));
        id += length;
    }
    return PM_OK;
}

/* That a machine has no GPU is nothing to report: the CPU device is for such machines. */
static void log_problems(void *user, pm_log_level level, const char *message) {
    if (level != PM_LOG_INFO) host_log(user, level, message);
}

static pm_status list_devices(const char *wanted, pm_error *error) {
    pm_context_options options = {
        .struct_size = sizeof options, .device = "auto", .log = log_problems};
    pm_device_list *list;
    TRY(pm_device_list_create(&options, &list, error));
    pm_status status = choose(list, wanted, error);
    pm_device_list_release(list);
    if (status != PM_OK) device_count = 0;
    return status;
}

/* NULL unless it has a card. */
static ggml_backend_reg *find_stock_cuda(void) {
    for (size_t i = 0; i < ggml.dev_count(); i++) {
        ggml_backend_reg *reg = ggml.dev_get(i)->reg;
        if (reg && strcmp(reg->get_name(reg), STOCK_CUDA) == 0) return reg;
    }
    return NULL;
}

static pm_status start(const void *caller, pm_error *error) {
    TRY(host_attach(caller, error));
    registry.api_version = ggml.has_alloc_buffer_n ? 3 : 2;
    const char *wanted = getenv("PACKMUL_DEVICE");
    if (!wanted || !*wanted) wanted = "auto";
    ggml_backend_reg *stock = find_stock_cuda();
    if (strncmp(wanted, "cuda", strlen("cuda")) == 0)
        return stock ? wrap_cards(stock, wanted, error)
                     : FAIL(error, PM_ERROR_NO_DEVICE,
                            "PACKMUL_DEVICE asks for CUDA, but llama.cpp's own CUDA back end, "
                            "which the plug-in wraps, is missing or has no card");
    /* Stock's cards cannot be both wrapped and kept as they are. */
    if (stock && device_count == 0 && strcmp(wanted, "auto") == 0 &&
        !env_is_set("PACKMUL_KEEP_BACKENDS"))
        return wrap_cards(stock, "cuda", error);
    if (device_count == 0) TRY(list_devices(wanted, error));
    if (devices->kind == &cpu_kind) {
        offer_for_repacking(devices);
        if (are_named) prefer_to_host_buffers();
    } else {
        take_over_cards(devices, device_count, are_named);
    }
    return PM_OK;
}

/* ggml loads its back ends on one thread, and some programs have it do so several times. */
ggml_backend_reg *ggml_backend_init(void) {
    static pm_error reported;
    pm_error error;
    if (start(__builtin_return_address(0), &error) == PM_OK) return &registry;
    /* Not through ggml's log, which may be unknown to us, and which llama-bench silences. */
    if (strcmp(error.message, reported.message) != 0)
        fprintf(stderr, "packmul: the plug-in is not used: %s\n", error.message);
    reported = error;
    return NULL;
}
