/* Loading rearranges a checkpoint's arrays on another path than pm_file_source(), whose values
 * test_checkpoints.py compares with the libraries'. */
#include "support/fixture.h"

#include <stdio.h>

static void check_tensor(fixture *f, const pm_file *file, size_t index, const char *name) {
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    pm_source source = PM_INIT(pm_source), again = source;
    ASSERT_OK(f, pm_file_source(file, index, &desc, &source, &f->error));
    ASSERT_OK(f, pm_file_source(file, index, &desc, &again, &f->error));
    assert_memory_equal(&source, &again, sizeof source);
    uint64_t rows = desc.count * desc.m;
    float *want = fixture_alloc(f, rows * desc.k * sizeof *want);
    float *got = fixture_alloc(f, rows * desc.k * sizeof *got);
    ASSERT_OK(f, pm_dequantize(&desc, &source, 0, rows, want, &f->error));

    pm_weight *weight;
    ASSERT_OK(f, pm_weight_load(f->context, file, name, NULL, &weight, &f->error));
    ASSERT_OK(f, pm_weight_unpack(weight, 0, rows, got, &f->error));
    pm_weight_release(weight);
    assert_memory_equal(got, want, rows * desc.k * sizeof *got);
}

static void loaded_weights_have_the_sources_values(void **state) {
    static const char *const folders[] = {
        "gptq",     "gptq_v2", "awq",   "compressed-tensors", "fp8",
        "modelopt", "gpt-oss", "g_idx", "gptq_act_order"};
    fixture *f = fixture_open(state, NULL);
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/tests/files/checkpoints/%s", PM_SOURCE_DIR, folders[i]);
        pm_file *file;
        ASSERT_OK(f, pm_file_open(path, &file, &f->error));
        size_t weights = 0;
        for (size_t index = 0; index < pm_file_tensor_count(file); index++) {
            pm_tensor_info info = PM_INIT(pm_tensor_info);
            ASSERT_OK(f, pm_file_tensor(file, index, &info, &f->error));
            if (info.problem) continue;
            check_tensor(f, file, index, info.name);
            weights++;
        }
        pm_file_release(file);
        assert_true(weights > 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_CPU(loaded_weights_have_the_sources_values),
                                       ON_GPU(loaded_weights_have_the_sources_values)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
