/* Devices, options and the environment. */
#include "core/settings.h"
#include "runtime/devices.h"
#include "spy.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void version_matches_the_header(void **state) {
    (void)state;
    char want[32];
    snprintf(want, sizeof want, "%d.%d.%d", PM_VERSION_MAJOR, PM_VERSION_MINOR, PM_VERSION_PATCH);
    assert_string_equal(pm_version(), want);
}

static void every_listed_device_opens_by_its_id(void **state) {
    fixture *f = *state;
    pm_device_list *list;
    ASSERT_OK(f, pm_device_list_create(&f->options, &list, &f->error));
    size_t count = pm_device_list_count(list), cpus = 0;
    pm_device_info listed = PM_INIT(pm_device_info), opened = PM_INIT(pm_device_info);
    for (size_t i = 0; i < count; i++) {
        ASSERT_OK(f, pm_device_list_get(list, i, &listed, &f->error));
        cpus += listed.kind == PM_DEVICE_CPU;
        if (!listed.usable) continue;
        f->options.device = listed.id;
        ASSERT_OK(f, pm_context_device(fixture_open(state, NULL)->context, &opened, &f->error));
        assert_string_equal(opened.id, listed.id);
        assert_string_equal(opened.name, listed.name);
        assert_true(opened.memory_bytes > 0);
    }
    assert_int_equal(cpus, 1);
    ASSERT_FAILS(f, pm_device_list_get(list, count, &listed, &f->error), PM_ERROR_ARGUMENT,
                 "the list has");
    pm_device_list_release(list);
}

static void auto_passes_over_software_drivers(void **state) {
    fixture *f = *state;
    f->options.device = "auto";
    pm_device_info info = PM_INIT(pm_device_info);
    ASSERT_OK(f, pm_context_device(fixture_open(state, NULL)->context, &info, &f->error));
    assert_int_not_equal(info.kind, PM_DEVICE_SOFTWARE_GPU);

    const pm_description gpus[] = {
        {.kind = PM_DEVICE_DISCRETE_GPU, .memory_bytes = 80},
        {.kind = PM_DEVICE_SOFTWARE_GPU, .memory_bytes = 64, .usable = true},
        {.kind = PM_DEVICE_INTEGRATED_GPU, .memory_bytes = 32, .usable = true},
        {.kind = PM_DEVICE_DISCRETE_GPU, .memory_bytes = 8, .usable = true},
        {.kind = PM_DEVICE_DISCRETE_GPU, .memory_bytes = 24, .usable = true},
        {.kind = PM_DEVICE_DISCRETE_GPU, .memory_bytes = 24, .usable = true},
    };
    assert_int_equal(pm_best_device(gpus, 2, false), 2);
    assert_int_equal(pm_best_device(gpus, 2, true), 1);
    assert_int_equal(pm_best_device(gpus, 3, true), 2);
    assert_int_equal(pm_best_device(gpus, 4, false), 3);
    assert_int_equal(pm_best_device(gpus, 6, false), 4);
}

static void assert_refused(fixture *f, pm_context_options options, pm_status status,
                           const char *words) {
    options.struct_size = sizeof options;
    pm_context *context = (pm_context *)f;
    ASSERT_FAILS(f, pm_context_open(&options, &context, &f->error), status, words);
    assert_null(context);
    assert_int_equal(pm_context_open(&options, &context, NULL), status);
}

