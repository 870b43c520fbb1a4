#include "shared.h"

#include "lists.h"
#include "report.h"
#include "text.h"
#include "workers.h"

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
    return PRECISION_NAMES[precision - PM_PRECISION_F32];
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

void print_heading(json_writer *json, const pm_device_info *device, const char *precision) {
    if (json) {
        json_begin_object(json, NULL);
        json_put_text(json, "version", pm_version());
        json_put_device(json, "device", device);
        if (precision) json_put_text(json, "precision", precision);
        return;
    }
    printf("%s: ", device->id);
    print_escaped(stdout, device->name);
    if (precision) printf(", precision %s", precision);
}
