/* An NVRTC that compiles a kernel for the CPU, with the emulator's instructions.cuh. */
#include "emulation.h"
#include "interface.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NVRTC_ERROR_INVALID_OPTION = 5, NVRTC_ERROR_COMPILATION = 6 };

/* The code for ThreadSanitizer calls access.c. Vectors must reach it whole, so that it sees their
 * alignment, and registers that a wgmma still reads must keep their place. */
static const char command[] =
    "exec g++ -x c++ -std=c++17 -nostdinc -I'" EMULATOR_FOLDER "' -Og -g1 -pipe "
    "-Werror=return-type -Wno-psabi -fmax-errors=8 -fPIC -fno-plt -fvisibility=hidden "
    "-fno-exceptions "
    "-fno-rtti -fno-strict-aliasing -fno-math-errno -fstack-reuse=none -mavx2 -mfma "
    "-fsanitize=thread --param=tsan-instrument-func-entry-exit=0 \"$1\" -shared -nostdlib -o "
    "\"$2\" "
    "-Wl,-z,defs,--wrap=__tsan_init,--wrap=__tsan_read_range,--wrap=__tsan_write_range "
    "-Wl,--wrap=__tsan_read1,--wrap=__tsan_read2,--wrap=__tsan_read4,--wrap=__tsan_read8 "
    "-Wl,--wrap=__tsan_write1,--wrap=__tsan_write2,--wrap=__tsan_write4,--wrap=__tsan_write8 "
    "-Wl,--wrap=__tsan_read16,--wrap=__tsan_write16 -x none '" EMULATOR_DRIVER "' -lm -lc";

typedef struct file {
    char *name, *text;
} file;

typedef struct program {
    char log[16384], image[PATH_MAX + 64];
    bool is_ptx;
    int file_count;
    file files[]; /* The first is the source. */
} program;

static int version(void) {
    char *dot;
    int major = (int)strtol(emulator_text("NVRTC", "13.0"), &dot, 10);
    return 100 * major + (int)strtol(dot + (*dot == '.'), NULL, 10);
}

EXPORT(nvrtcVersion, int *major, int *minor) {
    *major = version() / 100;
    *minor = version() % 100;
    return 0;
}

static const int architectures[] = {75, 80, 86, 87, 89, 90, 100, 120};

/* The last two came with CUDA 12.8. */
static int architecture_count(void) {
    return (int)(sizeof architectures / sizeof *architectures) - (version() < 1208 ? 2 : 0);
}

EXPORT(nvrtcGetNumSupportedArchs, int *count) {
    *count = architecture_count();
    return 0;
}

EXPORT(nvrtcGetSupportedArchs, int *found) {
    memcpy(found, architectures, (size_t)architecture_count() * sizeof *found);
    return 0;
}

EXPORT(nvrtcCreateProgram, program **made, const char *source, const char *name, int header_count,
       const char *const *headers, const char *const *header_names) {
    program *self = calloc(1, sizeof *self + (size_t)(header_count + 1) * sizeof(file));
    REQUIRE(self, "out of memory");
    self->file_count = header_count + 1;
    self->files[0] = (file){strdup(name ? name : "default_program"), strdup(source)};
    for (int i = 0; i < header_count; i++)
        self->files[i + 1] = (file){strdup(header_names[i]), strdup(headers[i])};
    *made = self;
    return 0;
}

EXPORT(nvrtcDestroyProgram, program **self) {
    for (int i = 0; i < (*self)->file_count; i++) {
        free((*self)->files[i].name);
        free((*self)->files[i].text);
    }
    free(*self);
    *self = NULL;
    return 0;
}

static const file *header_named(const program *self, const char *name) {
    for (int i = 1; i < self->file_count; i++)
        if (strcmp(self->files[i].name, name) == 0) return &self->files[i];
    return NULL;
}

/* Writes a file with the headers that it includes, so that the cache has one text to go by. Each
 * header comes only where it is first named. */
