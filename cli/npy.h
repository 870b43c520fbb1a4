/* Reads a .npy matrix of floats as f32 rows, a piece at a time. Each function returns an exit
 * status, having reported any failure. */
#ifndef CLI_NPY_H
#define CLI_NPY_H

#include "npy_header.h"

typedef struct npy_reader {
    const char *path;
    FILE *stream;
    npy_header header;
} npy_reader;

/* "-" is standard input. Close the reader even after a failure. */
int npy_open(const char *path, npy_reader *reader);
/* The same for a stream that can seek, which the reader takes over. */
int npy_open_stream(FILE *stream, const char *path, npy_reader *reader);
int npy_read_rows(const npy_reader *reader, uint64_t first_row, size_t row_count, float *values);
void npy_close(npy_reader *reader);

#endif
