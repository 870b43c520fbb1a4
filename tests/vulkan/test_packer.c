/* The device's packer must write the very bytes that the host's does. */
#include "engine.h"

#include <stdio.h>
#include <string.h>

enum { M = 32, COUNT = 2, STORAGE_BYTES = 65536, MARK = 0xa5 };

static const char *const PACKED_ON_DEVICE =
    " q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq4_nl iq4_xs mxfp4 tq2_0 "
    "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s ";

static pm_weight *weight_in(fixture *f, const pm_weight_desc *desc, const pm_source *source,
                            pm_buffer **storage) {
    void *marks = memset(fixture_alloc(f, STORAGE_BYTES), MARK, STORAGE_BYTES);
    *storage = fixture_buffer(f, marks, STORAGE_BYTES);
    pm_weight_options options = {sizeof options, *storage, .flags = PM_WEIGHT_KEEP_STORAGE};
    return fixture_weight(f, desc, source, &options);
}

typedef struct packing {
    pm_weight *weight;
    uint64_t source, row_bytes;
} packing;

/* The last band goes first, to show that each call keeps to its own. */
static void pack_in_two_calls(void *user, void *commands) {
    const packing *work = user;
    const uint64_t rows = COUNT * M - 16, last = work->source + rows * work->row_bytes;
    assert_int_equal(pm_vulkan_encode_write(work->weight, rows, 16, last, commands, NULL), PM_OK);
    assert_int_equal(pm_vulkan_encode_write(work->weight, 0, rows, work->source, commands, NULL),
                     PM_OK);
}

static void assert_packs_alike(fixture *f, const fixture_rows *rows) {
    pm_buffer *by_host, *by_device;
    weight_in(f, &rows->desc, &rows->source, &by_host);
    packing work = {weight_in(f, &rows->desc, NULL, &by_device),
                    .row_bytes = rows->source.data_size / COUNT / M};
    assert_int_equal(*(unsigned char *)fixture_read(f, by_device), MARK);
    pm_buffer *source = fixture_buffer(f, rows->source.data, rows->source.data_size);
    ASSERT_OK(f, pm_vulkan_get_buffer(source, NULL, NULL, &work.source, &f->error));
    pm_recording *recording = fixture_recording(f);
    pm_vulkan_dispatches call = {sizeof call, pack_in_two_calls, .user = &work};
    ASSERT_OK(f, pm_vulkan_record_dispatches(recording, &call, &f->error));
    fixture_run(f, recording);
    const unsigned char *packed = fixture_read(f, by_device);
    assert_memory_equal(packed, fixture_read(f, by_host), STORAGE_BYTES);
    uint64_t end = pm_weight_band_bytes(work.weight) * COUNT * M / 16;
    assert_true(packed[end] == MARK && memchr(packed + end - 4, MARK, 4) != packed + end - 4);
}

/* Rows of 320 end within a tile, and in some formats start at odd bytes. Arbitrary bytes bring
 * subnormal, infinite and NaN scales. */
static void each_format_is_packed_alike_or_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    uint64_t seed = 1;
    for (size_t i = 0; pm_format_name(i); i++) {
        pm_format_info format = PM_INIT(pm_format_info);
        ASSERT_OK(f, pm_format_describe(pm_format_name(i), &format, &f->error));
        uint64_t k = 320 % format.k_multiple ? 512 : 320;
        fixture_rows rows = fixture_random_rows(f, pm_format_name(i), M, k, COUNT, i);
        char name[64];
        snprintf(name, sizeof name, " %s ", pm_format_name(i));
        pm_weight *weight = fixture_weight(f, &rows.desc, NULL, NULL);
        pm_status status = pm_vulkan_encode_write(weight, 0, 0, 0, NULL, &f->error);
        if (status != PM_OK) {
            assert_null(strstr(PACKED_ON_DEVICE, name));
            ASSERT_FAILS(f, status, PM_ERROR_UNSUPPORTED, "cannot pack");
        } else {
            assert_packs_alike(f, &rows);
            unsigned char *bytes = rows.target.data;
            for (size_t at = 0; at < rows.source.data_size; at++)
                bytes[at] =
                    at < rows.source.data_size / M ? 0 : (uint8_t)fixture_random(&seed, 256);
            assert_packs_alike(f, &rows);
        }
        fixture_clear(f);
    }
}

static void other_shapes_and_wrong_arguments_are_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_weight_desc desc = {sizeof desc, "q4_0", .m = 32, .k = 96};
    pm_weight *short_rows = fixture_weight(f, &desc, NULL, NULL);
    desc.k = 64;
    pm_weight *weight = fixture_weight(f, &desc, NULL, NULL), *unmade;
    pm_error *error = &f->error;
    ASSERT_FAILS(f, pm_vulkan_encode_write(short_rows, 0, 0, 0, NULL, error), PM_ERROR_UNSUPPORTED,
                 "a multiple of 64");
    ASSERT_FAILS(f, pm_vulkan_encode_write(weight, 8, 0, 0, NULL, error), PM_ERROR_UNSUPPORTED,
                 "whole bands");
    ASSERT_FAILS(f, pm_vulkan_encode_write(weight, 16, 32, 0, NULL, error), PM_ERROR_ARGUMENT,
                 "has 32 rows");
    ASSERT_FAILS(f, pm_vulkan_encode_write(weight, 0, 16, 4, NULL, error), PM_ERROR_ARGUMENT,
                 "command_buffer");
    ASSERT_FAILS(f, pm_vulkan_encode_write(weight, 0, 0, 2, NULL, error), PM_ERROR_ARGUMENT,
                 "a multiple of 4");
    pm_weight_options options = {sizeof options, .flags = PM_WEIGHT_KEEP_STORAGE};
    ASSERT_FAILS(f, pm_weight_create(f->context, &desc, NULL, &options, &unmade, error),
                 PM_ERROR_ARGUMENT, "storage is NULL");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_VULKAN(each_format_is_packed_alike_or_refused),
        ON_VULKAN(other_shapes_and_wrong_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
