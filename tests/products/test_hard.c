/* Hard cases that need more than one product's inputs, and proof that a run of `check` can fail. */
#include "base/report.h"
#include "check/stage.h"
#include "support/fixture.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* One problem on the device, with one route of each family. */
typedef struct setting {
    check_case origin;
    trial item;
    stage data;
    pm_route_info routes[256];
    size_t count;
} setting;

static setting *setting_make(fixture *f, const char *format, problem task) {
    setting *self = fixture_alloc(f, sizeof *self);
    self->item = (trial){.origin = &self->origin,
                         .format = PM_INIT(pm_format_info),
                         .task = problem_completed(task),
                         .routes_reached = REACH_FAMILIES,
                         .context = f->context};
    ASSERT_OK(f, pm_format_describe(format, &self->item.format, &f->error));
    assert_true(pm_route_count(f->context) <= COUNT_OF(self->routes));
    ASSERT_OK(f, stage_make(&self->data, &self->item, NULL, &f->error));
    ASSERT_OK(f, stage_routes(&self->data, self->routes, &self->count, &f->error));
    self->count = plan_routes(&self->item, self->routes, self->count);
    return self;
}

static pm_product product_of(fixture *f, const setting *self, size_t route) {
    const part *only = &self->data.parts[0];
    pm_buffer *y = fixture_buffer(f, only->data.y.bytes, only->data.y.size);
    pm_product product = inputs_product(&only->data, &only->weight, NULL, y);
    product.route = self->routes[route].name;
    return product;
}

static void assert_right(const setting *self, size_t route, const unsigned char *output) {
    const part *only = &self->data.parts[0];
    verdict found = verdict_of_bytes(&only->data.y, &only->expected, output,
                                     precision_tolerance(self->routes[route].precision));
    if (!verdict_passed(&found)) fail_msg("%s: %s", self->routes[route].name, found.fault);
}

static void write_x(fixture *f, const array *x, uint64_t token, uint64_t column, float value) {
    uint64_t place = array_place(x, token) + column * sizeof value;
    ASSERT_OK(f, pm_buffer_write(x->view.buffer, place, &value, sizeof value, &f->error));
}

static void a_run_on_a_damaged_input_fails(void **state) {
    fixture *f = fixture_open(state, NULL);
    setting *self = setting_make(f, "q4_K", (problem){.m = 45, .n = 5, .k = 512});
    write_x(f, &self->data.parts[0].data.x, 3, 511, 9);
    for (size_t i = 0; i < self->count; i++)
        assert_non_null(strstr(stage_run(&self->data, &self->routes[i], NULL).fault, "token 3"));
    stage_release(&self->data);
}

/* One sequence of a batch that has gone wrong must not spoil the others. */
static void a_non_finite_token_leaves_the_others_right(void **state) {
    fixture *f = fixture_open(state, NULL);
    setting *self = setting_make(f, "q4_K", (problem){.m = 45, .n = 5, .k = 512});
    const array *y = &self->data.parts[0].data.y;
    for (size_t i = 0; i < self->count; i++) {
        const array *x = &self->data.parts[0].data.x;
        ASSERT_OK(f, pm_buffer_write(x->view.buffer, 0, x->bytes, x->size, &f->error));
        pm_product product = product_of(f, self, i);
        ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
        const unsigned char *clean = fixture_read(f, product.y.buffer);
        write_x(f, x, 1, 7, NAN);
        write_x(f, x, 2, 300, INFINITY);
        ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
        unsigned char *output = fixture_read(f, product.y.buffer);
        size_t begin = array_place(y, 1), size = array_place(y, 3) - begin;
        assert_memory_not_equal(output + begin, clean + begin, size);
        memcpy(output + begin, clean + begin, size);
        assert_right(self, i, output);
    }
    stage_release(&self->data);
}

static void copy_buffer(fixture *f, const pm_buffer *from, pm_buffer *to) {
    ASSERT_OK(f, pm_buffer_write(to, 0, fixture_read(f, from), pm_buffer_size(from), &f->error));
}

/* Nothing that was prepared from x, the ids or a KV cache may outlive a submission. */
static void replay_with_new_operands(fixture *f, const char *format, problem task) {
    task.seed = 1;
    setting *before = setting_make(f, format, task);
    task.seed = 2;
    task.x_size = 1e6;
    setting *after = setting_make(f, format, task);
    for (size_t i = 0; i < before->count; i++) {
        pm_product product = product_of(f, before, i);
        pm_buffer **operands[] = {&product.x.buffer, &product.unpacked.buffer,
                                  &product.experts.buffer};
        for (size_t j = 0; j < COUNT_OF(operands); j++)
            if (*operands[j])
                *operands[j] =
                    fixture_buffer(f, fixture_read(f, *operands[j]), pm_buffer_size(*operands[j]));
        pm_weight *weight = NULL;
        const matrices *old = &before->data.parts[0].host, *new = &after->data.parts[0].host;
        if (product.weight)
            product.weight = weight = fixture_weight(f, &old->desc, &old->source, NULL);
        pm_recording *recording = fixture_recording(f);
        ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
        fixture_run(f, recording);
        assert_right(before, i, fixture_read(f, product.y.buffer));

        pm_product next = product_of(f, after, i);
        const pm_buffer *sources[] = {next.x.buffer, next.unpacked.buffer, next.experts.buffer};
        for (size_t j = 0; j < COUNT_OF(operands); j++)
            if (sources[j]) copy_buffer(f, sources[j], *operands[j]);
        if (weight)
            ASSERT_OK(f, pm_weight_write(weight, 0, new->desc.m *new->desc.count, &new->source,
                                         &f->error));
        fixture_run(f, recording);
        assert_right(after, i, fixture_read(f, product.y.buffer));
    }
    stage_release(&before->data);
    stage_release(&after->data);
}

