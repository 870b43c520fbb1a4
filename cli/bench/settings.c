#include "settings.h"

#include "problem/workers.h"
#include "timing.h"

#include <math.h>

int settings_open(bench_settings *self, const shared_options *shared, const pm_file *model) {
    *self = (bench_settings){.model = model,
                             .read_bandwidth = NAN,
                             .precision = shared_precision(shared),
                             .flags = shared_product_flags(shared),
                             .threads = workers_count(shared->threads)};
    settings_set_times(self, METHOD_SECONDS, 0);
    return shared_open_context(shared, &self->context, &self->device);
}

void settings_set_times(bench_settings *self, double seconds, double warmup) {
    self->seconds = seconds;
    self->warmup = warmup > 0 ? warmup : fmin(METHOD_WARMUP, seconds / 2);
}

bool is_real_gpu(const bench_settings *self) {
    pm_device_kind kind = self->device.kind;
    return kind == PM_DEVICE_DISCRETE_GPU || kind == PM_DEVICE_INTEGRATED_GPU;
}
