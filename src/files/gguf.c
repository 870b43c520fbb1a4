#include "files/gguf.h"

#include "core/numbers.h"
#include "files/gguf_types.h"
#include "files/overlaps.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/siblings.h"
#include "files/sniff.h"
#include "formats/format.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* docs/files.md states these. */
enum {
    LARGEST_HEADER = 512 << 20,
    MOST_PAIRS = 1 << 20,
    LONGEST_KEY = 65535,
    DEEPEST_ARRAY = 8,
    LARGEST_ALIGNMENT = 1 << 30,
};

enum { DEFAULT_ALIGNMENT = 32, SMALLEST_TENSOR_ENTRY = 24 };

enum { VALUE_F32 = 6, VALUE_BOOL = 7, VALUE_STRING = 8, VALUE_ARRAY = 9, VALUE_F64 = 12 };
/* By value type. A string and an array take at least this much. */
static const uint8_t VALUE_SIZES[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

typedef struct cursor {
    const pm_mapping *mapping;
    size_t at;
    pm_error *error;
} cursor;

PM_PRINTF(2, 3)
static void report_damage(const cursor *in, const char *format, ...) {
    char cause[600];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    pm_set_error(in->error, PM_ERROR_BAD_FILE, "'%s' is damaged: %s",
                 pm_show(in->mapping->path).text, cause);
}

#define FAIL_DAMAGED(in, ...) (report_damage(in, __VA_ARGS__), PM_ERROR_BAD_FILE)

static pm_status within_limit(const cursor *in, const char *what, uint64_t value, uint64_t limit) {
    if (value <= limit) return PM_OK;
    return PM_FAIL(in->error, PM_ERROR_BAD_FILE,
                   "'%s' is damaged or too large: %s is %" PRIu64 ", and the limit is %" PRIu64,
                   pm_show(in->mapping->path).text, what, value, limit);
}

/* Checks that `count` items of `size` bytes follow. */
static pm_status expect(const cursor *in, uint64_t count, uint64_t size) {
    uint64_t end;
    if (__builtin_mul_overflow(count, size, &end) || __builtin_add_overflow(end, in->at, &end))
        end = UINT64_MAX;
    PM_TRY(within_limit(in, "the size of its header", end, LARGEST_HEADER));
    if (end > in->mapping->size) return PM_FAIL_INCOMPLETE(in->mapping, "header", end, in->error);
    return PM_OK;
}

static pm_status read_number(cursor *in, size_t size, uint64_t *value) {
    PM_TRY(expect(in, 1, size));
    *value = 0;
    for (size_t i = 0; i < size; i++) *value |= (uint64_t)in->mapping->bytes[in->at++] << 8 * i;
    return PM_OK;
}

static pm_status read_string(cursor *in, const char *what, uint64_t longest, pm_bytes *text) {
    uint64_t length;
    PM_TRY(read_number(in, 8, &length));
    PM_TRY(within_limit(in, what, length, longest));
    PM_TRY(expect(in, length, 1));
    *text = (pm_bytes){in->mapping->bytes + in->at, length};
    in->at += length;
    return PM_OK;
}

static pm_status read_value_type(cursor *in, uint64_t *type) {
    PM_TRY(read_number(in, 4, type));
    if (*type < PM_COUNT(VALUE_SIZES)) return PM_OK;
    return FAIL_DAMAGED(in, "the metadata at byte %zu has the unknown value type %" PRIu64,
                        in->at - 4, *type);
}

static pm_status skip_values(cursor *in, uint64_t type, uint64_t count, unsigned depth) {
    PM_TRY(within_limit(in, "the nesting of its arrays", depth, DEEPEST_ARRAY));
    PM_TRY(expect(in, count, VALUE_SIZES[type]));
    if (type != VALUE_STRING && type != VALUE_ARRAY) {
        in->at += count * VALUE_SIZES[type];
        return PM_OK;
    }
    for (uint64_t i = 0; i < count; i++) {
        if (type == VALUE_STRING) {
            pm_bytes text;
            PM_TRY(read_string(in, "the length of a string", LARGEST_HEADER, &text));
            continue;
        }
        uint64_t item_type, item_count;
        PM_TRY(read_value_type(in, &item_type));
        PM_TRY(read_number(in, 8, &item_count));
        PM_TRY(skip_values(in, item_type, item_count, depth + 1));
    }
    return PM_OK;
}

static uint64_t *field_for(pm_gguf_header *header, pm_bytes key) {
    const struct {
        const char *key;
        uint64_t *field;
    } fields[] = {{"general.alignment", &header->alignment},
                  {"split.no", &header->split_number},
                  {"split.count", &header->split_count},
                  {"split.tensors.count", &header->split_tensors}};
    for (size_t i = 0; i < PM_COUNT(fields); i++) {
        if (strlen(fields[i].key) == key.size && memcmp(fields[i].key, key.start, key.size) == 0)
            return fields[i].field;
    }
    return NULL;
}

static pm_status read_pair(cursor *in, pm_gguf_header *header) {
    pm_bytes key;
    uint64_t type;
    PM_TRY(read_string(in, "the length of a key", LONGEST_KEY, &key));
    PM_TRY(read_value_type(in, &type));
    uint64_t *field = field_for(header, key);
    if (!field) return skip_values(in, type, 1, 0);
    /* Writers differ in the width of these, so any integer will do. */
    if ((type >= VALUE_F32 && type <= VALUE_ARRAY) || type == VALUE_F64)
        return FAIL_DAMAGED(in, "%s is not an integer", pm_show_bytes(key.start, key.size).text);
    PM_TRY(read_number(in, VALUE_SIZES[type], field));
    if (field != &header->alignment) return PM_OK;
    if (*field == 0) return FAIL_DAMAGED(in, "general.alignment is 0");
    return within_limit(in, "general.alignment", *field, LARGEST_ALIGNMENT);
}

static pm_status read_version(cursor *in, uint64_t *version) {
    if (pm_sniff(in->mapping) != PM_CONTENT_GGUF)
        return PM_FAIL_CONTENT(in->mapping, "a GGUF file", in->error);
    in->at = 4;
    PM_TRY(read_number(in, 4, version));
    if (*version == 2 || *version == 3) return PM_OK;
    pm_shown path = pm_show(in->mapping->path);
    if (*version == 2u << 24 || *version == 3u << 24)
        return PM_FAIL(in->error, PM_ERROR_UNSUPPORTED,
                       "'%s' is a big-endian GGUF file: convert it with "
                       "'gguf-convert-endian FILE little' from the gguf Python package",
                       path.text);
    return PM_FAIL(in->error, PM_ERROR_UNSUPPORTED,
                   "'%s' is of GGUF version %" PRIu64 ", and packmul reads versions 2 and 3",
                   path.text, *version);
}

static pm_status read_name(cursor *in, pm_file *file, pm_tensor **tensor) {
    pm_bytes name;
    PM_TRY(read_string(in, "the length of a tensor's name", PM_LONGEST_TENSOR_NAME, &name));
    /* ggml reads names as C strings, so a writer may count the terminator and never notice. */
    while (name.size && name.start[name.size - 1] == 0) name.size--;
    if (memchr(name.start, 0, name.size))
        return FAIL_DAMAGED(in, "the tensor name '%s' has a zero byte",
                            pm_show_bytes(name.start, name.size).text);
    return pm_model_add(file, in->mapping->path, (const char *)name.start, name.size, tensor,
                        in->error);
}

static pm_status read_shape(cursor *in, pm_tensor *tensor) {
    uint64_t rank;
    PM_TRY(read_number(in, 4, &rank));
    PM_TRY(within_limit(in, "the rank of a tensor", rank, PM_MAX_RANK));
    tensor->rank = (uint32_t)rank;
    while (rank-- > 0) PM_TRY(read_number(in, 8, &tensor->shape[rank]));
    return PM_OK;
}

static pm_status set_type(const cursor *in, pm_tensor *tensor, uint32_t number) {
    pm_gguf_type type = pm_gguf_type_of(number);
    memcpy(tensor->format, type.name, sizeof tensor->format);
    if (!type.block_length)
        return pm_tensor_refuse(tensor, in->error, "packmul does not know GGUF %s", type.name);
    uint64_t k = pm_tensor_desc(tensor).k, row_bytes, bytes;
    if (k % type.block_length)
        return FAIL_DAMAGED(in,
                            "tensor '%s' has rows of %" PRIu64 ", but %s has blocks of %" PRIu64,
                            pm_show(tensor->name).text, k, type.name, type.block_length);
    if (__builtin_mul_overflow(k / type.block_length, type.block_bytes, &row_bytes) ||
        !pm_tensor_volume(tensor, tensor->rank ? tensor->rank - 1 : 0, row_bytes, &bytes) ||
        bytes > SIZE_MAX / 4)
        return FAIL_DAMAGED(in, "tensor '%s' has an impossible size", pm_show(tensor->name).text);
    tensor->data.size = bytes;
    if (type.is_weight) return PM_OK;
    return pm_tensor_refuse(tensor, in->error, "%s is not a format for weights that packmul reads",
                            type.name);
}

static pm_status read_tensor(cursor *in, pm_file *file, uint64_t alignment, uint64_t *data_size) {
    pm_tensor *tensor;
    uint64_t type;
    PM_TRY(read_name(in, file, &tensor));
    PM_TRY(read_shape(in, tensor));
    PM_TRY(read_number(in, 4, &type));
    PM_TRY(read_number(in, 8, &tensor->offset));
    PM_TRY(set_type(in, tensor, (uint32_t)type));
    if (tensor->offset > SIZE_MAX / 4 || tensor->offset % alignment)
        return FAIL_DAMAGED(in,
                            "tensor '%s' has the offset %" PRIu64 ", with an alignment of %" PRIu64,
                            pm_show(tensor->name).text, tensor->offset, alignment);
    *data_size = pm_max(*data_size, tensor->offset + tensor->data.size);
    return PM_OK;
}

/* Forks of ggml gave the numbers from 40 on to types of their own before ggml used them. If such a
 * type is smaller than ggml's, its tensors seem to overlap. If it is larger, each seems to be
 * followed by a gap, which unlike padding is not one byte repeated. */
static pm_status check_gap(const cursor *in, const pm_tensor *tensor, const pm_tensor *next,
                           uint64_t alignment) {
    enum { FIRST_CONTESTED_TYPE = 40, BYTES_COMPARED = 4096 };
    uint64_t room = next->offset - tensor->offset;
    uint64_t padded = pm_round_up(tensor->data.size, alignment);
    pm_format format;
    bool is_contested = pm_tensor_is(tensor, "f8_e4m3") ||
                        (pm_format_parse(tensor->format, &format, NULL) == PM_OK &&
                         format.ggml_type >= FIRST_CONTESTED_TYPE);
    if (room <= padded || !is_contested) return PM_OK;
    const unsigned char *gap = tensor->data.start + padded;
    if (memcmp(gap, gap + 1, pm_min(room - padded, BYTES_COMPARED) - 1) == 0) return PM_OK;
    return PM_FAIL(
        in->error, PM_ERROR_BAD_FILE,
        "'%s' is damaged, or its writer has another layout for %s: tensor '%s' takes %zu "
        "bytes, but its data goes on for %" PRIu64 ", up to the offset of '%s'",
        pm_show(in->mapping->path).text, tensor->format, pm_show(tensor->name).text,
        tensor->data.size, room, pm_show(next->name).text);
}

static bool fits_exactly(const cursor *in, uint64_t data_size, uint64_t alignment) {
    return pm_round_up(in->at, alignment) + pm_round_up(data_size, alignment) == in->mapping->size;
}

static pm_status read_tensors(cursor *in, pm_file *file, uint64_t count, uint64_t stated_alignment,
                              uint64_t first_alignment) {
    uint64_t alignment = stated_alignment ? stated_alignment : DEFAULT_ALIGNMENT, data_size = 0;
    /* gguf-py pads every shard to the model's alignment, but states it only in the first. Other
     * writers use the default in the later ones. The file's size tells which this is. */
    bool may_inherit = !stated_alignment && first_alignment;
    for (uint64_t i = 0; i < count; i++)
        PM_TRY(read_tensor(in, file, may_inherit ? 1 : alignment, &data_size));
    if (may_inherit && !fits_exactly(in, data_size, alignment) &&
        fits_exactly(in, data_size, first_alignment))
        alignment = first_alignment;

    /* Tensors that overlap also seem to pass the file's end, so they are looked for first. */
    size_t first = file->tensor_count - count;
    const pm_tensor **order;
    PM_TRY(pm_order_by_offset(file, first, &order, in->error));
    /* A file with no data need not be padded. */
    uint64_t start = data_size ? pm_round_up(in->at, alignment) : in->at;
    pm_status status = PM_OK;
    if (start + data_size > in->mapping->size)
        status = PM_FAIL_INCOMPLETE(in->mapping, "tensor data", start + data_size, in->error);
    for (size_t i = first; i < file->tensor_count && status == PM_OK; i++)
        file->tensors[i].data.start = in->mapping->bytes + start + file->tensors[i].offset;
    for (size_t i = 0; order[i] && order[i + 1] && status == PM_OK; i++)
        status = check_gap(in, order[i], order[i + 1], alignment);
    free(order);
    return status;
}

static pm_status read_counts(cursor *in, uint64_t *version, uint64_t *tensors, uint64_t *pairs) {
    PM_TRY(read_version(in, version));
    PM_TRY(read_number(in, 8, tensors));
    PM_TRY(read_number(in, 8, pairs));
    PM_TRY(within_limit(in, "its count of tensors", *tensors, PM_MOST_TENSORS));
    return within_limit(in, "its count of metadata keys", *pairs, MOST_PAIRS);
}

pm_status pm_gguf_read(pm_file *file, const pm_mapping *mapping, uint64_t first_alignment,
                       pm_gguf_header *header, pm_error *error) {
    cursor in = {.mapping = mapping, .error = error};
    *header = (pm_gguf_header){0};
    uint64_t tensor_count, pair_count;
    PM_TRY(read_counts(&in, &header->version, &tensor_count, &pair_count));
    for (uint64_t i = 0; i < pair_count; i++) PM_TRY(read_pair(&in, header));
    if (!file || !tensor_count) return PM_OK;
    PM_TRY(expect(&in, tensor_count, SMALLEST_TENSOR_ENTRY));
    return read_tensors(&in, file, tensor_count, header->alignment, first_alignment);
}

/* ---- What the metadata and the other tensors say about a weight ------------------------------ */

/* general.tensor_extra.name lists tensors, and each other key of that group has a value for each.
 */
static const char EXTRAS[] = "general.tensor_extra.";

typedef struct extras {
    cursor names; /* at the list's type; its mapping is NULL if there is no list */
    pm_bytes unknown_key;
} extras;

static bool starts_with(pm_bytes key, const char *text) {
    return key.size >= strlen(text) && memcmp(key.start, text, strlen(text)) == 0;
}

static bool is_key(pm_bytes key, const char *text) {
    return key.size == strlen(text) && starts_with(key, text);
}

/* These describe the model, and their words may be those of a tensor's name by chance. */
static bool is_descriptive(pm_bytes key) {
    static const char *const starts[] = {
        "tokenizer.",   "quantize.imatrix.", "general.name",        "general.basename",
        "general.tags", "general.languages", "general.architecture"};
    for (size_t i = 0; i < PM_COUNT(starts); i++)
        if (starts_with(key, starts[i])) return true;
    return false;
}

/* Passes over the value at the cursor, and refuses the tensors that its strings name. */
static pm_status check_value(cursor *in, const pm_file *file, pm_bytes key, bool is_harmless) {
    uint64_t type, count = 1;
    PM_TRY(read_value_type(in, &type));
    bool is_list = type == VALUE_ARRAY;
    if (is_list) {
        PM_TRY(read_value_type(in, &type));
        PM_TRY(read_number(in, 8, &count));
    }
    if (is_harmless || type != VALUE_STRING) return skip_values(in, type, count, is_list);
    for (uint64_t i = 0; i < count; i++) {
        pm_bytes text;
        PM_TRY(read_string(in, "the length of a string", LARGEST_HEADER, &text));
        /* A setting of one plain word is no tensor's name, even if it is spelt like one. */
        if (is_list || memchr(text.start, '.', text.size))
            PM_TRY(pm_check_listed_name(file, key, text, in->error));
    }
    return PM_OK;
}

static pm_status check_pair(cursor *in, const pm_file *file, extras *found) {
    pm_bytes key;
    PM_TRY(read_string(in, "the length of a key", LONGEST_KEY, &key));
    bool is_extra = starts_with(key, EXTRAS), is_harmless = is_extra || is_descriptive(key);
    /* prec_a4 says whether x may be rounded to 4 bits, which packmul never does. */
    if (is_key(key, "general.tensor_extra.name"))
        found->names = *in;
    else if (is_extra && !is_key(key, "general.tensor_extra.prec_a4"))
        found->unknown_key = key;
    if (!is_harmless) PM_TRY(pm_check_key(file, key, in->error));
    return check_value(in, file, key, is_harmless);
}

pm_status pm_gguf_check_metadata(const pm_file *file, const pm_mapping *mapping, pm_error *error) {
    cursor in = {.mapping = mapping, .error = error};
    uint64_t version, tensor_count, pair_count;
    PM_TRY(read_counts(&in, &version, &tensor_count, &pair_count));
    extras found = {0};
    for (uint64_t i = 0; i < pair_count; i++) PM_TRY(check_pair(&in, file, &found));
    if (!found.names.mapping || !found.unknown_key.size) return PM_OK;
    return check_value(&found.names, file, found.unknown_key, false);
}

pm_status pm_gguf_fold_scales(pm_file *file, pm_error *error) {
    for (size_t i = 0; i < file->tensor_count; i++) {
        pm_tensor *weight = &file->tensors[i], *scale = pm_sibling(file, weight, "scale");
        if (!scale) continue;
        /* Gemma 4 gives this name to the gain of the norm before its router. */
        scale->harmless = pm_has_suffix(weight->name, ".ffn_gate_inp.weight") &&
                          weight->rank == 2 && scale->rank == 1 &&
                          scale->shape[0] == weight->shape[1] && scale->shape[0] > 1;
        if (!scale->harmless) PM_TRY(pm_fold_side_scale(file, weight, scale, NULL, error));
    }
    return PM_OK;
}
