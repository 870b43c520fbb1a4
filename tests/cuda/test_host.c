/* An engine's context, pointers, stream and graph, and the compiling and replaying of programs.
 * With PACKMUL_TEST_GPU=cuda these run on the real card. */
#include "support/fixture.h"

#include "backends/cuda/driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { M = 48, N = 5, K = 128, CAPTURE_GLOBAL = 0 };

/* Small whole numbers, whose products and sums are exact on every route. */
static float weight_at(size_t row, size_t column) { return (float)((row + 3 * column) % 7) - 3; }
static float x_at(int seed, size_t i) { return (float)((i * i + (size_t)seed) % 5) - 2; }

typedef struct tensors {
    float x[N * K], y[N * M];
} tensors;

static tensors inputs_of(int seed) {
    tensors made = {0};
    for (size_t i = 0; i < N * K; i++) made.x[i] = x_at(seed, i);
    return made;
}

static bool is_right(const float *y, int seed) {
    for (size_t i = 0; i < N * M; i++) {
        float sum = 0;
        for (size_t c = 0; c < K; c++) sum += weight_at(i % M, c) * x_at(seed, i / M * K + c);
        if (y[i] != sum) return false;
    }
    return true;
}

static pm_product product_in(fixture *f, pm_buffer *both) {
    float values[M * K];
    uint16_t halves[M * K];
    for (size_t i = 0; i < M * K; i++) values[i] = weight_at(i / K, i % K);
    ASSERT_OK(f, pm_convert(PM_F32, values, PM_F16, halves, M * K, &f->error));
    pm_weight_desc desc = {sizeof desc, .format = "f16", .m = M, .k = K};
    pm_source source = {sizeof source, .data = halves, .data_size = sizeof halves};
    return (pm_product){sizeof(pm_product), .weight = fixture_weight(f, &desc, &source, NULL),
                        .x.buffer = both, .y = {.buffer = both, .offset = offsetof(tensors, y)},
                        .n = N};
}

/* One that has several kernels, and a tensor map where the card has those. */
static const char *route_with_scratch(fixture *f, const pm_product *product) {
    const char *name = NULL;
    for (size_t i = 0; i < pm_route_count(f->context); i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        ASSERT_OK(f, pm_route_describe(f->context, i, product, &route, &f->error));
        if (route.declined || !route.scratch_bytes) continue;
        if (strcmp(route.family, "wgmma") == 0) return route.name;
        if (!name) name = route.name;
    }
    assert_non_null(name);
    return name;
}

/* ---- An engine ---- */

static pm_cu_driver cu;
static int (*create_context)(pm_cu_context *context, unsigned flags, int device);
static int (*destroy_context)(pm_cu_context context);
static int (*get_current)(pm_cu_context *context);

#define CU(call) assert_int_equal(call, 0)

static void find_driver(fixture *f) {
    ASSERT_OK(f, pm_cu_driver_open(&cu, &f->error));
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    *(void **)&create_context = dlsym(library, "cuCtxCreate_v2");
    *(void **)&destroy_context = dlsym(library, "cuCtxDestroy_v2");
    *(void **)&get_current = dlsym(library, "cuCtxGetCurrent");
    dlclose(library);
}

static pm_cu_context current(void) {
    pm_cu_context context;
    CU(get_current(&context));
    return context;
}

typedef struct engine {
    pm_cuda_device device;
    pm_cu_stream stream;
    uint64_t address; /* of its tensors */
} engine;

/* Its context, which is not the primary one, stays current. */
static fixture *open_engine(void **state, engine *e) {
    fixture *f = fixture_open(state, NULL);
    find_driver(f);
    pm_cu_context context;
    CU(create_context(&context, 0, 0));
    e->device = (pm_cuda_device){sizeof e->device, .context = context};
    CU(cu.StreamCreate(&e->stream, PM_CU_STREAM_NON_BLOCKING));
    CU(cu.MemAlloc(&e->address, sizeof(tensors)));
    f->options.cuda = &e->device;
    return fixture_open(state, NULL);
}

static void close_engine(fixture *f, engine *e) {
    fixture_clear(f);
    pm_context_release(f->context);
    f->context = NULL;
    assert_ptr_equal(current(), e->device.context);
    CU(cu.MemFree(e->address));
    CU(cu.StreamDestroy(e->stream));
    CU(destroy_context(e->device.context));
}

