#include "spy.h"

#include "backends/reference/reference.h"
#include "backends/table.h"
#include "core/numbers.h"

#include <stdlib.h>

spy_state spy;

typedef struct hidden_memory {
    pm_memory head;
    pm_memory *inner;
} hidden_memory;

typedef struct spy_program {
    pm_program head;
    const pm_job *jobs;
    size_t count;
} spy_program;

struct pm_replay {
    size_t count;
    bool running;
    struct step {
        pm_job job;
        uint64_t x_start;
    } steps[];
};

static pm_status maybe_fail(pm_error *error) {
    spy.calls++;
    if (spy.failure == PM_OK || spy.calls_to_failure-- > 0) return PM_OK;
    pm_status failure = spy.failure;
    spy.failure = PM_OK;
    return PM_FAIL(error, failure, "injected failure");
}

static pm_memory *inner(const pm_memory *memory) {
    return memory ? ((const hidden_memory *)memory)->inner : NULL;
}

static pm_status allocate(pm_device *device, uint64_t size, pm_memory **memory, pm_error *error) {
    assert_in_range(size, 1, device->limits.allocation);
    PM_TRY(maybe_fail(error));
    pm_memory *real;
    PM_TRY(pm_cpu_backend.allocate(device, size, &real, error));
    memset(real->host, 0xff, size);
    hidden_memory *hidden = malloc(sizeof *hidden);
    if (!hidden) abort();
    *hidden = (hidden_memory){{.size = size}, real};
    *memory = &hidden->head;
    spy.live_allocations++;
    spy.live_bytes += size;
    return PM_OK;
}

static void free_memory(pm_device *device, pm_memory *memory) {
    spy.live_allocations--;
    spy.live_bytes -= memory->size;
    pm_cpu_backend.free(device, inner(memory));
    free(memory);
}

static pm_status begin_transfer(const pm_memory *memory, uint64_t offset, uint64_t size,
                                pm_error *error) {
    assert_in_range(offset + size, 1, memory->size);
    spy.largest_transfer = pm_max(spy.largest_transfer, size);
    return maybe_fail(error);
}

static pm_status write_memory(pm_device *device, pm_memory *memory, uint64_t offset,
                              const void *data, uint64_t size, pm_error *error) {
    PM_TRY(begin_transfer(memory, offset, size, error));
    return pm_cpu_backend.write(device, inner(memory), offset, data, size, error);
}

static pm_status read_memory(pm_device *device, const pm_memory *memory, uint64_t offset,
                             void *data, uint64_t size, pm_error *error) {
    PM_TRY(begin_transfer(memory, offset, size, error));
    return pm_cpu_backend.read(device, inner(memory), offset, data, size, error);
}

static void check_operand(const pm_operand *operand, uint64_t batch, uint64_t rows,
                          uint64_t length) {
    if (!operand->memory) return;
    uint64_t element = pm_dtype_size(operand->type);
    uint64_t span = (batch - 1) * operand->batch_stride + (rows - 1) * operand->row_stride + length;
    assert_int_equal(operand->offset % element, 0);
    assert_in_range(operand->offset + span * element, 1, operand->memory->size);
}

static void check_matrices(const pm_job *job) {
    const pm_matrices *w = &job->w;
    uint64_t last = w->packed ? pm_divide_up(job->m, PM_TILE_ROWS) *
                                    pm_cpu_backend.layout->band_bytes(&w->scheme, job->k)
                              : (job->m - 1) * w->row_bytes + job->k * w->scheme.bits / 8;
    assert_in_range(w->offset + (w->count - 1) * w->matrix_bytes + last, 1, w->memory->size);
    if (w->packed) assert_int_equal(w->offset % 64, 0);
    if (!w->factors.memory) return;
    check_operand(&w->factors, 1, w->count, 1);
    assert_true(w->packed && w->factors.memory == w->memory && w->factors.offset > w->offset);
    assert_true(w->factors.row_stride > 0);
    assert_int_equal((w->factors.offset | w->factors.row_stride * sizeof(float)) % 64, 0);
}

static void check_job(const pm_job *job) {
    bool product = job->kind == PM_JOB_PRODUCT;
    assert_in_range(job->n * job->batch, 1, INT32_MAX);
    check_operand(&job->x, job->batch, job->n, job->k);
    check_operand(&job->y, job->batch, job->n, product ? job->m : job->k);
    check_operand(&job->extra, job->batch, job->n, job->m);
    check_operand(&job->ids, 1, job->n, job->batch);
    check_operand(&job->bias, 1, job->w.count, job->m);
    if (product || job->kind == PM_JOB_GATHER) check_matrices(job);
    if (job->kind == PM_JOB_PERMUTE || job->kind == PM_JOB_UNPERMUTE)
        assert_in_range(job->w.offset + (job->w.count - 1) * job->w.matrix_bytes + 4 * job->k, 1,
                        job->w.memory->size);
    if (product && !job->ids.memory) assert_int_equal(job->repeat * job->w.count, job->batch);
    assert_int_equal(product, job->route != NULL);
    assert_true(job->estimated_seconds > 0);
}

