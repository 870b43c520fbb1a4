/* Cuts a table in text into records and cells, as people type it and as spreadsheets save it. */
#ifndef CLI_BENCH_SHEET_H
#define CLI_BENCH_SHEET_H

#include "packmul.h"

enum { SHEET_MOST_CELLS = 256, SHEET_LONGEST_RECORD = 8192 };

/* As a separator, it stands for any run of spaces with at most one tab. */
#define SHEET_BLANKS ' '

/* Cells lose their quotes and the spaces around them. Empty ones at the end are dropped. */
typedef struct sheet_row {
    char *cells[SHEET_MOST_CELLS];
    size_t count;
    bool has_wide_gap; /* several spaces between two cells, where an empty one could hide */
    char storage[2 * SHEET_LONGEST_RECORD];
} sheet_row;

/* The length of the record at `text`: a line, or more if a quoted cell holds line breaks. It fails
 * for a quote that is never closed, and for a record that is too long. */
pm_status sheet_measure(const char *text, size_t *length, pm_error *error);
/* False if the record has too many cells. */
bool sheet_split(const char *record, size_t length, char separator, sheet_row *row);

#endif
