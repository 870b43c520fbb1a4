#include "emulation.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void emulator_fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs(EMULATOR_NAME " emulator: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(98);
}

const char *emulator_text(const char *name, const char *otherwise) {
    char variable[64];
    snprintf(variable, sizeof variable, "PACKMUL_EMULATOR_%s", name);
    const char *value = getenv(variable);
    return value ? value : otherwise;
}

uint64_t emulator_number(const char *name, uint64_t otherwise) {
    const char *text = emulator_text(name, NULL);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

char *emulator_edit(const char *source) {
    const char *old = emulator_text("REPLACE", ""), *at = strstr(source, old);
    if (!at) return NULL;
    char *text;
    REQUIRE(asprintf(&text, "%.*s%s%s", (int)(at - source), source, emulator_text("BY", ""),
                     at + strlen(old)) >= 0,
            "out of memory");
    return text;
}