/* Ends the stream's capture, and runs the graph on two inputs. */
static void assert_graph_multiplies(const engine *e) {
    pm_cu_graph graph;
    pm_cu_graph_exec runnable;
    CU(cu.StreamEndCapture(e->stream, &graph));
    CU(cu.GraphInstantiateWithFlags(&runnable, graph, 0));
    for (int seed = 1; seed <= 2; seed++) {
        tensors host = inputs_of(seed);
        CU(cu.MemcpyHtoDAsync(e->address, &host, sizeof host, e->stream));
        CU(cu.GraphLaunch(runnable, e->stream));
        CU(cu.MemcpyDtoHAsync(&host, e->address, sizeof host, e->stream));
        CU(cu.StreamSynchronize(e->stream));
        assert_true(is_right(host.y, seed));
    }
    CU(cu.GraphExecDestroy(runnable));
    CU(cu.GraphDestroy(graph));
}

static void an_engine_captures_a_prepared_product(void **state) {
    engine e;
    fixture *f = open_engine(state, &e);
    pm_buffer *placeholder;
    ASSERT_OK(f, pm_buffer_placeholder(f->context, 0, &placeholder, &f->error));
    pm_product product = product_in(f, placeholder);
    product.route = route_with_scratch(f, &product);
    pm_prepared *prepared;
    ASSERT_OK(f, pm_prepared_create(f->context, (const pm_product *[]){&product}, 1, &prepared,
                                    &f->error));
    pm_span span = {NULL, e.address, sizeof(tensors)};
    pm_span workspace = {.buffer = fixture_buffer(f, NULL, pm_prepared_workspace(prepared))};
    CU(cu.StreamBeginCapture(e.stream, CAPTURE_GLOBAL));
    ASSERT_OK(f, pm_prepared_enqueue(prepared, &span, 1, &workspace, e.stream, &f->error));
    assert_graph_multiplies(&e);
    pm_prepared_release(prepared);
    pm_buffer_release(placeholder);
    close_engine(f, &e);
}

/* All of it is done during the capture, which allocating, loading and waiting must not spoil. */
static void an_engine_captures_a_recording_over_its_pointers(void **state) {
    engine e;
    fixture *f = open_engine(state, &e);
    CU(cu.StreamBeginCapture(e.stream, CAPTURE_GLOBAL));
    pm_buffer *wrapped;
    ASSERT_OK(f, pm_cuda_wrap_buffer(f->context, e.address, sizeof(tensors), &wrapped, &f->error));
    pm_product product = product_in(f, wrapped);
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
    ASSERT_OK(f, pm_cuda_enqueue(recording, e.stream, &f->error));
    assert_graph_multiplies(&e);
    uint64_t address;
    ASSERT_OK(f, pm_cuda_get_buffer(wrapped, &address, &f->error));
    assert_int_equal(address, e.address);
    pm_buffer_release(wrapped);
    close_engine(f, &e);
}

static void the_current_context_stays_as_it_was(void **state) {
    fixture *f = fixture_open(state, NULL);
    find_driver(f);
    assert_null(current());
    pm_cu_context other, primary;
    CU(create_context(&other, 0, 0));
    tensors host = inputs_of(1);
    pm_buffer *both = fixture_buffer(f, &host, sizeof host);
    pm_product product = product_in(f, both);
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    assert_true(is_right(((tensors *)fixture_read(f, both))->y, 1));
    fixture_clear(f);
    assert_ptr_equal(current(), other);
    CU(destroy_context(other));

    pm_cuda_device ours = PM_INIT(pm_cuda_device);
    ASSERT_OK(f, pm_cuda_get_device(f->context, &ours, &f->error));
    CU(cu.DevicePrimaryCtxRetain(&primary, 0));
    assert_ptr_equal(ours.context, primary);
    CU(cu.DevicePrimaryCtxRelease(0));
}

