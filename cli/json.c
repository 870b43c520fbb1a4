#include "json.h"

#include "text.h"

#include <inttypes.h>
#include <math.h>

static void write_string(FILE *stream, const char *text) {
    fputc('"', stream);
    while (*text) {
        uint32_t code;
        size_t length = utf8_decode(text, &code);
        if (!length)
            fputs("\\ufffd", stream);
        else if (code == '"' || code == '\\')
            fprintf(stream, "\\%c", (char)code);
        else if (is_hidden_character(code) || code == '<') /* '<' could end a page's <script> */
            fprintf(stream, "\\u%04" PRIx32, code);
        else
            fwrite(text, 1, length, stream);
        text += length ? length : 1;
    }
    fputc('"', stream);
}

static void start_line(const json_writer *json) {
    fprintf(json->stream, "\n%*s", (int)json->depth * 2, "");
}

static void start_value(json_writer *json, const char *key) {
    if (json->after_value) fputc(',', json->stream);
    if (json->depth) start_line(json);
    if (key) {
        write_string(json->stream, key);
        fputs(": ", json->stream);
    }
    json->after_value = true;
}

static void open_bracket(json_writer *json, const char *key, char bracket) {
    start_value(json, key);
    fputc(bracket, json->stream);
    json->depth++;
    json->after_value = false;
}

static void close_bracket(json_writer *json, char bracket) {
    json->depth--;
    if (json->after_value) start_line(json);
    fputc(bracket, json->stream);
    if (!json->depth) fputc('\n', json->stream);
    json->after_value = json->depth > 0;
}

void json_begin_object(json_writer *json, const char *key) { open_bracket(json, key, '{'); }
void json_end_object(json_writer *json) { close_bracket(json, '}'); }
void json_begin_array(json_writer *json, const char *key) { open_bracket(json, key, '['); }
void json_end_array(json_writer *json) { close_bracket(json, ']'); }

void json_put_text(json_writer *json, const char *key, const char *text) {
    start_value(json, key);
    if (text)
        write_string(json->stream, text);
    else
        fputs("null", json->stream);
}

void json_put_count(json_writer *json, const char *key, uint64_t count) {
    start_value(json, key);
    fprintf(json->stream, "%" PRIu64, count);
}

void json_put_counts(json_writer *json, const char *key, const uint64_t *counts, size_t length) {
    start_value(json, key);
    fputc('[', json->stream);
    for (size_t i = 0; i < length; i++)
        fprintf(json->stream, "%s%" PRIu64, i ? ", " : "", counts[i]);
    fputc(']', json->stream);
}

void json_put_number(json_writer *json, const char *key, double number) {
    start_value(json, key);
    if (isfinite(number))
        fprintf(json->stream, "%.9g", number);
    else
        fputs("null", json->stream);
}

void json_put_bool(json_writer *json, const char *key, bool value) {
    start_value(json, key);
    fputs(value ? "true" : "false", json->stream);
}

void json_put_null(json_writer *json, const char *key) { json_put_text(json, key, NULL); }
