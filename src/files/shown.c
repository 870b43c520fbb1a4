#include "files/shown.h"

#include "core/error.h"

#include <stdio.h>
#include <string.h>

/* Byte sequences that are shown as they are, by the ranges of their first three bytes. What is left
 * out of UTF-8's own table are controls and marks that hide or reorder text. */
static const struct {
    unsigned char length, range[3][2];
} VISIBLE[] = {
    {1, {{0x20, 0x7e}}},
    {2, {{0xc2, 0xc2}, {0xa0, 0xbf}}},
    {2, {{0xc3, 0xd7}, {0x80, 0xbf}}},
    {2, {{0xd8, 0xd8}, {0x9d, 0xbf}}}, /* after U+061C */
    {2, {{0xd9, 0xdf}, {0x80, 0xbf}}},
    {3, {{0xe0, 0xe0}, {0xa0, 0xbf}, {0x80, 0xbf}}},
    {3, {{0xe1, 0xe1}, {0x80, 0xbf}, {0x80, 0xbf}}},
    {3, {{0xe2, 0xe2}, {0x80, 0x80}, {0x90, 0xa7}}}, /* dashes and quotes, U+2010 to U+2027 */
    {3, {{0xe2, 0xe2}, {0x82, 0xbf}, {0x80, 0xbf}}},
    {3, {{0xe3, 0xec}, {0x80, 0xbf}, {0x80, 0xbf}}},
    {3, {{0xed, 0xed}, {0x80, 0x9f}, {0x80, 0xbf}}},
    {3, {{0xef, 0xef}, {0xbc, 0xbe}, {0x80, 0xbf}}}, /* full-width forms */
    {4, {{0xf0, 0xf0}, {0x90, 0xbf}, {0x80, 0xbf}}},
};

static size_t visible_length(const unsigned char *bytes, size_t size) {
    for (size_t row = 0; row < PM_COUNT(VISIBLE); row++) {
        size_t length = VISIBLE[row].length, at = 0;
        if (length > size || (length == 4 && (bytes[3] & 0xc0) != 0x80)) continue;
        while (at < length && (at == 3 || (bytes[at] >= VISIBLE[row].range[at][0] &&
                                           bytes[at] <= VISIBLE[row].range[at][1])))
            at++;
        if (at == length) return length;
    }
    return 0;
}

pm_shown pm_show_bytes(const void *bytes, size_t size) {
    const unsigned char *text = bytes;
    pm_shown shown;
    enum { ROOM = sizeof shown.text - sizeof "...", ESCAPE = sizeof "\\xNN" - 1 };
    size_t start = size > ROOM ? size - ROOM : 0, used = 0;
    char escaped[ROOM * ESCAPE + 1];
    unsigned char widths[ROOM], *next = widths;
    for (size_t at = start; at < size; used += *next++) {
        size_t length = visible_length(text + at, size - at);
        memcpy(escaped + used, text + at, length);
        if (!length) snprintf(escaped + used, ESCAPE + 1, "\\x%02x", text[at]);
        *next = (unsigned char)(length ? length : ESCAPE);
        at += length ? length : 1;
    }
    size_t cut = 0;
    for (const unsigned char *width = widths; width < next && used - cut > ROOM; width++)
        cut += *width;
    snprintf(shown.text, sizeof shown.text, "%s%.*s", start || cut ? "..." : "", (int)(used - cut),
             escaped + cut);
    return shown;
}

pm_shown pm_show(const char *text) { return pm_show_bytes(text, strlen(text)); }
