#include "npy.h"

#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK_ITEMS = 4096, LARGEST_ITEM = 8 };

static int refuse_read(const char *path) {
    return FAIL("cannot read '%s': %s", path, strerror(errno));
}

static int check_size(const npy_reader *reader) {
    const npy_header *header = &reader->header;
    off_t size = fseeko(reader->stream, 0, SEEK_END) == 0 ? ftello(reader->stream) : -1;
    if (size < 0) return refuse_read(reader->path);
    uint64_t present = (uint64_t)size - header->data_start, needed;
    if (__builtin_mul_overflow(header->rows, header->columns, &needed) ||
        __builtin_mul_overflow(needed, header->item_size, &needed))
        return FAIL("'%s' is damaged: its shape is impossibly large", reader->path);
    if (present < needed)
        return FAIL("'%s' is incomplete: its shape needs %" PRIu64
                    " bytes of data, and it has %" PRIu64,
                    reader->path, needed, present);
    return STATUS_OK;
}

int npy_open_stream(FILE *stream, const char *path, npy_reader *reader) {
    *reader = (npy_reader){.path = path, .stream = stream};
    TRY(npy_header_read(stream, path, &reader->header));
    return check_size(reader);
}

static int copy_data(const npy_reader *reader, FILE *source) {
    const npy_header *header = &reader->header;
    char chunk[CHUNK_ITEMS * LARGEST_ITEM];
    /* If this wraps, check_size() refuses the shape. */
    uint64_t left = header->rows * header->columns * header->item_size;
    while (left) {
        size_t size = fread(chunk, 1, left < sizeof chunk ? left : sizeof chunk, source);
        if (size == 0 || fwrite(chunk, 1, size, reader->stream) != size) break;
        left -= size;
    }
    if (ferror(source)) return refuse_read(reader->path);
    if (fflush(reader->stream) != 0 || ferror(reader->stream))
        return FAIL("cannot keep '%s' in a temporary file: %s", reader->path, strerror(errno));
    return STATUS_OK;
}

/* Fortran order needs seeking, and a short input should be noticed before any work is done, so the
 * data of a pipe goes to a nameless file first. */
static int open_pipe(FILE *source, npy_reader *reader) {
    TRY(npy_header_read(source, reader->path, &reader->header));
    reader->header.data_start = 0;
    reader->stream = tmpfile();
    if (!reader->stream) return FAIL("cannot create a temporary file: %s", strerror(errno));
    TRY(copy_data(reader, source));
    return check_size(reader);
}

int npy_open(const char *path, npy_reader *reader) {
    *reader = (npy_reader){.path = path};
    if (strcmp(path, "-") == 0) {
        reader->path = "standard input";
        if (isatty(STDIN_FILENO)) return FAIL("standard input is a terminal, not a .npy file");
        return open_pipe(stdin, reader);
    }
    FILE *stream = fopen(path, "rb");
    if (!stream) return refuse_read(path);
    struct stat file;
    if (fstat(fileno(stream), &file) == 0 && S_ISREG(file.st_mode))
        return npy_open_stream(stream, path, reader);
    int status = open_pipe(stream, reader);
    fclose(stream);
    return status;
}

static void swap_bytes(unsigned char *bytes, size_t count, size_t size) {
    for (unsigned char *item = bytes; item < bytes + count * size; item += size) {
        for (size_t low = 0, high = size - 1; low < high; low++, high--) {
            unsigned char byte = item[low];
            item[low] = item[high];
            item[high] = byte;
        }
    }
}

static int to_f32(const npy_reader *reader, unsigned char *bytes, size_t count, float *values) {
    size_t size = reader->header.item_size;
    if (reader->header.big_endian != (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__))
        swap_bytes(bytes, count, size);
    if (size != sizeof(double)) {
        pm_error error;
        pm_dtype type = size == sizeof(float) ? PM_F32 : PM_F16;
        return checked(pm_convert(type, bytes, PM_F32, values, count, &error), &error);
    }
    for (size_t i = 0; i < count; i++) {
        double value;
        memcpy(&value, bytes + i * size, size);
        values[i] = (float)value;
        if (isinf(values[i]) && !isinf(value))
            return FAIL("'%s' holds %g, which is beyond the range of float32", reader->path, value);
    }
    return STATUS_OK;
}

/* Reads items that are consecutive in the file, and stores them `stride` apart. */
static int read_run(const npy_reader *reader, uint64_t first, size_t count, float *values,
                    size_t stride) {
    size_t size = reader->header.item_size;
    if (fseeko(reader->stream, (off_t)(reader->header.data_start + first * size), SEEK_SET) != 0)
        return refuse_read(reader->path);
    for (size_t done = 0; done < count; done += CHUNK_ITEMS) {
        unsigned char bytes[CHUNK_ITEMS * LARGEST_ITEM];
        float chunk[CHUNK_ITEMS];
        size_t length = count - done < CHUNK_ITEMS ? count - done : CHUNK_ITEMS;
        if (fread(bytes, size, length, reader->stream) != length)
            return ferror(reader->stream) ? refuse_read(reader->path)
                                          : FAIL("'%s' shrank while it was read", reader->path);
        TRY(to_f32(reader, bytes, length, chunk));
        for (size_t i = 0; i < length; i++) values[(done + i) * stride] = chunk[i];
    }
    return STATUS_OK;
}

int npy_read_rows(const npy_reader *reader, uint64_t first_row, size_t row_count, float *values) {
    uint64_t rows = reader->header.rows, columns = reader->header.columns;
    if (!reader->header.fortran_order)
        return read_run(reader, first_row * columns, row_count * columns, values, 1);
    for (uint64_t column = 0; row_count && column < columns; column++)
        TRY(read_run(reader, column * rows + first_row, row_count, values + column, columns));
    return STATUS_OK;
}

void npy_close(npy_reader *reader) {
    if (reader->stream) fclose(reader->stream);
    reader->stream = NULL;
}
