/* Prepared products against recordings and float64, on the queue of each kind of device. */
#include "scenario.h"

#include "backends/cuda/driver.h"
#include "backends/metal/device.h"
#include "core/numbers.h"
#include "runtime/weight.h"

#include <string.h>

/* ---- An engine's side ---- */

enum { X, Y, RESIDUAL, IDS, UNPACKED, BIAS, VIEWS, MOST_SPANS = 2 * VIEWS };

/* One call of pm_prepared_enqueue(), on a queue of its own. It may be made on any thread. */
typedef struct run {
    pm_context *context;
    const pm_prepared *prepared;
    pm_span spans[MOST_SPANS], workspace;
    pm_status status;
    pm_error error;
    pm_recording *recording;
    pm_mtl_object *command_buffer;
} run;

static bool is_on(const pm_context *context, const char *backend) {
    return strcmp(context->device->backend->name, backend) == 0;
}

static void enqueue(void *user, void *queue) {
    run *self = user;
    self->status = pm_prepared_enqueue(self->prepared, self->spans, MOST_SPANS, &self->workspace,
                                       queue, &self->error);
}

/* A recording lends its VkCommandBuffer, so that this file needs no Vulkan header. */
static pm_status start_on_vulkan(run *self) {
    PM_TRY(pm_recording_create(self->context, &self->recording, &self->error));
    pm_vulkan_dispatches own = {sizeof own, .write = enqueue, .user = self};
    PM_TRY(pm_vulkan_record_dispatches(self->recording, &own, &self->error));
    PM_TRY(pm_recording_submit(self->recording, &self->error));
    return self->status;
}

static pm_status start_on_metal(run *self) {
    const pm_mtl_device *device = (const pm_mtl_device *)self->context->device;
    PM_TRY(pm_mtl_new_command_buffer(&device->driver, device->queue, &self->command_buffer,
                                     &self->error));
    enqueue(self, self->command_buffer);
    pm_mtl_commit(&device->driver, self->command_buffer);
    return self->status;
}

static pm_status wait_on_cuda(const pm_context *context, pm_error *error) {
    pm_cuda_device device = PM_INIT(pm_cuda_device);
    pm_cu_driver driver, *cu = &driver;
    int mode;
    PM_TRY(pm_cuda_get_device(context, &device, error));
    PM_TRY(pm_cu_driver_open(cu, error));
    PM_TRY(pm_cu_enter(cu, device.context, &mode, error));
    pm_status status = PM_CU_CALL(StreamSynchronize(NULL), "wait for the default stream");
    pm_cu_leave(cu, mode);
    return status;
}

static void *start(void *user) {
    run *self = user;
    if (is_on(self->context, "vulkan"))
        self->status = start_on_vulkan(self);
    else if (is_on(self->context, "metal"))
        self->status = start_on_metal(self);
    else
        enqueue(self, NULL);
    return NULL;
}

/* Waits for a run that was started, and gives its status and message to the fixture. */
static pm_status finish(fixture *f, run *self) {
    if (self->recording) ASSERT_OK(f, pm_recording_wait(self->recording, NULL, &f->error));
    pm_recording_release(self->recording);
    if (self->command_buffer)
        ASSERT_OK(f, pm_mtl_finish(&((pm_mtl_device *)f->context->device)->driver,
                                   self->command_buffer, (double[2]){0}, &f->error));
    if (is_on(f->context, "cuda")) ASSERT_OK(f, wait_on_cuda(f->context, &f->error));
    f->error = self->error;
    return self->status;
}

static pm_status perform(fixture *f, run self) {
    start(&self);
    return finish(f, &self);
}

/* A run with a workspace of NaNs, and with no spans yet. */
static run run_of(fixture *f, const pm_prepared *prepared) {
    size_t bytes = pm_prepared_workspace(prepared);
    void *nans = memset(fixture_alloc(f, bytes + 1), 0xff, bytes);
    return (run){.context = f->context,
                 .prepared = prepared,
                 .workspace.buffer = fixture_buffer(f, nans, bytes)};
}

/* The same bytes as an engine names them, where the back end has addresses. */
static pm_span by_address(pm_span span) {
    const pm_buffer *buffer = span.buffer;
    if (!buffer || buffer->piece_count != 1 || buffer->context->device->backend->lacks_addresses)
        return span;
    return (pm_span){NULL, buffer->pieces[0]->address + span.offset, buffer->size - span.offset};
}

