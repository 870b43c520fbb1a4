/* The libraries' tensors, packed on each device, still have the libraries' values. */
#include "sample.h"

#include "support/fixture.h"

static void check_weight(const sample *record, void *user) {
    fixture *f = user;
    const tensor *original = &record->tensor;
    uint64_t rows = original->desc.m;
    pm_weight *weight = fixture_weight(f, &original->desc, &original->source, NULL);
    float *values = fixture_alloc(f, rows * original->desc.k * sizeof *values);
    ASSERT_OK(f, pm_weight_unpack(weight, 0, rows, values, &f->error));
    assert_sample_values(record, values);

    tensor copy = tensor_like(original);
    ASSERT_OK(f, pm_weight_export(weight, 0, rows, &copy.target, &f->error));
    assert_sample_copy(record, &copy);
    free_tensor(&copy);
    fixture_clear(f);
}

static void weights_unpack_and_export_exactly(void **state) {
    for_each_sample(check_weight, fixture_open(state, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_CPU(weights_unpack_and_export_exactly),
                                       ON_GPU(weights_unpack_and_export_exactly)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
