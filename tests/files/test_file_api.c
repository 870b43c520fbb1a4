/* What the command cannot show of pm_file: arguments, raw messages, and dropping pages. */
#include "files/file.h"
#include "files/shown.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#define MODEL PM_SOURCE_DIR "/tests/files/mlx_model"

static int open_model(void **state) {
    return pm_file_open(MODEL, (pm_file **)state, NULL) != PM_OK;
}

static int release_model(void **state) {
    pm_file_release(*state);
    return 0;
}

static void failures_clear_the_handle(void **state) {
    pm_file *file = *state;
    assert_int_equal(pm_file_open(MODEL "/absent", &file, NULL), PM_ERROR_NOT_FOUND);
    assert_null(file);
    assert_int_equal(pm_file_open(MODEL ".npz", &file, NULL), PM_ERROR_BAD_FILE);
    assert_int_equal(pm_file_open("/dev/null", &file, NULL), PM_ERROR_IO);
    assert_int_equal(pm_file_open(NULL, &file, NULL), PM_ERROR_ARGUMENT);
    assert_int_equal(pm_file_open(MODEL, NULL, NULL), PM_ERROR_ARGUMENT);
    pm_file_release(file);
}

static void arguments_are_checked(void **state) {
    const pm_file *file = *state;
    size_t index = 99, count = pm_file_tensor_count(file);
    pm_tensor_info info = PM_INIT(pm_tensor_info), untagged = {0};
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    assert_int_equal(pm_file_tensor(file, count - 1, &info, NULL), PM_OK);
    assert_int_equal(pm_file_tensor(file, count, &info, NULL), PM_ERROR_ARGUMENT);
    assert_int_equal(pm_file_tensor(NULL, 0, &info, NULL), PM_ERROR_ARGUMENT);
    assert_int_equal(pm_file_tensor(file, 0, &untagged, NULL), PM_ERROR_ARGUMENT);
    assert_int_equal(pm_file_find(file, NULL, &index, NULL), PM_ERROR_ARGUMENT);
    assert_int_equal(pm_file_find(file, "model.default.scales", &index, NULL), PM_ERROR_NOT_FOUND);
    assert_int_equal(index, 99);
    pm_source sizeless = {0};
    assert_int_equal(pm_file_source(file, 0, &desc, &sizeless, NULL), PM_ERROR_ARGUMENT);
    assert_null(desc.format);
    assert_int_equal(pm_file_source(file, 0, &desc, NULL, NULL), PM_OK);
    assert_non_null(desc.format);
}

/* Two matrices of one row of nvfp4, with every code 1.0 and a block scale of 2. */
static pm_file *open_scaled_experts(void) {
    static const char header[] =
        "{\"weight\":{\"dtype\":\"U32\",\"shape\":[2,1,2],\"data_offsets\":[0,16]},"
        "\"scales\":{\"dtype\":\"U8\",\"shape\":[2,1,1],\"data_offsets\":[16,18]},"
        "\"weight_scale_2\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[18,26]}}";
    char folder[] = "/tmp/packmul-test-XXXXXX", path[64];
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/model", folder);
    FILE *stream = fopen(path, "wb");
    assert_non_null(stream);
    fwrite(&(uint64_t){sizeof header - 1}, 8, 1, stream);
    fputs(header, stream);
    for (int i = 0; i < 18; i++) fputc(i < 16 ? 0x22 : 0x40, stream);
    fwrite((float[]){0.25f, 3}, sizeof(float), 2, stream);
    assert_int_equal(fclose(stream), 0);
    pm_file *file;
    assert_int_equal(pm_file_open(path, &file, NULL), PM_OK);
    assert_int_equal(unlink(path) | rmdir(folder), 0);
    return file;
}

static void a_source_comes_with_its_side_scales_or_not_at_all(void **state) {
    (void)state;
    pm_file *file = open_scaled_experts();
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    pm_weight_desc old = {.struct_size = offsetof(pm_weight_desc, matrix_scales)};
    pm_source source = PM_INIT(pm_source);
    assert_int_equal(pm_file_source(file, 0, &old, &source, NULL), PM_ERROR_UNSUPPORTED);
    assert_null(source.data);
    assert_int_equal(pm_file_source(file, 0, &desc, &source, NULL), PM_OK);
    float values[32];
    assert_int_equal(pm_dequantize(&desc, &source, 0, 2, values, NULL), PM_OK);
    for (int i = 0; i < 32; i++) assert_true(values[i] == (i < 16 ? 0.5f : 6));
    pm_file_release(file);
}

