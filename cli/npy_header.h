/* The header of a NumPy .npy file. */
#ifndef CLI_NPY_HEADER_H
#define CLI_NPY_HEADER_H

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

/* Reads from the start of `stream`. Returns an exit status, having reported any failure. */
int npy_header_read(FILE *stream, const char *path, npy_header *header);

enum { NPY_HEADER_SIZE = 128 };

/* The header of f32 [rows][columns] in this machine's byte order. */
void npy_header_format(uint64_t rows, uint64_t columns, char header[NPY_HEADER_SIZE]);

#endif
