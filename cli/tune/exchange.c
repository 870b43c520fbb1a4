#include "exchange.h"

#include "report.h"
#include "text_file.h"

#include <stdlib.h>
#include <string.h>

int plans_import(pm_context *context, const char *path, bool any_device, size_t *count) {
    char *text;
    pm_error error;
    TRY(text_file_read(path, "a file of plans", &text));
    pm_status status =
        pm_plans_import(context, text, any_device ? PM_IMPORT_ANY_DEVICE : 0, count, &error);
    free(text);
    if (status == PM_OK) return STATUS_OK;
    bool may_help = status == PM_ERROR_NOT_FOUND && !any_device;
    return FAIL("%s: %s%s", path, error.message,
                may_help ? "; --any-device takes those of other devices too" : "");
}

int plans_export(const pm_context *context, output_file *output) {
    pm_error error;
    char *text;
    TRY(checked(pm_plans_export(context, &text, &error), &error));
    if (!strstr(text, "\nproduct "))
        report(PM_LOG_WARNING, "there are no plans to export: 'packmul tune MODEL' makes some");
    int status = output_write(output, text, strlen(text));
    pm_text_release(text);
    return status == STATUS_OK ? output_commit(output) : status;
}