static void flatten(FILE *out, const program *self, const file *source, bool *is_written) {
    is_written[source - self->files] = true;
    fprintf(out, "#line 1 \"%s\"\n", source->name);
    const char *line = source->text;
    for (unsigned number = 1; *line; number++) {
        size_t length = strcspn(line, "\n");
        char name[64];
        const file *header =
            sscanf(line, "#include \"%63[^\"]", name) == 1 ? header_named(self, name) : NULL;
        if (header && strcmp(name, "instructions.cuh") != 0 && !is_written[header - self->files]) {
            flatten(out, self, header, is_written);
            fprintf(out, "#line %u \"%s\"", number + 1, source->name);
        } else if (!header && strncmp(line, "#pragma once", length) != 0) {
            fwrite(line, 1, length, out);
        }
        fputc('\n', out);
        line += length + (line[length] == '\n');
    }
}

static const char *value_of(const char *option, const char *short_form, const char *long_form) {
    if (strncmp(option, short_form, strlen(short_form)) == 0) return option + strlen(short_form);
    return strncmp(option, long_form, strlen(long_form)) == 0 ? option + strlen(long_form) : NULL;
}

/* Returns the malloc'd text. It names the architecture only if it asks for it, so that most are
 * compiled once for all cards. */
static char *whole_text(const program *self, int architecture, int option_count,
                        const char *const *options) {
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    bool *is_written = calloc((size_t)self->file_count, sizeof *is_written);
    REQUIRE(out && is_written, "out of memory");
    for (int i = 0; i < option_count; i++) {
        const char *macro = value_of(options[i], "-D", "--define-macro=");
        if (!macro) continue;
        int length = (int)strcspn(macro, "=");
        fprintf(out, "#define %.*s %s\n", length, macro, macro[length] ? macro + length + 1 : "1");
    }
    for (int i = 0; i < self->file_count; i++)
        if (strcmp(self->files[i].name, "instructions.cuh") != 0 &&
            strstr(self->files[i].text, "__CUDA_ARCH__"))
            fprintf(out, "#define __CUDA_ARCH__ %d0\n", architecture);
    fputs("#include \"instructions.cuh\"\n", out);
    flatten(out, self, self->files, is_written);
    fputs("EMULATED_ENTRY\n", out);
    REQUIRE(fclose(out) == 0, "out of memory");
    free(is_written);
    char *edited = emulator_edit(text);
    if (edited) free(text);
    return edited ? edited : text;
}

/* Returns 0 for a target that this version does not know. */
static int architecture_of(const char *target) {
    const char *digits = value_of(target, "sm_", "compute_");
    int wanted = digits ? (int)strtol(digits, NULL, 10) : 0;
    for (int i = 0; i < architecture_count(); i++)
        if (architectures[i] == wanted) return wanted;
    return 0;
}

EXPORT(nvrtcCompileProgram, program *self, int option_count, const char *const *options) {
    const char *target = "compute_75";
    for (int i = 0; i < option_count; i++) {
        const char *value = value_of(options[i], "-arch=", "--gpu-architecture=");
        if (value) target = value;
    }
    if (!architecture_of(target)) {
        snprintf(self->log, sizeof self->log, "nvrtc: error: unknown architecture %s", target);
        return NVRTC_ERROR_INVALID_OPTION;
    }
    char *text = whole_text(self, architecture_of(target), option_count, options);
    cached_path compiled;
    bool exists = cache_compile(text, command, &compiled, self->log, sizeof self->log);
    free(text);
    if (!exists) return NVRTC_ERROR_COMPILATION;
    self->is_ptx = target[0] == 'c';
    snprintf(self->image, sizeof self->image, IMAGE_FORMAT, (unsigned long long)EMULATOR_SIGNATURE,
             target, compiled.text);
    return 0;
}

#define EXPORT_TEXT(name, text, bytes)                                                             \
    EXPORT(nvrtcGet##name##Size, program *self, size_t *size) {                                    \
        *size = (bytes);                                                                           \
        return 0;                                                                                  \
    }                                                                                              \
    EXPORT(nvrtcGet##name, program *self, char *copy) {                                            \
        memcpy(copy, (text), (bytes));                                                             \
        return 0;                                                                                  \
    }
EXPORT_TEXT(ProgramLog, self->log, strlen(self->log) + 1)
EXPORT_TEXT(PTX, self->image, strlen(self->image) + 1)
EXPORT_TEXT(CUBIN, self->image, self->is_ptx ? 0 : strlen(self->image) + 1)
