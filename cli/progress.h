/* One progress bar on stderr, drawn only if that is a terminal and the work takes a while. */
#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

/* Seconds on a clock that never jumps. */
double seconds_now(void);

void progress_show(const char *label, uint64_t done, uint64_t total);
/* The same, but without a terminal it prints a line every few seconds. */
void progress_show_or_log(const char *label, uint64_t done, uint64_t total);
/* progress_show() as a pm_progress_fn, whose user pointer is the label. */
bool progress_callback(void *label, uint64_t done, uint64_t total);
/* Erases the bar. Call it before printing to stdout; the next progress_show() draws it again. */
void progress_clear(void);

#endif
