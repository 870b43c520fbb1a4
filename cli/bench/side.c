#include "side.h"

#include "problem/basics.h"

#include <string.h>

static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool read_precision(const char *text, pm_precision *precision) {
    for (pm_precision each = PM_PRECISION_F32; each <= PM_PRECISION_INT8; each++) {
        if (strcmp(text, precision_name(each)) != 0) continue;
        *precision = each;
        return true;
    }
    return false;
}

static int read_item(side *self, const list_item *item) {
    const char *text = item->text, *chunk = after(text, "chunk=");
    if (!strcmp(text, "default") || read_precision(text, &self->settings.precision))
        return STATUS_OK;
    if (!strcmp(text, "untuned"))
        self->settings.flags |= PM_PRODUCT_UNTUNED;
    else if (!strcmp(text, "batch-invariant"))
        self->settings.flags |= PM_PRODUCT_BATCH_INVARIANT;
    else if (list_matches("auto,cpu,metal,vulkan,vulkan:*", text))
        self->device = *item;
    else if (!chunk)
        self->route = *item;
    else if (!parse_size(chunk, &self->chunk) || !self->chunk)
        return FAIL_USAGE("bench", "chunk= takes a whole number above 0, not '%s'", chunk);
    return STATUS_OK;
}

static int require_route(const side *self) {
    const pm_context *context = self->settings.context;
    for (size_t i = 0; i < pm_route_count(context); i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        if (pm_route_describe(context, i, NULL, &route, NULL) == PM_OK &&
            !strcmp(route.name, self->route.text))
            return STATUS_OK;
    }
    return FAIL_USAGE(
        "bench",
        "'%s' is neither a route of %s ('packmul explain' lists them), a precision, a "
        "device, default, untuned, batch-invariant nor chunk=N",
        self->route.text, self->settings.device.id);
}

int side_open(side *self, const char *spelling, const shared_options *shared,
              const bench_settings *usual) {
    *self = (side){.spelling = spelling, .shared = *shared, .settings = *usual};
    for (list_item item; list_next(&spelling, &item);) TRY(read_item(self, &item));
    if (self->device.text[0] && strcmp(self->device.text, usual->device.id) != 0) {
        self->shared.device = self->device.text;
        self->owns_context = true;
        TRY(shared_open_context(&self->shared, &self->settings.context, &self->settings.device));
    }
    return self->route.text[0] ? require_route(self) : STATUS_OK;
}

void side_close(side *self) {
    if (self->owns_context) pm_context_release(self->settings.context);
}

static uint64_t tokens_of(const side *self, const arena *field) {
    return self->tokens ? self->tokens : field->data.task.n;
}

/* The call that starts at token `first`. x and y are f32. */
static pm_product call_at(const side *self, const arena *field, size_t index, uint64_t first) {
    const problem *task = &field->data.task;
    pm_product product = arena_product(field, index);
    product.precision = self->settings.precision;
    product.flags = self->settings.flags;
    product.route = self->route.text[0] ? self->route.text : NULL;
    if (self->chunk) product.n = smaller(self->chunk, tokens_of(self, field) - first);
    product.x.offset +=
        first * (product.x.row_stride ? product.x.row_stride : task->k) * sizeof(float);
    product.y.offset +=
        first * (product.y.row_stride ? product.y.row_stride : task->m) * sizeof(float);
    if (task->experts) product.experts.offset += first * task->batch[0] * sizeof(int32_t);
    return product;
}

pm_status side_record(const side *self, const arena *field, entrant *runner, pm_error *error) {
    pm_context *context = self->settings.context;
    pm_product first = call_at(self, field, 0, 0);
    size_t route;
    runner->route = (pm_route_info)PM_INIT(pm_route_info);
    PASS_ON(pm_route_choose(context, &first, &route, error));
    PASS_ON(pm_route_describe(context, route, NULL, &runner->route, error));
    /* A last, shorter chunk may take another route. */
    if (self->chunk) runner->route.precision = self->settings.precision;

    pm_recording *recording;
    pm_recording_release(runner->state);
    pm_status status = pm_recording_create(context, &recording, error);
    runner->state = recording;
    for (size_t i = 0; i < runner->products; i++) {
        for (uint64_t token = 0; status == PM_OK && token < tokens_of(self, field);
             token += first.n) {
            pm_product call = call_at(self, field, i, token);
            status = pm_record_product(recording, &call, error);
        }
    }
    return status == PM_OK ? pm_recording_prepare(recording, error) : status;
}
