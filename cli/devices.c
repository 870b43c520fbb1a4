#include "base/report.h"
#include "base/shared.h"
#include "base/text.h"
#include "commands.h"

#include <string.h>

enum { ID_WIDTH = 10 };

static void print_detail(const char *label, const char *text) {
    if (!*text) return;
    printf("%*s%-10s", ID_WIDTH, "", label);
    print_escaped(stdout, text);
    putchar('\n');
}

/* The id under which another back end has listed the same card before, or "". */
static const char *earlier_id(const pm_device_list *list, size_t index,
                              const pm_device_info *device) {
    for (size_t i = 0; i < index && *device->bus_id; i++) {
        pm_device_info other = PM_INIT(pm_device_info);
        if (pm_device_list_get(list, i, &other, NULL) == PM_OK &&
            strcmp(other.bus_id, device->bus_id) == 0 &&
            strcmp(other.backend, device->backend) != 0)
            return other.id;
    }
    return "";
}

static void print_device(const pm_device_info *device, const char *same_card) {
    print_padded(stdout, device->id, ID_WIDTH - 1);
    putchar(' ');
    print_escaped(stdout, device->name);
    puts(device->usable ? "" : " (not usable)");
    print_detail("same as", same_card);
    print_detail("kind", device_kind_name(device->kind));
    print_detail("driver", device->driver);
    if (device->memory_bytes) print_detail("memory", format_bytes(device->memory_bytes).text);
    if (device->subgroup_size)
        printf("%*s%-10s%u\n", ID_WIDTH, "", "subgroup", (unsigned)device->subgroup_size);
    print_detail("features", device->features);
    print_detail("note", device->note);
}

#ifdef __APPLE__
static const char USUAL_BACKEND[] = "metal";
#else
static const char USUAL_BACKEND[] = "vulkan";
#endif

/* A back end that lists no device says why when it is asked to open one. */
static void explain_absence(const shared_options *shared, pm_error *why) {
    pm_context *context = NULL;
    pm_context_options options = shared_context_options(shared);
    options.device = USUAL_BACKEND;
    options.log = NULL;
    if (pm_context_open(&options, &context, why) == PM_OK)
        snprintf(why->message, sizeof why->message, "one appeared only after the list was made");
    pm_context_release(context);
}

/* Why the device "auto" is the CPU, or NULL if it is not. */
static const char *why_no_gpu(const pm_device_list *list, const shared_options *shared,
                              pm_error *storage) {
    bool has_software = false, has_unusable = false;
    for (size_t i = 0; i < pm_device_list_count(list); i++) {
        pm_device_info device = PM_INIT(pm_device_info);
        if (pm_device_list_get(list, i, &device, NULL) != PM_OK || device.kind == PM_DEVICE_CPU)
            continue;
        if (device.kind == PM_DEVICE_SOFTWARE_GPU)
            has_software = true;
        else if (device.usable)
            return NULL;
        else
            has_unusable = true;
    }
    if (has_unusable) return "none is usable, for the reason in its note";
    if (has_software)
        return "only a software driver was found: install your GPU's driver, or let the container "
               "use the GPU";
    explain_absence(shared, storage);
    return storage->message;
}

static int print_devices(const pm_device_list *list, const shared_options *shared) {
    pm_error error;
    json_writer json = {.stream = stdout};
    if (shared->json) {
        json_begin_object(&json, NULL);
        json_begin_array(&json, "devices");
    }
    for (size_t i = 0; i < pm_device_list_count(list); i++) {
        pm_device_info device = PM_INIT(pm_device_info);
        TRY(checked(pm_device_list_get(list, i, &device, &error), &error));
        if (shared->json)
            json_put_device(&json, NULL, &device);
        else
            print_device(&device, earlier_id(list, i, &device));
    }
    const char *why = why_no_gpu(list, shared, &error);
    if (shared->json) {
        json_end_array(&json);
        json_put_text(&json, "no_gpu", why);
        json_end_object(&json);
    } else if (why) {
        fputs("\nNo GPU: ", stdout);
        print_escaped(stdout, why);
        putchar('\n');
    }
    return STATUS_OK;
}

int devices_command(int argc, char **argv) {
    shared_options shared = {0};
    const command_spec command = {
        .name = "devices",
        .usage = "[options]",
        .description = "List the devices that --device can name, with their drivers and the "
                       "features that packmul uses on them. If there is no GPU, it says why.",
        .examples = "packmul devices\n"
                    "packmul devices --json",
        .shared = &shared,
        .shared_mask = SHARED_DISABLE | SHARED_VERBOSE | SHARED_JSON,
    };
    int status;
    if (!options_parse(&command, argc, argv, &status)) return status;

    pm_error error;
    pm_device_list *list;
    pm_context_options options = shared_context_options(&shared);
    TRY(checked(pm_device_list_create(&options, &list, &error), &error));
    status = print_devices(list, &shared);
    pm_device_list_release(list);
    return status;
}
