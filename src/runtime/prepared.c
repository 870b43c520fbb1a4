/* A prepared product: operations whose placeholders and workspace each run binds anew. */
#include "runtime/operations.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdlib.h>

/* Parts of the workspace keep a cache line of any GPU to themselves. */
enum { PART_ALIGNMENT = 256 };

struct pm_prepared {
    pm_operations operations;
    uint64_t needs[PM_BINDINGS];               /* in bytes; 0 if the binding is unused */
    uint64_t offsets[PM_BINDING_PLACEHOLDERS]; /* in the workspace */
    uint64_t workspace_bytes;
    size_t span_count; /* up to the last placeholder that is used */
    size_t count;
    pm_accesses accesses[]; /* of each operation */
};

/* ---- Preparing ---- */

static void note_need(pm_prepared *prepared, const pm_footprint *view) {
    if (!view->binding) return;
    uint64_t *need = &prepared->needs[view->binding];
    *need = pm_max(*need, view->start + pm_footprint_bytes(view));
    prepared->span_count =
        pm_max(prepared->span_count, view->binding - PM_BINDING_PLACEHOLDERS + 1);
}

/* A buffer that is larger than one allocation is made of several. If such a buffer is the
 * workspace, no part lies in two of them. */
static void lay_out_workspace(pm_prepared *prepared) {
    uint64_t limit = prepared->operations.context->device->limits.allocation;
    uint64_t piece = limit - limit % PM_WEIGHT_ALIGNMENT;
    for (size_t i = PM_BINDING_SCRATCH; i < PM_BINDING_PLACEHOLDERS; i++) {
        uint64_t need = prepared->needs[i] = pm_operations_need(&prepared->operations, i);
        if (need == 0) continue;
        uint64_t at = pm_round_up(prepared->workspace_bytes, PART_ALIGNMENT);
        if (at % piece + need > piece) at = pm_round_up(at, piece);
        prepared->offsets[i] = at;
        prepared->workspace_bytes = at + need;
    }
}

static pm_status start(pm_context *context, size_t count, pm_prepared **made, pm_error *error) {
    PM_REQUIRE(context, error);
    PM_TRY(pm_size_check("count", count, 1, error));
    *made = calloc(1, sizeof **made + count * sizeof(pm_accesses));
    if (!*made) return PM_NO_MEMORY(error, "a prepared product");
    pm_operations_init(&(*made)->operations, context);
    (*made)->count = count;
    return PM_OK;
}

/* `status` is that of adding the operations. */
static pm_status finish(pm_prepared *made, pm_status status, pm_prepared **prepared,
                        pm_error *error) {
    if (status == PM_OK) status = pm_operations_compile(&made->operations, error);
    if (status != PM_OK) {
        pm_prepared_release(made);
        return status;
    }
    for (const pm_accesses *own = made->accesses; own < made->accesses + made->count; own++) {
        note_need(made, &own->output);
        for (size_t i = 0; i < own->input_count; i++) note_need(made, &own->inputs[i]);
    }
    lay_out_workspace(made);
    *prepared = made;
    return PM_OK;
}

pm_status pm_prepared_create(pm_context *context, const pm_product *const *products, size_t count,
                             pm_prepared **prepared, pm_error *error) {
    PM_REQUIRE(prepared, error);
    *prepared = NULL;
    PM_REQUIRE(products, error);
    pm_prepared *made;
    PM_TRY(start(context, count, &made, error));
    pm_checked *checked = calloc(count, sizeof *checked);
    pm_status status = checked ? pm_products_check(context, products, count, checked, error)
                               : PM_NO_MEMORY(error, "the list of products");
    if (status == PM_OK)
        status = pm_operations_add_products(&made->operations, checked, count, error);
    for (size_t i = 0; i < count && status == PM_OK; i++) made->accesses[i] = checked[i].accesses;
    free(checked);
    return finish(made, status, prepared, error);
}

pm_status pm_prepared_create_gather(pm_context *context, const pm_gather *gather,
                                    pm_prepared **prepared, pm_error *error) {
    PM_REQUIRE(prepared, error);
    *prepared = NULL;
    pm_prepared *made;
    PM_TRY(start(context, 1, &made, error));
    pm_gather checked;
    pm_status status = pm_gather_check(context, gather, &checked, made->accesses, error);
    if (status == PM_OK) status = pm_operations_add_gather(&made->operations, &checked, error);
    return finish(made, status, prepared, error);
}

uint64_t pm_prepared_workspace(const pm_prepared *prepared) {
    return prepared ? prepared->workspace_bytes : 0;
}

double pm_prepared_seconds(const pm_prepared *prepared) {
    double seconds = 0;
    for (size_t i = 0; prepared && i < prepared->operations.list.count; i++)
        seconds += prepared->operations.list.jobs[i].estimated_seconds;
    return seconds;
}

void pm_prepared_release(pm_prepared *prepared) {
    if (!prepared) return;
    pm_operations_destroy(&prepared->operations);
    free(prepared);
}

/* ---- Checking and binding the memory of one run ---- */

/* The messages of these two go on from the span's name. */
static pm_status check_span(const pm_context *context, const pm_span *span, uint64_t need,
                            pm_error *error) {
    const pm_buffer *buffer = span->buffer;
    uint64_t size = span->size;
    if (buffer) {
        PM_TRY(pm_buffer_check_real(buffer, ".buffer", error));
        if (buffer->context != context)
            return PM_FAIL(error, PM_ERROR_ARGUMENT, ".buffer belongs to another context");
        uint64_t rest = buffer->size - pm_min(span->offset, buffer->size);
        size = size ? pm_min(size, rest) : rest;
    } else if (span->offset == 0 || span->offset > UINT64_MAX - need) {
        return PM_FAIL(error, PM_ERROR_ARGUMENT, " has neither a buffer nor a valid address");
    } else if (context->device->backend->lacks_addresses) {
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED, " is a bare address, and %s needs a buffer",
                       context->device->backend->title);
    }
    if (size >= need) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT, " has %" PRIu64 " bytes, and %" PRIu64 " are needed",
                   size, need);
}

