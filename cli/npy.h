/* NumPy's .npy files. A matrix of floats is read as f32 rows, a piece at a time. Each function
 * returns an exit status, having reported any failure. */
#ifndef CLI_NPY_H
#define CLI_NPY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* A matrix of floats. A 1-D array is one row. */
typedef struct npy_header {
    uint64_t rows, columns;
    size_t item_size; /* 2, 4 or 8 */
    bool big_endian, fortran_order;
    uint64_t data_start;
} npy_header;

enum { NPY_HEADER_SIZE = 128 };

/* The header of f32 [rows][columns] in this machine's byte order. */
void npy_header_format(uint64_t rows, uint64_t columns, char header[NPY_HEADER_SIZE]);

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