static void a_replay_sees_new_operands(void **state) {
    fixture *f = fixture_open(state, NULL);
    replay_with_new_operands(f, "f16", (problem){.m = 45, .n = 5, .k = 128, .unpacked = true});
    replay_with_new_operands(f, "q4_K",
                             (problem){.m = 45, .n = 5, .k = 256, .experts = 5, .batch = {2}});
}

/* The outputs of each family, one after another, from a context of their own. */
static size_t outputs_with_threads(void **state, uint64_t threads, unsigned char *outputs,
                                   size_t room) {
    ((fixture *)*state)->options.threads = threads;
    fixture *f = fixture_open(state, NULL);
    setting *self = setting_make(f, "q4_K", (problem){.m = 45, .n = 5, .k = 4096});
    size_t size = self->data.parts[0].data.y.size;
    assert_true(self->count * size <= room);
    for (size_t i = 0; i < self->count; i++) {
        pm_product product = product_of(f, self, i);
        ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
        ASSERT_OK(f, pm_buffer_read(product.y.buffer, 0, outputs + i * size, size, &f->error));
        assert_right(self, i, outputs + i * size);
    }
    stage_release(&self->data);
    return self->count * size;
}

static void another_context_gives_the_same_bits(void **state) {
    static unsigned char first[1 << 19], second[1 << 19];
    size_t size = outputs_with_threads(state, 1, first, sizeof first);
    assert_int_equal(outputs_with_threads(state, 3, second, sizeof second), size);
    assert_memory_equal(first, second, size);
}

/* Memory whose last byte is the last before a page that cannot be touched. */
typedef struct guarded {
    unsigned char *pages, *bytes;
    size_t mapped;
    pm_buffer *buffer;
} guarded;

static guarded guard(fixture *f, const void *bytes, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = divide_up(size, page) * page;
    guarded self = {.mapped = usable + page};
    self.pages =
        mmap(NULL, self.mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(self.pages != MAP_FAILED);
    assert_int_equal(mprotect(self.pages + usable, page, PROT_NONE), 0);
    self.bytes = self.pages + usable - size;
    if (bytes) memcpy(self.bytes, bytes, size);
    ASSERT_OK(f, pm_buffer_wrap(f->context, self.bytes, size, &self.buffer, &f->error));
    return self;
}

static void multiply_at_guard_pages(fixture *f, const char *format, uint64_t n) {
    setting *self = setting_make(f, format, (problem){.m = 35, .n = n, .k = 128});
    const part *only = &self->data.parts[0];
    const array *x = &only->data.x, *y = &only->data.y;
    uint64_t size;
    ASSERT_OK(f, pm_weight_size(f->context, &only->host.desc, &size, &f->error));
    guarded all[] = {guard(f, only->host.source.data, only->host.source.data_size),
                     guard(f, NULL, divide_up(size, PM_WEIGHT_ALIGNMENT) * PM_WEIGHT_ALIGNMENT),
                     guard(f, x->bytes, x->size - GUARD_BYTES),
                     guard(f, NULL, y->size - GUARD_BYTES)};
    pm_source source = only->host.source;
    source.data = all[0].bytes;
    pm_weight_options options = {.struct_size = sizeof options, .storage = all[1].buffer};
    pm_weight *weight;
    ASSERT_OK(
        f, pm_weight_create(f->context, &only->host.desc, &source, &options, &weight, &f->error));
    ASSERT_OK(f, stage_routes(&self->data, self->routes, &self->count, &f->error));
    for (size_t i = 0; i < self->count; i++) {
        pm_product product = product_of(f, self, i);
        unsigned char *output = fixture_read(f, product.y.buffer);
        memcpy(all[3].bytes, output, y->size - GUARD_BYTES);
        product.weight = weight;
        product.x.buffer = all[2].buffer;
        product.y.buffer = all[3].buffer;
        ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
        memcpy(output, all[3].bytes, y->size - GUARD_BYTES);
        assert_right(self, i, output);
    }
    pm_weight_release(weight);
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        pm_buffer_release(all[i].buffer);
        munmap(all[i].pages, all[i].mapped);
    }
    stage_release(&self->data);
}

static void nothing_is_touched_past_the_end(void **state) {
    static const char *const formats[] = {"q4_0", "q8_0", "mxfp4", "f16"};
    static const uint64_t tokens[] = {1, 8, 9};
    fixture *f = fixture_open(state, NULL);
    for (size_t i = 0; i < COUNT_OF(formats) * COUNT_OF(tokens); i++)
        multiply_at_guard_pages(f, formats[i / COUNT_OF(tokens)], tokens[i % COUNT_OF(tokens)]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(a_run_on_a_damaged_input_fails),
        ON_GPU(a_run_on_a_damaged_input_fails),
        ON_CPU(a_non_finite_token_leaves_the_others_right),
        ON_GPU(a_non_finite_token_leaves_the_others_right),
        ON_CPU(a_replay_sees_new_operands),
        ON_GPU(a_replay_sees_new_operands),
        ON_CPU(another_context_gives_the_same_bits),
        ON_GPU(another_context_gives_the_same_bits),
        ON_CPU(nothing_is_touched_past_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