static void use_addresses(run *self) {
    for (size_t i = 0; i < MOST_SPANS; i++) self->spans[i] = by_address(self->spans[i]);
    self->workspace = by_address(self->workspace);
}

typedef struct view_fields {
    pm_buffer **buffer;
    uint64_t *offset;
} view_fields;

static view_fields fields_of(pm_product *product, size_t view) {
    if (view == IDS) return (view_fields){&product->experts.buffer, &product->experts.offset};
    pm_view *views[] = {[X] = &product->x,
                        [Y] = &product->y,
                        [RESIDUAL] = &product->residual,
                        [UNPACKED] = &product->unpacked,
                        [BIAS] = &product->bias};
    return (view_fields){&views[view]->buffer, &views[view]->offset};
}

/* Each view's address, rounded down. */
static void set_spans(pm_span *spans, pm_product product) {
    for (size_t view = 0; view < VIEWS; view++) {
        view_fields own = fields_of(&product, view);
        spans[view] = (pm_span){*own.buffer, *own.offset - *own.offset % PM_SPAN_ALIGNMENT, 0};
    }
}

/* Product i has its views in the placeholders from i * VIEWS on, except that an x which it shares
 * with the first is in the first's. The gate's bias stays in its buffer, as does any view whose
 * buffer is several allocations. */
static pm_prepared *prepare(fixture *f, const pm_product *products, size_t count) {
    pm_product copies[2];
    pm_buffer *made[MOST_SPANS] = {0};
    for (size_t i = 0; i < count * VIEWS; i++) {
        pm_product *product = &copies[i / VIEWS];
        if (i % VIEWS == 0) *product = products[i / VIEWS];
        view_fields own = fields_of(product, i % VIEWS);
        if (!*own.buffer || (*own.buffer)->piece_count > 1) continue;
        size_t index = *own.buffer == products->x.buffer ? X : i;
        ASSERT_OK(f, pm_buffer_placeholder(f->context, index, &made[i], &f->error));
        *own.buffer = made[i];
        *own.offset %= PM_SPAN_ALIGNMENT;
    }
    pm_prepared *prepared;
    ASSERT_OK(f, pm_prepared_create(f->context, (const pm_product *[]){copies, copies + 1}, count,
                                    &prepared, &f->error));
    for (size_t i = 0; i < MOST_SPANS; i++) pm_buffer_release(made[i]);
    return prepared;
}

/* ---- Results ---- */

/* Returns y's bytes, and puts those back that the scenario started with. */
static void *take_output(fixture *f, const staged *stage) {
    pm_buffer *y = stage->product.y.buffer;
    void *bytes = fixture_read(f, y);
    ASSERT_OK(f, pm_buffer_write(y, 0, stage->data.y.bytes, y->size, &f->error));
    return bytes;
}

static void assert_output(fixture *f, const staged *stage, const void *bytes) {
    assert_memory_equal(take_output(f, stage), bytes, stage->product.y.buffer->size);
}

/* Returns the bytes of the workspace. */
static uint64_t check_staged(fixture *f, const staged *stage) {
    ASSERT_OK(f, pm_multiply(f->context, &stage->product, &f->error));
    void *recorded = take_output(f, stage);
    pm_prepared *prepared = prepare(f, &stage->product, 1);
    for (int bare = 0; bare < 2; bare++) {
        run one = run_of(f, prepared);
        set_spans(one.spans, stage->product);
        if (bare) use_addresses(&one);
        ASSERT_OK(f, perform(f, one));
        scenario_verify(f, stage);
        assert_output(f, stage, recorded);
    }
    uint64_t bytes = pm_prepared_workspace(prepared);
    assert_true(pm_prepared_seconds(prepared) > 0);
    pm_prepared_release(prepared);
    return bytes;
}

static uint64_t check(fixture *f, scenario plan) {
    staged stage = scenario_stage(f, plan);
    return check_staged(f, &stage);
}

static const scenario plain = {"q4_0", .m = 50, .n = 3, .k = 96};
/* Its rounded x and its gate's result both need a temporary. */
static const scenario with_temporaries = {"q4_0",
                                          "q8_0",
                                          .m = 50,
                                          .n = 3,
                                          .k = 96,
                                          .y.type = PM_F16,
                                          .bias = BIAS_SHARED,
                                          .rounding = PM_INPUT_INT8_PER_TOKEN};