static void wrong_arguments_are_named(void **state) {
    fixture *f = fixture_open(state, "allocation=1024");
    pm_buffer *buffer;
    uint64_t address;
    ASSERT_FAILS(f, pm_cuda_wrap_buffer(f->context, 0, 16, &buffer, &f->error), PM_ERROR_ARGUMENT,
                 "address is NULL");
    ASSERT_FAILS(f, pm_cuda_wrap_buffer(f->context, 4100, 16, &buffer, &f->error),
                 PM_ERROR_ARGUMENT, "multiple of 16");
    ASSERT_FAILS(f, pm_cuda_wrap_buffer(f->context, 4096, UINT64_MAX, &buffer, &f->error),
                 PM_ERROR_ARGUMENT, "more than memory can hold");
    ASSERT_FAILS(f, pm_cuda_get_buffer(fixture_buffer(f, NULL, 2048), &address, &f->error),
                 PM_ERROR_UNSUPPORTED, "2 allocations");
    pm_cuda_device device = PM_INIT(pm_cuda_device);
    pm_context_options options = {sizeof options, .cuda = &device};
    pm_context *context;
    ASSERT_FAILS(f, pm_context_open(&options, &context, &f->error), PM_ERROR_ARGUMENT,
                 "cuda.context is NULL");
    options.vulkan = &(pm_vulkan_device)PM_INIT(pm_vulkan_device);
    ASSERT_FAILS(f, pm_context_open(&options, &context, &f->error), PM_ERROR_ARGUMENT, "both");
    f->options.device = "cpu";
    fixture_open(state, NULL);
    ASSERT_FAILS(f, pm_cuda_get_device(f->context, &device, &f->error), PM_ERROR_UNSUPPORTED,
                 "not a CUDA device");
}

/* ---- Programs ---- */

/* The first run of a short recording is launched directly, and all others as a graph. */
static void every_run_of_a_recording_is_right_and_timed(void **state) {
    for (size_t products = 1; products <= 9; products += 8) {
        fixture *f = fixture_open(state, "workgroups=2");
        pm_buffer *both = fixture_buffer(f, NULL, sizeof(tensors));
        pm_product product = product_in(f, both);
        product.route = route_with_scratch(f, &product);
        pm_recording *recording = fixture_recording(f);
        for (size_t i = 0; i < products; i++)
            ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
        for (int seed = 1; seed <= 3; seed++) {
            tensors host = inputs_of(seed);
            double seconds = 0;
            ASSERT_OK(f, pm_buffer_write(both, 0, &host, sizeof host, &f->error));
            ASSERT_OK(f, pm_recording_submit(recording, &f->error));
            ASSERT_OK(f, pm_recording_wait(recording, &seconds, &f->error));
            assert_true(seconds > 0);
            assert_true(is_right(((tensors *)fixture_read(f, both))->y, seed));
        }
    }
}

enum { WORKERS = 4 };

typedef struct worker {
    pm_context *context;
    pm_product product;
    pm_status status;
} worker;

static void *multiply(void *user) {
    worker *self = user;
    self->status = pm_multiply(self->context, &self->product, NULL);
    return NULL;
}

static void count_compilations(void *count, pm_log_level level, const char *message) {
    (void)level;
    if (strncmp(message, "compiled ", strlen("compiled ")) == 0) ++*(atomic_int *)count;
}

static int compilations_for(void **state, size_t threads) {
    static atomic_int count;
    fixture *f = *state;
    f->options.log = count_compilations;
    f->options.log_user = &count;
    f->options.cache = "";
    fixture_open(state, NULL);
    count = 0;
    worker workers[WORKERS];
    pthread_t handles[WORKERS];
    tensors host = inputs_of(1);
    for (size_t i = 0; i < threads; i++) {
        workers[i] = (worker){f->context, product_in(f, fixture_buffer(f, &host, sizeof host)), 0};
        workers[i].product.route = route_with_scratch(f, &workers[i].product);
    }
    for (size_t i = 0; i < threads; i++)
        assert_int_equal(pthread_create(&handles[i], NULL, multiply, &workers[i]), 0);
    for (size_t i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    for (size_t i = 0; i < threads; i++) {
        assert_int_equal(workers[i].status, PM_OK);
        assert_true(is_right(((tensors *)fixture_read(f, workers[i].product.y.buffer))->y, 1));
    }
    return count;
}

static void threads_compile_no_kernel_twice(void **state) {
    int alone = compilations_for(state, 1);
    assert_true(alone > 1);
    assert_int_equal(compilations_for(state, WORKERS), alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CUDA(an_engine_captures_a_prepared_product),
        ON_CUDA(an_engine_captures_a_recording_over_its_pointers),
        ON_CUDA(the_current_context_stays_as_it_was),
        ON_CUDA(wrong_arguments_are_named),
        ON_CUDA(every_run_of_a_recording_is_right_and_timed),
        ON_CUDA(threads_compile_no_kernel_twice),
    };
    if (strcmp(fixture_gpu(), "cuda") != 0) fixture_emulate_cuda();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
