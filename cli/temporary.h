/* One file that is written aside and then takes another's place. If the program fails or a signal
 * ends it first, nothing stays behind. Failures set errno. */
#ifndef CLI_TEMPORARY_H
#define CLI_TEMPORARY_H

#include <stdbool.h>
#include <sys/types.h>

/* A descriptor for a file in the folder of `target`, or -1. The umask applies to `mode`. */
int temporary_create(const char *target, mode_t mode);
bool temporary_rename(int descriptor, const char *target);
/* Does nothing after a successful temporary_rename(). */
void temporary_remove(void);

#endif