static void every_feature_gives_the_recordings_bits(void **state) {
    fixture *f = fixture_open(state, NULL);
    assert_true(check(f, with_temporaries) >= sizeof(float[3][50 + 96]));
    check(f, (scenario){"q4_0", .m = 50, .n = 3, .k = 96, .residual = RESIDUAL_IN_PLACE,
                        .x.skew = 37, .y.skew = 11});
    check(f, (scenario){"q4_0", .m = 50, .n = 60, .k = 96, .experts = 3, .batch = {2},
                        .bias = BIAS_PER_MATRIX, .ids.skew = 7});
    check(f, (scenario){.m = 20,
                        .n = 2,
                        .k = 50,
                        .batch = {4},
                        .weight_batch = {2},
                        .w = {PM_F16, "0r1", .skew = 21, .gap = 3},
                        .residual = RESIDUAL_APART});
}

static void a_stand_in_serves_weights_of_its_description(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged stage = scenario_stage(f, plain);
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    pm_target bytes = PM_INIT(pm_target);
    uint64_t size;
    ASSERT_OK(f, pm_weight_describe(stage.product.weight, &desc, &f->error));
    ASSERT_OK(f, pm_source_sizes(&desc, &bytes, &f->error));
    ASSERT_OK(f, pm_weight_size(f->context, &desc, &size, &f->error));
    bytes.data = test_malloc(bytes.data_size);
    ASSERT_OK(f, pm_weight_export(stage.product.weight, 0, desc.m, &bytes, &f->error));
    pm_source source = {sizeof source, .data = bytes.data, .data_size = bytes.data_size};
    pm_weight_options second = {sizeof second, fixture_buffer(f, NULL, 2 * size),
                                .storage_offset = size};
    pm_weight_options absent = PM_INIT(pm_weight_options);
    pm_weight *real, *stand_in;
    ASSERT_OK(f, pm_weight_create(f->context, &desc, &source, &second, &real, &f->error));
    ASSERT_OK(f, pm_buffer_placeholder(f->context, VIEWS, &absent.storage, &f->error));
    ASSERT_OK(f, pm_weight_create(f->context, &desc, NULL, &absent, &stand_in, &f->error));

    pm_product product = stage.product;
    product.weight = stand_in;
    pm_prepared *prepared = prepare(f, &product, 1);
    run one = run_of(f, prepared);
    set_spans(one.spans, product);
    one.spans[VIEWS] = (pm_span){second.storage, size, size - 1};
    ASSERT_FAILS(f, perform(f, one), PM_ERROR_ARGUMENT, "are needed");
    one.spans[VIEWS].size = size;
    ASSERT_OK(f, perform(f, one));
    scenario_verify(f, &stage);
    pm_prepared_release(prepared);
    pm_weight_release(stand_in);
    pm_weight_release(real);
    pm_buffer_release(absent.storage);
    test_free(bytes.data);
}

static void low_limits_cut_a_prepared_product(void **state) {
    fixture *f = fixture_open(state, "allocation=8192,workgroups=2,submit=20");
    staged tall = scenario_stage(f, (scenario){"q8_0", .m = 200, .n = 2, .k = 96});
    assert_true(tall.product.weight->part_count > 2);
    check_staged(f, &tall);
    scenario wide = with_temporaries;
    wide.n = 19;
    assert_true(check(f, wide) > 8192);
}

static void random_forms(void **state) {
    const char *const limits[] = {NULL, "allocation=16384,submit=4"};
    for (size_t i = 0; i < PM_COUNT(limits); i++) {
        fixture *f = fixture_open(state, limits[i]);
        for (uint64_t seed = 1; seed <= 150; seed++) {
            check(f, scenario_random(1000 * i + seed));
            fixture_clear(f);
        }
    }
}

