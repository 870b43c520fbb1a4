#include "json.h"

#include "report.h"
#include "text.h"

#include <assert.h>
#include <inttypes.h>
#include <json-c/json_object.h>
#include <math.h>

enum { STYLE = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE };

/* json-c copies the bytes of a name as they are. Those that could harm a terminal, or end a page's
 * <script>, occur only inside strings, so they can be escaped in its output. */
static void print_text(const json_writer *json, const char *text) {
    while (*text) {
        uint32_t code;
        size_t length = utf8_decode(text, &code);
        if (!length)
            fputs("\\ufffd", json->stream);
        else if (code == '\n')
            fprintf(json->stream, "\n%*s", (int)json->streamed * 2, "");
        else if (is_hidden_character(code) || code == '<')
            fprintf(json->stream, "\\u%04" PRIx32, code);
        else
            fwrite(text, 1, length, json->stream);
        text += length ? length : 1;
    }
}

static void print_key(json_writer *json, const char *key) {
    if (json->streamed) print_text(json, json->after_value ? ",\n" : "\n");
    if (key) fprintf(json->stream, "\"%s\": ", key);
    json->after_value = true;
}

static json_object *made(json_object *value) {
    if (!value) report(PM_LOG_ERROR, "out of memory for the JSON");
    return value;
}

/* Takes over `value`, for which NULL is JSON's null. */
static void put(json_writer *json, const char *key, json_object *value) {
    bool is_done;
    if (json->built) {
        json_object *parent = json->open[json->built - 1].value;
        is_done = parent && (key ? json_object_object_add(parent, key, value)
                                 : json_object_array_add(parent, value)) == 0;
        if (is_done) return;
    } else {
        const char *text = json_object_to_json_string_ext(value, STYLE);
        is_done = text != NULL;
        print_key(json, key);
        print_text(json, text ? text : "null");
    }
    json_object_put(value);
    if (!is_done) made(NULL);
}

static void begin(json_writer *json, const char *key, bool is_array) {
    if (!json->built && json->streamed == (is_array ? 1 : 0)) {
        print_key(json, key);
        fputc(is_array ? '[' : '{', json->stream);
        json->streamed++;
        json->after_value = false;
        return;
    }
    assert(json->built < COUNT_OF(json->open));
    json->open[json->built].key = key;
    json->open[json->built++].value =
        made(is_array ? json_object_new_array() : json_object_new_object());
}

static void end(json_writer *json, const char *bracket) {
    if (json->built) {
        json->built--;
        put(json, json->open[json->built].key, json->open[json->built].value);
        return;
    }
    json->streamed--;
    if (json->after_value) print_text(json, "\n");
    fputs(bracket, json->stream);
    json->after_value = true;
}

void json_begin_object(json_writer *json, const char *key) { begin(json, key, false); }
void json_end_object(json_writer *json) { end(json, "}\n"); }
void json_begin_array(json_writer *json, const char *key) { begin(json, key, true); }
void json_end_array(json_writer *json) { end(json, "]"); }

void json_put_text(json_writer *json, const char *key, const char *text) {
    put(json, key, text ? made(json_object_new_string(text)) : NULL);
}

void json_put_count(json_writer *json, const char *key, uint64_t count) {
    /* json-c has unsigned integers only from 0.14 on, but prints any number's given digits. */
    char digits[32];
    snprintf(digits, sizeof digits, "%" PRIu64, count);
    put(json, key, made(json_object_new_double_s((double)count, digits)));
}

void json_put_counts(json_writer *json, const char *key, const uint64_t *counts, size_t length) {
    json_begin_array(json, key);
    for (size_t i = 0; i < length; i++) json_put_count(json, NULL, counts[i]);
    json_end_array(json);
}

void json_put_number(json_writer *json, const char *key, double number) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.9g", number);
    put(json, key, isfinite(number) ? made(json_object_new_double_s(number, digits)) : NULL);
}

void json_put_bool(json_writer *json, const char *key, bool value) {
    put(json, key, made(json_object_new_boolean(value)));
}

void json_put_null(json_writer *json, const char *key) { put(json, key, NULL); }
