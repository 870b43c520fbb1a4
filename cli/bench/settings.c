#include "settings.h"

#include "progress.h"
#include "report.h"
#include "text.h"
#include "timing.h"

#include <math.h>

int settings_open(bench_settings *self, const shared_options *shared, const pm_file *model) {
    *self = (bench_settings){.model = model,
                             .read_bandwidth = NAN,
                             .precision = shared_precision(shared),
                             .flags = shared_product_flags(shared),
                             .threads = shared->threads ? shared->threads : pm_usable_cores()};
    settings_set_times(self, METHOD_SECONDS, 0);
    settings_limit_time(self, 0);
    double start = seconds_now();
    int status = shared_open_context(shared, &self->context, &self->device);
    self->opening_seconds = seconds_now() - start;
    return status;
}

void settings_set_times(bench_settings *self, double seconds, double warmup) {
    self->seconds = seconds;
    self->warmup = warmup > 0 ? warmup : fmin(METHOD_WARMUP, seconds / 2);
}

void settings_limit_time(bench_settings *self, double seconds) {
    self->time_limit = self->case_seconds = seconds > 0 ? seconds : INFINITY;
    self->deadline = seconds_now() + self->time_limit;
}

bool settings_share_time(bench_settings *self, size_t taken, size_t left) {
    double remaining = self->deadline - seconds_now();
    /* The first case always runs. */
    bool is_first = self->case_seconds == self->time_limit;
    /* A case may overrun its part, so some of the time is not given out. */
    const double reserve = 0.25;
    self->case_seconds = fmax(remaining, 0) * (1 - reserve) * (double)taken / (double)left;
    if (remaining > 0 || is_first) return true;
    progress_clear();
    report(PM_LOG_WARNING, "--time-limit %g leaves out the last %zu case%s", self->time_limit, left,
           left == 1 ? "" : "s");
    return false;
}

/* A quarter of a case's time is left for making its data, compiling and verifying. */
double settings_row_seconds(const bench_settings *self, size_t rows) {
    return fmin(self->seconds, self->case_seconds / 2 / (double)rows);
}

double settings_warmup(const bench_settings *self) {
    return fmin(self->warmup, self->case_seconds / 4);
}

bool is_real_gpu(const bench_settings *self) {
    pm_device_kind kind = self->device.kind;
    return kind == PM_DEVICE_DISCRETE_GPU || kind == PM_DEVICE_INTEGRATED_GPU;
}

void settings_begin_json(const bench_settings *self, json_writer *json) {
    json_begin_object(json, NULL);
    json_put_text(json, "version", pm_version());
    json_put_device(json, "device", &self->device);
    json_put_text(json, "precision", precision_name(self->precision));
    json_put_bool(json, "batch_invariant", self->flags & PM_PRODUCT_BATCH_INVARIANT);
    json_put_bool(json, "untuned", self->flags & PM_PRODUCT_UNTUNED);
}

void settings_print(const bench_settings *self) {
    printf("%s: ", self->device.id);
    print_escaped(stdout, self->device.name);
    printf(", precision %s", precision_name(self->precision));
    if (self->flags & PM_PRODUCT_BATCH_INVARIANT) printf(", batch-invariant");
    if (self->flags & PM_PRODUCT_UNTUNED) printf(", untuned");
}