/* Finds `need` bytes from `offset` on in a span that has them. */
static pm_status bind_part(const pm_span *span, uint64_t offset, uint64_t need, uint64_t alignment,
                           pm_location *place, pm_error *error) {
    static const pm_memory from_zero;
    const pm_buffer *buffer = span->buffer;
    offset += span->offset;
    *place = buffer ? (pm_location){pm_buffer_piece(buffer, offset), offset % buffer->piece_bytes}
                    : (pm_location){(pm_memory *)&from_zero, offset};
    if (pm_address_of(*place) & (alignment - 1))
        return PM_FAIL(error, PM_ERROR_ARGUMENT, " must start at a multiple of %" PRIu64 " bytes",
                       alignment);
    if (!buffer || need <= pm_buffer_room(buffer, offset)) return PM_OK;
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                   " crosses from one of its buffer's allocations of %" PRIu64
                   " bytes into the next",
                   buffer->piece_bytes);
}

static pm_status bind_spans(const pm_prepared *prepared, const pm_span *spans, size_t count,
                            pm_location *bindings, pm_error *error) {
    if (count < prepared->span_count)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "count is %zu, but placeholder %zu is in use",
                       count, prepared->span_count - 1);
    for (size_t i = 0; i < prepared->span_count; i++) {
        PM_REQUIRE(spans, error);
        size_t binding = PM_BINDING_PLACEHOLDERS + i;
        uint64_t need = prepared->needs[binding];
        if (need == 0) continue;
        pm_status status = check_span(prepared->operations.context, &spans[i], need, error);
        if (status == PM_OK)
            status = bind_part(&spans[i], 0, need, PM_SPAN_ALIGNMENT, &bindings[binding], error);
        if (status != PM_OK)
            return error ? PM_FAIL(error, status, "spans[%zu]%s", i, error->message) : status;
    }
    return PM_OK;
}

static pm_status bind_workspace(const pm_prepared *prepared, const pm_span *workspace,
                                pm_location *bindings, pm_error *error) {
    if (prepared->workspace_bytes == 0) return PM_OK;
    PM_REQUIRE(workspace, error);
    pm_status status =
        check_span(prepared->operations.context, workspace, prepared->workspace_bytes, error);
    for (size_t i = PM_BINDING_SCRATCH; i < PM_BINDING_PLACEHOLDERS && status == PM_OK; i++) {
        if (prepared->needs[i])
            status = bind_part(workspace, prepared->offsets[i], prepared->needs[i],
                               PM_WORKSPACE_ALIGNMENT, &bindings[i], error);
    }
    return status != PM_OK && error ? PM_FAIL(error, status, "workspace%s", error->message)
                                    : status;
}

/* A view's bytes in this run. */
static pm_footprint locate(const pm_footprint *view, const pm_span *spans) {
    pm_footprint found = *view;
    if (!view->binding) return found;
    const pm_span *span = &spans[view->binding - PM_BINDING_PLACEHOLDERS];
    pm_footprint start = pm_footprint_at(NULL, span->buffer, span->offset, 0);
    found.space = start.space;
    found.start += start.start;
    return found;
}

/* That `written` meets no view but those of its `own` operation that it may. Views in the same
 * placeholder, or in none, were compared when they were prepared. */
static pm_status check_apart(const pm_prepared *prepared, const pm_span *spans,
                             const pm_footprint *written, const pm_accesses *own, pm_error *error) {
    for (const pm_accesses *other = prepared->accesses;
         other < prepared->accesses + prepared->count; other++) {
        for (size_t i = 0; i <= other->input_count; i++) {
            const pm_footprint *view = i < other->input_count ? &other->inputs[i] : &other->output;
            if (own && view->binding == written->binding) continue;
            pm_footprint found = locate(view, spans);
            if (!pm_footprints_overlap(written, &found)) continue;
            if (other == own && i == own->in_place_input && pm_footprints_equal(written, &found))
                continue;
            return PM_FAIL(error, PM_ERROR_ARGUMENT, "with these spans, %s overlaps %s%s",
                           written->name, found.name,
                           own && other != own ? " of another product" : "");
        }
    }
    return PM_OK;
}

pm_status pm_prepared_enqueue(const pm_prepared *prepared, const pm_span *spans, size_t count,
                              const pm_span *workspace, void *queue, pm_error *error) {
    PM_REQUIRE(prepared, error);
    PM_TRY(pm_context_check(prepared->operations.context, error));
    pm_location bindings[PM_BINDINGS];
    PM_TRY(bind_spans(prepared, spans, count, bindings, error));
    PM_TRY(bind_workspace(prepared, workspace, bindings, error));
    for (const pm_accesses *own = prepared->accesses; own < prepared->accesses + prepared->count;
         own++) {
        pm_footprint y = locate(&own->output, spans);
        PM_TRY(check_apart(prepared, spans, &y, own, error));
    }
    if (prepared->workspace_bytes) {
        pm_footprint bytes = pm_footprint_at("the workspace", workspace->buffer, workspace->offset,
                                             prepared->workspace_bytes);
        PM_TRY(check_apart(prepared, spans, &bytes, NULL, error));
    }
    return pm_operations_enqueue(&prepared->operations, bindings, queue, error);
}
