/* Packing, and all the ways back. */
#include "spy.h"

#include "core/numbers.h"
#include "formats/format.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A zero may change its sign. */
static void assert_same_values(const float *actual, const float *want, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (actual[i] != want[i]) fail_msg("value %zu is %g, not %g", i, actual[i], want[i]);
    }
}

static void assert_holds(fixture *f, const pm_weight *weight, uint64_t first, uint64_t count,
                         const float *all_values) {
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    ASSERT_OK(f, pm_weight_describe(weight, &desc, &f->error));
    const float *want = all_values + first * desc.k;
    float *values = fixture_alloc(f, count * desc.k * sizeof(float));
    ASSERT_OK(f, pm_weight_unpack(weight, first, count, values, &f->error));
    assert_same_values(values, want, count * desc.k);

    fixture_rows rows = fixture_random_rows(f, desc.format, count, desc.k, 1, 99);
    ASSERT_OK(f, pm_weight_export(weight, first, count, &rows.target, &f->error));
    ASSERT_OK(f, pm_dequantize(&rows.desc, &rows.source, 0, count, rows.values, &f->error));
    assert_same_values(rows.values, want, count * desc.k);
}

static void every_format_comes_back_exactly(void **state) {
    fixture *f = fixture_open(state, NULL);
    assert_non_null(pm_format_name(0));
    for (size_t i = 0; pm_format_name(i); i++) {
        pm_format format;
        ASSERT_OK(f, pm_format_parse(pm_format_name(i), &format, &f->error));
        uint64_t k = pm_round_up(257, format.k_multiple);
        fixture_rows rows = fixture_random_rows(f, format.name, 19, k, 2, i);
        pm_weight *weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
        assert_holds(f, weight, 0, 38, rows.values);
        assert_holds(f, weight, 17, 5, rows.values);
        fixture_clear(f);
    }
}

static void check_pieces(fixture *f, const char *format) {
    enum { M = 75, K = 512, COUNT = 3, ROWS = M * COUNT };
    pm_weight_desc desc = {sizeof desc, format, .m = M, .k = K, .count = COUNT};
    pm_weight *weight = fixture_weight(f, &desc, NULL, NULL);
    float *want = fixture_alloc(f, sizeof(float[ROWS][K]));
    assert_holds(f, weight, 0, ROWS, want);
    for (uint64_t seed = 1, round = 0; round < 16; round++) {
        uint64_t first = fixture_random(&seed, ROWS);
        uint64_t count = 1 + fixture_random(&seed, pm_min(ROWS - first, round % 2 ? 5 : ROWS));
        fixture_rows piece = fixture_random_rows(f, format, count, K, 1, round);
        ASSERT_OK(f, pm_weight_write(weight, first, count, &piece.source, &f->error));
        memcpy(want + first * K, piece.values, count * sizeof(float[K]));
        assert_holds(f, weight, first, count, want);
    }
    assert_holds(f, weight, 0, ROWS, want);

    const uint64_t listed[] = {ROWS - 1, 0, 74, 75, 76, 3, 3, 160};
    float gathered[PM_COUNT(listed)][K];
    ASSERT_OK(f, pm_weight_gather(weight, listed, PM_COUNT(listed), gathered[0], &f->error));
    for (size_t i = 0; i < PM_COUNT(listed); i++)
        assert_same_values(gathered[i], want + listed[i] * K, K);
}

static void pieces_are_written_in_any_order(void **state) {
    check_pieces(fixture_open(state, NULL), "q4_K");
    check_pieces(fixture_open(state, "allocation=45000"), "q6_K");
}

static void k_quants_grow_by_under_four_percent(void **state) {
    fixture *f = fixture_open(state, NULL);
    const struct {
        const char *format;
        uint64_t block_bytes;
    } types[] = {{"q2_K", 84}, {"q3_K", 110}, {"q4_K", 144}, {"q5_K", 176}, {"q6_K", 210}};
    for (size_t i = 0; i < PM_COUNT(types); i++) {
        pm_weight_desc desc = {sizeof desc, types[i].format, .m = 4096, .k = 14336};
        uint64_t bytes, in_file = desc.m * desc.k / 256 * types[i].block_bytes;
        ASSERT_OK(f, pm_weight_size(f->context, &desc, &bytes, &f->error));
        assert_in_range(bytes, in_file, in_file * 104 / 100);
    }
}

