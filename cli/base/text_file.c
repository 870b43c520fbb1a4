#include "text_file.h"

#include "report.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_MEBIBYTES = 64, MOST_BYTES = MOST_MEBIBYTES << 20 };

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static const char *describe_binary(const char *bytes, size_t size) {
    if (starts_with(bytes, "\xff\xfe") || starts_with(bytes, "\xfe\xff") ||
        (size > 3 && (bytes[0] ? !bytes[1] && bytes[2] && !bytes[3] : bytes[1] && !bytes[2])))
        return "UTF-16 text: save it as UTF-8";
    if (starts_with(bytes, "PK\x03\x04") || starts_with(bytes, "\xd0\xcf\x11\xe0"))
        return "a workbook or an archive: save its contents as text";
    return "not text";
}

static void normalize(char *text) {
    const char *from = text + (starts_with(text, "\xef\xbb\xbf") ? 3 : 0);
    for (; *from; from++) {
        if (from[0] == '\r' && from[1] == '\n') continue;
        *text++ = *from == '\r' ? '\n' : *from;
    }
    *text = '\0';
}

static int read_stream(FILE *stream, const char *path, const char *kind, char *text) {
    size_t size = fread(text, 1, MOST_BYTES + 1, stream);
    if (ferror(stream)) return FAIL("cannot read '%s': %s", path, strerror(errno));
    text[size] = '\0';
    if (strlen(text) < size)
        return FAIL("'%s' is not %s. It is %s", path, kind, describe_binary(text, size));
    if (size > MOST_BYTES)
        return FAIL("'%s' is over %d MiB, too large for %s", path, MOST_MEBIBYTES, kind);
    normalize(text);
    return STATUS_OK;
}

int text_file_read(const char *path, const char *kind, char **text) {
    *text = NULL;
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "r");
    if (!stream) return FAIL("cannot open '%s': %s", path, strerror(errno));
    /* Only the pages that the file fills are ever touched. */
    char *bytes = malloc(MOST_BYTES + 2);
    int status = bytes ? read_stream(stream, path, kind, bytes) : FAIL("out of memory");
    if (stream != stdin) fclose(stream);
    if (status == STATUS_OK)
        *text = bytes;
    else
        free(bytes);
    return status;
}
