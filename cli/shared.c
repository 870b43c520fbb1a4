#include "shared.h"

#include "problem/lists.h"
#include "problem/workers.h"
#include "report.h"

enum { MOST_THREADS = 1024 };

/* In the order of pm_precision, from PM_PRECISION_F32. */
static const char *const PRECISIONS[] = {"f32", "f16", "int8", NULL};

size_t shared_option_specs(shared_options *shared, unsigned mask, option_spec *specs) {
    /* In the order of the mask's bits. */
    const option_spec all[SHARED_OPTION_COUNT] = {
        {"--device", "DEVICE",
         "auto, cpu, vulkan, vulkan:N or metal. The default is $PACKMUL_DEVICE, or else auto: the "
         "best real GPU, or else the CPU.",
         .text = &shared->device},
        {"--precision", NULL,
         "What a product may round: nothing, its operands to f16, or also x to 8 bits per block.",
         .choice = &shared->precision_choice, .choices = PRECISIONS,
         .given = &shared->precision_given},
        {"--disable", "LIST",
         "Device features to leave unused, as in matrix,integer_dot. 'packmul devices' lists them.",
         .text = &shared->disable},
        {"--limits", "LIST", "Device limits to lower, as in allocation=134217728,workgroups=65535.",
         .text = &shared->limits},
        {"--threads", "N", "Threads for packing and for CPU products. The default is one per core.",
         .count = &shared->threads, .least = 1, .most = MOST_THREADS},
        {"--verbose", NULL, "Print the library's decisions on stderr.", .flag = &shared->verbose},
        {"--json", NULL, "Report as one JSON object on stdout.", .flag = &shared->json},
        {"--batch-invariant", NULL,
         "Give each token the same bits whatever n, its position and the tuning are.",
         .flag = &shared->batch_invariant},
        {"--untuned", NULL, "Ignore the plans that 'packmul tune' saved.",
         .flag = &shared->untuned},
    };
    size_t count = 0;
    for (unsigned i = 0; i < SHARED_OPTION_COUNT; i++)
        if (mask >> i & 1) specs[count++] = all[i];
    return count;
}

pm_precision shared_precision(const shared_options *shared) {
    if (!shared->precision_given) return PM_PRECISION_INT8;
    return (pm_precision)(PM_PRECISION_F32 + shared->precision_choice);
}

uint64_t shared_product_flags(const shared_options *shared) {
    return (shared->batch_invariant ? PM_PRODUCT_BATCH_INVARIANT : 0) |
           (shared->untuned ? PM_PRODUCT_UNTUNED : 0);
}

const char *precision_name(pm_precision precision) {
    if (precision == PM_PRECISION_DEFAULT) precision = PM_PRECISION_INT8;
    return PRECISIONS[precision - PM_PRECISION_F32];
}

static void log_to_stderr(void *user, pm_log_level level, const char *message) {
    const shared_options *shared = user;
    if (level <= PM_LOG_WARNING || shared->verbose) report(level, "%s", message);
}

pm_context_options shared_context_options(const shared_options *shared) {
    pm_context_options options = PM_INIT(pm_context_options);
    options.device = shared->device;
    options.disable = shared->disable;
    options.limits = shared->limits;
    options.threads = shared->threads;
    options.log = log_to_stderr;
    options.log_user = (void *)shared;
    return options;
}

int shared_open_context(const shared_options *shared, pm_context **context,
                        pm_device_info *device) {
    pm_error error;
    pm_context_options options = shared_context_options(shared);
    workers_limit(shared->threads);
    TRY(checked(pm_context_open(&options, context, &error), &error));
    if (!device) return STATUS_OK;
    *device = (pm_device_info)PM_INIT(pm_device_info);
    return checked(pm_context_device(*context, device, &error), &error);
}

const char *device_kind_name(pm_device_kind kind) {
    switch (kind) {
    case PM_DEVICE_CPU: return "cpu";
    case PM_DEVICE_DISCRETE_GPU: return "discrete_gpu";
    case PM_DEVICE_INTEGRATED_GPU: return "integrated_gpu";
    case PM_DEVICE_SOFTWARE_GPU: return "software_gpu";
    }
    return "unknown";
}

void json_put_list(json_writer *json, const char *key, const char *list) {
    json_begin_array(json, key);
    for (list_item item; list_next(&list, &item);) json_put_text(json, NULL, item.text);
    json_end_array(json);
}

void json_put_device(json_writer *json, const char *key, const pm_device_info *device) {
    json_begin_object(json, key);
    json_put_text(json, "id", device->id);
    json_put_text(json, "backend", device->backend);
    json_put_text(json, "name", device->name);
    json_put_text(json, "architecture", *device->architecture ? device->architecture : NULL);
    json_put_text(json, "driver", device->driver);
    json_put_text(json, "kind", device_kind_name(device->kind));
    json_put_count(json, "memory_bytes", device->memory_bytes);
    json_put_count(json, "subgroup_size", device->subgroup_size);
    json_put_list(json, "features", device->features);
    json_put_bool(json, "usable", device->usable);
    json_put_text(json, "note", *device->note ? device->note : NULL);
    json_end_object(json);
}
