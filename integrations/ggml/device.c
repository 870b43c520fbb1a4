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
    if (--self->users == 0) {
        self->is_in_meta_device = self->has_layers = false;
        if (self->failure.status != PM_OK || switch_is_on("PACKMUL_PROFILE")) close_device(self);
    }
    device_leave(self);
}

static device *ours(gg_device *theirs) { return theirs->context; }

static const char *get_name(gg_device *theirs) { return ours(theirs)->name; }

static const char *get_description(gg_device *theirs) { return ours(theirs)->description; }

static int get_type(gg_device *theirs) { return ours(theirs)->type; }

/* The CPU device works in ggml's own buffers, so that no result has to be copied. Its packed
 * buffers hold weights alone: see repack.c. */
static gg_buffer_type *get_buffer_type(gg_device *theirs) {
    device *self = ours(theirs);
    return self->kind->reads_host_memory ? ggml.cpu_buffer_type() : buffer_type_of(self);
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

static void get_props(gg_device *theirs, gg_device_props *props) {
    device *self = ours(theirs);
    get_memory(theirs, &props->memory_free, &props->memory_total);
    props->name = self->name;
    props->description = self->description;
    props->type = self->type;
    /* llama.cpp passes over a device with the id of an earlier one. */
    props->device_id = *self->bus_id && !self->is_repeated ? self->bus_id : NULL;
    props->async = props->host_buffer = props->buffer_from_host_ptr = props->events = false;
    if (ggml.has_mmap_support) props->mmap_support = true;
}

static bool is_in_meta_buffer(const gg_tensor *tensor) {
    return tensor->buffer && ggml.buft_is_meta(fields_of(tensor->buffer)->buft);
}

/* ggml's meta device does not tell its members that they are. But the scheduler asks about a
 * graph's leaves before its nodes, and the loader asks about each weight, so we see its buffers in
 * time. */
static void watch_for_meta_device(device *self, const gg_tensor *node) {
    bool is_seen = is_in_meta_buffer(node);
    for (int i = 0; i < GG_SOURCES; i++) is_seen |= node->src[i] && is_in_meta_buffer(node->src[i]);
    if (is_seen) self->is_in_meta_device = true;
}

static bool accepts(device *self, const gg_tensor *node) {
    return is_passive(node) || self->kind->has_kernel(self, node) ||
           (self->kind->must_accept(self, node) && fallback_supports(node));
}

/* The scheduler places a node that works in place without regard to whose memory it writes, and
 * later nodes would miss a write from another device. So it must stay with its tensor. */
static bool writes_a_result_of_the_cpu(device *self, const gg_tensor *node) {
    const gg_tensor *owner = node->view_src;
    return owner && !owner->buffer && !is_passive(node) && !accepts(self, owner);
}

static bool supports_op(gg_device *theirs, const gg_tensor *node) {
    device *self = ours(theirs);
    watch_for_meta_device(self, node);
    return accepts(self, node) && !writes_a_result_of_the_cpu(self, node);
}

static bool supports_buft(gg_device *theirs, gg_buffer_type *type) {
    device *self = ours(theirs);
    return type == buffer_type_of(self) ||
           (self->kind->reads_host_memory && ggml.buft_is_host(type));
}

void device_describe(device *self, const device_kind *kind, const pm_device_info *info,
                     gg_reg *registry) {
    *self = (device){.theirs = {.get_name = get_name,
                                .get_description = get_description,
                                .get_memory = get_memory,
                                .get_type = get_type,
                                .get_props = get_props,
                                .init_backend = stream_start,
                                .get_buffer_type = get_buffer_type,
                                .supports_op = supports_op,
                                .supports_buft = supports_buft,
                                .reg = registry,
                                .context = self},
                     .kind = kind,
                     .type = info->kind == PM_DEVICE_CPU              ? GG_DEVICE_ACCELERATOR
                             : info->kind == PM_DEVICE_INTEGRATED_GPU ? GG_DEVICE_INTEGRATED_GPU
                                                                      : GG_DEVICE_GPU,
                     .total_bytes = info->memory_bytes,
                     .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};
    snprintf(self->bus_id, sizeof self->bus_id, "%s", info->bus_id);
    snprintf(self->id, sizeof self->id, "%s", info->id);
    snprintf(self->description, sizeof self->description, "%s", info->name);
    buffer_type_describe(self);
}
