/* Uses the library from several threads in every way that its header allows. test_threads.py builds
 * both with ThreadSanitizer.
 *
 * usage: races separate|shared|forbidden DEVICE MODEL TENSOR */
#include <packmul.h>

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORKERS = 3, ROUNDS = 3, M = 128, N = 4, K = 256 };

static pm_context_options options = PM_INIT(pm_context_options);
static pm_file *file;
static const char *tensor;
static float x[N][K], w[M][K];

static pm_context *shared_context;
static pm_weight *shared_weight;
static pm_buffer *shared_x, *shared_y; /* each worker has its own rows of y */
static pthread_barrier_t all_recorded;

static _Thread_local pm_error error;

static void require(bool condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    _Exit(1);
}

static void ok(pm_status status) { require(status == PM_OK, error.message); }

static pm_weight *load_weight(pm_context *context) {
    pm_weight *weight;
    ok(pm_weight_load(context, file, tensor, NULL, &weight, &error));
    return weight;
}

static pm_buffer *create_buffer(pm_context *context, const void *data, size_t size) {
    pm_buffer *buffer;
    ok(pm_buffer_create(context, size, &buffer, &error));
    if (data) ok(pm_buffer_write(buffer, 0, data, size, &error));
    return buffer;
}

static void judge(const pm_view *view) {
    float y[N][M];
    ok(pm_buffer_read(view->buffer, view->offset, y, sizeof y, &error));
    double wrong = 0, whole = 0;
    for (size_t i = 0; i < N * M; i++) {
        double exact = 0;
        for (size_t c = 0; c < K; c++) exact += (double)x[i / M][c] * w[i % M][c];
        wrong += pow(y[i / M][i % M] - exact, 2);
        whole += exact * exact;
    }
    require(sqrt(wrong / whole) < 1e-2, "a product is wrong");
}

/* A plan for another shape, which changes the list that every product looks through. */
static void import_a_plan(pm_context *context, size_t m) {
    pm_route_info route = PM_INIT(pm_route_info);
    ok(pm_route_describe(context, 0, NULL, &route, &error));
    char plan[256], *all;
    snprintf(plan, sizeof plan,
             "packmul-plans 1\n[plans]\nprecision: int8\n"
             "product format=q4_0 m=%zu k=32 kind=packed matrices=1 batch=1 n=1..1 route=%s\n",
             m, route.name);
    ok(pm_plans_import(context, plan, PM_IMPORT_ANY_DEVICE, NULL, &error));
    ok(pm_plans_export(context, &all, &error));
    pm_text_release(all);
}

static void *use_own_context(void *number) {
    pm_context *context;
    ok(pm_context_open(&options, &context, &error));
    pm_weight *weight = load_weight(context);
    pm_product product = {sizeof product, weight, .x.buffer = create_buffer(context, x, sizeof x),
                          .y.buffer = create_buffer(context, NULL, sizeof(float[N][M])), .n = N};
    for (size_t round = 0; round < ROUNDS; round++) {
        import_a_plan(context, 1 + *(size_t *)number);
        ok(pm_multiply(context, &product, &error));
        judge(&product.y);
    }
    pm_context_release(context);
    pm_weight_release(weight);
    pm_buffer_release(product.x.buffer);
    pm_buffer_release(product.y.buffer);
    return NULL;
}

static void *use_shared_context(void *number) {
    size_t own = *(size_t *)number;
    pm_product product = {sizeof product, shared_weight, .x.buffer = shared_x,
                          .y = {shared_y, .offset = own * sizeof(float[N][M])}, .n = N};
    for (size_t round = 0; round < ROUNDS; round++) {
        float row[K];
        product.flags = round == 1 ? PM_PRODUCT_BATCH_INVARIANT : 0;
        ok(pm_multiply(shared_context, &product, &error));
        judge(&product.y);
        import_a_plan(shared_context, 1 + own);
        ok(pm_weight_unpack(shared_weight, own, 1, row, &error));
        for (size_t c = 0; c < K; c++) require(row[c] == w[own][c], "a row is wrong");
        pm_weight_release(load_weight(shared_context));
    }
    /* Whichever thread ends last takes the weight, the buffers and the context with it. */
    pm_recording *recording;
    ok(pm_recording_create(shared_context, &recording, &error));
    ok(pm_record_product(recording, &product, &error));
    pthread_barrier_wait(&all_recorded);
    ok(pm_recording_submit(recording, &error));
    pm_recording_release(recording);
    return NULL;
}

static void share_a_context(void) {
    shared_weight = load_weight(shared_context);
    shared_x = create_buffer(shared_context, x, sizeof x);
    shared_y = create_buffer(shared_context, NULL, sizeof(float[WORKERS][N][M]));
    pthread_barrier_init(&all_recorded, NULL, WORKERS + 1);
}

static void let_go_of_the_context(void) {
    pthread_barrier_wait(&all_recorded);
    pm_context_release(shared_context);
    pm_weight_release(shared_weight);
    pm_buffer_release(shared_x);
    pm_buffer_release(shared_y);
}

static pm_recording *forbidden_recording;

/* The threads take turns, but by a relaxed counter, which orders nothing. */
static void *use_one_recording(void *number) {
    static atomic_size_t turn;
    while (atomic_load_explicit(&turn, memory_order_relaxed) != *(size_t *)number) sched_yield();
    ok(pm_recording_reset(forbidden_recording, &error));
    atomic_fetch_add_explicit(&turn, 1, memory_order_relaxed);
    return NULL;
}

static void read_model(const char *path) {
    size_t index;
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    pm_source source = PM_INIT(pm_source);
    ok(pm_file_open(path, &file, &error));
    ok(pm_file_find(file, tensor, &index, &error));
    ok(pm_file_source(file, index, &desc, &source, &error));
    require(desc.m == M && desc.k == K, "the tensor has another shape");
    ok(pm_dequantize(&desc, &source, 0, M, &w[0][0], &error));
    for (size_t i = 0; i < N * K; i++) x[i / K][i % K] = sinf((float)i);
}

int main(int count, char **words) {
    require(count == 5, "usage: races separate|shared|forbidden DEVICE MODEL TENSOR");
    puts("started");
    fflush(stdout);
    bool separate = strcmp(words[1], "separate") == 0, shared = strcmp(words[1], "shared") == 0;
    options.device = words[2];
    options.threads = 2;
    tensor = words[4];
    read_model(words[3]);
    if (!separate) ok(pm_context_open(&options, &shared_context, &error));
    if (shared) share_a_context();
    if (!separate && !shared) ok(pm_recording_create(shared_context, &forbidden_recording, &error));

    pthread_t threads[WORKERS];
    size_t numbers[WORKERS];
    void *(*work)(void *) = separate ? use_own_context
                            : shared ? use_shared_context
                                     : use_one_recording;
    for (size_t i = 0; i < WORKERS; i++) {
        numbers[i] = i;
        require(pthread_create(&threads[i], NULL, work, &numbers[i]) == 0, "no thread starts");
    }
    if (shared) let_go_of_the_context();
    for (size_t i = 0; i < WORKERS; i++) pthread_join(threads[i], NULL);
    pm_file_release(file);
    return 0;
}
