/* A layer over the real NVRTC, which the loader must find first. It writes what ptxas says of each
 * kernel to the standard error. All other functions are those of the library under it. */
#include "interface.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int nvrtcGetProgramLogSize(void *program, size_t *size);
int nvrtcGetProgramLog(void *program, char *log);

enum { MOST_OPTIONS = 256 };

EXPORT(nvrtcCompileProgram, void *program, int option_count, const char *const *options) {
    int (*compile)(void *, int, const char *const *) = dlsym(RTLD_NEXT, "nvrtcCompileProgram");
    const char *all[1 + MOST_OPTIONS] = {"--ptxas-options=--verbose"};
    if (option_count > MOST_OPTIONS) abort();
    memcpy(all + 1, options, (size_t)option_count * sizeof *options);
    int result = compile(program, 1 + option_count, all);
    size_t size;
    char *log = nvrtcGetProgramLogSize(program, &size) == 0 ? malloc(size) : NULL;
    if (!log || nvrtcGetProgramLog(program, log) != 0) abort();
    flockfile(stderr);
    fputs("NVRTC begins:", stderr);
    for (int i = 0; i < option_count; i++) fprintf(stderr, " %s", options[i]);
    fprintf(stderr, "\n%s\nNVRTC ends\n", log);
    funlockfile(stderr);
    free(log);
    return result;
}