static void check_storage(fixture *f, pm_buffer *storage) {
    fixture_rows rows = fixture_random_rows(f, "q4_0", 20, 96, 1, 1);
    uint64_t bytes, size = pm_buffer_size(storage);
    ASSERT_OK(f, pm_weight_size(f->context, &rows.desc, &bytes, &f->error));
    assert_int_equal(bytes % PM_WEIGHT_ALIGNMENT, 0);
    uint8_t *marks = memset(fixture_alloc(f, size), 0xff, size);
    ASSERT_OK(f, pm_buffer_write(storage, 0, marks, size, &f->error));
    pm_weight_options options = {sizeof options, storage, .storage_offset = 8192 + 128};
    pm_weight *filled = fixture_weight(f, &rows.desc, &rows.source, &options);
    options.storage_offset += bytes;
    pm_weight *empty = fixture_weight(f, &rows.desc, NULL, &options);
    assert_holds(f, filled, 0, 20, rows.values);
    assert_holds(f, empty, 0, 20, fixture_alloc(f, sizeof(float[20][96])));
    uint8_t *after = fixture_read(f, storage);
    memset(after + 8192 + 128, 0xff, 2 * bytes);
    assert_memory_equal(after, marks, size);
}

static void weights_lie_side_by_side_in_storage(void **state) {
    fixture *f = fixture_open(state, "allocation=8192");
    check_storage(f, fixture_buffer(f, NULL, 20000));
}

static void storage_may_be_unaligned_host_memory(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_buffer *storage;
    char *memory = fixture_alloc(f, 20001);
    ASSERT_OK(f, pm_buffer_wrap(f->context, memory + 1, 20000, &storage, &f->error));
    check_storage(f, storage);
    pm_buffer_release(storage);
}

typedef struct watcher {
    uint64_t done, total, calls, stop_at_call;
} watcher;

static bool watch(void *user, uint64_t done, uint64_t total) {
    watcher *seen = user;
    assert_in_range(done, seen->done + 1, total);
    *seen = (watcher){done, total, seen->calls + 1, seen->stop_at_call};
    return seen->calls != seen->stop_at_call;
}

static void a_large_weight_is_staged_in_pieces(void **state) {
    enum { M = 1100, K = 8192, STAGING = 32 << 20 };
    fixture *f = fixture_open(state, NULL);
    pm_weight_desc desc = {sizeof desc, "f32", .m = M, .k = K};
    float *values = fixture_alloc(f, sizeof(float[M][K])),
          *back = fixture_alloc(f, sizeof(float[M][K]));
    for (size_t i = 0; i < (size_t)M * K; i++) values[i] = (float)i;
    pm_source source = {sizeof source, values, .data_size = sizeof(float[M][K])};
    watcher seen = {0};
    pm_weight_options options = {sizeof options, .progress = watch, .progress_user = &seen};
    pm_weight *weight = fixture_weight(f, &desc, &source, &options);
    assert_true(seen.calls > 1 && seen.done == M && seen.total == M);
    ASSERT_OK(f, pm_weight_unpack(weight, 0, M, back, &f->error));
    assert_same_values(back, values, (size_t)M * K);
    assert_in_range(spy.largest_transfer, 1, STAGING);

    seen = (watcher){.stop_at_call = 1};
    pm_status status = pm_weight_create(f->context, &desc, &source, &options, &weight, &f->error);
    assert_true(!weight && seen.calls == 1);
    assert_in_range(seen.done, 1, STAGING / sizeof(float[K]));
    char words[64];
    snprintf(words, sizeof words, "cancelled after %d of 1100 rows", (int)seen.done);
    ASSERT_FAILS(f, status, PM_ERROR_CANCELLED, words);
}

