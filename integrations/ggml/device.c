/* A device's life, and ggml's table for it. It is opened when it is first needed. */
#include "device.h"

void device_log_error(const device *self, const pm_error *error) {
    ggml.log(GG_LOG_ERROR, "packmul: %s: %s\n", self->name, error->message);
}

void device_note(device *self, pm_status status, const pm_error *error) {
    if (status == PM_OK || self->failure.status != PM_OK) return;
    device_log_error(self, error);
    self->failure = *error;
}

pm_status device_check(const device *self, pm_error *error) {
    if (self->failure.status != PM_OK) *error = self->failure;
    return self->failure.status;
}

static void close_device(device *self) {
    if (self->context && self->kind->close) self->kind->close(self);
    pm_context_release(self->context);
    self->context = NULL;
    self->failure.status = PM_OK;
}

static pm_status open_device(device *self, pm_error *error) {
    pm_context_options options = PM_INIT(pm_context_options);
    options.device = self->id;
    options.log = host_log;
    options.parallel_for = self->kind->parallel_for;
    TRY(pm_context_open(&options, &self->context, error));
    self->limits = (pm_device_limits)PM_INIT(pm_device_limits);
    TRY(pm_context_limits(self->context, &self->limits, error));
    return self->kind->open ? self->kind->open(self, error) : PM_OK;
}

bool device_enter(device *self) {
    pthread_mutex_lock(&self->lock);
    pm_error error;
    if (self->context || open_device(self, &error) == PM_OK) return true;
    device_log_error(self, &error);
    close_device(self);
    device_leave(self);
    return false;
}

void device_leave(device *self) { pthread_mutex_unlock(&self->lock); }

/* An idle device stays open, as llama.cpp makes and frees several models while it sizes one. But
 * only closing prints the profile, and only a new context gets over a failure. */
void device_leave_for_good(device *self) {
    if (--self->users == 0 && (self->failure.status != PM_OK || switch_is_on("PACKMUL_PROFILE")))
        close_device(self);
    device_leave(self);
}

static device *ours(gg_device *theirs) { return theirs->context; }

static const char *get_name(gg_device *theirs) { return ours(theirs)->name; }

static const char *get_description(gg_device *theirs) { return ours(theirs)->description; }

static int get_type(gg_device *theirs) { return ours(theirs)->type; }

static gg_buffer_type *get_buffer_type(gg_device *theirs) { return buffer_type_of(ours(theirs)); }

static gg_buffer_type *get_cpu_buffer_type(gg_device *theirs) {
    (void)theirs;
    return ggml.cpu_buffer_type();
}

/* The CPU's memory is that of ggml's own CPU device, so it reports none. */
static void get_memory(gg_device *theirs, size_t *free_bytes, size_t *total_bytes) {
    device *self = ours(theirs);
    *free_bytes = *total_bytes = 0;
    if (!self->kind->free_bytes || !device_enter(self)) return;
    *free_bytes = self->kind->free_bytes(self);
    *total_bytes = self->total_bytes;
    device_leave(self);
}

static void get_properties(gg_device *theirs, gg_device_properties *properties) {
    device *self = ours(theirs);
    get_memory(theirs, &properties->free_bytes, &properties->total_bytes);
    properties->name = self->name;
    properties->description = self->description;
    properties->type = self->type;
    /* llama.cpp passes over a device with the id of an earlier one. */
    properties->bus_id = *self->bus_id && !self->is_repeated ? self->bus_id : NULL;
    properties->is_asynchronous = properties->has_host_buffers = false;
    properties->wraps_host_memory = properties->has_events = false;
    if (ggml.asks_about_mappings) properties->loads_from_mappings = true;
}

static bool supports_op(gg_device *theirs, const gg_tensor *node) {
    return is_passive(node) || ours(theirs)->kind->supports(ours(theirs), node);
}

static bool supports_buffer_type(gg_device *theirs, gg_buffer_type *type) {
    device *self = ours(theirs);
    return type == buffer_type_of(self) ||
           (self->kind->reads_host_memory && ggml.is_host_memory(type));
}

void device_describe(device *self, const device_kind *kind, const pm_device_info *info,
                     gg_registry *registry) {
    *self = (device){.theirs = {.name = get_name,
                                .description = get_description,
                                .memory = get_memory,
                                .type = get_type,
                                .properties = get_properties,
                                .start = stream_start,
                                .buffer_type = get_buffer_type,
                                .supports_op = supports_op,
                                .supports_buffer_type = supports_buffer_type,
                                .registry = registry,
                                .context = self},
                     .kind = kind,
                     .type = info->kind == PM_DEVICE_CPU              ? GG_DEVICE_ACCELERATOR
                             : info->kind == PM_DEVICE_INTEGRATED_GPU ? GG_DEVICE_INTEGRATED_GPU
                                                                      : GG_DEVICE_GPU,
                     .total_bytes = info->memory_bytes,
                     .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};
    self->twin = self->theirs;
    self->twin.buffer_type = get_cpu_buffer_type;
    snprintf(self->id, sizeof self->id, "%s", info->id);
    snprintf(self->description, sizeof self->description, "%s", info->name);
    buffer_type_describe(self);
}
