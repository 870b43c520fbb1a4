/* The bytes of packed weights, and their way to the card. With PACKMUL_TEST_GPU=cuda these run on
 * the real one. */
#include "support/fixture.h"

#include "formats/format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void *noise(fixture *f, size_t size, uint64_t *seed) {
    uint8_t *bytes = size ? fixture_alloc(f, size) : NULL;
    for (size_t i = 0; i < size; i++) bytes[i] = (uint8_t)fixture_random(seed, 256);
    return bytes;
}

/* Its scales have every sign and size, and some are not finite. */
static pm_source any_source(fixture *f, const pm_weight_desc *desc) {
    pm_target target = PM_INIT(pm_target);
    uint64_t seed = 1;
    ASSERT_OK(f, pm_source_sizes(desc, &target, &f->error));
    target.data = noise(f, target.data_size, &seed);
    target.scales = noise(f, target.scales_size, &seed);
    target.offsets = noise(f, target.offsets_size, &seed);
    return pm_target_as_source(&target);
}

static uint32_t packed_checksum(fixture *f, const char *format) {
    pm_weight_desc desc = {sizeof desc, .format = format, .m = 500, .k = 768, .count = 2};
    pm_source source = any_source(f, &desc);
    uint64_t size;
    ASSERT_OK(f, pm_weight_size(f->context, &desc, &size, &f->error));
    pm_buffer *storage = fixture_buffer(f, fixture_alloc(f, size), size);
    fixture_weight(f, &desc, &source,
                   &(pm_weight_options){sizeof(pm_weight_options), .storage = storage});
    const uint8_t *bytes = fixture_read(f, storage);
    uint32_t sum = 0x811c9dc5; /* FNV-1a */
    for (size_t i = 0; i < size; i++) sum = (sum ^ bytes[i]) * 0x1000193;
    return sum;
}

/* Unpacking ignores the prescales, and products bear one that is a little off. So only this shows
 * that a faster packer is the same. There is a format for each width of code and kind of scale. */
static void packed_bytes_stay_the_same(void **state) {
    static const struct {
        const char *format;
        uint32_t checksum;
    } cases[] = {
        {"bf16", 0xf7b6fae0},           {"q1_0", 0x445be9ad},        {"q2_K", 0x13bd1933},
        {"q3_K", 0x8df378a3},           {"q4_K", 0x5927535e},        {"q5_1", 0xdab97114},
        {"q6_K", 0x9153e2c7},           {"q8_0", 0xdc27ac6b},        {"iq4_xs", 0xe9f66ee},
        {"mxfp4", 0x3ab0ab3c},          {"nvfp4", 0x74014269},       {"et_q4gsw_g32", 0xaf29aa51},
        {"uint2_g16_bf16", 0xc13eb349}, {"fp8_row_bf16", 0xe8bb98bf}};
    ((fixture *)*state)->options.threads = 3;
    fixture *f = fixture_open(state, NULL);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        uint32_t found = packed_checksum(f, cases[i].format);
        if (found != cases[i].checksum) fail_msg("%s gives %#" PRIx32, cases[i].format, found);
    }
}

typedef struct round_trip {
    pm_context *context;
    pm_weight_desc desc;
    pm_source source;
    pm_target target;
    pm_status status;
} round_trip;

static void *pack_and_export(void *user) {
    round_trip *self = user;
    pm_weight *weight;
    self->status = pm_weight_create(self->context, &self->desc, &self->source, NULL, &weight, NULL);
    if (self->status == PM_OK)
        self->status = pm_weight_export(weight, 0, self->desc.m, &self->target, NULL);
    pm_weight_release(weight);
    return NULL;
}

/* A context pins one staging area for weights of this size. */
static void threads_pack_large_weights_at_once(void **state) {
    enum { WORKERS = 3 };
    fixture *f = fixture_open(state, NULL);
    round_trip trips[WORKERS];
    pthread_t handles[WORKERS];
    for (size_t i = 0; i < WORKERS; i++) {
        pm_weight_desc desc = {sizeof desc, .format = "q8_0", .m = 4100, .k = 4096 + 32 * i};
        pm_source source = any_source(f, &desc);
        trips[i] = (round_trip){f->context, desc, source,
                                .target = {sizeof(pm_target), fixture_alloc(f, source.data_size),
                                           .data_size = source.data_size}};
    }
    for (size_t i = 0; i < WORKERS; i++)
        assert_int_equal(pthread_create(&handles[i], NULL, pack_and_export, &trips[i]), 0);
    for (size_t i = 0; i < WORKERS; i++) pthread_join(handles[i], NULL);
    for (size_t i = 0; i < WORKERS; i++) {
        assert_int_equal(trips[i].status, PM_OK);
        assert_true(!memcmp(trips[i].target.data, trips[i].source.data, trips[i].source.data_size));
    }
}

static void packing_does_without_pinned_memory(void **state) {
    setenv("PACKMUL_EMULATOR_FAIL_FUNCTION", "cuMemHostAlloc", true);
    setenv("PACKMUL_EMULATOR_FAIL_CALL", "1", true);
    threads_pack_large_weights_at_once(state);
    unsetenv("PACKMUL_EMULATOR_FAIL_CALL");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CUDA(packed_bytes_stay_the_same),
        ON_CUDA(threads_pack_large_weights_at_once),
        ON_CUDA(packing_does_without_pinned_memory),
    };
    if (strcmp(fixture_gpu(), "cuda") != 0) fixture_emulate_cuda();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
