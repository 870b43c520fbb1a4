/* What a weight takes on a device, against its bytes in a file. */
#include "support/fixture.h"

#include "backends/table.h"
#include "formats/format.h"

#include <stdio.h>

/* Layouts need no device, so this sees those of all back ends. */
static void assert_within_five_percent(const char *name, double file_bits_per_weight) {
    static const uint64_t lengths[] = {2048, 3584, 4096, 11008};
    pm_format format;
    assert_int_equal(pm_format_parse(name, &format, NULL), PM_OK);
    for (const pm_backend *const *backend = pm_backends; backend < pm_backends + PM_BACKENDS;
         backend++) {
        for (size_t i = 0; (*backend)->layout && i < PM_COUNT(lengths); i++) {
            uint64_t k = lengths[i], bytes = (*backend)->layout->band_bytes(&format.scheme, k);
            double ratio = 8.0 * (double)bytes / PM_TILE_ROWS / (double)k / file_bits_per_weight;
            if (ratio > 1.05)
                fail_msg("%s takes %.3f times its file on %s", name, ratio, (*backend)->name);
        }
    }
}

/* GPTQ, AWQ and compressed-tensors store a 16-bit scale for each group, and any zero point in as
 * many bits as a code. A row's own scale is left out here. */
static void checkpoints_grow_by_at_most_five_percent(void **state) {
    (void)state;
    char name[48];
    for (unsigned bits = 2; bits <= 8; bits *= 2) {
        for (unsigned group = 16; group <= 256; group *= 2) {
            snprintf(name, sizeof name, "uint%u_g%u_f16", bits, group);
            assert_within_five_percent(name, bits + (16.0 + bits) / group);
            assert_within_five_percent(name + 1, bits + 16.0 / group);
        }
        snprintf(name, sizeof name, "uint%u_row_bf16", bits);
        assert_within_five_percent(name, bits);
    }
    assert_within_five_percent("fp4_g16_e4m3", 4.5);
    assert_within_five_percent("fp8_g128_f32", 8);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(checkpoints_grow_by_at_most_five_percent)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