/* Of the routes that need scratch memory, the first of each family runs. */
static void products_share_x_and_the_scratch(void **state) {
    fixture *f = fixture_open(state, NULL);
    scenario plan = {"q8_0", .m = 40, .n = 20, .k = 512, .precision = PM_PRECISION_INT8};
    staged a = scenario_stage(f, plan), b = scenario_stage(f, plan);
    b.product.x = a.product.x;
    const char *family = "";
    for (size_t i = 0; i < pm_route_count(f->context); i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        ASSERT_OK(f, pm_route_describe(f->context, i, &a.product, &route, &f->error));
        if (route.declined || !route.scratch_bytes || strcmp(route.family, family) == 0) continue;
        family = route.family;
        a.product.route = b.product.route = route.name;
        pm_recording *recording = fixture_recording(f);
        ASSERT_OK(f, pm_record_products(recording, (const pm_product *[]){&a.product, &b.product},
                                        2, &f->error));
        fixture_run(f, recording);
        void *recorded = take_output(f, &a);
        assert_output(f, &b, recorded);

        pm_prepared *prepared = prepare(f, (pm_product[]){a.product, b.product}, 2);
        assert_in_range(pm_prepared_workspace(prepared), route.scratch_bytes,
                        pm_recording_workspace(recording));
        run both = run_of(f, prepared);
        set_spans(both.spans, a.product);
        set_spans(both.spans + VIEWS, b.product);
        both.spans[VIEWS + X] = (pm_span){0};
        ASSERT_OK(f, perform(f, both));
        scenario_verify(f, &a);
        assert_output(f, &a, recorded);
        assert_output(f, &b, recorded);
        pm_prepared_release(prepared);
    }
    assert_string_not_equal(family, "");
}

static void runs_of_one_product_overlap(void **state) {
    enum { RUNS = 4 };
    fixture *f = fixture_open(state, NULL);
    staged stages[RUNS];
    for (size_t i = 0; i < RUNS; i++) {
        scenario plan = with_temporaries;
        plan.seed = i;
        plan.x.skew = 8 * (uint32_t)i;
        stages[i] = scenario_stage(f, plan);
        stages[i].weight = stages->weight;
        stages[i].gate = stages->gate;
        stages[i].data.gate_bias = stages->data.gate_bias;
    }
    pm_prepared *prepared = prepare(f, &stages->product, 1);
    for (int on_threads = 0; on_threads < 2; on_threads++) {
        run runs[RUNS];
        pthread_t threads[RUNS];
        for (size_t i = 0; i < RUNS; i++) {
            runs[i] = run_of(f, prepared);
            set_spans(runs[i].spans, stages[i].product);
            use_addresses(&runs[i]);
        }
        for (size_t i = 0; i < RUNS; i++) {
            if (on_threads)
                assert_int_equal(pthread_create(&threads[i], NULL, start, &runs[i]), 0);
            else
                start(&runs[i]);
        }
        for (size_t i = 0; i < RUNS && on_threads; i++) pthread_join(threads[i], NULL);
        for (size_t i = 0; i < RUNS; i++) ASSERT_OK(f, finish(f, &runs[i]));
        for (size_t i = 0; i < RUNS; i++) {
            scenario_verify(f, &stages[i]);
            take_output(f, &stages[i]);
        }
    }
    pm_prepared_release(prepared);
}

static void a_gather_outlives_its_handles(void **state) {
    enum { M = 50, K = 96 };
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = fixture_random_rows(f, "q8_0", M, K, 1, 1);
    pm_weight *weight;
    ASSERT_OK(f, pm_weight_create(f->context, &rows.desc, &rows.source, NULL, &weight, &f->error));
    pm_gather gather = {sizeof gather, .weight = weight, .n = 2};
    ASSERT_OK(f, pm_buffer_placeholder(f->context, IDS, &gather.ids.buffer, &f->error));
    ASSERT_OK(f, pm_buffer_placeholder(f->context, Y, &gather.y.buffer, &f->error));
    ASSERT_FAILS(f, pm_record_gather(fixture_recording(f), &gather, &f->error), PM_ERROR_ARGUMENT,
                 "y.buffer is a placeholder");
    pm_prepared *prepared;
    ASSERT_OK(f, pm_prepared_create_gather(f->context, &gather, &prepared, &f->error));
    pm_weight_release(weight);
    pm_buffer_release(gather.ids.buffer);
    pm_buffer_release(gather.y.buffer);

    run one = run_of(f, prepared);
    one.spans[IDS].buffer = fixture_buffer(f, (int32_t[]){49, 7}, 2 * sizeof(int32_t));
    one.spans[Y].buffer = fixture_buffer(f, NULL, sizeof(float[2][K]));
    ASSERT_OK(f, perform(f, one));
    const float *y = fixture_read(f, one.spans[Y].buffer);
    assert_memory_equal(y, rows.values + 49 * K, sizeof(float[K]));
    assert_memory_equal(y + K, rows.values + 7 * K, sizeof(float[K]));
    pm_prepared_release(prepared);
}

/* ---- Wrong arguments ---- */

