/* An output file that appears whole or not at all; one at a time. A link is written through, and an
 * existing file keeps its permissions. Pipes, devices and "-", standard output, are written as the
 * data comes. Those on an output_file return an exit status, having reported any failure. */
#ifndef CLI_BASE_OUTPUT_H
#define CLI_BASE_OUTPUT_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

typedef struct output_file {
    const char *path;
    FILE *stream;
    char target[PATH_MAX]; /* the file to replace; empty if the stream is the output itself */
} output_file;

/* Whether writing to `path` would mix with what the command prints. */
bool output_is_stdout(const char *path);

typedef struct file_argument {
    const char *name, *path;
    const char *writes; /* how the files that it writes begin, or NULL if it is read */
} file_argument;

/* Refuses an output over a model, over an input or to the same file as another, so that a slip of
 * tab completion does not cost a download. Files count as the same by any path or link. */
int output_check_overwrites(const file_argument *files, size_t count);

/* Close it even after a failure. */
int output_open(const char *path, output_file *output);
int output_write(output_file *output, const void *data, size_t size);
int output_commit(output_file *output);
/* Discards what was not committed. */
void output_close(output_file *output);

#endif