static void the_closest_name_comes_first(void **state) {
    static const char *const cases[][2] = {
        {"model.mxfp8.wieght", "model.mxfp8.weight"},
        {"model.nvfp4.scales", "model.nvfp4.weight"},
        {"six_bits", "model.six_bits.weight"},
        {"model.lm_head.weight", "lm_head.weight"},
        {"modl.expert.weight", "model.experts.weight"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        pm_error error;
        size_t index;
        char expected[64];
        snprintf(expected, sizeof expected, "closest: '%s'", cases[i][1]);
        assert_int_equal(pm_file_find(*state, cases[i][0], &index, &error), PM_ERROR_NOT_FOUND);
        if (!strstr(error.message, expected)) fail_msg("%s", error.message);
    }
}

static void messages_escape_names(void **state) {
    pm_error error;
    size_t index;
    pm_file_find(*state, "\033[2J\n\xc2\x9b\xe2\x80\xae\xed\xa0\x80 é重😀\xe9\x87", &index, &error);
    assert_non_null(strstr(error.message, "'\\x1b[2J\\x0a\\xc2\\x9b\\xe2\\x80\\xae\\xed\\xa0\\x80 "
                                          "é重😀\\xe9\\x87'"));
}

static void long_names_keep_their_end(void **state) {
    (void)state;
    char name[600] = "";
    for (size_t length = 0; length < sizeof name - sizeof "end"; length++) {
        memset(name, '\a', length);
        memcpy(name + length, "end", sizeof "end");
        pm_shown shown = pm_show(name);
        size_t shown_length = strnlen(shown.text, sizeof shown.text);
        assert_in_range(shown_length, 3, sizeof shown.text - 1);
        assert_string_equal(shown.text + shown_length - 3, "end");
        assert_int_equal(shown.text[0] == '.', shown_length != 4 * length + 3);
    }
}

/* From the entry of /proc/self/smaps that holds `address`. */
static unsigned long resident_kib(const void *address) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    if (!maps) skip();
    char line[4200], *rest;
    bool inside = false;
    while (fgets(line, sizeof line, maps) && !(inside && strncmp(line, "Rss:", 4) == 0)) {
        uintptr_t start = strtoul(line, &rest, 16);
        if (*rest == '-')
            inside =
                start <= (uintptr_t)address && (uintptr_t)address < strtoul(rest + 1, NULL, 16);
    }
    fclose(maps);
    assert_true(inside);
    return strtoul(line + 4, NULL, 10);
}

static void dropped_pages_leave_memory_and_come_back(void **state) {
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    pm_source source = PM_INIT(pm_source);
    assert_int_equal(pm_file_source(*state, 0, &desc, &source, NULL), PM_OK);
    unsigned char before[16];
    memcpy(before, source.data, sizeof before);
    unsigned long resident = resident_kib(source.data);
    pm_file_drop_pages(*state, source.data, source.data_size);
    assert_true(resident_kib(source.data) < resident);
    assert_memory_equal(source.data, before, sizeof before);
}

/* The same advice would zero memory that no file backs. */
static void other_memory_is_never_dropped(void **state) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char *memory = aligned_alloc(page, page);
    assert_non_null(memory);
    memset(memory, 7, page);
    pm_file_drop_pages(*state, memory, page);
    assert_int_equal(memory[0], 7);
    free(memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(failures_clear_the_handle),
        cmocka_unit_test(arguments_are_checked),
        cmocka_unit_test(a_source_comes_with_its_side_scales_or_not_at_all),
        cmocka_unit_test(the_closest_name_comes_first),
        cmocka_unit_test(messages_escape_names),
        cmocka_unit_test(long_names_keep_their_end),
        cmocka_unit_test(dropped_pages_leave_memory_and_come_back),
        cmocka_unit_test(other_memory_is_never_dropped),
    };
    return cmocka_run_group_tests(tests, open_model, release_model);
}