#define ASSERT_REFUSED(change, words)                                                              \
    do {                                                                                           \
        run wrong = right;                                                                         \
        change;                                                                                    \
        ASSERT_FAILS(f, perform(f, wrong), PM_ERROR_ARGUMENT, words);                              \
    } while (0)

static void wrong_spans_are_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged stage = scenario_stage(f, with_temporaries);
    pm_prepared *prepared = prepare(f, &stage.product, 1);
    run right = run_of(f, prepared);
    set_spans(right.spans, stage.product);
    pm_buffer *large = fixture_buffer(f, NULL, 1 << 16), *placeholder;
    ASSERT_OK(f, pm_buffer_placeholder(f->context, 0, &placeholder, &f->error));

    ASSERT_REFUSED(wrong.spans[Y] = (pm_span){0}, "spans[1] has neither a buffer nor");
    ASSERT_REFUSED(wrong.spans[X].buffer = placeholder, "spans[0].buffer is a placeholder");
    ASSERT_REFUSED(wrong.spans[X].size = 1151, "spans[0] has 1151 bytes, and 1152 are needed");
    ASSERT_REFUSED(wrong.spans[X].offset = UINT64_MAX - 15, "spans[0] has 0 bytes");
    ASSERT_REFUSED((wrong.spans[X] = (pm_span){large, 8, 0}), "start at a multiple of 16 bytes");
    ASSERT_REFUSED((wrong.workspace = (pm_span){large, 32, 0}), "start at a multiple of 64 bytes");
    ASSERT_REFUSED(wrong.workspace.size = pm_prepared_workspace(prepared) - 1, "workspace has");
    ASSERT_REFUSED(wrong.spans[Y] = wrong.spans[X], "y overlaps x");
    ASSERT_REFUSED(wrong.spans[X].buffer = wrong.workspace.buffer = large,
                   "the workspace overlaps x");
    ASSERT_FAILS(f, pm_prepared_enqueue(prepared, right.spans, BIAS, NULL, NULL, &f->error),
                 PM_ERROR_ARGUMENT, "placeholder 5 is in use");
    ASSERT_FAILS(f, pm_prepared_enqueue(prepared, NULL, VIEWS, NULL, NULL, &f->error),
                 PM_ERROR_ARGUMENT, "spans is NULL");
    ASSERT_FAILS(f, pm_prepared_enqueue(prepared, right.spans, VIEWS, NULL, NULL, &f->error),
                 PM_ERROR_ARGUMENT, "workspace is NULL");
    void *no_queue = is_on(f->context, "cpu") ? f : NULL;
    if (!is_on(f->context, "cuda")) /* There NULL is the default stream. */
        ASSERT_FAILS(f,
                     pm_prepared_enqueue(prepared, right.spans, VIEWS, &right.workspace, no_queue,
                                         &f->error),
                     PM_ERROR_ARGUMENT, "queue");
    if (f->context->device->backend->lacks_addresses) {
        right.spans[X] = (pm_span){NULL, 4096, 4096};
        ASSERT_FAILS(f, perform(f, right), PM_ERROR_UNSUPPORTED, "Metal needs a buffer");
    }
    assert_output(f, &stage, stage.data.y.bytes);
    pm_buffer_release(placeholder);
    pm_prepared_release(prepared);
}

static void spans_may_interleave_but_not_overlap(void **state) {
    fixture *f = fixture_open(state, "allocation=8192");
    scenario plan = {"q4_0",
                     .m = 48,
                     .n = 3,
                     .k = 96,
                     .y.gap = 48,
                     .residual_layout.gap = 48,
                     .residual = RESIDUAL_APART};
    pm_product product = scenario_stage(f, plan).product;
    pm_prepared *prepared = prepare(f, (pm_product[]){product, scenario_stage(f, plan).product}, 2);
    run right = run_of(f, prepared);
    set_spans(right.spans, product);
    set_spans(right.spans + VIEWS, product);
    pm_buffer *large = fixture_buffer(f, NULL, 1 << 14);
    right.spans[Y] = (pm_span){large, 0, 0};
    right.spans[VIEWS + Y] = (pm_span){large, sizeof(float[48]), 0};
    ASSERT_OK(f, perform(f, right));
    ASSERT_REFUSED(wrong.spans[VIEWS + Y].offset -= 16, "y overlaps y of another product");
    ASSERT_REFUSED(wrong.spans[VIEWS + RESIDUAL] = wrong.spans[Y], "residual of another product");
    ASSERT_REFUSED((wrong.spans[RESIDUAL] = (pm_span){large, 16, 0}), "y overlaps residual");
    right.spans[Y].offset = 8192 - 16;
    ASSERT_FAILS(f, perform(f, right), PM_ERROR_UNSUPPORTED, "spans[1] crosses");
    pm_prepared_release(prepared);
}

