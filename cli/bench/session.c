#include "session.h"

#include "base/report.h"

#include <math.h>
#include <stdlib.h>

int session_open(session *self, const char *command, const shared_options *shared,
                 case_options *cases) {
    *self = (session){.precision = shared_precision(shared),
                      .flags = shared_product_flags(shared),
                      .threads = shared->threads ? shared->threads : pm_usable_cores(),
                      .writer.stream = stdout,
                      .json = shared->json ? &self->writer : NULL,
                      .read_bandwidth = NAN};
    TRY(case_options_open(cases, command));
    self->model = cases->file;
    double start = seconds_now();
    TRY(shared_open_context(shared, &self->context, &self->device));
    self->opening_seconds = seconds_now() - start;
    return STATUS_OK;
}

void session_close(session *self) {
    session_drop_stocks(self, 0);
    free(self->list.cases);
    pm_context_release(self->context);
    pm_file_release(self->model);
}

bool is_real_gpu(const session *self) {
    pm_device_kind kind = self->device.kind;
    return kind == PM_DEVICE_DISCRETE_GPU || kind == PM_DEVICE_INTEGRATED_GPU;
}

void session_set_times(session *self, double seconds, double warmup, double limit) {
    self->seconds = seconds;
    self->warmup = warmup > 0 ? warmup : fmin(PM_TIMER_WARMUP_SECONDS, seconds / 2);
    self->time_limit = self->case_seconds = limit > 0 ? limit : INFINITY;
    self->deadline = seconds_now() + self->time_limit;
}

/* A quarter of a case's time is left for making its data, compiling and verifying. */
double session_row_seconds(const session *self, size_t rows) {
    return fmin(self->seconds, self->case_seconds / 2 / (double)rows);
}

double session_warmup(const session *self) { return fmin(self->warmup, self->case_seconds / 4); }

bool session_next(session *self) {
    fflush(stdout);
    self->done += self->taken;
    self->item = self->list.cases + self->done;
    size_t left = self->list.count - self->done;
    double remaining = self->deadline - seconds_now();
    /* The first case always runs. */
    if (left && self->done && remaining <= 0) {
        report(PM_LOG_WARNING, "--time-limit %g leaves out the last %zu case%s", self->time_limit,
               left, left == 1 ? "" : "s");
        left = 0;
    }
    session_drop_stocks(self, left);
    if (!left) return false;
    self->taken = 1;
    while (self->groups && self->taken < left &&
           cases_share_weights(self->item, self->item + self->taken))
        self->taken++;
    /* A case may overrun its part, so some of the time is not given out. */
    const double reserve = 0.25;
    self->case_seconds = fmax(remaining, 0) * (1 - reserve) * (double)self->taken / (double)left;
    progress_show(self->item->format.name, self->done, self->list.count);
    return true;
}

bool session_passed(session *self, pm_status status) {
    progress_clear();
    self->failures += status != PM_OK;
    if (status != PM_OK) case_report(PM_LOG_ERROR, self->item, NULL, self->error.message);
    return status == PM_OK;
}

stock *session_stock(session *self, const pm_context *context, const bench_case *item) {
    stock **link = &self->stocks;
    while (*link && !((*link)->context == context && cases_share_weights(&(*link)->item, item)))
        link = &(*link)->next;
    if (!*link && (*link = malloc(sizeof **link)))
        **link = (stock){.item = *item, .context = context};
    return *link;
}

/* Those that wait for a distant case may take a quarter of the device's memory. */
void session_drop_stocks(session *self, size_t count) {
    uint64_t kept = 0;
    for (stock **link = &self->stocks, *each; (each = *link);) {
        size_t heir = 0;
        while (heir < count && !cases_share_weights(&each->item, self->item + heir)) heir++;
        uint64_t bytes = matrices_bytes(&each->host) * (1 + each->count + each->peer.count);
        if (heir < count && (heir == 0 || kept + bytes < self->device.memory_bytes / 4)) {
            kept += bytes;
            link = &each->next;
            continue;
        }
        *link = each->next;
        for (size_t i = 0; i < each->count; i++) resident_release(&each->copies[i]);
        peer_weights_release(&each->peer, self->ggml);
        matrices_release(&each->host);
        free(each);
    }
}

void session_begin_report(session *self) {
    bool invariant = self->flags & PM_PRODUCT_BATCH_INVARIANT,
         untuned = self->flags & PM_PRODUCT_UNTUNED;
    print_heading(self->json, &self->device, precision_name(self->precision));
    if (!self->json) {
        printf("%s%s", invariant ? ", batch-invariant" : "", untuned ? ", untuned" : "");
        return;
    }
    json_put_bool(self->json, "batch_invariant", invariant);
    json_put_bool(self->json, "untuned", untuned);
}

int session_end_report(session *self) {
    if (self->json) {
        json_put_count(self->json, "failures", self->failures);
        json_put_count(self->json, "skipped_cases", self->list.count - self->done);
        json_end_object(self->json);
    }
    return self->failures ? STATUS_FAILED : STATUS_OK;
}
