#include "mock.h"

#include "backends/table.h"
#include "runtime/self_check.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

mock_state mock;

static const pm_route *reference;
static uint64_t noise_seed;

typedef struct mock_program {
    pm_program head;
    pm_program *inner;
    const pm_job *jobs;
    size_t count;
    pm_job plain[];
} mock_program;

struct pm_replay {
    const mock_program *program;
    const pm_location *bindings;
};

static double seconds_of(mock_cost cost, const pm_job *job) {
    return (cost.fixed + cost.each * (double)job->n) * 1e-6;
}

static const char *assess(const pm_device *device, const pm_route *route, const pm_job *job,
                          pm_work *work) {
    const mock_route *own = route->parameters;
    *work = (pm_work){.passes = seconds_of(own->estimate, job) / device->rates.pass_seconds,
                      .workgroups = 1,
                      .resident = 1};
    return own->most_n && job->n > own->most_n ? "too many tokens" : NULL;
}

#define ROUTE(index, name_, family_, precision_, summation_)                                       \
    [index] = {.name = #name_,                                                                     \
               .family = #family_,                                                                 \
               .precision = (precision_),                                                          \
               .summation = (summation_),                                                          \
               .assess = assess,                                                                   \
               .parameters = &mock.routes[index]}

static const pm_route routes[MOCK_ROUTES] = {
    ROUTE(PLAIN, plain, plain, PM_PRECISION_F32, 1),
    ROUTE(VECTOR, vector, vector, PM_PRECISION_INT8, 2),
    ROUTE(WIDE_VECTOR, wide_vector, vector, PM_PRECISION_INT8, 2),
    ROUTE(MATRIX, matrix, matrix, PM_PRECISION_F16, 3),
};

static pm_status compile(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error) {
    mock_program *made = malloc(sizeof *made + count * sizeof *jobs);
    if (!made) abort();
    *made = (mock_program){.jobs = jobs, .count = count};
    for (size_t i = 0; i < count; i++) {
        made->plain[i] = jobs[i];
        made->plain[i].route = jobs[i].route ? reference : NULL;
    }
    *program = (pm_program *)made;
    return pm_cpu_backend.compile(device, made->plain, count, &made->inner, error);
}

static pm_status capture(pm_device *device, const pm_program *program, const pm_location *bindings,
                         pm_replay **replay, pm_error *error) {
    (void)device, (void)error;
    *replay = malloc(sizeof **replay);
    if (!*replay) abort();
    **replay = (pm_replay){(const mock_program *)program, bindings};
    return PM_OK;
}

static pm_status submit(pm_device *device, pm_replay *replay, pm_error *error) {
    return pm_cpu_backend.enqueue(device, replay->program->inner, replay->bindings, NULL, error);
}

static void discard_replay(pm_device *device, pm_replay *replay) {
    (void)device;
    free(replay);
}

/* A wrong route spoils just the last element of y. */
static pm_status wait_for(pm_device *device, pm_replay *replay, double *seconds, pm_error *error) {
    (void)device, (void)error;
    const mock_program *own = replay->program;
    *seconds = 0;
    for (const pm_job *job = own->jobs; job < own->jobs + own->count; job++) {
        mock_route *route = &mock.routes[job->route - routes];
        float *y = (float *)((char *)job->y.memory->host + job->y.offset);
        if (route->wrong && job->m > route->most_right_m)
            y[(job->n - 1) * job->y.row_stride + job->m - 1] += 0.1f;
        route->runs++;
        *seconds += seconds_of(route->actual, job);
    }
    *seconds *= 1 + mock.noise * (double)fixture_random(&noise_seed, 1000) / 1000;
    return PM_OK;
}

static void discard(pm_device *device, pm_program *program) {
    pm_cpu_backend.discard(device, ((mock_program *)program)->inner);
    free(program);
}

static void keep_warning(void *user, pm_log_level level, const char *message) {
    (void)user;
    size_t used = strlen(mock.warnings);
    if (level <= PM_LOG_WARNING)
        snprintf(mock.warnings + used, sizeof mock.warnings - used, "%s\n", message);
}

