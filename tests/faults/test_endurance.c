/* Long use leaves no more memory or handles in use than short use. */
#include "driver.h"
#include "life.h"
#include "process.h"

#include <malloc.h>
#include <stdlib.h>

enum { PRODUCTS = 100000, CYCLES = 1000, SPARE_BYTES = 1 << 20 };

typedef struct holdings {
    size_t own_bytes, process_bytes, descriptors, threads;
    long handles;
} holdings;

static holdings take_stock(void) {
    struct mallinfo2 heap = mallinfo2();
    return (holdings){heap_live_bytes(), heap.uordblks + heap.hblkhd, count_descriptors(),
                      count_entries("/proc/self/task"), driver.handles};
}

/* A thread that has ended may still be listed, and the C library and a driver keep some memory. */
static void assert_no_growth(holdings before, size_t drivers_bytes) {
    enum { LINGERING_THREADS = 100 };
    holdings after = take_stock();
    heap_watch(HEAP_UNWATCHED);
    print_message("the whole process grew by %zd bytes\n",
                  (ssize_t)(after.process_bytes - before.process_bytes));
    assert_int_equal(after.own_bytes, before.own_bytes);
    assert_int_equal(after.handles, before.handles);
    assert_int_equal(after.descriptors, before.descriptors);
    assert_in_range(after.threads, 1, before.threads + LINGERING_THREADS);
    assert_in_range(after.process_bytes, 0, before.process_bytes + drivers_bytes);
}

static void run(life *self, const step *steps, size_t times) {
    while (times-- > 0) {
        if (life_run(self, steps) != PM_OK) fail_msg("%s", self->error.message);
    }
}

static pm_status record_row(life *self) {
    pm_product row = {sizeof row,       .unpacked.buffer = self->input, .unpacked_m = 1,
                      .unpacked_k = 32, .x.buffer = self->input,        .y.buffer = self->output,
                      .n = 1,           .precision = PM_PRECISION_F32};
    return pm_record_product(self->recording, &row, &self->error);
}

static pm_status reset(life *self) { return pm_recording_reset(self->recording, &self->error); }

/* As an engine does: one product alone, and the others recorded anew and then replayed. */
static void a_hundred_products(life *self) {
    run(self, (step[]){multiply, read_product, reset, NULL}, 1);
    run(self, (step[]){record_row, NULL}, 33);
    run(self, (step[]){submit, wait_for_recording, NULL}, 3);
}

static void products(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    heap_watch(HEAP_OWN_CODE);
    run(self, (step[]){open_context, OPERANDS, create_recording, NULL}, 1);
    a_hundred_products(self);
    holdings before = take_stock();
    for (size_t done = 0; done < PRODUCTS; done += 100) a_hundred_products(self);
    assert_no_growth(before, SPARE_BYTES);
    life_end(self);
}

static void cycle(life *self, const step *steps, size_t times, size_t drivers_bytes) {
    life_live(self, steps);
    heap_watch(HEAP_OWN_CODE);
    holdings before = take_stock();
    for (size_t i = 0; i < times; i++) life_live(self, steps);
    assert_no_growth(before, drivers_bytes);
}

static void contexts_with_a_product(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    cycle(self, (step[]){ONE_PRODUCT, NULL}, CYCLES, SPARE_BYTES);
}

static void contexts_on_an_engines_device(void **state) {
    life *self = life_share_device(life_make(fixture_open(state, NULL)));
    cycle(self, (step[]){ONE_PRODUCT, NULL}, CYCLES / 10, SPARE_BYTES);
}

/* With no packmul in the process, lavapipe and its loader lose 4 KB in such a cycle. */
static void contexts_with_their_own_device(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    self->options.threads = 2;
    cycle(self, (step[]){open_context, create_input, write_input, NULL}, CYCLES, CYCLES * 8192);
}

static pm_status open_model(life *self) {
    return pm_file_open(PM_SOURCE_DIR "/tests/files/mlx_model", &self->file, &self->error);
}

static void model_files(void **state) {
    cycle(life_make(fixture_open(state, NULL)), (step[]){open_model, NULL}, CYCLES, SPARE_BYTES);
    assert_int_equal(count_mappings("/mlx_model/"), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(products),
        ON_CPU(contexts_with_a_product),
        ON_CPU(model_files),
        ON_VULKAN(products),
        ON_VULKAN(contexts_on_an_engines_device),
        ON_VULKAN(contexts_with_their_own_device),
    };
    /* The layer, the probe and lavapipe's threads would each take longer than the library. */
    unsetenv("PACKMUL_VULKAN_VALIDATE");
    setenv("PACKMUL_DISABLE", "matrix", true);
    setenv("LP_NUM_THREADS", "0", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
