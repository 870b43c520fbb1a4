/* A whole model's size on the device, against its file's. */
#include "support/fixture.h"

/* Llama 3 8B's matrices. */
static const struct {
    uint64_t m, k, count;
} MATRICES[] = {
    {128256, 4096, 2}, {4096, 4096, 64}, {1024, 4096, 64}, {14336, 4096, 64}, {4096, 14336, 32}};

/* The sizes of ggml's blocks. */
static const struct {
    const char *name;
    uint64_t weights, bytes;
} FORMATS[] = {{"q4_0", 32, 18},     {"q8_0", 32, 34},     {"q2_K", 256, 84},   {"q3_K", 256, 110},
               {"q4_K", 256, 144},   {"q5_K", 256, 176},   {"q6_K", 256, 210},  {"iq1_s", 256, 50},
               {"iq1_m", 256, 56},   {"iq2_xxs", 256, 66}, {"iq2_xs", 256, 74}, {"iq2_s", 256, 82},
               {"iq3_xxs", 256, 98}, {"iq3_s", 256, 110},  {"tq1_0", 256, 54}};

static void an_8b_model_grows_by_at_most_four_percent(void **state) {
    fixture *f = fixture_open(state, NULL);
    for (size_t i = 0; i < sizeof FORMATS / sizeof *FORMATS; i++) {
        uint64_t resident = 0, in_file = 0;
        for (size_t j = 0; j < sizeof MATRICES / sizeof *MATRICES; j++) {
            pm_weight_desc desc = {sizeof desc, FORMATS[i].name, .m = MATRICES[j].m,
                                   .k = MATRICES[j].k};
            uint64_t bytes;
            ASSERT_OK(f, pm_weight_size(f->context, &desc, &bytes, &f->error));
            resident += MATRICES[j].count * bytes;
            in_file += MATRICES[j].count * desc.m * desc.k / FORMATS[i].weights * FORMATS[i].bytes;
        }
        print_message("%s: %.4f\n", FORMATS[i].name, (double)resident / (double)in_file);
        assert_in_range(resident, in_file, in_file * 104 / 100);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_VULKAN(an_8b_model_grows_by_at_most_four_percent)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