static void bad_options_are_named(void **state) {
    const struct {
        pm_context_options options;
        const char *words;
    } cases[] = {
        {{.device = "tpu"}, "device \"tpu\"; valid are auto, cpu, cuda[:N], metal, vulkan[:N]"},
        {{.device = "cpu:0"}, "unknown device"},
        {{.device = "vulkan0"}, "unknown device"},
        {{.device = "vulkan:"}, "unknown device"},
        {{.device = "vulkan:-1"}, "unknown device"},
        {{.disable = "matrix,tensor"}, "disable: unknown feature \"tensor\"; valid are matrix,"},
        {{.limits = "memory=5"}, "limits: unknown limit \"memory\"; valid are allocation"},
        {{.limits = "shared"}, "must be shared=N"},
        {{.limits = "submit=0"}, "at least 1"},
        {{.limits = "allocation=128M"}, "\"allocation=128M\" must be"},
        {{.limits = "allocation=1023"}, "at least 1024"},
        {{.limits = "threads=18446744073709551617"}, "whole number"},
        {{.threads = UINT64_MAX}, "from 1 to 1024"},
    };
    for (size_t i = 0; i < PM_COUNT(cases); i++)
        assert_refused(*state, cases[i].options, PM_ERROR_ARGUMENT, cases[i].words);
    assert_refused(*state, (pm_context_options){.device = "metal"}, PM_ERROR_NO_DEVICE, "Metal");
}

static void a_missing_gpu_is_named(void **state) {
    assert_refused(fixture_open(state, NULL), (pm_context_options){.device = "vulkan:99"},
                   PM_ERROR_NO_DEVICE, "there is no device vulkan:99; the last one is vulkan:");
}

static void an_engines_missing_handle_is_named(void **state) {
    const pm_vulkan_device no_handles = PM_INIT(pm_vulkan_device);
    assert_refused(fixture_open(state, NULL), (pm_context_options){.vulkan = &no_handles},
                   PM_ERROR_ARGUMENT, "vulkan.get_instance_proc_addr is NULL");
}

static void options_add_to_the_environment(void **state) {
    fixture *f = *state;
    setenv("PACKMUL_DEVICE", "cpu", 1);
    setenv("PACKMUL_DISABLE", "subgroup", 1);
    setenv("PACKMUL_LIMITS", "allocation=4096,shared=100", 1);
    f->options.device = NULL;
    f->options.disable = " matrix, ";
    fixture_open(state, "allocation=8192, shared=50,workgroups=7");
    const pm_settings *settings = &f->context->settings;
    const pm_limits want = {4096, 50, 7, UINT64_MAX, UINT64_MAX};
    assert_memory_equal(&settings->limits, &want, sizeof want);
    pm_device_limits told = PM_INIT(pm_device_limits);
    ASSERT_OK(f, pm_context_limits(f->context, &told, &f->error));
    assert_int_equal(told.allocation, 4096);
    char features[32];
    pm_features_print(settings->disabled, features, sizeof features);
    assert_string_equal(features, "matrix,subgroup");

    const pm_context_options plain = {0};
    setenv("PACKMUL_DEVICE", "tpu", 1);
    assert_refused(f, plain, PM_ERROR_ARGUMENT, "\"tpu\" in PACKMUL_DEVICE");
    f->options.device = "cpu";
    fixture_open(state, NULL);
    setenv("PACKMUL_LIMITS", "x=1", 1);
    assert_refused(f, plain, PM_ERROR_ARGUMENT, "PACKMUL_LIMITS: unknown limit");
    setenv("PACKMUL_DISABLE", "x", 1);
    assert_refused(f, plain, PM_ERROR_ARGUMENT, "PACKMUL_DISABLE: unknown feature");
    unsetenv("PACKMUL_DEVICE");
    unsetenv("PACKMUL_DISABLE");
    unsetenv("PACKMUL_LIMITS");
}