static void disguise(pm_device *device) {
    static pm_backend backend;
    backend = pm_cpu_backend;
    backend.compile = compile;
    backend.enqueue = NULL;
    backend.capture = capture;
    backend.discard_replay = discard_replay;
    backend.submit = submit;
    backend.wait = wait_for;
    backend.discard = discard;
    if (pm_find_route(device, "reference", &reference, NULL) != PM_OK) abort();
    device->backend = &backend;
    device->routes = routes;
    device->route_count = MOCK_ROUTES;
    device->kernel_signature = mock.kernels;
    pm_description *description = &device->description;
    description->kind = PM_DEVICE_DISCRETE_GPU;
    snprintf(description->name, sizeof description->name, "%s", mock.name);
    snprintf(description->driver, sizeof description->driver, "%s", mock.driver);
    snprintf(description->features, sizeof description->features, "%s", mock.features);
}

fixture *mock_open(void **state) {
    fixture *f = *state;
    f->options.cache = "";
    f->options.threads = 1;
    f = fixture_open(state, NULL);
    mock.warnings[0] = '\0';
    f->context->settings.log = (pm_logger){keep_warning, NULL};
    disguise(f->context->device);
    pm_planner_close(&f->context->planner);
    pm_planner_open(&f->context->planner, f->context->device, mock.cache, true, pm_self_check,
                    f->context);
    return f;
}

/* By estimate, vector leads up to 4 tokens, wide_vector up to 10, and then matrix. */
int mock_setup(void **state) {
    mock = (mock_state){.routes = {[PLAIN] = {.estimate = {100, 100}},
                                   [VECTOR] = {.estimate = {10, 4}},
                                   [WIDE_VECTOR] = {.estimate = {19, 2}},
                                   [MATRIX] = {.estimate = {39, 0.1}}},
                        .name = "Mock GPU",
                        .driver = "mock 1.0",
                        .features = "matrix,subgroup",
                        .kernels = 0xabc,
                        .cache = "/tmp/packmul-plans-XXXXXX"};
    for (size_t i = 0; i < MOCK_ROUTES; i++) mock.routes[i].actual = mock.routes[i].estimate;
    noise_seed = 1;
    if (!mkdtemp(mock.cache)) return 1;
    snprintf(mock.file, sizeof mock.file, "%s/mock-gpu.plans", mock.cache);
    return fixture_setup(state);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int mock_teardown(void **state) {
    return fixture_teardown(state) | nftw(mock.cache, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

pm_product mock_product(fixture *f, uint64_t n) {
    fixture_rows rows = fixture_random_rows(f, "q8_0", MOCK_M, MOCK_K, 1, 1);
    size_t x_size = n * MOCK_K * sizeof(float);
    pm_product product = PM_INIT(pm_product);
    product.weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    product.x.buffer = fixture_buffer(f, fixture_alloc(f, x_size), x_size);
    product.y.buffer = fixture_buffer(f, NULL, n * MOCK_M * sizeof(float));
    product.n = n;
    return product;
}

pm_tune_shape mock_shape(const uint64_t *tokens, size_t count) {
    return (pm_tune_shape){.struct_size = sizeof(pm_tune_shape),
                           .format = "Q8_0",
                           .m = MOCK_M,
                           .k = MOCK_K,
                           .tokens = tokens,
                           .token_count = count};
}

pm_status mock_tune(fixture *f, pm_tune_shape shape, const pm_tune_options *options) {
    pm_tune_options patient = options ? *options : (pm_tune_options)PM_INIT(pm_tune_options);
    patient.seconds = 1e6;
    return pm_tune(f->context, &(const pm_tune_shape *){&shape}, 1, &patient, &f->error);
}

pm_route_choice mock_choice(fixture *f, uint64_t n, uint64_t flags) {
    pm_product product = mock_product(f, n);
    pm_route_choice choice = PM_INIT(pm_route_choice);
    product.flags = flags;
    ASSERT_OK(f, pm_route_explain(f->context, &product, &choice, &f->error));
    return choice;
}

char *read_text(fixture *f, const char *path) {
    enum { LONGEST = 1 << 16 };
    char *text = fixture_alloc(f, LONGEST);
    FILE *file = fopen(path, "r");
    if (!file) abort();
    assert_in_range(fread(text, 1, LONGEST - 1, file), 0, LONGEST - 2);
    fclose(file);
    return text;
}

void write_text(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    if (!file) abort();
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}
