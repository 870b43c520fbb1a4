/* The text of plans: version 1 as it was first written, damage, and exchange. */
#include "mock.h"

#include <stdio.h>
#include <sys/stat.h>

static const char VERSION_1[] = PM_SOURCE_DIR "/tests/plan/version1.plans";
static const char HEADING[] =
    "packmul-plans 1\n[plans]\ndevice: Mock GPU\ndriver: mock 1.0\n"
    "kernels: 0000000000000abc\nfeatures: matrix,subgroup\nprecision: int8\n";

static fixture *open_version_1(void **state) {
    write_text(mock.file, read_text(*state, VERSION_1));
    return mock_open(state);
}

static void tune_one(fixture *f, uint64_t n) {
    ASSERT_OK(f, mock_tune(f, mock_shape(&n, 1), NULL));
}

static void version_1_opens_whole(void **state) {
    fixture *f = open_version_1(state);
    const pm_plan_list *list = &f->context->planner.tuned;
    assert_int_equal(list->count, 6);
    assert_true(list->plans[0].seconds > 12.49e-6 && list->plans[0].default_seconds < 14.01e-6);
    const pm_plan_key experts = {"q4_K", 768, 2048, 128, 8, PM_PLAN_EXPERTS, PM_PRECISION_INT8};
    const pm_plan_key cache = {"f16", 4096, 128, 32, 32, PM_PLAN_UNPACKED, PM_PRECISION_INT8};
    assert_true(pm_plan_keys_equal(&list->plans[3].key, &experts));
    assert_true(pm_plan_keys_equal(&list->plans[4].key, &cache));
    assert_int_equal(list->plans[5].key.precision, PM_PRECISION_F16);
    assert_int_equal(mock_choice(f, 1, 0).index, MATRIX);
    assert_int_equal(mock_choice(f, 3, 0).index, WIDE_VECTOR);
    assert_int_equal(mock_choice(f, 4, 0).basis, PM_BASIS_ESTIMATE);
    assert_int_equal(mock_choice(f, 5, 0).basis, PM_BASIS_ESTIMATE);
    assert_int_equal(mock_choice(f, 5000, 0).index, VECTOR);
    assert_int_equal(mock.routes[VECTOR].runs, 0);
    assert_non_null(strstr(mock.warnings, "route=retired.4x4 format=q4_0"));
    assert_null(strstr(mock.warnings, "passing over"));
}

