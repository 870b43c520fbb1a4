#include "exchange.h"

#include "report.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_TEXT = 16 << 20 };

static int import_stream(pm_context *context, const char *path, FILE *stream, char *text,
                         uint64_t flags, size_t *count) {
    size_t size = fread(text, 1, LARGEST_TEXT, stream);
    if (ferror(stream)) return FAIL("cannot read '%s': %s", path, strerror(errno));
    text[size] = '\0';
    if (size == LARGEST_TEXT || strlen(text) < size)
        return FAIL("'%s' is not a file of plans", path);
    pm_error error;
    pm_status status = pm_plans_import(context, text, flags, count, &error);
    if (status == PM_OK) return STATUS_OK;
    bool may_help = status == PM_ERROR_NOT_FOUND && !flags;
    return FAIL("%s: %s%s", path, error.message,
                may_help ? "; --any-device takes those of other devices too" : "");
}

int plans_import(pm_context *context, const char *path, bool any_device, size_t *count) {
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "r");
    if (!stream) return FAIL("cannot open '%s': %s", path, strerror(errno));
    char *text = malloc(LARGEST_TEXT + 1);
    int status = text ? import_stream(context, path, stream, text,
                                      any_device ? PM_IMPORT_ANY_DEVICE : 0, count)
                      : FAIL("out of memory");
    free(text);
    if (stream != stdin) fclose(stream);
    return status;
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
