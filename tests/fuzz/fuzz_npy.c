#include "harness.h"

#include "base/report.h"
#include "npy.h"

#include <string.h>

/* An accepted shape fits in the file, and a row read alone equals that row of the whole. */
static void read_all(const npy_reader *reader, size_t file_size) {
    uint64_t rows = reader->header.rows, columns = reader->header.columns;
    if (rows == 0 || columns == 0) return;
    require(rows <= file_size && columns <= file_size / rows / reader->header.item_size);
    float *all = malloc(rows * columns * sizeof *all), *last = malloc(columns * sizeof *last);
    require(all && last);
    if (npy_read_rows(reader, 0, rows, all) == STATUS_OK) {
        require(npy_read_rows(reader, rows - 1, 1, last) == STATUS_OK);
        require(memcmp((void *)last, all + (rows - 1) * columns, columns * sizeof *last) == 0);
    }
    free(all);
    free(last);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    FILE *stream = fmemopen((void *)data, size, "rb");
    require(stream != NULL);
    npy_reader reader;
    if (npy_open_stream(stream, "input", &reader) == STATUS_OK) read_all(&reader, size);
    npy_close(&reader);
    return 0;
}
