#include "npy_header.h"

#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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
    if (ferror(stream)) return FAIL("cannot read '%s': %s", path, strerror(errno));
    return FAIL("'%s' is incomplete: it ends inside its header", path);
}

static int read_magic(FILE *stream, const char *path) {
    char start[MAGIC_SIZE + 1] = "";
    size_t size = fread(start, 1, MAGIC_SIZE, stream);
    if (ferror(stream)) return FAIL("cannot read '%s': %s", path, strerror(errno));
    if (size == 0) return FAIL("'%s' is empty", path);
    if (memcmp(start, MAGIC, size) == 0) return STATUS_OK;
    if (strncmp(start, "PK", 2) == 0)
        return FAIL("'%s' is a zip archive such as .npz: save one array with numpy.save", path);
    if (strcmp(start, "versio") == 0)
        return FAIL("'%s' is not a .npy file, and may be a Git LFS pointer: try 'git lfs pull'",
                    path);
    return FAIL("'%s' is not a .npy file: write it with numpy.save", path);
}

int npy_header_read(FILE *stream, const char *path, npy_header *header) {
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
