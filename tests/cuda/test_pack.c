/* The bytes of packed weights, and their way to the card. With PACKMUL_TEST_GPU=cuda these run on
 * the real one. */
#include "support/fixture.h"

#include "backends/cuda/driver.h"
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

/* ---- Packing on the card ---- */

enum { MARK = 0xa5, MARGIN = 256 };

static const char *const PACKED_ON_CARD[] = {"q1_0",   "q2_0",   "q4_0",  "q4_1",  "q5_0", "q5_1",
                                             "q8_0",   "q2_K",   "q3_K",  "q4_K",  "q5_K", "q6_K",
                                             "iq4_nl", "iq4_xs", "mxfp4", "nvfp4", "tq2_0"};

static pm_weight *weight_in(fixture *f, const pm_weight_desc *desc, const pm_source *source,
                            pm_buffer **storage) {
    uint64_t size;
    ASSERT_OK(f, pm_weight_size(f->context, desc, &size, &f->error));
    size += MARGIN;
    *storage = fixture_buffer(f, memset(fixture_alloc(f, size), MARK, size), size);
    pm_weight_options options = {sizeof options, *storage, .flags = PM_WEIGHT_KEEP_STORAGE};
    return fixture_weight(f, desc, source, &options);
}

static void finish_default_stream(fixture *f) {
    pm_cu_driver cu;
    pm_cuda_device device = PM_INIT(pm_cuda_device);
    int mode;
    ASSERT_OK(f, pm_cuda_get_device(f->context, &device, &f->error));
    ASSERT_OK(f, pm_cu_driver_open(&cu, &f->error));
    ASSERT_OK(f, pm_cu_enter(&cu, device.context, &mode, &f->error));
    assert_int_equal(cu.StreamSynchronize(NULL), 0);
    pm_cu_leave(&cu, mode);
}

/* The rows from `cut` on go first, to show that each call keeps to its own. */
static void assert_card_packs_alike(fixture *f, const fixture_rows *rows, uint64_t cut) {
    pm_buffer *by_host, *by_card;
    weight_in(f, &rows->desc, &rows->source, &by_host);
    pm_weight *weight = weight_in(f, &rows->desc, NULL, &by_card);
    assert_int_equal(*(unsigned char *)fixture_read(f, by_card), MARK);
    uint64_t source, all = rows->desc.m * rows->desc.count, size = rows->source.data_size;
    ASSERT_OK(f,
              pm_cuda_get_buffer(fixture_buffer(f, rows->source.data, size), &source, &f->error));
    ASSERT_OK(f, pm_cuda_enqueue_write(weight, cut, all - cut, source + size / all * cut, NULL,
                                       &f->error));
    ASSERT_OK(f, pm_cuda_enqueue_write(weight, 0, cut, source, NULL, &f->error));
    finish_default_stream(f);
    if (memcmp(fixture_read(f, by_card), fixture_read(f, by_host), pm_buffer_size(by_host)) != 0)
        fail_msg("%s differs with a k of %" PRIu64, rows->desc.format, rows->desc.k);
}

/* Matrices end within a band, and rows within a tile. In some formats they start at odd bytes.
 * Arbitrary bytes bring subnormal, infinite and NaN scales, and the first row is all zeros. */
static void assert_format_is_packed_alike(fixture *f, const char *format, uint64_t k) {
    enum { M = 19, COUNT = 3 };
    uint64_t seed = 1;
    fixture_rows rows = fixture_random_rows(f, format, M, k, COUNT, seed);
    assert_card_packs_alike(f, &rows, M);
    unsigned char *bytes = rows.target.data;
    for (size_t at = 0; at < rows.source.data_size; at++)
        bytes[at] =
            at < rows.source.data_size / M / COUNT ? 0 : (uint8_t)fixture_random(&seed, 256);
    assert_card_packs_alike(f, &rows, M + 16);
}

static void the_card_packs_the_hosts_bytes(void **state) {
    fixture *f = fixture_open(state, NULL);
    for (size_t i = 0; i < sizeof PACKED_ON_CARD / sizeof *PACKED_ON_CARD; i++) {
        pm_format_info format = PM_INIT(pm_format_info);
        ASSERT_OK(f, pm_format_describe(PACKED_ON_CARD[i], &format, &f->error));
        assert_format_is_packed_alike(f, PACKED_ON_CARD[i], format.k_multiple);
        assert_format_is_packed_alike(f, PACKED_ON_CARD[i], 2048 + format.k_multiple);
        fixture_clear(f);
    }
}

/* test_compile.py relies on this to ask for every format before it can fail. */
static void the_card_refuses_the_other_formats(void **state) {
    fixture *f = fixture_open(state, NULL);
    size_t taken = 0;
    for (size_t i = 0; pm_format_name(i); i++) {
        pm_weight_desc desc = {sizeof desc, pm_format_name(i), .m = 16, .k = 256};
        pm_weight *weight = fixture_weight(f, &desc, NULL, NULL);
        pm_status status = pm_cuda_enqueue_write(weight, 0, 0, 0, NULL, &f->error);
        if (status != PM_OK) ASSERT_FAILS(f, status, PM_ERROR_UNSUPPORTED, "cannot pack");
        taken += status == PM_OK;
        fixture_clear(f);
    }
    assert_int_equal(taken, sizeof PACKED_ON_CARD / sizeof *PACKED_ON_CARD);
}

static void the_card_packs_within_small_limits(void **state) {
    fixture *f = fixture_open(state, "workgroups=2,threads=32");
    assert_format_is_packed_alike(f, "q4_K", 1280);
}

static void wrong_writes_on_the_card_are_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_weight_desc desc = {sizeof desc, "q4_0", .m = 24, .k = 96, .count = 2};
    pm_weight *weight = fixture_weight(f, &desc, NULL, NULL);
    pm_error *error = &f->error;
    ASSERT_FAILS(f, pm_cuda_enqueue_write(weight, 8, 8, 64, NULL, error), PM_ERROR_UNSUPPORTED,
                 "whole bands");
    ASSERT_FAILS(f, pm_cuda_enqueue_write(weight, 16, 16, 64, NULL, error), PM_ERROR_UNSUPPORTED,
                 "whole bands");
    ASSERT_FAILS(f, pm_cuda_enqueue_write(weight, 24, 25, 64, NULL, error), PM_ERROR_ARGUMENT,
                 "has 48 rows");
    ASSERT_FAILS(f, pm_cuda_enqueue_write(weight, 0, 16, 0, NULL, error), PM_ERROR_ARGUMENT,
                 "source");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CUDA(packed_bytes_stay_the_same),           ON_CUDA(threads_pack_large_weights_at_once),
        ON_CUDA(packing_does_without_pinned_memory),   ON_CUDA(the_card_packs_the_hosts_bytes),
        ON_CUDA(the_card_refuses_the_other_formats),   ON_CUDA(the_card_packs_within_small_limits),
        ON_CUDA(wrong_writes_on_the_card_are_refused),
    };
    if (strcmp(fixture_gpu(), "cuda") != 0) fixture_emulate_cuda();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
