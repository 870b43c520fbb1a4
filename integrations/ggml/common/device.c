#include "device.h"

void device_log_error(const device *self, const pm_error *error) {
    ggml.log(GGML_LOG_LEVEL_ERROR, "packmul: %s: %s\n", self->name, error->message);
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
    self->fuses = !env_is_set("PACKMUL_NO_FUSION");
    TRY(pm_context_open(&options, &self->context, error));
    self->limits = (pm_device_limits)PM_INIT(pm_device_limits);
    TRY(pm_context_limits(self->context, &self->limits, error));
    return self->kind->open ? self->kind->open(self, error) : PM_OK;
}

pm_status device_open(device *self, pm_error *error) {
    pm_status status = open_device(self, error);
    if (status != PM_OK) close_device(self);
    return status;
}

bool device_enter(device *self) {
    pthread_mutex_lock(&self->lock);
    pm_error error;
    if (self->context || device_open(self, &error) == PM_OK) return true;
    device_log_error(self, &error);
    device_leave(self);
    return false;
}

void device_leave(device *self) { pthread_mutex_unlock(&self->lock); }

/* An idle device stays open, as llama.cpp makes and frees several models while it sizes one. But
 * only closing prints the profile, and only a new context gets over a failure. */
void device_leave_for_good(device *self) {
    if (--self->users == 0) {
        self->is_in_meta_device = self->has_layers = false;
        if (self->failure.status != PM_OK || env_is_set("PACKMUL_PROFILE")) close_device(self);
    }
    device_leave(self);
}
