#include "commands.h"
#include "report.h"
#include "shared.h"
#include "text.h"

enum { ID_WIDTH = 10 };

static void print_detail(const char *label, const char *text) {
    if (!*text) return;
    printf("%*s%-10s", ID_WIDTH, "", label);
    print_escaped(stdout, text);
    putchar('\n');
}

static void print_device(const pm_device_info *device) {
    print_padded(stdout, device->id, ID_WIDTH - 1);
    putchar(' ');
    print_escaped(stdout, device->name);
    puts(device->usable ? "" : " (not usable)");
    print_detail("kind", device_kind_name(device->kind));
    print_detail("driver", device->driver);
    if (device->memory_bytes) print_detail("memory", format_bytes(device->memory_bytes).text);
    if (device->subgroup_size)
        printf("%*s%-10s%u\n", ID_WIDTH, "", "subgroup", (unsigned)device->subgroup_size);
    print_detail("features", device->features);
    print_detail("note", device->note);
}

static int print_devices(const pm_device_list *list, bool as_json) {
    json_writer json = {.stream = stdout};
    if (as_json) {
        json_begin_object(&json, NULL);
        json_begin_array(&json, "devices");
    }
    for (size_t i = 0; i < pm_device_list_count(list); i++) {
        pm_error error;
        pm_device_info device = PM_INIT(pm_device_info);
        TRY(checked(pm_device_list_get(list, i, &device, &error), &error));
        if (as_json)
            json_put_device(&json, NULL, &device);
        else
            print_device(&device);
    }
    if (as_json) {
        json_end_array(&json);
        json_end_object(&json);
    }
    return STATUS_OK;
}

int devices_command(int argc, char **argv) {
    shared_options shared = {0};
    const command_spec command = {
        .name = "devices",
        .usage = "[options]",
        .description = "List the devices that --device can name, with their drivers and the "
                       "features that packmul uses on them.",
        .examples = "packmul devices\n"
                    "packmul devices --verbose    # also says why a GPU is missing\n"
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
    status = print_devices(list, shared.json);
    pm_device_list_release(list);
    return status;
}