static void rewriting_keeps_all_but_what_it_replaces(void **state) {
    fixture *f = open_version_1(state);
    tune_one(f, 1);
    tune_one(f, 4);
    char *before = read_text(f, VERSION_1), *after = read_text(f, mock.file), *rest;
    for (char *line = strtok_r(before, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        assert_int_equal(strstr(after, line) == NULL, strstr(line, "ns=12500") != NULL);
    assert_int_equal(mock_choice(mock_open(state), 1, 0).index, VECTOR);
}

static void plans_are_keyed_by_driver_kernels_and_features(void **state) {
    const mock_state original = mock;
    for (int change = 0; change < 4; change++) {
        mock = original;
        if (change == 1) mock.driver = "mock 1.1";
        if (change == 2) mock.kernels++;
        if (change == 3) mock.features = "subgroup";
        assert_int_equal(mock_choice(open_version_1(state), 1, 0).basis,
                         change ? PM_BASIS_ESTIMATE : PM_BASIS_PLAN);
    }
}

static void a_plan_whose_route_declines_gives_way(void **state) {
    mock.routes[VECTOR].most_n = 600;
    fixture *f = open_version_1(state);
    assert_int_equal(mock_choice(f, 600, 0).index, VECTOR);
    assert_int_equal(mock_choice(f, 601, 0).index, MATRIX);
}

static void a_damaged_line_costs_a_warning_until_the_next_save(void **state) {
    char text[1024];
    snprintf(text, sizeof text,
             "%sproduct format=q8_0 m=20 k=32 kind=packed matrices=1 batch=1 n=9..2 route=plain\n"
             "product format=q8_0 m=20 k=32 kind=packed matrices=1 batch=1 n=2..2 route=plain\r\n"
             "product format=q8_0 m=99999999999999999999999 k=32 kind=pa",
             HEADING);
    write_text(mock.file, text);
    fixture *f = mock_open(state);
    assert_non_null(strstr(mock.warnings, "1 damaged line"));
    assert_int_equal(mock_choice(f, 2, 0).index, PLAIN);
    tune_one(f, 1);
    f = mock_open(state);
    assert_string_equal(mock.warnings, "");
    assert_int_equal(f->context->planner.tuned.count, 2);
}

static void every_truncation_opens(void **state) {
    fixture *f = mock_open(state);
    char *text = read_text(f, VERSION_1);
    size_t most = 0;
    f->context->planner.cache.folder.text[0] = '\0';
    for (size_t length = strlen(text) + 1, count; length-- > 0; text[length] = '\0') {
        pm_status status = pm_plans_import(f->context, text, 0, &count, &f->error);
        assert_true(status == PM_OK || status == PM_ERROR_NOT_FOUND || status == PM_ERROR_BAD_FILE);
        if (status == PM_OK && count > most) most = count;
    }
    assert_int_equal(most, 7);
}

static void a_damaged_file_is_replaced_and_a_later_version_is_not(void **state) {
    write_text(mock.file, "\x7f"
                          "ELF");
    fixture *f = mock_open(state);
    assert_non_null(strstr(mock.warnings, mock.file));
    tune_one(f, 1);
    assert_int_equal(mock_choice(mock_open(state), 1, 0).basis, PM_BASIS_PLAN);

    write_text(mock.file, "packmul-plans 2\n");
    f = mock_open(state);
    assert_non_null(strstr(mock.warnings, "version 2"));
    tune_one(f, 1);
    assert_string_equal(read_text(f, mock.file), "packmul-plans 2\n");
}

/* Permissions would not stop root. */
static void an_unwritable_cache_costs_one_warning(void **state) {
    char lock[160];
    snprintf(lock, sizeof lock, "%s/mock-gpu.lock", mock.cache);
    assert_int_equal(mkdir(lock, 0700), 0);
    fixture *f = mock_open(state);
    tune_one(f, 1);
    tune_one(f, 2);
    assert_int_equal(mock_choice(f, 1, 0).basis, PM_BASIS_PLAN);
    assert_non_null(strstr(mock.warnings, "cannot save plans"));
    assert_string_equal(strchr(mock.warnings, '\n'), "\n");
}

static void an_export_imports_on_another_driver_and_build(void **state) {
    fixture *f = open_version_1(state);
    char *text;
    size_t count;
    ASSERT_OK(f, pm_plans_export(f->context, &text, &f->error));
    mock.driver = "mock 2.0";
    mock.kernels++;
    f = mock_open(state);
    ASSERT_OK(f, pm_plans_import(f->context, text, 0, &count, &f->error));
    assert_int_equal(count, 6);
    assert_int_equal(mock_choice(mock_open(state), 1, 0).index, MATRIX);

    mock.name = "Other GPU";
    f = mock_open(state);
    ASSERT_FAILS(f, pm_plans_import(f->context, text, 0, NULL, &f->error), PM_ERROR_NOT_FOUND,
                 "6 are for other devices");
    ASSERT_OK(f, pm_plans_import(f->context, text, PM_IMPORT_ANY_DEVICE, NULL, &f->error));
    assert_int_equal(mock_choice(f, 1, 0).index, MATRIX);
    pm_text_release(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MOCK(version_1_opens_whole),
        ON_MOCK(rewriting_keeps_all_but_what_it_replaces),
        ON_MOCK(plans_are_keyed_by_driver_kernels_and_features),
        ON_MOCK(a_plan_whose_route_declines_gives_way),
        ON_MOCK(a_damaged_line_costs_a_warning_until_the_next_save),
        ON_MOCK(every_truncation_opens),
        ON_MOCK(a_damaged_file_is_replaced_and_a_later_version_is_not),
        ON_MOCK(an_unwritable_cache_costs_one_warning),
        ON_MOCK(an_export_imports_on_another_driver_and_build),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