static void structs_of_other_releases_are_understood(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_context *context;
    pm_context_options older = {offsetof(pm_context_options, disable), "cpu", .disable = "junk"};
    ASSERT_OK(f, pm_context_open(&older, &context, &f->error));
    pm_context_release(context);

    struct {
        pm_context_options known;
        uint64_t added;
    } newer = {.known = {sizeof newer, .device = "cpu"}};
    ASSERT_OK(f, pm_context_open(&newer.known, &context, &f->error));
    pm_context_release(context);
    newer.added = 1;
    ASSERT_FAILS(f, pm_context_open(&newer.known, &context, &f->error), PM_ERROR_UNSUPPORTED,
                 "this older packmul does not know");
    newer.known.struct_size = 0;
    ASSERT_FAILS(f, pm_context_open(&newer.known, &context, &f->error), PM_ERROR_ARGUMENT,
                 "PM_INIT(pm_context_options)");

    pm_device_info shorter = {offsetof(pm_device_info, name), .name = "mine"};
    ASSERT_OK(f, pm_context_device(f->context, &shorter, &f->error));
    assert_string_equal(shorter.backend, "cpu");
    assert_string_equal(shorter.name, "mine");
    struct {
        pm_device_info known;
        uint64_t added;
    } longer = {.known.struct_size = sizeof longer, .added = 1};
    ASSERT_OK(f, pm_context_device(f->context, &longer.known, &f->error));
    assert_true(longer.known.usable && longer.known.struct_size == sizeof longer && !longer.added);
}

static void null_is_refused_or_ignored(void **state) {
    fixture *f = *state;
    pm_error *error = &f->error;
    const pm_status statuses[] = {
        pm_context_open(NULL, NULL, error),
        pm_context_device(NULL, NULL, error),
        pm_device_list_create(NULL, NULL, error),
        pm_device_list_get(NULL, 0, NULL, error),
        pm_buffer_create(NULL, 1, &(pm_buffer *){0}, error),
        pm_buffer_wrap(NULL, f, 1, &(pm_buffer *){0}, error),
        pm_buffer_write(NULL, 0, f, 1, error),
        pm_buffer_read(NULL, 0, f, 1, error),
        pm_weight_size(NULL, NULL, NULL, error),
        pm_weight_create(NULL, NULL, NULL, NULL, &(pm_weight *){0}, error),
        pm_weight_load(NULL, NULL, NULL, NULL, &(pm_weight *){0}, error),
        pm_weight_describe(NULL, NULL, error),
        pm_weight_write(NULL, 0, 1, NULL, error),
        pm_weight_export(NULL, 0, 1, NULL, error),
        pm_weight_unpack(NULL, 0, 1, NULL, error),
        pm_weight_gather(NULL, NULL, 1, NULL, error),
        pm_recording_create(NULL, &(pm_recording *){0}, error),
        pm_record_product(NULL, NULL, error),
        pm_record_products(NULL, NULL, 1, error),
        pm_record_gather(NULL, NULL, error),
        pm_recording_prepare(NULL, error),
        pm_recording_submit(NULL, error),
        pm_recording_wait(NULL, NULL, error),
        pm_recording_reset(NULL, error),
        pm_multiply(NULL, NULL, error),
        pm_route_describe(NULL, 0, NULL, NULL, error),
        pm_route_choose(NULL, NULL, NULL, error),
        pm_vulkan_get_device(NULL, NULL, error),
        pm_vulkan_wrap_buffer(NULL, 1, 0, 1, &(pm_buffer *){0}, error),
        pm_vulkan_get_buffer(NULL, NULL, NULL, NULL, error),
        pm_vulkan_encode(NULL, NULL, error),
    };
    for (size_t i = 0; i < PM_COUNT(statuses); i++)
        assert_int_equal(statuses[i], PM_ERROR_ARGUMENT);
    assert_int_equal(pm_device_list_count(NULL) + pm_buffer_size(NULL) + pm_route_count(NULL), 0);
    pm_device_list_release(NULL);
    pm_context_release(NULL);
    pm_buffer_release(NULL);
    pm_weight_release(NULL);
    pm_recording_release(NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_matches_the_header),
        ON_CPU(every_listed_device_opens_by_its_id),
        ON_CPU(auto_passes_over_software_drivers),
        ON_CPU(bad_options_are_named),
        ON_VULKAN(a_missing_gpu_is_named),
        ON_VULKAN(an_engines_missing_handle_is_named),
        ON_CPU(structs_of_other_releases_are_understood),
        ON_CPU(null_is_refused_or_ignored),
        ON_CPU(options_add_to_the_environment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