static void a_placeholder_has_no_memory(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_buffer *placeholder;
    ASSERT_FAILS(f, pm_buffer_placeholder(f->context, PM_MAX_PLACEHOLDERS, &placeholder, &f->error),
                 PM_ERROR_ARGUMENT, "below 64");
    ASSERT_OK(f, pm_buffer_placeholder(f->context, 63, &placeholder, &f->error));
    char byte = 0;
    ASSERT_FAILS(f, pm_buffer_write(placeholder, 0, &byte, 1, &f->error), PM_ERROR_ARGUMENT,
                 "buffer is a placeholder");
    ASSERT_FAILS(f, pm_buffer_read(placeholder, 0, &byte, 1, &f->error), PM_ERROR_ARGUMENT,
                 "buffer is a placeholder");
    pm_weight *weight;
    pm_weight_desc desc = {sizeof desc, .format = "f32", .m = 1, .k = 1};
    pm_weight_options options = {sizeof options, .storage = placeholder};
    float value = 0;
    pm_source source = {sizeof source, .data = &value, .data_size = sizeof value};
    ASSERT_FAILS(f, pm_weight_create(f->context, &desc, &source, &options, &weight, &f->error),
                 PM_ERROR_ARGUMENT, "storage is a placeholder");
    ASSERT_OK(f, pm_weight_create(f->context, &desc, NULL, &options, &weight, &f->error));
    ASSERT_FAILS(f, pm_weight_write(weight, 0, 1, &source, &f->error), PM_ERROR_ARGUMENT,
                 "storage is a placeholder");
    ASSERT_FAILS(f, pm_weight_unpack(weight, 0, 1, &value, &f->error), PM_ERROR_ARGUMENT,
                 "storage is a placeholder");

    pm_product product = scenario_stage(f, plain).product, tiny = product;
    tiny.weight = weight;
    ASSERT_FAILS(f, pm_multiply(f->context, &tiny, &f->error), PM_ERROR_ARGUMENT,
                 "weight.buffer is a placeholder");
    pm_weight_release(weight);
    const pm_product *products = &product;
    product.x.buffer = placeholder;
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_ARGUMENT,
                 "x.buffer is a placeholder");
    ASSERT_OK(f, pm_route_choose(f->context, &product, &(size_t){0}, &f->error));
    pm_prepared *prepared;
    ASSERT_FAILS(f, pm_prepared_create(f->context, &products, 0, &prepared, &f->error),
                 PM_ERROR_ARGUMENT, "count is 0");
    product.y.buffer = placeholder;
    ASSERT_FAILS(f, pm_prepared_create(f->context, &products, 1, &prepared, &f->error),
                 PM_ERROR_ARGUMENT, "y overlaps x");
    product.y.offset = (uint64_t)1 << 63;
    ASSERT_FAILS(f, pm_prepared_create(f->context, &products, 1, &prepared, &f->error),
                 PM_ERROR_ARGUMENT, "y ends beyond");
    assert_null(prepared);

    /* With no tokens, nothing needs memory. */
    product.n = 0;
    ASSERT_OK(f, pm_prepared_create(f->context, &products, 1, &prepared, &f->error));
    ASSERT_OK(f, pm_prepared_enqueue(prepared, NULL, 0, NULL, NULL, &f->error));
    pm_prepared_release(prepared);
    pm_buffer_release(placeholder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(every_feature_gives_the_recordings_bits),
        ON_EVERY_DEVICE(a_stand_in_serves_weights_of_its_description),
        ON_EVERY_DEVICE(low_limits_cut_a_prepared_product),
        ON_CPU(random_forms),
        ON_SPY(random_forms),
        ON_CPU(products_share_x_and_the_scratch),
        ON_GPU(products_share_x_and_the_scratch),
        ON_CPU(runs_of_one_product_overlap),
        ON_GPU(runs_of_one_product_overlap),
        ON_EVERY_DEVICE(a_gather_outlives_its_handles),
        ON_CPU(wrong_spans_are_refused),
        ON_GPU(wrong_spans_are_refused),
        ON_CPU(spans_may_interleave_but_not_overlap),
        ON_CPU(a_placeholder_has_no_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
