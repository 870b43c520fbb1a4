#include "sheet.h"

#include "problem/basics.h"

#include <string.h>

static const char NO_BREAK_SPACE[] = "\xc2\xa0";

/* From an opening quote to just past the closing one, or NULL. Two quotes stand for one. */
static const char *skip_quoted(const char *text) {
    while (text && *text == '"') {
        text = strchr(text + 1, '"');
        if (text) text++;
    }
    return text;
}

pm_status sheet_measure(const char *text, size_t *length, pm_error *error) {
    const char *at = text;
    /* The quotes in a comment need not pair up. */
    if (text[strspn(text, " \t")] == '#') at += strcspn(at, "\n");
    while (*at && *at != '\n') {
        bool opens = *at == '"' && (at == text || strchr(" \t,;", at[-1]));
        at = opens ? skip_quoted(at) : at + 1;
        if (!at) return REFUSE(error, PM_ERROR_BAD_FILE, "a quote is never closed");
    }
    *length = (size_t)(at - text);
    if (*length < SHEET_LONGEST_RECORD) return PM_OK;
    return REFUSE(error, PM_ERROR_BAD_FILE, "the line is too long");
}

static char *trim(char *cell) {
    size_t width = strlen(NO_BREAK_SPACE);
    while (*cell == ' ' || strncmp(cell, NO_BREAK_SPACE, width) == 0)
        cell += *cell == ' ' ? 1 : width;
    for (size_t length = strlen(cell); length; cell[length] = '\0') {
        if (strchr(" \t", cell[length - 1]))
            length--;
        else if (length >= width && strcmp(cell + length - width, NO_BREAK_SPACE) == 0)
            length -= width;
        else
            break;
    }
    return cell;
}

static bool separates(char character, char separator) {
    return character == separator || (separator == SHEET_BLANKS && character == '\t');
}

/* Copies a cell without its quotes, and returns where it ends. */
static const char *copy_cell(const char *at, const char *end, char separator, char *cell) {
    while (at < end && *at == ' ') at++;
    bool has_quotes = at < end && *at == '"', is_inside = false;
    for (; at < end && (is_inside || !separates(*at, separator)); at++) {
        if (has_quotes && *at == '"')
            is_inside = !is_inside;
        else
            *cell++ = *at;
    }
    *cell = '\0';
    return at;
}

static const char *skip_blanks(const char *at, const char *end, sheet_row *row) {
    const char *start = at;
    while (at < end && *at == ' ') at++;
    if (at < end && *at == '\t') return at + 1;
    row->has_wide_gap = row->has_wide_gap || (at < end && at - start > 1);
    return at;
}

bool sheet_split(const char *record, size_t length, char separator, sheet_row *row) {
    const char *at = record, *end = record + length;
    char *room = row->storage;
    row->count = 0;
    row->has_wide_gap = false;
    while (separator == SHEET_BLANKS && at < end && separates(*at, separator)) at++;
    for (size_t index = 0; at < end; index++) {
        at = copy_cell(at, end, separator, room);
        at = separator == SHEET_BLANKS ? skip_blanks(at, end, row) : at + (at < end);
        char *cell = trim(room);
        room = cell + strlen(cell) + 1;
        if (index < SHEET_MOST_CELLS) row->cells[index] = cell;
        if (*cell && index >= SHEET_MOST_CELLS) return false;
        if (*cell) row->count = index + 1;
    }
    return true;
}
