#include "npy.h"

#include "base/report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_SIZE = sizeof MAGIC - 1, LONGEST_DICTIONARY = 65535 };

/* The Python dictionary {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }. */
typedef struct dictionary {
    char type[32];
    bool has_type, has_order, has_shape, fortran_order;
    uint64_t shape[2];
    size_t rank;
} dictionary;

/* Each of these skips white space first, and moves past what it accepts. */
static bool take(const char **at, const char *word) {
    *at += strspn(*at, " \t\r\n");
    if (strncmp(*at, word, strlen(word)) != 0) return false;
    *at += strlen(word);
    return true;
}

static bool take_string(const char **at, char *text, size_t size) {
    if (!take(at, "'") && !take(at, "\"")) return false;
    const char *end = strchr(*at, (*at)[-1]);
    if (!end) return false;
    snprintf(text, size, "%.*s", (int)(end - *at), *at);
    *at = end + 1;
    return true;
}

static bool take_shape(const char **at, dictionary *found) {
    if (!take(at, "(")) return false;
    for (found->rank = 0; !take(at, ")"); found->rank++) {
        if (**at < '0' || **at > '9') return false;
        char *end;
        uint64_t size = strtoull(*at, &end, 10);
        if (found->rank < COUNT_OF(found->shape)) found->shape[found->rank] = size;
        *at = end + (*end == 'L'); /* as Python 2 wrote it */
        if (!take(at, ",") && **at != ')') return false;
    }
    return true;
}

static bool take_entry(const char **at, dictionary *found) {
    char key[32];
    if (!take_string(at, key, sizeof key) || !take(at, ":")) return false;
    if (strcmp(key, "descr") == 0) {
        if (take(at, "[")) snprintf(found->type, sizeof found->type, "structured");
        found->has_type = take_string(at, found->type, sizeof found->type);
        return found->has_type;
    }
    if (strcmp(key, "fortran_order") == 0) {
        found->fortran_order = take(at, "True");
        found->has_order = found->fortran_order || take(at, "False");
        return found->has_order;
    }
    found->has_shape = strcmp(key, "shape") == 0 && take_shape(at, found);
    return found->has_shape;
}

static bool parse_dictionary(const char *at, dictionary *found) {
    if (!take(&at, "{")) return false;
    while (!take(&at, "}"))
        if (!take_entry(&at, found) || (!take(&at, ",") && *at != '}')) return false;
    return found->has_type && found->has_order && found->has_shape;
}

static int refuse_read(const char *path) {
    return FAIL("cannot read '%s': %s", path, strerror(errno));
}

static int refuse_type(const char *path, const char *type) {
    const char *hint = strstr(type, "V2") ? ", which may be bfloat16" : "";
    return FAIL("'%s' has the dtype '%s'%s, but must be float16, float32 or float64: save it with "
                ".astype('float32')",
                path, type, hint);
}

static int interpret(const char *text, const char *path, npy_header *header) {
    dictionary found = {0};
    if (!parse_dictionary(text, &found)) {
        if (strcmp(found.type, "structured") == 0) return refuse_type(path, found.type);
        return FAIL("'%s' is damaged: its header is not a dictionary of descr, fortran_order and "
                    "shape",
                    path);
    }
    const char *type = found.type + (found.type[0] && strchr("<>=|", found.type[0]));
    if (strlen(type) != 2 || type[0] != 'f' || !strchr("248", type[1]))
        return refuse_type(path, found.type);
    if (found.rank != 1 && found.rank != 2)
        return FAIL("'%s' has %zu dimensions, but must have 1 or 2: reshape it", path, found.rank);
    bool host_is_big = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
    header->rows = found.rank == 2 ? found.shape[0] : 1;
    header->columns = found.shape[found.rank - 1];
    header->item_size = (size_t)(type[1] - '0');
    header->big_endian = found.type[0] == '>' || (found.type[0] != '<' && host_is_big);
    header->fortran_order = found.fortran_order;
    return STATUS_OK;
}

static int read_part(FILE *stream, const char *path, void *bytes, size_t size) {
    if (fread(bytes, 1, size, stream) == size) return STATUS_OK;
    if (ferror(stream)) return refuse_read(path);
    return FAIL("'%s' is incomplete: it ends inside its header", path);
}

static int read_magic(FILE *stream, const char *path) {
    char start[MAGIC_SIZE + 1] = "";
    size_t size = fread(start, 1, MAGIC_SIZE, stream);
    if (ferror(stream)) return refuse_read(path);
    if (size == 0) return FAIL("'%s' is empty", path);
    if (memcmp(start, MAGIC, size) == 0) return STATUS_OK;
    if (strncmp(start, "PK", 2) == 0)
        return FAIL("'%s' is a zip archive such as .npz: save one array with numpy.save", path);
    if (strcmp(start, "versio") == 0)
        return FAIL("'%s' is not a .npy file, and may be a Git LFS pointer: try 'git lfs pull'",
                    path);
    return FAIL("'%s' is not a .npy file: write it with numpy.save", path);
}

static int read_header(FILE *stream, const char *path, npy_header *header) {
    unsigned char version[2], length_bytes[4] = {0};
    TRY(read_magic(stream, path));
    TRY(read_part(stream, path, version, sizeof version));
    if (version[0] < 1 || version[0] > 3)
        return FAIL("'%s' is of npy version %d.%d, and packmul reads versions 1 to 3", path,
                    version[0], version[1]);
    size_t length_size = version[0] == 1 ? 2 : 4, length = 0;
    TRY(read_part(stream, path, length_bytes, length_size));
    for (size_t i = 0; i < length_size; i++) length |= (size_t)length_bytes[i] << 8 * i;
    if (length > LONGEST_DICTIONARY)
        return FAIL("'%s' has a header of %zu bytes; the limit is %d", path, length,
                    LONGEST_DICTIONARY);
    char text[LONGEST_DICTIONARY + 1];
    TRY(read_part(stream, path, text, length));
    text[length] = '\0';
    header->data_start = MAGIC_SIZE + sizeof version + length_size + length;
    return interpret(text, path, header);
}

void npy_header_format(uint64_t rows, uint64_t columns, char header[NPY_HEADER_SIZE]) {
    const char version_and_length[] = {1, 0, NPY_HEADER_SIZE - MAGIC_SIZE - 4, 0};
    size_t used = MAGIC_SIZE + sizeof version_and_length;
    memcpy(header, MAGIC, MAGIC_SIZE);
    memcpy(header + MAGIC_SIZE, version_and_length, sizeof version_and_length);
    used += (size_t)snprintf(header + used, NPY_HEADER_SIZE - used,
                             "{'descr': '%cf4', 'fortran_order': False, 'shape': (%" PRIu64
                             ", %" PRIu64 "), }",
                             __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? '>' : '<', rows, columns);
    memset(header + used, ' ', NPY_HEADER_SIZE - used);
    header[NPY_HEADER_SIZE - 1] = '\n';
}

enum { CHUNK_ITEMS = 4096, LARGEST_ITEM = 8 };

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
    TRY(read_header(stream, path, &reader->header));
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
    TRY(read_header(source, reader->path, &reader->header));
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
