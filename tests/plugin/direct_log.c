/* Preloaded, it takes the place of llama.cpp's common_log_add(). That one queues each line for a
 * thread which the process does not wait for at its exit, so the last lines, with the results, may
 * be lost, and others may cut into the plug-in's profile. */
#include <stdarg.h>
#include <stdio.h>

__attribute__((format(printf, 3, 4))) void
log_at_once(void *log, int level, const char *format,
            ...) __asm__("_Z14common_log_addP10common_log14ggml_log_levelPKcz");

void log_at_once(void *log, int level, const char *format, ...) {
    (void)log, (void)level;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
}
