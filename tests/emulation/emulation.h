/* What the Metal and CUDA emulators share. Both need x86-64 Linux. */
#ifndef PM_TESTS_EMULATION_EMULATION_H
#define PM_TESTS_EMULATION_EMULATION_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- settings.c ---- */

/* Ends the process with status 98. */
_Noreturn void emulator_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : emulator_fault(__VA_ARGS__))

/* $PACKMUL_EMULATOR_NAME, or `otherwise`. */
const char *emulator_text(const char *name, const char *otherwise);
uint64_t emulator_number(const char *name, uint64_t otherwise);

/* To show that a fault is caught, a test can have the setting REPLACE replaced by the setting BY.
 * Returns a copy of the source with that change, or NULL if it has no such text. */
char *emulator_edit(const char *source);

/* ---- fibers.c ---- */

/* Returns the stack pointer of a fiber that will call `function`, which must never return. */
void *fiber_start(char *stack_top, void (*function)(void));
void fiber_switch(void **from, void *to) __attribute__((visibility("hidden")));

/* ---- cache.c ---- */

typedef struct cached_path {
    char text[PATH_MAX];
} cached_path;

/* Finds the shared object of this text, or has the shell make it: `command` compiles the file $1 to
 * the file $2. If that fails, `report` gets what the command wrote. */
bool cache_compile(const char *text, const char *command, cached_path *compiled, char *report,
                   size_t size);

#endif
