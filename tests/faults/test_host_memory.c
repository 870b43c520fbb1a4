/* Each host allocation fails in turn: alone, and then with all that follow it in the same call. */
#include "life.h"
#include "plans.h"
#include "process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MLX_MODEL PM_SOURCE_DIR "/tests/files/mlx_model"

/* The CPU's device memory is the heap. */
static void sweep_heap(life *self, const step *steps) {
    sweep plan = {steps, .fault.site = HEAP_FAULT, .scope = HEAP_ALL_CODE,
                  .statuses = {PM_ERROR_HOST_MEMORY, PM_ERROR_DEVICE_MEMORY}, .words = ""};
    assert_true(life_sweep(self, plan) > 0);
    plan.fault.lasts = true;
    assert_true(life_sweep(self, plan) > 0);
}

static void sweep_beside_driver(life *self, const step *steps, bool always_fails) {
    sweep plan = {steps,    {.site = HEAP_FAULT}, HEAP_OWN_CODE, {PM_ERROR_HOST_MEMORY},
                  "memory", always_fails};
    assert_true(life_sweep(self, plan) > 0);
}

static pm_status list_devices(life *self) {
    pm_device_list *list;
    pm_status status = pm_device_list_create(&self->options, &list, &self->error);
    /* The CPU is listed even if a GPU cannot be, but never in silence. */
    if (status == PM_OK) assert_true(pm_device_list_count(list) > 1 || self->warnings > 0);
    pm_device_list_release(list);
    return status;
}

static void listing_devices(void **state) {
    sweep_beside_driver(life_make(fixture_open(state, NULL)), (step[]){list_devices, NULL}, false);
}

static void opening_a_gpu(void **state) {
    sweep_beside_driver(life_make(fixture_open(state, NULL)), (step[]){open_context, NULL}, true);
}

static void a_first_product(void **state) {
    sweep_heap(life_make(fixture_open(state, NULL)), (step[]){ONE_PRODUCT, NULL});
}

/* A self-check that finds no memory must fail the product, and not let it run unchecked. */
static void a_first_product_with_its_self_check(void **state) {
    life *self = life_share_device(life_make(fixture_open(state, NULL)));
    sweep_beside_driver(self, (step[]){ONE_PRODUCT, NULL}, true);
}

static void weights_and_recordings(void **state) {
    const step steps[] = {open_context, OPERANDS,          rewrite_rows,
                          unpack_rows,  RECORDED_PRODUCTS, NULL};
    life *self = life_make(fixture_open(state, "allocation=8192"));
    self->lent = self->f->context;
    if (strcmp(self->options.device, "cpu") == 0)
        sweep_heap(self, steps);
    else
        sweep_beside_driver(self, steps, true);
}

static void batch_invariant_products(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    self->product_flags = PM_PRODUCT_BATCH_INVARIANT;
    sweep_heap(self, (step[]){ONE_PRODUCT, NULL});
}

static struct {
    const char *path;
    size_t weights; /* that it has */
} model;

static pm_status open_model(life *self) {
    pm_status status = pm_file_open(model.path, &self->file, &self->error);
    size_t weights = 0;
    for (size_t i = 0; i < pm_file_tensor_count(self->file); i++) {
        pm_tensor_info tensor = PM_INIT(pm_tensor_info);
        assert_int_equal(pm_file_tensor(self->file, i, &tensor, NULL), PM_OK);
        weights += !tensor.problem;
    }
    assert_int_equal(weights, status == PM_OK ? model.weights : 0);
    return status;
}

static pm_status load_weight(life *self) {
    return pm_weight_load(self->context, self->file, "w", NULL, &self->weight, &self->error);
}

static void write_gguf(const char *path, const pm_source *rows) {
    enum { Q8_0 = 8, ALIGNMENT = 32 };
    const struct __attribute__((packed)) {
        char magic[4];
        uint32_t version;
        uint64_t tensors, keys, name_length;
        char name;
        uint32_t rank;
        uint64_t k, m;
        uint32_t type;
        uint64_t offset;
    } header = {{'G', 'G', 'U', 'F'}, 3, 1, 0, 1, 'w', 2, LIFE_K, LIFE_M, Q8_0, 0};
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    fwrite(&header, sizeof header, 1, file);
    while (ftell(file) % ALIGNMENT) fputc(0, file);
    fwrite(rows->data, rows->data_size, 1, file);
    assert_int_equal(fclose(file), 0);
}

static void a_gguf_file(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    scratch_path path = scratch("model.gguf");
    write_gguf(path.text, &self->rows.source);
    model.path = path.text;
    model.weights = 1;
    sweep_heap(self, (step[]){open_context, open_model, load_weight, unpack_rows, NULL});
    assert_int_equal(count_mappings(path.text), 0);
}

/* It has an index, two shards and a config: every kind of JSON that the library reads. */
static void an_mlx_folder(void **state) {
    model.path = MLX_MODEL;
    model.weights = 10;
    sweep_heap(life_make(fixture_open(state, NULL)), (step[]){open_model, NULL});
    assert_int_equal(count_mappings(MLX_MODEL), 0);
}

/* Enough that their text outgrows its first buffer. */
enum { PLANS = 100 };
static const char *plans;

static pm_status import_plans(life *self) {
    return pm_plans_import(self->context, plans, PM_IMPORT_ANY_DEVICE, NULL, &self->error);
}

static pm_status export_plans(life *self) {
    char *text;
    pm_status status = pm_plans_export(self->context, &text, &self->error);
    if (status == PM_OK) assert_int_equal(count_plans(text), PLANS);
    pm_text_release(text);
    return status;
}

/* The first life has saved them, and no later one may damage the file. */
static pm_status find_saved_plans(life *self) {
    fault_end();
    assert_int_equal(count_saved_plans(&self->options), PLANS);
    return PM_OK;
}

static void importing_saving_and_exporting_plans(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    scratch_path cache = scratch("cache");
    self->options.cache = cache.text;
    plans = plans_text(self->f, 1, PLANS);
    sweep_heap(self, (step[]){open_context, import_plans, export_plans, find_saved_plans, NULL});
}

static pm_status tune(life *self) {
    pm_tune_shape shape = {sizeof shape,    "q8_0", 16, 32, .tokens = &(uint64_t){1},
                           .token_count = 1};
    pm_tune_options options = {sizeof options, .seconds = 1e-6};
    return pm_tune(self->context, (const pm_tune_shape *[]){&shape}, 1, &options, &self->error);
}

static void tuning(void **state) {
    sweep_heap(life_make(fixture_open(state, NULL)), (step[]){open_context, tune, NULL});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(a_first_product),
        ON_CPU(weights_and_recordings),
        ON_CPU(batch_invariant_products),
        ON_CPU(a_gguf_file),
        ON_CPU(an_mlx_folder),
        ON_CPU(importing_saving_and_exporting_plans),
        ON_CPU(tuning),
        ON_VULKAN(listing_devices),
        ON_VULKAN(opening_a_gpu),
        ON_VULKAN(a_first_product_with_its_self_check),
        ON_VULKAN(weights_and_recordings),
    };
    setenv("PACKMUL_DISABLE", "matrix", true);
    return cmocka_run_group_tests(tests, scratch_setup, scratch_teardown);
}