static pm_status compile(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error) {
    (void)device;
    assert_true(count > 0 && jobs[0].waits);
    PM_TRY(maybe_fail(error));
    spy_program *made = malloc(sizeof *made);
    if (!made) abort();
    *made = (spy_program){.jobs = jobs, .count = count};
    spy.jobs = jobs;
    spy.job_count = count;
    spy.compiles++;
    *program = &made->head;
    return PM_OK;
}

static void discard(pm_device *device, pm_program *program) {
    (void)device;
    free(program);
}

static pm_status capture(pm_device *device, const pm_program *program, const pm_location *bindings,
                         pm_replay **replay, pm_error *error) {
    (void)device, (void)error;
    const spy_program *own = (const spy_program *)program;
    pm_replay *made = calloc(1, sizeof *made + own->count * sizeof made->steps[0]);
    if (!made) abort();
    for (; made->count < own->count; made->count++) {
        pm_job *job = &made->steps[made->count].job;
        *job = pm_job_bind(&own->jobs[made->count], bindings);
        check_job(job);
        pm_operand *operands[] = {&job->x, &job->y, &job->bias, &job->extra, &job->ids};
        for (size_t i = 0; i < PM_COUNT(operands); i++)
            operands[i]->memory = inner(operands[i]->memory);
        job->w.memory = inner(job->w.memory);
        job->w.factors.memory = inner(job->w.factors.memory);
    }
    *replay = made;
    return PM_OK;
}

/* A back end may prepare x once for all products of a call, so its first bytes must not change. */
static void check_shared_input(pm_replay *replay, struct step *step) {
    const pm_job *job = &step->job;
    if (job->kind != PM_JOB_PRODUCT) return;
    memcpy(&step->x_start, (char *)job->x.memory->host + job->x.offset,
           pm_min(sizeof step->x_start, job->k * pm_dtype_size(job->x.type)));
    for (const struct step *other = step;
         other-- > replay->steps && other->job.call == job->call;) {
        if (other->x_start && other->job.x.memory == job->x.memory &&
            other->job.x.offset == job->x.offset && other->job.k == job->k)
            assert_int_equal(other->x_start, step->x_start);
    }
}

static pm_status submit(pm_device *device, pm_replay *work, pm_error *error) {
    assert_false(work->running);
    PM_TRY(maybe_fail(error));
    work->running = true;
    spy.submits++;
    for (size_t i = 0; i < work->count; i++) work->steps[i].x_start = 0;
    for (size_t first = 0, end; first < work->count; first = end) {
        for (end = first + 1; end < work->count && !work->steps[end].job.waits;) end++;
        for (size_t i = end; i-- > first;) {
            check_shared_input(work, &work->steps[i]);
            for (size_t task = 0; task < pm_reference_tasks(&work->steps[i].job); task++)
                pm_reference_run(device->backend->layout, &work->steps[i].job, task);
        }
    }
    return PM_OK;
}

static pm_status wait_for(pm_device *device, pm_replay *replay, double *seconds, pm_error *error) {
    (void)device;
    assert_true(replay->running);
    replay->running = false;
    spy.waits++;
    *seconds = 1;
    return maybe_fail(error);
}

static void discard_replay(pm_device *device, pm_replay *replay) {
    (void)device;
    assert_false(replay->running);
    free(replay);
}

/* Its queue is done at once. */
static pm_status enqueue(pm_device *device, const pm_program *program, const pm_location *bindings,
                         void *queue, pm_error *error) {
    (void)queue;
    pm_replay *replay;
    PM_TRY(capture(device, program, bindings, &replay, error));
    pm_status status = submit(device, replay, error);
    free(replay);
    return status;
}

static void attach(pm_context *context) {
    static pm_backend backend = {.name = "mock",
                                 .title = "the mock",
                                 .lacks_addresses = true,
                                 .allocate = allocate,
                                 .free = free_memory,
                                 .write = write_memory,
                                 .read = read_memory,
                                 .compile = compile,
                                 .enqueue = enqueue,
                                 .discard = discard,
                                 .capture = capture,
                                 .submit = submit,
                                 .wait = wait_for,
                                 .discard_replay = discard_replay};
    backend.layout = pm_cpu_backend.layout;
    backend.close = pm_cpu_backend.close;
    context->device->backend = &backend;
    spy = (spy_state){.live_allocations = spy.live_allocations, .live_bytes = spy.live_bytes};
}

int spy_setup(void **state) {
    spy = (spy_state){0};
    if (fixture_setup(state) != 0) return -1;
    fixture *f = *state;
    f->opened = attach;
    f->options.threads = 1; /* thousands of tiny jobs, on cores that other tests share */
    return 0;
}

int spy_teardown(void **state) {
    int status = fixture_teardown(state);
    if (spy.live_allocations) print_error("%zu allocations leaked\n", spy.live_allocations);
    return spy.live_allocations ? -1 : status;
}
