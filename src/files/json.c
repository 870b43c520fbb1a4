#include "files/json.h"

#include <stdlib.h>
#include <string.h>

/* Values wait on a stack at the start of the caller's array. When their container closes, they move
 * to the array's end together. */
typedef struct reader {
    const unsigned char *at, *end;
    pm_json *waiting_end, *placed;
    char *strings;
    bool too_deep;
} reader;

enum { END = -1, REPLACEMENT_CHARACTER = 0xfffd };

static int peek(const reader *in) { return in->at < in->end ? *in->at : END; }

static bool take(reader *in, int expected) {
    if (peek(in) != expected) return false;
    in->at++;
    return true;
}

static bool take_word(reader *in, const char *word) {
    while (*word && take(in, *word)) word++;
    return !*word;
}

static void skip_space(reader *in) {
    while (take(in, ' ') || take(in, '\n') || take(in, '\r') || take(in, '\t')) continue;
}

static bool take_mark(reader *in, int mark) {
    skip_space(in);
    return take(in, mark);
}

static bool read_hexadecimal(reader *in, uint32_t *code) {
    static const char digits[] = "0123456789abcdef0123456789ABCDEF";
    *code = 0;
    for (int i = 0; i < 4; i++, in->at++) {
        const char *digit = peek(in) > 0 ? strchr(digits, peek(in)) : NULL;
        if (!digit) return false;
        *code = *code << 4 | (uint32_t)(digit - digits) % 16;
    }
    return true;
}

static void put_utf8(reader *in, uint32_t code) {
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *in->strings++ = (char)(leads[more] | code >> 6 * more);
    while (more-- > 0) *in->strings++ = (char)(0x80 | (code >> 6 * more & 0x3f));
}

/* After its "\u". A surrogate counts only as half of a pair. */
static bool read_code_point(reader *in) {
    uint32_t code, low;
    if (!read_hexadecimal(in, &code)) return false;
    reader ahead = *in;
    if (code >> 10 == 0x36 && take_word(&ahead, "\\u") && read_hexadecimal(&ahead, &low) &&
        low >> 10 == 0x37) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        in->at = ahead.at;
    }
    put_utf8(in, code >> 11 == 0x1b ? REPLACEMENT_CHARACTER : code);
    return true;
}

static bool read_escape(reader *in) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (size_t i = 0; names[i]; i++) {
        if (!take(in, names[i])) continue;
        *in->strings++ = meanings[i];
        return true;
    }
    return take(in, 'u') && read_code_point(in);
}

static bool read_string(reader *in, const char **string) {
    if (!take_mark(in, '"')) return false;
    *string = in->strings;
    while (!take(in, '"')) {
        if (peek(in) < ' ') return false;
        if (!take(in, '\\'))
            *in->strings++ = (char)*in->at++;
        else if (!read_escape(in))
            return false;
    }
    *in->strings++ = '\0';
    return true;
}

/* At least one. What is too large for a count becomes UINT64_MAX. */
static bool read_digits(reader *in, uint64_t *number) {
    const unsigned char *start = in->at;
    for (*number = 0; peek(in) >= '0' && peek(in) <= '9'; in->at++)
        *number = *number > INT64_MAX / 10 ? UINT64_MAX : *number * 10 + (uint64_t)(*in->at - '0');
    return in->at > start;
}

static bool read_number(reader *in, pm_json *value) {
    bool negative = take(in, '-');
    if (peek(in) == 'I') return take_word(in, "Infinity");
    uint64_t fraction = 0, exponent;
    if (!take(in, '0') && !read_digits(in, &value->count)) return false;
    if (take(in, '.') && !read_digits(in, &fraction)) return false;
    if (take(in, 'e') || take(in, 'E')) {
        if (!take(in, '+')) take(in, '-');
        return read_digits(in, &exponent);
    }
    if (!negative && !fraction && value->count <= INT64_MAX) value->type = PM_JSON_COUNT;
    return true;
}

/* Later keys lie later among the strings, which orders equal ones. */
static int compare_members(const void *a, const void *b) {
    const char *left = ((const pm_json *)a)->key, *right = ((const pm_json *)b)->key;
    int order = strcmp(left, right);
    return order ? order : (left > right) - (left < right);
}

static size_t sort_members(pm_json *members, size_t count) {
    qsort(members, count, sizeof *members, compare_members);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (i + 1 == count || strcmp(members[i].key, members[i + 1].key) != 0)
            members[kept++] = members[i];
    }
    return kept;
}

static bool read_value(reader *in, const char *key, int depth);

static bool read_items(reader *in, pm_json *container, int depth) {
    bool is_object = container->type == PM_JSON_OBJECT;
    int closing = is_object ? '}' : ']';
    in->too_deep = depth == PM_JSON_DEEPEST;
    if (in->too_deep) return false;
    pm_json *first = in->waiting_end;
    while (!take_mark(in, closing)) {
        const char *key = NULL;
        if (in->waiting_end > first && !take(in, ',')) return false;
        if (is_object && !(read_string(in, &key) && take_mark(in, ':'))) return false;
        if (!read_value(in, key, depth + 1)) return false;
    }
    size_t count = (size_t)(in->waiting_end - first);
    if (is_object) count = sort_members(first, count);
    in->waiting_end = first;
    in->placed -= count;
    container->items = memmove(in->placed, first, count * sizeof *first);
    container->length = (uint32_t)count;
    return true;
}

static bool read_value(reader *in, const char *key, int depth) {
    pm_json *value = in->waiting_end++;
    *value = (pm_json){.type = PM_JSON_OTHER, .key = key};
    skip_space(in);
    switch (peek(in)) {
    case '{':
    case '[':
        value->type = *in->at++ == '{' ? PM_JSON_OBJECT : PM_JSON_ARRAY;
        return read_items(in, value, depth);
    case '"': value->type = PM_JSON_STRING; return read_string(in, &value->string);
    case 'n': value->type = PM_JSON_NULL; return take_word(in, "null");
    case 't': return take_word(in, "true");
    case 'f': return take_word(in, "false");
    case 'N': return take_word(in, "NaN");
    default: return read_number(in, value);
    }
}

pm_json_result pm_json_read(const unsigned char *text, size_t size, pm_json *values, size_t room,
                            char *strings, size_t *end) {
    reader in = {text, text + size, values, values + room, strings, false};
    bool whole = read_value(&in, NULL, 0);
    while (whole && take_mark(&in, '\0')) continue;
    *end = (size_t)(in.at - text);
    if (in.too_deep) return PM_JSON_TOO_DEEP;
    if (*end < size) return PM_JSON_INVALID;
    return whole ? PM_JSON_READ : PM_JSON_CUT_SHORT;
}

static int compare_key(const void *key, const void *member) {
    return strcmp(key, ((const pm_json *)member)->key);
}

const pm_json *pm_json_find(const pm_json *object, const char *key) {
    if (!object || object->type != PM_JSON_OBJECT) return NULL;
    return bsearch(key, object->items, object->length, sizeof *object, compare_key);
}

const pm_json *pm_json_member(const pm_json *object, const char *key, pm_json_type type) {
    const pm_json *member = pm_json_find(object, key);
    return member && member->type == type ? member : NULL;
}
