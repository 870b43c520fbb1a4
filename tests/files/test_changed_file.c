/* A model's file is cut short, overwritten, replaced or deleted while it is open. */
#include "support/fixture.h"

#include "core/error.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* With allocations of 64 KiB, the weight is packed in several steps. */
enum { M = 256, K = 256, HEADER_BYTES = 128 };
static const char LIMITS[] = "allocation=65536";

static char folder[] = "/tmp/packmul-test-XXXXXX", path[64], other_path[64];

static int make_folder(void **state) {
    (void)state;
    if (!mkdtemp(folder)) return 1;
    snprintf(path, sizeof path, "%s/model.safetensors", folder);
    snprintf(other_path, sizeof other_path, "%s/other", folder);
    return 0;
}

static int remove_folder(void **state) {
    (void)state;
    unlink(path);
    return rmdir(folder);
}

/* The tensor "w", whose element i is first + i. */
static void write_model(const char *name, float first) {
    FILE *file = fopen(name, "wb");
    assert_non_null(file);
    char header[HEADER_BYTES + 1];
    snprintf(header, sizeof header,
             "{\"w\":{\"dtype\":\"F32\",\"shape\":[%d,%d],\"data_offsets\":[0,%d]}}", M, K,
             4 * M * K);
    fwrite(&(uint64_t){HEADER_BYTES}, 8, 1, file);
    fprintf(file, "%-*s", HEADER_BYTES, header);
    for (int i = 0; i < M * K; i++) fwrite(&(float){first + (float)i}, 4, 1, file);
    assert_int_equal(fclose(file), 0);
}

static pm_file *open_new_model(fixture *f) {
    write_model(path, 0);
    pm_file *file;
    ASSERT_OK(f, pm_file_open(path, &file, &f->error));
    return file;
}

static void cut_short(void) { assert_int_equal(truncate(path, 4096), 0); }
static void overwrite(void) { write_model(path, 1); }
static void (*const CHANGES[])(void) = {cut_short, overwrite};

static void assert_refused(fixture *f, const pm_file *file, const pm_weight_options *options) {
    pm_weight *weight;
    ASSERT_FAILS(f, pm_weight_load(f->context, file, "w", options, &weight, &f->error),
                 PM_ERROR_BAD_FILE, "model.safetensors' has changed");
    assert_null(weight);
}

static void a_change_before_loading(void **state) {
    fixture *f = fixture_open(state, LIMITS);
    for (size_t i = 0; i < PM_COUNT(CHANGES); i++) {
        pm_file *file = open_new_model(f);
        CHANGES[i]();
        assert_refused(f, file, NULL);
        pm_weight_desc desc = PM_INIT(pm_weight_desc);
        pm_source source = PM_INIT(pm_source);
        ASSERT_FAILS(f, pm_file_source(file, 0, &desc, &source, &f->error), PM_ERROR_BAD_FILE,
                     "has changed");
        pm_file_release(file);
    }
}

static bool change_file(void *index, uint64_t done, uint64_t total) {
    assert_true(done < total);
    CHANGES[*(const size_t *)index]();
    return true;
}

static void a_change_while_loading(void **state) {
    fixture *f = fixture_open(state, LIMITS);
    for (size_t i = 0; i < PM_COUNT(CHANGES); i++) {
        pm_file *file = open_new_model(f);
        pm_weight_options options = {sizeof options, .progress = change_file, .progress_user = &i};
        assert_refused(f, file, &options);
        pm_file_release(file);
    }
}

static void a_change_is_seen_from_another_directory(void **state) {
    fixture *f = fixture_open(state, LIMITS);
    write_model(path, 0);
    int start = open(".", O_RDONLY);
    assert_int_equal(chdir(folder), 0);
    pm_file *file;
    pm_status status = pm_file_open("model.safetensors", &file, &f->error);
    assert_int_equal(fchdir(start), 0);
    close(start);
    ASSERT_OK(f, status);
    cut_short();
    assert_refused(f, file, NULL);
    pm_file_release(file);
}

static void assert_first_values(fixture *f, const pm_file *file) {
    pm_weight *weight;
    ASSERT_OK(f, pm_weight_load(f->context, file, "w", NULL, &weight, &f->error));
    float *values = fixture_alloc(f, sizeof *values * M * K);
    ASSERT_OK(f, pm_weight_unpack(weight, 0, M, values, &f->error));
    pm_weight_release(weight);
    for (int i = 0; i < M * K; i++) assert_true(values[i] == (float)i);
}

/* Downloaders and editors replace a file by renaming a new one over it. */
static void a_replaced_or_deleted_file_keeps_its_values(void **state) {
    fixture *f = fixture_open(state, LIMITS);
    pm_file *file = open_new_model(f);
    assert_first_values(f, file);
    write_model(other_path, 1);
    assert_int_equal(rename(other_path, path), 0);
    assert_first_values(f, file);
    assert_int_equal(unlink(path), 0);
    assert_first_values(f, file);
    pm_file_release(file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(a_change_before_loading),
        ON_CPU(a_change_while_loading),
        ON_GPU(a_change_while_loading),
        ON_CPU(a_change_is_seen_from_another_directory),
        ON_CPU(a_replaced_or_deleted_file_keeps_its_values),
    };
    return cmocka_run_group_tests(tests, make_folder, remove_folder);
}