static void a_tensor_loads_from_a_file(void **state) {
    fixture *f = fixture_open(state, NULL);
    const char header[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[2,3],\"data_offsets\":[0,24]}}";
    const uint64_t length = sizeof header - 1;
    const float values[] = {1, 2, 3, 4, 5, 6};
    char path[] = "/tmp/packmul-XXXXXX.safetensors";
    FILE *out = fdopen(mkstemps(path, (int)strlen(".safetensors")), "w");
    assert_true(out && fwrite(&length, sizeof length, 1, out) && fwrite(header, length, 1, out) &&
                fwrite(values, sizeof values, 1, out) && fclose(out) == 0);
    pm_file *file;
    pm_status opened = pm_file_open(path, &file, &f->error);
    unlink(path);
    ASSERT_OK(f, opened);

    pm_weight *weight;
    ASSERT_FAILS(f, pm_weight_load(f->context, file, "v", NULL, &weight, &f->error),
                 PM_ERROR_NOT_FOUND, "v");
    ASSERT_OK(f, pm_weight_load(f->context, file, "w", NULL, &weight, &f->error));
    pm_file_release(file);
    assert_holds(f, weight, 0, 2, values);
    pm_weight_release(weight);
}

static void assert_not_created(fixture *f, const fixture_rows *rows, pm_buffer *storage,
                               uint64_t offset, pm_status status, const char *words) {
    pm_weight_options options = {sizeof options, storage, .storage_offset = offset};
    pm_weight *weight = (pm_weight *)f;
    ASSERT_FAILS(
        f, pm_weight_create(f->context, &rows->desc, &rows->source, &options, &weight, &f->error),
        status, words);
    assert_null(weight);
}

static void bad_weights_are_refused(void **state) {
    fixture *f = fixture_open(state, "allocation=4096");
    fixture_rows rows = fixture_random_rows(f, "q4_0", 32, 32, 1, 1);
    pm_buffer *storage = fixture_buffer(f, NULL, 8192);
    assert_not_created(f, &rows, storage, 64, PM_ERROR_ARGUMENT, "a multiple of 128");
    assert_not_created(f, &rows, storage, 8064, PM_ERROR_ARGUMENT, "storage has 8192 bytes");
    assert_not_created(f, &rows, storage, 3968, PM_ERROR_UNSUPPORTED, "would span two");
    pm_context *other;
    ASSERT_OK(f, pm_context_open(&f->options, &other, &f->error));
    ASSERT_OK(f, pm_buffer_create(other, 4096, &storage, &f->error));
    assert_not_created(f, &rows, storage, 0, PM_ERROR_ARGUMENT, "another context");
    pm_buffer_release(storage);
    pm_context_release(other);
    rows.source.data_size--;
    assert_not_created(f, &rows, NULL, 0, PM_ERROR_ARGUMENT, "575");

    pm_weight *weight;
    pm_weight_desc huge = {sizeof huge, "f32", .m = 1 << 28, .k = 1 << 28};
    ASSERT_FAILS(f, pm_weight_create(f->context, &huge, NULL, NULL, &weight, &f->error),
                 PM_ERROR_DEVICE_MEMORY, "bytes are needed");
    huge = (pm_weight_desc){sizeof huge, "f32", .m = 1, .k = 1 << 27, .count = 1 << 30};
    ASSERT_FAILS(f, pm_weight_size(f->context, &huge, &(uint64_t){0}, &f->error), PM_ERROR_ARGUMENT,
                 "too large");
}

static void bad_rows_are_refused(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows rows = fixture_random_rows(f, "q4_0", 5, 32, 2, 1);
    pm_weight *weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    const pm_status wrong = PM_ERROR_ARGUMENT;
    float values[2 * 32] = {0}, untouched[2 * 32] = {0};
    ASSERT_FAILS(f, pm_weight_write(weight, 1, 10, &rows.source, &f->error), wrong, "has 10 rows");
    ASSERT_FAILS(f, pm_weight_write(weight, 0, 9, &rows.source, &f->error), wrong, "180");
    ASSERT_FAILS(f, pm_weight_export(weight, 0, 9, &rows.target, &f->error), wrong, "180");
    ASSERT_FAILS(f, pm_weight_unpack(weight, UINT64_MAX, 2, values, &f->error), wrong,
                 "has 10 rows");
    ASSERT_FAILS(f, pm_weight_unpack(weight, 0, 1, NULL, &f->error), wrong, "values is NULL");
    ASSERT_FAILS(f, pm_weight_gather(weight, (uint64_t[]){0, 10}, 2, values, &f->error), wrong,
                 "rows[1] is 10");
    assert_memory_equal(values, untouched, sizeof values);
    ASSERT_OK(f, pm_weight_unpack(weight, 10, 0, NULL, &f->error));
    assert_holds(f, weight, 0, 10, rows.values);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(every_format_comes_back_exactly),
        ON_EVERY_DEVICE(pieces_are_written_in_any_order),
        ON_CPU(k_quants_grow_by_under_four_percent),
        ON_VULKAN(k_quants_grow_by_under_four_percent),
        ON_EVERY_DEVICE(weights_lie_side_by_side_in_storage),
        ON_CPU(storage_may_be_unaligned_host_memory),
        ON_SPY(a_large_weight_is_staged_in_pieces),
        ON_EVERY_DEVICE(a_tensor_loads_from_a_file),
        ON_CPU(bad_weights_are_refused),
        ON_CPU(bad_rows_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
